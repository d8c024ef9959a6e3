"""How one file holds every rank's shard of a snapshot. Rank 0 alone touches the disk.

The file's root keys are rank 0's. Another rank adds only the arrays that differ from those.
``gathering.py`` moves them in a save, and ``scattering.py`` in a resume.
"""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Union

import numpy

from chainer_ext._npz.arrays import copy_into
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._npz.npy import Member
from chainer_ext._npz.reader import Archive
from chainer_ext._store import tree
from chainer_ext._store.record import OTHER_RANK, PREFIX

ABSENT = PREFIX + "absent"  # Rank 0's keys that this rank does not have.
_SMALL_BYTES = 16 << 10


class Shard:
    """A rank's arrays in memory, read like the ``Archive`` that they came from."""

    def __init__(self, name: str, arrays: dict[str, numpy.ndarray]) -> None:
        self.name = name
        self._arrays: dict[str, numpy.ndarray] = {}
        self.members: dict[str, Member] = {}
        for key, array in arrays.items():
            self.put(key, array)

    def put(self, key: str, array: numpy.ndarray) -> None:
        """Add or replace an array."""
        is_none = array.shape == () and array[()] is None
        self._arrays[key] = array
        self.members[key] = Member(array.shape, array.dtype, array.nbytes, is_none=is_none)

    def verify(self, keys: Iterable[str] | None = None) -> None:
        """Rank 0 has checked the file."""

    def fetch_all(self) -> None:
        """Have all the arrays in memory, so that no later read needs another rank."""

    def read(self, key: str, *, allow_pickle: bool = False) -> numpy.ndarray:
        return self._arrays[key].copy()

    def read_many(self, targets: Mapping[str, Any]) -> None:
        for key, out in targets.items():
            copy_into(out, self._arrays[key])


# What a restore reads from: the file itself on one rank, and a shard each on several.
ArraySource = Union[Archive, Shard]


def keys_of(archive: Archive, rank: int) -> dict[str, str]:
    """Return, for each key of a rank, the key that the file stores it under."""
    own = prefix(rank)
    stored_as = {key: key for key in archive.members if not OTHER_RANK.match(key)}
    stored_as.update((key[len(own) :], key) for key in archive.members if key.startswith(own))
    if ABSENT in stored_as:
        for key in tree.from_member(archive.read(stored_as.pop(ABSENT))):
            del stored_as[key]
    return stored_as


def in_memory(source: ArraySource, rank: int = 0, prefixes: tuple[str, ...] = ("",)) -> Shard:
    """Read a rank's arrays, or those whose keys start so, from a snapshot of another size."""
    if isinstance(source, Shard):
        return source
    wanted = {key: at for key, at in keys_of(source, rank).items() if key.startswith(prefixes)}
    # Opening the snapshot has refused pickles, unless the user allows them.
    return Shard(source.name, {k: source.read(at, allow_pickle=True) for k, at in wanted.items()})


def refuse_pickles(archive: Archive) -> None:
    """Raise if the file holds a pickled object, for any rank."""
    for key, member in archive.members.items():
        if member.dtype.hasobject and not member.is_none:
            raise SnapshotError(
                f"{archive.name} holds a pickled object in {key}. "
                "If you trust the file, pass allow_pickle=True."
            )


def prefix(rank: int) -> str:
    """Return the start of the keys under which a rank's own arrays are stored."""
    return f"{PREFIX}rank{rank}/"


def is_small(array: Any) -> bool:
    """Say whether an array or a member travels whole, in one message with the other small ones."""
    return bool(array.nbytes <= _SMALL_BYTES or array.dtype.hasobject)
