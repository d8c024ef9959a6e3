"""A long ``LogReport`` as the text that Chainer stores, encoding only the rows that are new."""

from __future__ import annotations

import contextlib
import copy
import json
from typing import Any, Iterator

import numpy
from chainer.training import Trainer, extensions

from chainer_ext._chainer import layout
from chainer_ext._chainer.patches import patch_attribute
from chainer_ext._npz import background
from chainer_ext._npz.staging import Unchanging

# Chainer's own method encodes a shorter log in about a millisecond.
_LONG_ROWS = 200
_ENCODING = "utf-32-le"  # That of the dtype "<U".
_SCALARS = {bool, int, float, str, type(None)}


class LongLogs:
    """The texts of one trainer's long logs."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._texts: dict[str, _Text] = {}

    @contextlib.contextmanager
    def taken_out(self) -> Iterator[dict[str, numpy.ndarray]]:
        """Hide the long logs from ``serialize``, and give their texts by snapshot key."""
        members = {}
        with contextlib.ExitStack() as stack:
            for name, entry in layout.extension_entries(self._trainer).items():
                report, key = entry.extension, f"extensions/{name.strip('/')}/_log"
                if _serializes_as(report, extensions.PrintReport):
                    report, key = report._log_report, key + "_report/_log"
                if _serializes_as(report, extensions.LogReport) and len(report._log) > _LONG_ROWS:
                    members[key] = self._texts.setdefault(key, _Text()).of(report._log), report
            # Only now, as one report may be stored under two keys.
            for _, report in members.values():
                stack.enter_context(patch_attribute(report, "_log", []))
            yield {key: text for key, (text, _) in members.items()}


class _Text:
    """``json.dumps`` of a growing list."""

    def __init__(self) -> None:
        self._rows: list[Any] = []  # Copies, which show whether a script has edited an old row.
        self._buffer = Unchanging()
        self._size = 0

    def of(self, log: list[Any]) -> numpy.ndarray:
        """Return the text as an array, which is valid until the next call."""
        background.wait()  # The write in flight may be reading the buffer.
        if log[: len(self._rows)] != self._rows:
            self._rows, self._size = [], 0
        if new := log[len(self._rows) :]:
            text = json.dumps(new)
            if self._rows:  # Write over the closing bracket.
                self._write(self._size - 4, ", " + text[1:])
            else:
                self._write(0, text)
            self._rows += map(_copied, new)
        return numpy.ndarray((), f"<U{self._size // 4}", self._buffer)

    def _write(self, start: int, text: str) -> None:
        data = text.encode(_ENCODING)
        self._size = start + len(data)
        if self._size > len(self._buffer):
            larger = Unchanging(self._size + self._size // 8)
            memoryview(larger)[:start] = memoryview(self._buffer)[:start]
            self._buffer = larger
        memoryview(self._buffer)[start : self._size] = data


def _copied(row: Any) -> Any:
    is_flat = type(row) is dict and _SCALARS.issuperset(map(type, row.values()))
    return row.copy() if is_flat else copy.deepcopy(row)


def _serializes_as(extension: object, kind: Any) -> bool:
    return getattr(getattr(extension, "serialize", None), "__func__", None) is kind.serialize
