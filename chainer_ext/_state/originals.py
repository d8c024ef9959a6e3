"""The objects that a script hands to ``track``, and all that they hold at that moment.

The next launch makes the same objects again, so they can be restored in place and need no pickle.
Whatever the run puts into them later is saved as a value.
"""

from __future__ import annotations

import collections
import datetime
import enum
import functools
import io
import pathlib
import re
import threading
import types
import weakref
from typing import Any, Mapping

import numpy

from chainer_ext._npz.arrays import is_array, is_finite
from chainer_ext._state import generators, search

ATOMS = (type(None), bool, int, float, complex, str, bytes, numpy.generic)
# Code, connections and constants. They hold no state of the training, and stay the script's.
_CONSTANTS = (
    *search.OPAQUE,
    *(type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial),
    *(io.IOBase, type(threading.Lock()), type(threading.RLock()), weakref.ref),
    *(enum.Enum, pathlib.PurePath, re.Pattern, range, slice, numpy.dtype, numpy.ufunc),
    *(datetime.date, datetime.timedelta),
)
_SAVE_NOTHING = ("Extension.serialize", "Iterator.serialize")  # Those of Chainer's base classes.
_LONG = 100  # The items of a longer container are data, and are saved as values.
_LONGEST_PATH = 400  # Else the paths into a linked list would take quadratic space.
_IS_SUBCLASSABLE = 1 << 10  # A flag of types. Built-in iterators and generators lack it.


class Kind(enum.Enum):
    """How an original is saved. The values are stored in snapshots."""

    CONSTANT = "constant"
    SERIALIZABLE = "serializable"
    STATE_DICT = "state_dict"
    GENERATOR = "generator"
    ARRAY = "array"
    MAPPING = "mapping"
    SEQUENCE = "sequence"
    SET = "set"
    VARIABLE = "variable"
    INSTANCE = "instance"


class Originals:
    """The originals by path, such as ``agent/replay_buffer/memory``.

    Attributes:
        roots: The tracked objects by name.
        objects: By path, each original and its kind.
        paths: By ``id``, each original's path.
        attributes: By path, the names of the attributes that each instance had.
    """

    def __init__(self) -> None:
        self.roots: dict[str, object] = {}
        self.objects: dict[str, tuple[Any, Kind]] = {}
        self.paths: dict[int, str] = {}
        self.attributes: dict[str, set[str]] = {}

    def add(self, roots: Mapping[str, object]) -> None:
        """Note the roots and all that they hold, each under the shortest path to it."""
        for name, root in roots.items():
            if name in self.roots or not name.isidentifier():
                raise ValueError(f"The name {name!r} is tracked already, or is not an identifier.")
            if _is_a(root, "chainer", "Trainer", "Updater"):
                raise TypeError(
                    f"{name} is saved through its serialize method. Add your own state there, or "
                    "keep it in a dict and track that."
                )
            if not isinstance(root, tuple) and kind_of(root) in (None, Kind.CONSTANT):
                raise TypeError(
                    f"{name} is of type {type(root).__name__}, which cannot be restored in place. "
                    f"Keep it in a dict, as state[{name!r}], and call track(state=state)."
                )
        self.roots.update(roots)
        queue: collections.deque[tuple[str, Any]] = collections.deque(roots.items())
        while queue:
            path, obj = queue.popleft()
            kind = kind_of(obj)
            if id(obj) in self.paths or (kind is None and not isinstance(obj, tuple)):
                continue
            if len(path) > _LONGEST_PATH:
                path = f"{path[: _LONGEST_PATH // 2]}#{len(self.objects)}"
            while path in self.objects:
                path += "~"
            if kind is not None:
                self.objects[path], self.paths[id(obj)] = (obj, kind), path
            if kind is Kind.INSTANCE:
                held = search.attributes(obj)
                self.attributes[path] = set(held)
            elif kind in (None, Kind.MAPPING, Kind.SEQUENCE) and len(obj) <= _LONG:
                held = search.children(obj)
            else:
                continue
            queue.extend((f"{path}/{_printable(key)}", child) for key, child in held.items())


def kind_of(obj: Any) -> Kind | None:
    """Return how ``obj`` can be restored in place, or ``None`` if it can only be replaced."""
    kind: Any = type(obj)
    if isinstance(obj, (*ATOMS, tuple)):
        return None
    if isinstance(obj, _CONSTANTS) or _is_a(obj, "chainer", "Trainer", "Updater", "Device"):
        return Kind.CONSTANT
    if is_array(obj):
        return Kind.ARRAY if not obj.dtype.hasobject and not hasattr(obj, "mask") else None
    if isinstance(obj, generators.KINDS):
        return Kind.GENERATOR if generators.has_own_state(obj) else Kind.CONSTANT
    # ChainerMN's optimizers and iterators pass on to the real one what they do not have.
    method = getattr(obj if _is_a(obj, "chainermn") else kind, "serialize", None)
    if method is not None and getattr(method, "__qualname__", None) not in _SAVE_NOTHING:
        return Kind.SERIALIZABLE
    if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
        return Kind.STATE_DICT
    if kind.__module__.partition(".")[0] in ("chainer_ext", "chainermn", "mpi4py"):
        return Kind.CONSTANT
    if _is_a(obj, "chainer", "Variable"):
        return Kind.VARIABLE
    if isinstance(obj, dict):
        return Kind.MAPPING
    if isinstance(obj, (list, collections.deque, bytearray)):
        return Kind.SEQUENCE
    if isinstance(obj, set):
        return Kind.SET
    # A class with a __new__ of its own may keep state that its attributes do not show.
    is_plain = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    return Kind.INSTANCE if is_plain and kind.__flags__ & _IS_SUBCLASSABLE else None


def may_be_weights(array: Any) -> bool:
    """Say whether an array, as the script has made it, should stay finite in a sound training.

    A best loss may well start as infinity, and a table of results as NaN.
    """
    return array.size > 1 and is_finite(array)


def _is_a(obj: object, package: str, *names: str) -> bool:
    """Test for a package's classes, or for any of them, without importing the package."""
    return any(
        str(base.__module__).partition(".")[0] == package and (not names or base.__name__ in names)
        for base in type(obj).__mro__
    )


def _printable(key: object) -> str:
    return re.sub(r"[^\w.:#-]", "_", str(key))[:100]
