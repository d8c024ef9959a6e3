"""Pickles as garage makes them: with cloudpickle, which takes lambdas and a script's classes."""

from __future__ import annotations

import io
import sys
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    """Also takes a script's own links.

    Their metaclass is made inside a function. cloudpickle would store a copy of it, with which no
    other process can derive from ``Link``. So it is stored as the type of a class that has it.
    """

    def __init__(self) -> None:
        self._buffer = io.BytesIO()
        self._instances: dict[int, type] = {}
        super().__init__(self._buffer, protocol=5)

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._buffer.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._instances:
            return type, (self._instances[id(obj)],)
        if isinstance(obj, type) and not _is_importable(type(obj)):
            for base in obj.__mro__[1:]:
                if type(base) is type(obj) and _is_importable(base):
                    self._instances[id(type(obj))] = base
        return super().reducer_override(obj)


def _is_importable(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ != "__main__" and getattr(module, kind.__qualname__, None) is kind
