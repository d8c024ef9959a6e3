"""Compares the state in two npz files bit for bit, leaving out what only tells their history."""

from __future__ import annotations

import contextlib
import json
import re
import reprlib
from typing import Any, Iterator

import numpy

from chainer_ext._npz.reader import Archive
from chainer_ext._store import tree
from chainer_ext._store.record import PREFIX, RECORD_KEY, read_record

_RANK = re.compile(re.escape(PREFIX) + r"rank\d+/")
# The trainer's, LogReport's, TimeTrigger's and the Manager's.
_TIME = re.compile(r"(^|/)(_snapshot_elapsed_time|elapsed_time|next_time|training_time)$")
# Where the commands' journal and Persist's history stand, each in a folder of that one run.
_BOOKKEEPING = re.compile(
    r"/commands(/steering)?/(run|answers)$|extensions/[^/]+/state/(folder|history)$"
)
_PYTHONS_GENERATOR = "/global/python/1"
_OUTLINES = (PREFIX + "state", PREFIX + "params")
_BLOCK_ITEMS = 1 << 20
_ABSENT = object()


def differences(first: str, second: str) -> Iterator[tuple[str, str]]:
    """Give each key that differs, and how.

    Raises:
        SnapshotError: If a file is damaged or too new.
    """
    with Archive(first) as a, Archive(second) as b:
        a.verify()
        b.verify()
        records = read_record(a.container), read_record(b.container)
        if all(records):
            for field in ("kind", "iteration", "world_size"):
                yield from _values(field, *(getattr(record, field) for record in records))
        keys = {*a.members, *b.members} - {RECORD_KEY}
        for key in sorted(keys, key=lambda key: (key.startswith(PREFIX), key)):
            if not _TIME.search(key):
                # An outline names its arrays by the keys that they have in the file.
                yield from (
                    one for one in _members(key, a, b) if one[0] == key or one[0] not in keys
                )


def _members(key: str, a: Archive, b: Archive) -> Iterator[tuple[str, str]]:
    # A rank stores only what differs from rank 0's.
    shared = _RANK.sub("", key, count=1)
    in_a, in_b = (key if key in archive.members else shared for archive in (a, b))
    if in_a not in a.members or in_b not in b.members:
        yield key, f"only in {'A' if in_a in a.members else 'B'}"
        return
    one, other = a.members[in_a], b.members[in_b]
    if one.dtype.hasobject or other.dtype.hasobject:
        if one.is_none != other.is_none:
            yield key, f"None in {'A' if one.is_none else 'B'} only"
        elif not one.is_none and a.container.read_bytes(in_a) != b.container.read_bytes(in_b):
            yield key, "the pickles differ"
        return
    x, y = a.read(in_a), b.read(in_b)
    if key.endswith(_PYTHONS_GENERATOR) and _is_unused(x) and _is_unused(y):
        return
    documents = _document(shared, x), _document(shared, y)
    if None not in documents:
        yield from _values(key, *documents)
    elif shared == PREFIX + "pickle":
        if not numpy.array_equal(x, y):
            yield key, "the pickles differ"
    elif how := _arrays(x, y):
        yield key, how


def _is_unused(words: numpy.ndarray) -> bool:
    """Whether ``random`` is as its seeding left it, which differs in each process.

    Seeding sets the first word to this, and drawing numbers replaces it.
    """
    return words.ndim == 1 and words[:1].tolist() == [1 << 31]


def _document(key: str, array: numpy.ndarray) -> Any:
    """Return the lists and dicts in a member that holds JSON, else ``None``."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        if key in _OUTLINES:
            outline = tree.from_member(array)
            return _readable(outline["value"] if key.endswith("params") else outline)
        if key == PREFIX + "absent":
            return dict.fromkeys(tree.from_member(array))
        if key.endswith("/state") and array.dtype == numpy.uint8:
            return _parsed(array.tobytes().decode())
        if array.dtype.kind == "U" and array.shape == ():
            return _parsed(array.item())
    return None


def _parsed(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads(text) if text.startswith(("[", "{")) else None
    return None


def _readable(outline: Any) -> Any:
    if isinstance(outline, str):
        return _parsed(outline) or outline
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "dict":
        return {str(_readable(name)): _readable(item) for name, item in content}
    if kind in ("list", "tuple"):
        return [_readable(item) for item in content]
    if kind in ("int", "float", "complex"):
        return tree.unpack(outline, numpy.asarray)
    # What an array or a state holds is compared under its own keys.
    return _readable(content) if isinstance(content, dict) else f"<{kind}>"


def _values(key: str, x: Any, y: Any) -> Iterator[tuple[str, str]]:
    if _TIME.search(key) or _BOOKKEEPING.search(key):
        return
    if x is _ABSENT or y is _ABSENT:
        yield key, f"only in {'B' if x is _ABSENT else 'A'}"
    elif isinstance(x, dict) and isinstance(y, dict):
        for name in {**x, **y}:
            yield from _values(f"{key}/{name}", x.get(name, _ABSENT), y.get(name, _ABSENT))
    elif isinstance(x, list) and isinstance(y, list):
        if len(x) != len(y):
            yield key, f"{len(x)} items against {len(y)}"
        # In a log, every row after the first that differs would too.
        for index, pair in enumerate(zip(x, y)):
            if found := list(_values(f"{key}/{index}", *pair)):
                yield from found
                break
    elif repr(x) != repr(y):  # Unlike ==, this knows NaN and tells 0.0 from -0.0.
        yield key, f"{reprlib.repr(x)} against {reprlib.repr(y)}"


def _arrays(x: numpy.ndarray, y: numpy.ndarray) -> str | None:
    if x.shape != y.shape:
        return f"shape {x.shape} against {y.shape}"
    if x.dtype.kind == y.dtype.kind and x.dtype.kind in "SU":
        x, y = (array.astype(numpy.promote_types(x.dtype, y.dtype)) for array in (x, y))
    if x.dtype != y.dtype:
        return f"dtype {x.dtype} against {y.dtype}"
    if not x.nbytes:
        return None
    count, largest = 0, numpy.longdouble(0)
    bits = numpy.dtype(f"u{x.itemsize}" if x.itemsize in (1, 2, 4, 8) else f"V{x.itemsize}")
    flat_x, flat_y = x.ravel(), y.ravel()
    for start in range(0, x.size, _BLOCK_ITEMS):
        one, other = flat_x[start : start + _BLOCK_ITEMS], flat_y[start : start + _BLOCK_ITEMS]
        unequal = one.view(bits) != other.view(bits)
        count += int(unequal.sum())
        if x.dtype.kind in "iufc":
            wide = numpy.promote_types(x.dtype, "f8" if x.dtype.kind in "fc" else "g")
            with numpy.errstate(all="ignore"):
                gaps = abs(one[unequal].astype(wide) - other[unequal])
                largest = numpy.maximum(largest, gaps.max(initial=0))
    if not count:
        return None
    if x.shape == ():
        return f"{_scalar(x)} against {_scalar(y)}"
    by = f", by at most {float(largest):.3g}" if x.dtype.kind in "iufc" else ""
    return f"{count} of {x.size} values differ{', some by NaN' if numpy.isnan(largest) else by}"


def _scalar(array: numpy.ndarray) -> str:
    return reprlib.repr(array.item()) if array.dtype.kind in "SU" else str(array[()])
