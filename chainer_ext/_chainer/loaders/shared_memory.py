"""Carries the arrays of examples from a worker to the training, faster than a pipe would."""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
from multiprocessing.connection import Connection
from typing import Any, Callable, Iterable, NamedTuple

import numpy

from chainer_ext._fs import inodes

_ALIGNMENT = 64


class _Place(NamedTuple):
    """Stands in for an array that is in the shared memory."""

    offset: int
    shape: tuple[int, ...]
    dtype: numpy.dtype


class SharedMemory:
    """A file with no name that two processes map. It grows as the writer needs."""

    def __init__(self) -> None:
        # As a Connection, a file descriptor can be passed to a spawned process.
        self._file = Connection(_new_file())
        self._map: Any = b""
        self._used = 0

    def write(self, examples: Iterable[Any]) -> list[Any]:
        """Store the examples' arrays over the last ones. Returns what `read` needs."""
        self._used = 0
        return [_replaced(example, numpy.ndarray, self._store) for example in examples]

    def read(self, written: list[Any]) -> list[Any]:
        """Return the examples, each with copies of its arrays."""
        if os.fstat(self._file.fileno()).st_size > len(self._map):
            self._map = mmap.mmap(self._file.fileno(), 0)
        return [_replaced(one, _Place, lambda at: self._view(at).copy()) for one in written]

    def _store(self, array: numpy.ndarray) -> Any:
        if array.dtype.hasobject or not array.nbytes:
            return array.copy()
        place = _Place(self._used, array.shape, array.dtype)
        self._used += array.nbytes + -array.nbytes % _ALIGNMENT
        if self._used > len(self._map):
            os.ftruncate(self._file.fileno(), 2 * self._used)  # Unused pages cost nothing.
            self._map = mmap.mmap(self._file.fileno(), 0)
        self._view(place)[...] = array
        return place

    def _view(self, place: _Place) -> numpy.ndarray:
        return numpy.ndarray(place.shape, place.dtype, self._map, place.offset)


def _new_file() -> int:
    with contextlib.suppress(OSError):
        return inodes.memory_file("chainer_ext examples")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _replaced(value: Any, wanted: type, replace: Callable[[Any], Any], depth: int = 3) -> Any:
    """Return ``value`` with each object of one type replaced, also in tuples, lists and dicts."""
    kind = type(value)
    if kind is wanted:
        return replace(value)
    if depth and kind in (tuple, list):
        return kind([_replaced(item, wanted, replace, depth - 1) for item in value])
    if depth and kind is dict:
        return {key: _replaced(item, wanted, replace, depth - 1) for key, item in value.items()}
    return value
