"""Compares the state in two npz files bit for bit, apart from times and bookkeeping."""

from __future__ import annotations

import contextlib
import json
import re
import reprlib
from typing import Any, Iterator

import numpy

from chainer_ext._inspect import member_diff, ranks, summaries
from chainer_ext._mpi import shards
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
    # Hashes of the script's command line and numbers, which only serve a resume's notices.
    r"|^_chainer_ext/state/(arguments|tracked/values/settings)$"
)
# A list that is made from a set of names, so that its order depends on the hash seed.
_UNORDERED = re.compile(r"/held/.*/shared$")
_PYTHONS_GENERATOR = "/global/python/1"
_OUTLINES = (PREFIX + "state", PREFIX + "params")
TRAINERS_MODELS = "updater/model:"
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
        for rank in sorted({*ranks.ranks_in(a), *ranks.ranks_in(b)}):
            start = shards.prefix(rank) if rank else ""
            for key, how in _rank_differences(_Rank(a, rank), _Rank(b, rank)):
                yield start + key, how


def have_trainers_models(first: str, second: str) -> bool:
    """Say whether both files hold the models of a trainer, and for the same ranks."""
    with Archive(first) as a, Archive(second) as b:
        return ranks.ranks_in(a) == ranks.ranks_in(b) and all(
            any(key.startswith(TRAINERS_MODELS) for key in file.members) for file in (a, b)
        )


class _Rank:
    """One rank's members of a file, under keys that do not depend on the hash seed."""

    def __init__(self, archive: Archive, rank: int) -> None:
        stored = {
            key: member_diff.OpenMember(archive, at)
            for key, at in ranks.keys_of(archive, rank).items()
            if key != RECORD_KEY
        }
        self._rank = rank
        self._summaries = summaries.SummaryNames()
        for key, member in stored.items():
            if key in _OUTLINES or key.endswith(summaries.NAMES):
                with parsing(archive.name, key):
                    self._summaries.collect(key, _document(key, member))
        self.members = {self._summaries.rename_key(key): one for key, one in stored.items()}

    def document(self, key: str) -> Any:
        with parsing(self.members[key].archive.name, key):
            return self._summaries.rename_document(key, _document(key, self.members[key]))

    def is_rank_zeros(self, key: str) -> bool:
        """Say whether this is another rank, which has stored nothing of its own for the key."""
        member = self.members.get(key)
        return self._rank > 0 and member is not None and not OTHER_RANK.match(member.key)


def _rank_differences(a: _Rank, b: _Rank) -> Iterator[tuple[str, str]]:
    keys = {*a.members, *b.members}
    for key in sorted(keys, key=lambda key: (key.startswith(PREFIX), key)):
        is_time = _TIME.search(key) and not key.startswith(TRAINERS_MODELS)
        if not (is_time or (a.is_rank_zeros(key) and b.is_rank_zeros(key))):
            # An outline names its arrays by the keys that they have in the file.
            yield from (one for one in _members(key, a, b) if one[0] == key or one[0] not in keys)


def _members(key: str, a: _Rank, b: _Rank) -> Iterator[tuple[str, str]]:
    if key not in a.members or key not in b.members:
        yield key, f"only in {'A' if key in a.members else 'B'}"
        return
    x, y = a.members[key], b.members[key]
    one, other = x.member, y.member
    if one.is_none or other.is_none:
        if one.is_none != other.is_none:
            yield key, f"None in {'A' if one.is_none else 'B'} only"
    elif one == other and member_diff.have_same_bytes(x, y):
        return
    elif one.dtype.hasobject or other.dtype.hasobject or key == PREFIX + "pickle":
        yield key, "the pickles differ"
    elif key.endswith(_PYTHONS_GENERATOR) and _is_unused(x) and _is_unused(y):
        return
    elif None not in (documents := (a.document(key), b.document(key))):
        with parsing(f"{x.archive.name} or {y.archive.name}", key):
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
        return document
    return None


def _json_text(key: str, stored: member_diff.OpenMember) -> str:
    """Return the text of a member that may hold JSON and is small enough to parse."""
    member = stored.member
    is_text = member.dtype.kind == "U" and member.shape == ()
    named = key in _OUTLINES or key.endswith("/state")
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
        if _UNORDERED.search(key):
            x, y = sorted(x, key=repr), sorted(y, key=repr)
        if len(x) != len(y):
            yield key, f"{len(x)} items against {len(y)}"
        # In a log, every row after the first that differs would too.
        for index, pair in enumerate(zip(x, y)):
            if found := list(_values(f"{key}/{index}", *pair)):
                yield from found
                break
    elif repr(x) != repr(y):  # Unlike ==, this knows NaN and tells 0.0 from -0.0.
        yield key, f"{reprlib.repr(x)} against {reprlib.repr(y)}"
