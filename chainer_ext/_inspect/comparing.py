"""Compares the state in two npz files bit for bit, apart from times and bookkeeping."""

from __future__ import annotations

import contextlib
import json
import re
import reprlib
from typing import Any, Iterator

import numpy

from chainer_ext._inspect import member_diff
from chainer_ext._npz.reader import Archive
from chainer_ext._store import tree
from chainer_ext._store.formats import parsing
from chainer_ext._store.record import OTHER_RANK, PREFIX, RECORD_KEY, read_record

# The trainer's, LogReport's, TimeTrigger's and the Manager's.
_TIME = re.compile(r"(^|/)(_snapshot_elapsed_time|elapsed_time|next_time|training_time)$")
# Where the commands' journal and Persist's history stand, each in a folder of that one run.
_BOOKKEEPING = re.compile(
    r"/commands(/steering)?/(run|answers|(applied|pending)/\d+/0)$"
    r"|extensions/[^/]+/state/(folder|history)$"
)
_PYTHONS_GENERATOR = "/global/python/1"
_OUTLINES = (PREFIX + "state", PREFIX + "params")
_ABSENT_KEYS = PREFIX + "absent"
# JSON beyond either limit is compared as bytes, since parsing takes many times its size.
_MAX_CHARACTERS = 16 << 20
_MAX_MARKS = 1_000_000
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
    shared = OTHER_RANK.sub("", key, count=1)
    in_a, in_b = (key if key in archive.members else shared for archive in (a, b))
    if in_a not in a.members or in_b not in b.members:
        yield key, f"only in {'A' if in_a in a.members else 'B'}"
        return
    x, y = member_diff.OpenMember(a, in_a), member_diff.OpenMember(b, in_b)
    one, other = x.member, y.member
    if one.is_none or other.is_none:
        if one.is_none != other.is_none:
            yield key, f"None in {'A' if one.is_none else 'B'} only"
    elif one == other and member_diff.have_same_bytes(x, y):
        return
    elif one.dtype.hasobject or other.dtype.hasobject or shared == PREFIX + "pickle":
        yield key, "the pickles differ"
    elif key.endswith(_PYTHONS_GENERATOR) and _is_unused(x) and _is_unused(y):
        return
    elif None not in (documents := (_document(shared, x), _document(shared, y))):
        with parsing(f"{a.name} or {b.name}", shared):
            yield from _values(key, *documents)
    elif how := member_diff.difference(x, y):
        yield key, how


def _is_unused(words: member_diff.OpenMember) -> bool:
    """Whether ``random`` is as its seeding left it, which differs in each process.

    Seeding sets the first word to this, and drawing numbers replaces it.
    """
    is_small = len(words.member.shape) == 1 and words.member.nbytes < 1 << 16
    return is_small and words.archive.read(words.key)[:1].tolist() == [1 << 31]


def _document(key: str, stored: member_diff.OpenMember) -> Any:
    """Return the lists and dicts in a member that holds JSON, else ``None``."""
    text = _json_text(key, stored)
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
        document = _parsed(text)
        if key in _OUTLINES:
            return _readable(document["value"] if key.endswith("params") else document)
        return dict.fromkeys(document) if key == _ABSENT_KEYS else document
    return None


def _json_text(key: str, stored: member_diff.OpenMember) -> str:
    """Return the text of a member that may hold JSON and is small enough to parse."""
    member = stored.member
    is_text = member.dtype.kind == "U" and member.shape == ()
    named = key in (*_OUTLINES, _ABSENT_KEYS) or key.endswith("/state")
    is_bytes = named and member.dtype == numpy.uint8
    if not (is_text or is_bytes) or member.nbytes > _MAX_CHARACTERS * (4 if is_text else 1):
        return ""
    stream, length = stored.archive.stream(stored.key)
    wide = "utf-32-be" if member.dtype.str.startswith(">") else "utf-32-le"
    return stream.read(length).decode(wide if is_text else "utf-8", "replace").rstrip("\0")


def _parsed(text: str) -> Any:
    if text.startswith(("[", "{")) and sum(map(text.count, ",[{")) <= _MAX_MARKS:
        with contextlib.suppress(ValueError):
            return json.loads(text)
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
