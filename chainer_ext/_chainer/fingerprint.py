"""A cheap hash of the examples in a dataset, to tell whether a launch has the same ones.

It never asks the dataset for an example, which could be slow, draw numbers or differ each time. It
reads a sample of the arrays and lists inside the dataset that have one item for each example.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any, Iterator

import numpy
import xxhash

from chainer_ext._npz.arrays import digest, is_array
from chainer_ext._state import search

_SAMPLE = 64
_WHOLE_BYTES = 8 << 20  # An array up to this size is hashed whole.
_DEPTH = 8


def of_dataset(dataset: Any) -> str:
    """Return a hash that differs if most examples differ, or if their order does."""
    hashed = xxhash.xxh3_64()
    # The hash serves only a warning, so no odd data may end a training.
    with contextlib.suppress(Exception):
        for column in _columns(dataset, set(), _DEPTH, set()):
            if is_array(column) and not column.dtype.hasobject and column.nbytes <= _WHOLE_BYTES:
                hashed.update(digest(column))
            else:
                for index in range(0, len(column), max(1, len(column) // _SAMPLE)):
                    hashed.update(_example(column[index], 3))
    return hashed.hexdigest()


def _columns(obj: Any, sizes: set[int], depth: int, seen: set[int]) -> Iterator[Any]:
    kind = type(obj)
    if depth == 0 or isinstance(obj, (str, bytes, *search.OPAQUE)):
        return
    if kind in (list, tuple) or (is_array(obj) and obj.ndim):
        is_tiny = len(obj) <= _SAMPLE and any(hasattr(item, "get_example") for item in obj)
        if (not sizes or len(obj) in sizes) and not is_tiny:
            yield obj
            return
    if id(obj) in seen:
        return
    seen.add(id(obj))
    if kind in (list, tuple, dict):
        children = search.children(obj) if len(obj) <= _SAMPLE else {}
    elif hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not is_array(obj):
        sizes, children = {*sizes, _length(obj)}, search.attributes(obj)
        if kind.__name__ == "SubDataset":  # Its order is restored, so it may differ.
            sizes = {_length(obj._dataset)}
            children = {"dataset": obj._dataset}
    else:
        return
    for name, child in children.items():
        if "cache" not in str(name).lower():  # It may be empty in one launch and full in the next.
            yield from _columns(child, sizes, depth - 1, seen)


def _length(obj: Any) -> int:
    try:
        return len(obj)
    except Exception:  # It may be a file that is not open yet.
        return -1


def _example(value: Any, depth: int) -> bytes:
    if isinstance(value, (str, os.PathLike)):
        # The same files may be mounted or copied elsewhere in each launch.
        text = os.fspath(value)
        return ascii(os.path.basename(text) if os.path.isabs(text) else text).encode()
    if isinstance(value, (bool, int, float, bytes)):
        return ascii(value).encode()
    if (is_array(value) or isinstance(value, numpy.generic)) and not value.dtype.hasobject:
        return digest(value if is_array(value) else numpy.asarray(value))
    if depth and isinstance(value, (list, tuple, dict)):
        items = list(value.values()) if isinstance(value, dict) else value
        return b",".join(_example(item, depth - 1) for item in items[:_SAMPLE])
    return b"?"
