"""A cheap hash of the examples in a dataset, to tell whether a launch has the same ones.

It never asks the dataset for an example, which could be slow, draw numbers or differ each time. It
reads a sample of the arrays and lists inside the dataset that have one item for each example, and
of the permutations that its code names.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import types
from typing import Any, Iterator, Mapping

import numpy
import xxhash

from chainer_ext._npz.arrays import digest, is_array
from chainer_ext._state import pytorch, walk
from chainer_ext._store import tree

_SAMPLE = 64
_WHOLE_BYTES = 8 << 20  # An array up to this size is hashed whole.
_DEPTH = 8
# For changes in place, which each save looks for.
_WATCHED_BYTES, _WATCHED_ITEMS, _WATCHED_ROW_BYTES = 2 << 20, 1 << 16, 256 << 10
_GAP = b"None"
_READERS = "get_example", "__getitem__"


def columns(dataset: Any) -> dict[str, Any]:
    """Return, by path, the arrays and lists in a dataset that have an item for each example."""
    found: dict[str, Any] = {}
    with contextlib.suppress(Exception):  # No odd data may end a training.
        found.update(_columns("", dataset, set(), _DEPTH, set()))
    return found


def of_dataset(dataset: Any) -> dict[str, str]:
    """Return a hash of each column, which differs if most examples or their order do.

    A column that looks like an empty cache is left out: it has gaps, or all its items are equal.
    """
    hashes = {}
    for path, column in columns(dataset).items():
        with contextlib.suppress(Exception):
            step = max(1, len(column) // _SAMPLE)
            sample = [of_example(column[index]) for index in range(0, len(column), step)]
            if len(set(sample)) > 1 and _GAP not in sample:
                if tree.is_plain_array(column) and column.nbytes <= _WHOLE_BYTES:
                    sample.append(digest(column))
                hashes[path] = xxhash.xxh3_64_hexdigest(b"".join(sample))
    return hashes


def differ(saved: Mapping[str, str] | str | None, now: Mapping[str, str]) -> bool:
    """Say whether two results of `of_dataset` are of other examples. An old one is only text."""
    if not isinstance(saved, Mapping) or not saved or not now:
        return False
    if common := saved.keys() & now.keys():
        return any(saved[path] not in now.values() for path in common)
    return set(saved.values()).isdisjoint(now.values())


def of_array(array: Any) -> bytes:
    """Hash an array or a tensor. Of a large one, hash a grid of items and a few whole rows."""
    items = math.prod(array.shape)
    size, parts = items * array.dtype.itemsize, [array]
    if size > _WATCHED_BYTES:
        axes = sum(length > 1 for length in array.shape)
        step = math.ceil((items / _WATCHED_ITEMS) ** (1 / axes))
        parts = [array[(slice(None, None, step),) * array.ndim]]
        if size // len(array) <= _WATCHED_ROW_BYTES and array.ndim > 1:
            parts.append(array[:: size // _WATCHED_ROW_BYTES])
    return b"".join(digest(pytorch.to_array(it) if pytorch.is_tensor(it) else it) for it in parts)


def of_items(items: Any, is_whole: bool = False) -> bytes:
    """Hash what is inside a few items of a long list or dict, or inside all."""
    step = 1 if is_whole else len(items) // _SAMPLE + 1
    sample = (
        itertools.islice(items.values(), 0, None, step) if type(items) is dict else items[::step]
    )
    return xxhash.xxh3_64_digest(b";".join(map(of_example, sample)))


def _columns(
    path: str, obj: Any, sizes: set[int], depth: int, seen: set[int]
) -> Iterator[tuple[str, Any]]:
    kind = type(obj)
    if depth == 0 or isinstance(obj, (str, bytes, *walk.OPAQUE)):
        return
    if kind in (list, tuple) or (is_array(obj) and obj.ndim):
        is_tiny = len(obj) <= _SAMPLE and any(hasattr(item, "get_example") for item in obj)
        if (not sizes or len(obj) in sizes) and not is_tiny:
            yield path, obj
            return
    if (kind is dict or walk.is_a(obj, "pandas", "NDFrame")) and len(obj) in sizes:
        step = max(1, len(obj) // _SAMPLE)
        if kind is not dict:
            yield path, obj.iloc[::step].to_numpy().tolist()
            return
        if _has_positions_as_keys(obj):
            yield path, [obj.get(index) for index in range(0, len(obj), step)]
            return
    if id(obj) in seen:
        return
    seen.add(id(obj))
    if kind is types.FunctionType:
        for name, value in walk.children(obj).items():
            if _is_permutation(value, max(sizes, default=0)):
                yield f"{path}.{name}", value
        return
    if kind in (list, tuple, dict):
        children = walk.children(obj) if len(obj) <= _SAMPLE else {}
    elif hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not is_array(obj):
        sizes, children = {*sizes, _length(obj)}, walk.attributes(obj)
        children = {**{name: getattr(kind, name, None) for name in _READERS}, **children}
        if kind.__name__ == "SubDataset":  # Its order is restored, so it may differ.
            sizes = {_length(obj._dataset)}
            children = {"dataset": obj._dataset}
    else:
        return
    for name, child in children.items():
        yield from _columns(f"{path}.{name}", child, sizes, depth - 1, seen)


def _has_positions_as_keys(items: dict[Any, Any]) -> bool:
    return 0 in items and len(items) - 1 in items


def _is_permutation(value: Any, least: int) -> bool:
    """Say whether a value looks like the shuffled indices of a split."""
    is_sequence = type(value) is list or (type(value) is numpy.ndarray and value.ndim == 1)
    if not is_sequence or len(value) < max(least, 2):
        return False
    first = value[:_SAMPLE]
    return all(isinstance(n, (int, numpy.integer)) for n in first) and len(set(first)) == len(first)


def _length(obj: Any) -> int:
    try:
        return len(obj)
    except Exception:  # It may be a file that is not open yet.
        return -1


def of_example(value: Any, depth: int = 3) -> bytes:
    """Return a few bytes that tell one example from another."""
    if isinstance(value, (str, os.PathLike)):
        # The same files may be mounted or copied elsewhere in each launch.
        text = os.fspath(value)
        return ascii(os.path.basename(text) if os.path.isabs(text) else text).encode()
    if isinstance(value, (bool, int, float, bytes, type(None))):
        return ascii(value).encode()
    if (is_array(value) or isinstance(value, numpy.generic)) and not value.dtype.hasobject:
        return digest(value if is_array(value) else numpy.asarray(value))
    if depth and isinstance(value, (list, tuple, dict)):
        items = list(value.values()) if isinstance(value, dict) else value
        return b",".join(of_example(item, depth - 1) for item in items[:_SAMPLE])
    return b"?"
