"""Stores a long list by columns, so that a million small transitions take no Python code each.

A column holds values of one type. Numbers become one array, small arrays are stacked, and tuples,
lists, dicts and records are split into further columns. Anything else is outlined one by one.
"""

from __future__ import annotations

import collections
import itertools
import operator
from typing import Any, Callable, Iterable, Sequence

import numpy

from chainer_ext._state import walk
from chainer_ext._store import tree

SHORTEST = 200
SMALL_BYTES = 1 << 16  # A larger array is a member of its own.

_WIDEST = 32  # The most fields that a row is split into.
_DEEPEST = 8
_AT_ONCE = 1 << 14  # Values. NumPy's temporary memory for all would be several times theirs.
_NUMBERS = {bool: "?", int: "<i8", float: "<f8"}


class ColumnEncoder(tree.Encoder):
    """An encoder that stores long lists and dicts by columns."""

    def __init__(self, arrays: tree.Arrays) -> None:
        super().__init__(arrays)
        # The ids of the mutable values in each column, sorted, and their numbers.
        self._tables: list[tuple[numpy.ndarray, numpy.ndarray]] = []

    def class_name(self, kind: type) -> Any:
        """Return what a decoder finds a named tuple or a record by, or ``None`` if it cannot."""
        raise NotImplementedError

    def has_references(self, values: Iterable[object]) -> bool:
        """Say whether any of the values must be stored as a reference to something else."""
        raise NotImplementedError

    def number_of(self, value: object) -> int | None:
        for ids, numbers in self._tables:
            at = ids.searchsorted(id(value))
            if at < len(ids) and ids[at] == id(value):
                return int(numbers[at])
        return super().number_of(value)

    def encode_all(self, values: list[Any], key: str) -> Any:
        if len(values) < SHORTEST:
            return super().encode_all(values, key)
        return {"column": self._column(values, key, 0)}

    def encode_pairs(self, mapping: Any, key: str) -> Any:
        if len(mapping) < SHORTEST:
            return super().encode_pairs(mapping, key)
        return {"columns": [self._column(list(it), key, 0) for it in (mapping, mapping.values())]}

    def _column(self, values: list[Any], key: str, depth: int) -> list[Any]:
        kinds = list(dict.fromkeys(map(type, values)))
        if len(kinds) > 1 and len(kinds) <= _WIDEST:
            codes = numpy.fromiter(map(kinds.index, map(type, values)), "u1")
            parts = [self._column(walk.of_type(values, kind), key, depth) for kind in kinds]
            return ["mixed", self.add(codes, key), parts]
        column = None
        if len(kinds) == 1 and depth < _DEEPEST:
            column = self._of_one_type(values, kinds[0], key, depth + 1)
        return column or ["each", super().encode_all(values, key)]

    def _of_one_type(self, values: list[Any], kind: Any, key: str, depth: int) -> list[Any] | None:
        if kind in (str, type(None)):
            return ["each", values]
        if kind in _NUMBERS:
            try:
                return ["numbers", self.add(numpy.fromiter(values, _NUMBERS[kind]), key)]
            except OverflowError:
                return None
        if issubclass(kind, (numpy.bool_, numpy.number)) and kind is not numpy.timedelta64:
            return ["scalars", self.add(numpy.array(values, kind), key)]
        name = None if kind in (tuple, list, dict, numpy.ndarray) else self.class_name(kind)
        if kind is tuple or (name and issubclass(kind, tuple)):
            return ["tuples", name, self._rows(values, key, depth)]
        is_known = kind in (list, dict) or (name and walk.is_record(kind))
        if not (is_known or (kind is numpy.ndarray and self._can_stack(values))):
            return None
        if self.has_references(values):
            return None
        new, numbers = self._number(values)
        content: Any
        if kind is numpy.ndarray:
            content = self.add(_stack(new, values[0]), key)
        elif kind is list:
            content = self._rows(new, key, depth)
        else:
            content = self._dicts(new if kind is dict else list(map(vars, new)), key, depth)
        shared = None if numbers is None else self.add(numbers, key)
        return ["objects", name or kind.__name__, len(new), content, shared]

    def _can_stack(self, arrays: list[Any]) -> bool:
        first = arrays[0]
        if first.nbytes > SMALL_BYTES or first.dtype.hasobject or not first.flags.c_contiguous:
            return False
        layout = operator.attrgetter("dtype", "shape", "strides")
        is_uniform = all(map(layout(first).__eq__, map(layout, arrays)))
        return is_uniform and not self.has_references(map(operator.attrgetter("base"), arrays))

    def _rows(self, rows: Sequence[Any], key: str, depth: int) -> dict[str, Any]:
        widths = set(map(len, rows))
        if len(widths) == 1 and 0 < (width := widths.pop()) <= _WIDEST:
            return {"fields": self._fields(rows, range(width), key, depth)}
        items = self._column(list(itertools.chain.from_iterable(rows)), key, depth)
        return {"lengths": self.add(numpy.fromiter(map(len, rows), "<i8"), key), "items": items}

    def _dicts(self, dicts: list[Any], key: str, depth: int) -> dict[str, Any]:
        names = tuple(dicts[0]) if dicts else ()
        is_table = 0 < len(names) <= _WIDEST and set(map(type, names)) == {str}
        if is_table and all(map(names.__eq__, map(tuple, dicts))):
            return {"names": names, "fields": self._fields(dicts, names, key, depth)}
        return {
            "keys": self._rows(list(map(list, dicts)), key, depth),
            "values": self._rows([list(it.values()) for it in dicts], key, depth),
        }

    def _fields(self, rows: Sequence[Any], names: Any, key: str, depth: int) -> list[Any]:
        return [self._column(list(map(operator.itemgetter(n), rows)), key, depth) for n in names]

    def _number(self, values: list[Any]) -> tuple[list[Any], numpy.ndarray | None]:
        """Return the values that are new, and each value's number unless all are new."""
        ids = numpy.fromiter(map(id, values), "<i8", len(values))
        singles = numpy.fromiter(self.numbers, "<i8"), numpy.fromiter(self.numbers.values(), "<i8")
        order = singles[0].argsort()
        numbers = _look_up(ids, [(singles[0][order], singles[1][order]), *self._tables])
        unknown = numbers < 0
        new_ids, first = numpy.unique(ids[unknown], return_index=True)
        first = numpy.flatnonzero(unknown)[first]
        is_new = numpy.zeros(len(values), bool)
        is_new[first] = True
        numbers[is_new] = numpy.arange(self.count, self.count + len(new_ids))
        self.count += len(new_ids)
        if len(new_ids):
            self._tables.append((new_ids, numbers[first].astype("<u4")))
        if len(new_ids) == len(values):
            self._alive.append(values)
            return values, None
        numbers[unknown] = _look_up(ids[unknown], self._tables[-1:])
        self._alive.append(new := list(itertools.compress(values, is_new.tobytes())))
        return new, numbers


class ColumnDecoder(tree.Decoder):
    """Decodes what a `ColumnEncoder` wrote."""

    def find_class(self, name: Any) -> Any:
        """Return the class that `ColumnEncoder.class_name` named."""
        raise NotImplementedError

    def decode_all(self, content: Any) -> list[Any]:
        if isinstance(content, dict):
            return self._column(*content["column"])
        return super().decode_all(content)

    def decode_pairs(self, content: Any) -> Iterable[Any]:
        if isinstance(content, dict):
            return zip(*(self._column(*column) for column in content["columns"]))
        return super().decode_pairs(content)

    def _column(self, form: str, *content: Any) -> list[Any]:
        if form == "each":
            return super().decode_all(content[0])
        if form == "numbers":
            return list(self.member(content[0]).tolist())
        if form == "scalars":
            return list(self.member(content[0]))
        if form == "mixed":
            parts = [iter(self._column(*part)) for part in content[1]]
            return list(map(next, map(parts.__getitem__, self.member(content[0]).tolist())))
        if form == "tuples":
            kind = self.find_class(content[0]) if content[0] else tuple
            return list(map(tuple.__new__, itertools.repeat(kind), self._rows(content[1])))
        return self._mutables(*content)

    def _mutables(self, name: Any, count: int, content: Any, shared: Any) -> list[Any]:
        if name == "ndarray":
            stacked = self.member(content)
            rows = stacked if stacked.ndim > 1 else (stacked[n, ...] for n in range(count))
            new = list(map(numpy.ndarray.copy, rows))
            self.seen.extend(new)
        else:
            kind: Any = (
                {"list": list, "dict": dict}[name] if type(name) is str else self.find_class(name)
            )
            new = list(map(kind.__new__, itertools.repeat(kind, count)))
            self.seen.extend(new)  # Before their items, which may refer to them.
            if kind is list:
                _for_each(list.extend, new, self._rows(content))
            else:
                _for_each(
                    dict.update, new if kind is dict else map(vars, new), self._dicts(content)
                )
        if shared is None:
            return new
        return list(map(self.seen.__getitem__, self.member(shared).tolist()))

    def _rows(self, content: dict[str, Any]) -> Iterable[Any]:
        if "fields" in content:
            return zip(*(self._column(*field) for field in content["fields"]))
        items = iter(self._column(*content["items"]))
        return [tuple(itertools.islice(items, n)) for n in self.member(content["lengths"]).tolist()]

    def _dicts(self, content: dict[str, Any]) -> Iterable[Any]:
        if "names" in content:
            return map(zip, itertools.repeat(content["names"]), self._rows(content))
        return map(zip, self._rows(content["keys"]), self._rows(content["values"]))


def _for_each(function: Callable[..., object], *arguments: Iterable[Any]) -> None:
    collections.deque(map(function, *arguments), maxlen=0)


def _stack(arrays: list[Any], like: numpy.ndarray) -> numpy.ndarray:
    stacked = numpy.empty((len(arrays), *like.shape), like.dtype)
    for start in range(0, len(arrays), _AT_ONCE):
        stacked[start : start + _AT_ONCE] = numpy.array(
            arrays[start : start + _AT_ONCE], like.dtype
        )
    return stacked


def _look_up(ids: numpy.ndarray, tables: list[Any]) -> numpy.ndarray:
    """Return the number of each id, or -1. A table has sorted ids, and their numbers."""
    numbers = numpy.full(len(ids), -1)
    for known, theirs in tables:
        for start in range(0, len(ids) if len(known) else 0, _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            at = known.searchsorted(ids[part]).clip(max=len(known) - 1)
            numpy.copyto(numbers[part], theirs[at], where=known[at] == ids[part])
    return numbers
