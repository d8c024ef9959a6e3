"""Finds what the script has made from a random split of Chainer's, such as ``test[:]`` or a mean.

A resume gives the split its old order back. A copy would keep the new one, and so overlap the
training data. The other folds of a cross-validation have copies of the order itself.
"""

from __future__ import annotations

import collections
import gc
import itertools
import math
import sys
import traceback
from typing import Any, Iterator

import numpy

from chainer_ext._state import fingerprint, helpers, walk
from chainer_ext._state.first_values import FirstValues, short_hash
from chainer_ext._state.holders import Holder, Kind

_FEWEST, _MOST = 8, 256  # Examples to compare.


def find_copy(split: Any) -> str | None:
    """Return the script's name for a list or an array with a part of the split's examples."""
    columns, order = list(fingerprint.columns(split._dataset).values()), split._order
    columns = [column for column in columns if len(column) == len(order)]
    # A `for` loop may be all that holds the folds.
    for other in (obj for obj in gc.get_objects() if type(obj) is type(split)):
        if other._dataset is split._dataset and _is_rotation(other._order, order):
            return "next fold"
    for path, held in walk.find(_variables(), "", _is_long, {id(order): order}):
        starts = {0, split._start, split._finish, len(order) - len(held)}
        for start in starts if len(held) < len(order) else ():
            if _has_examples(held, columns, order[start : start + min(len(held), _MOST)]):
                return path[1:]
    return None


def computed_values(first: FirstValues) -> dict[str, int]:
    """Return, by path, a hash of each array and number in the loop that may be computed."""
    # A variable's array is a leftover of a forward pass.
    arrays = {at: it.digest for at, it in first.frozen.items() if not at.endswith(".array")}
    numbers = {
        holder.path_of(name): value
        for holder in first.baseline.holders.values()
        if holder.kind in (Kind.FUNCTION, Kind.INSTANCE, Kind.MAPPING, Kind.SERIALIZABLE)
        if not holder.is_bulk and walk.package_of(type(holder.obj)) != "argparse"
        for name, value in _held_by(holder).items()
        if _looks_computed(value, holder.path)
    }
    tables = {
        path: table for path, holder in first.baseline.holders.items() if (table := _table(holder))
    }
    return {path: short_hash(it) for path, it in {**arrays, **numbers, **tables}.items()}


def _table(holder: Holder) -> Any:
    """Return the contents of a pandas object or of counts, or the first words of a vocabulary."""
    if walk.is_a(holder.obj, "pandas", "NDFrame"):
        return helpers.digests_of(holder.obj)
    if holder.kind is not Kind.MAPPING:
        return None
    pairs = list(itertools.islice(holder.items.items(), _MOST))
    is_plain = all(type(key) in walk.ATOMS and type(it) is int for key, it in pairs)
    is_numbering = (
        is_plain and len(pairs) >= _FEWEST and pairs[-1][1] - pairs[0][1] == len(pairs) - 1
    )
    return pairs if is_numbering or (is_plain and type(holder.obj) is collections.Counter) else None


def _held_by(holder: Holder) -> dict[Any, Any]:
    if holder.kind is Kind.FUNCTION:
        return walk.children(holder.obj)
    return {**(holder.items or {}), **holder.attributes}


def _looks_computed(value: Any, path: str) -> bool:
    """A typed number is round. An extension's integer may be the id of the job, or a port."""
    if not helpers.is_number(value) or helpers.is_a_time(value) or not abs(value) < math.inf:
        return False
    if isinstance(value, (float, numpy.floating)):
        return not math.isclose(float(f"{value:.4g}"), value, rel_tol=1e-7)
    is_round = value < 100 or value % 10 == 0 or value & (value - 1) == 0
    return not (is_round or path.startswith(("extension:", "trigger:", "hook:", "loop")))


def _variables() -> dict[str, Any]:
    variables: dict[str, Any] = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if walk.is_own(frame.f_globals.get("__name__")):
            variables = {**frame.f_globals, **frame.f_locals, **variables}
    return {name: it for name, it in variables.items() if not name.startswith("__")}


def _is_rotation(other: Any, order: Any) -> bool:
    if other is None or other[0] == order[0] or len(order) < _FEWEST:
        return False
    return numpy.array_equal(numpy.roll(order, -numpy.argmax(numpy.equal(order, other[0]))), other)


def _is_long(obj: Any) -> bool:
    is_sequence = type(obj) in (list, tuple) or (type(obj) is numpy.ndarray and obj.ndim > 0)
    return is_sequence and len(obj) >= _FEWEST


def _has_examples(held: Any, columns: list[Any], indices: Any) -> bool:
    """One field is enough, as the script may have scaled the inputs and kept the labels."""
    matches = []
    for item, index in zip(held, indices):
        fields = {field for column in columns for field in _fields(column[index])}
        matches.append(frozenset(fields.intersection(_fields(item))))
        if not matches[-1]:
            return False
    return len(matches) >= _FEWEST and len(set(matches)) > 1


def _fields(example: Any) -> Iterator[bytes]:
    example = tuple(example.values()) if isinstance(example, dict) else example
    for field in example if isinstance(example, tuple) else [example]:
        is_number = isinstance(field, (numpy.generic, numpy.ndarray)) and field.ndim == 0
        yield fingerprint.of_example(field.item() if is_number else field)
