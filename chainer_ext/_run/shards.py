"""Moves each rank's shard of a snapshot to and from rank 0, which alone touches the disk.

The file's root keys are rank 0's. Another rank adds only the arrays that differ from those.
"""

from __future__ import annotations

import dataclasses
import pickle
from typing import Any, Callable, Iterable, Mapping, Union

import numpy

from chainer_ext._npz.arrays import copy_into, digest, to_host
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._npz.reader import Archive
from chainer_ext._run.ranks import Ranks
from chainer_ext._store import tree
from chainer_ext._store.record import OTHER_RANK, PREFIX

_ABSENT = PREFIX + "absent"  # Rank 0's keys that this rank does not have.
_SMALL = 64 << 10
_BATCH = 16 << 20


@dataclasses.dataclass(frozen=True)
class _Member:
    shape: tuple[int, ...]
    dtype: numpy.dtype[Any]
    nbytes: int
    is_none: bool


class Shard:
    """A rank's arrays in memory, read like the ``Archive`` that they came from."""

    def __init__(self, name: str, arrays: dict[str, numpy.ndarray]) -> None:
        self.name = name
        self._arrays: dict[str, numpy.ndarray] = {}
        self.members: dict[str, _Member] = {}
        for key, array in arrays.items():
            self.put(key, array)

    def put(self, key: str, array: numpy.ndarray) -> None:
        """Add or replace an array."""
        is_none = array.shape == () and array[()] is None
        self._arrays[key] = array
        self.members[key] = _Member(array.shape, array.dtype, array.nbytes, is_none)

    def verify(self, keys: Iterable[str] | None = None) -> None:
        """Rank 0 has checked the file."""

    def read(self, key: str, *, allow_pickle: bool = False) -> numpy.ndarray:
        return self._arrays[key].copy()

    def read_many(self, targets: Mapping[str, Any]) -> None:
        for key, out in targets.items():
            copy_into(out, self._arrays[key])


# What a restore reads from: the file itself on rank 0, and a shard on the others.
ArraySource = Union[Archive, Shard]


def gather(ranks: Ranks, arrays: tree.Arrays) -> tree.Arrays:
    """Return, on rank 0, the members of the one file that holds every rank's arrays."""
    if ranks.size == 1:
        return arrays
    mine = ranks.run_on_all(lambda: {key: _digest(array) for key, array in arrays.items()})
    roots = ranks.broadcast(mine)
    if ranks.rank > 0:
        own = {key: array for key, array in arrays.items() if mine[key] != roots.get(key)}
        own[_ABSENT] = tree.to_member([key for key in roots if key not in arrays])
        _send(ranks, 0, own, lambda key: to_host(own[key]))
        return {}
    members = dict(arrays)
    for rank in range(1, ranks.size):
        members.update((_prefix(rank) + key, a) for key, a in _receive(ranks, rank).items())
    return members


def scatter(
    ranks: Ranks, archive: Archive | None, name: str, saved_ranks: int, *, allow_pickle: bool
) -> ArraySource:
    """Give each rank its arrays from ``archive``, which only rank 0 has, open and verified.

    A rank beyond the ``saved_ranks`` that the file holds gets those of the last one.
    """
    if ranks.size > 1 or saved_ranks > 1:
        ranks.run_on_all(
            lambda: None if archive is None or allow_pickle else _refuse_pickles(archive)
        )
    if archive is None:
        return Shard(f"{name} (rank {ranks.rank}'s share)", _receive(ranks, 0))
    for rank in range(1, ranks.size):
        _send_shard(ranks, rank, archive, keys_of(archive, min(rank, saved_ranks - 1)))
    return archive


def keys_of(archive: Archive, rank: int) -> dict[str, str]:
    """Return, for each key of a rank, the key that the file stores it under."""
    prefix = _prefix(rank)
    stored_as = {key: key for key in archive.members if not OTHER_RANK.match(key)}
    stored_as.update((key[len(prefix) :], key) for key in archive.members if key.startswith(prefix))
    if _ABSENT in stored_as:
        for key in tree.from_member(archive.read(stored_as.pop(_ABSENT))):
            del stored_as[key]
    return stored_as


def in_memory(source: ArraySource, rank: int = 0, prefixes: tuple[str, ...] = ("",)) -> Shard:
    """Read a rank's arrays, or those whose keys start so, from what `scatter` has returned."""
    if isinstance(source, Shard):
        return source
    wanted = {key: at for key, at in keys_of(source, rank).items() if key.startswith(prefixes)}
    # `scatter` has refused pickles, unless the user allows them.
    return Shard(source.name, {k: source.read(at, allow_pickle=True) for k, at in wanted.items()})


def _send_shard(ranks: Ranks, rank: int, archive: Archive, stored_as: Mapping[str, str]) -> None:
    _send(ranks, rank, stored_as, lambda key: archive.read(stored_as[key], allow_pickle=True))


def _refuse_pickles(archive: Archive) -> None:
    for key, member in archive.members.items():
        if member.dtype.hasobject and not member.is_none:
            raise SnapshotError(
                f"{archive.name} holds a pickled object in {key}. "
                "If you trust the file, pass allow_pickle=True."
            )


def _prefix(rank: int) -> str:
    return f"{PREFIX}rank{rank}/"


def _digest(array: Any) -> bytes:
    return pickle.dumps(array) if array.dtype.hasobject else digest(array)


def _send(
    ranks: Ranks, rank: int, keys: Mapping[str, Any], read: Callable[[str], numpy.ndarray]
) -> None:
    """Send small arrays in batches and large ones by themselves, then ``None``."""
    batch, size = {}, 0
    for key in keys:
        array = read(key)
        if array.nbytes > _SMALL and not array.dtype.hasobject:
            ranks.send(key, rank)
            ranks.send_array(array, rank)
            continue
        batch[key] = array
        size += array.nbytes
        if size > _BATCH:
            ranks.send(batch, rank)
            batch, size = {}, 0
    ranks.send(batch, rank)
    ranks.send(None, rank)


def _receive(ranks: Ranks, rank: int) -> dict[str, numpy.ndarray]:
    arrays = {}
    while (message := ranks.receive(rank)) is not None:
        if isinstance(message, str):
            arrays[message] = ranks.receive_array(rank)
        else:
            arrays.update(message)
    return arrays
