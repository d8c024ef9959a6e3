"""Resumes a run on another number of ranks than its snapshot was taken on.

New rank ``r`` restores the state of old rank ``r``, or of the last old rank if there was none. Two
things are changed on the way: each iterator's place in its data, and an added rank's generators.

``scatter_dataset`` leaves the whole dataset on every rank, behind a ``SubDataset``. So the examples
that no rank had seen in this epoch can be dealt out again: each new shard is made of seen examples,
followed by unseen ones, and its iterator is put at the first unseen one.
"""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy

from chainer_ext._mpi import shards
from chainer_ext._mpi.ranks import Ranks
from chainer_ext._mpi.shards import Shard
from chainer_ext._mpi.snapshots import OpenSnapshot
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._npz.reader import Archive
from chainer_ext._state import generators, stateful, walk
from chainer_ext._state.holders import Role
from chainer_ext._state.stateful import Loading

if TYPE_CHECKING:
    from chainer.datasets import SubDataset

    from chainer_ext._chainer.state.chainer_parts import ChainerParts
    from chainer_ext._chainer.state.data import DataState
    from chainer_ext._state.baseline import Baseline


class _State(Protocol):
    """What resharding needs of a ``RunState``."""

    baseline: Baseline
    data: DataState
    chainer: ChainerParts | None

    def keyed_iterators(self) -> dict[str, tuple[str, Any]]: ...

    def shared_keys(self) -> list[str]: ...


class _Epoch(NamedTuple):
    """How far the old ranks had come through one scattered dataset.

    Attributes:
        number: Rank 0's epoch.
        unseen: The indices, into the whole dataset, that are still to come in it.
        seen: All the others.
    """

    number: int
    unseen: numpy.ndarray
    seen: numpy.ndarray


class StateResharder:
    """The engine's ``Resharder``."""

    def __init__(self, state: _State, ranks: Ranks) -> None:
        self._state, self._ranks = state, ranks
        keyed = state.keyed_iterators()
        self._prefixes = {name: prefix for name, (prefix, _) in keyed.items()}
        self._iterators = {
            name: vars(it).get("actual_iterator", it) for name, (_, it) in keyed.items()
        }
        self._iteration = 0
        self._new_orders: list[tuple[SubDataset, numpy.ndarray]] = []
        self._warnings: list[str] = []
        self._is_added_rank = False

    def prepare(self, snapshot: OpenSnapshot, document: dict[str, Any]) -> Shard:
        """Return this rank's arrays as they must be for the new shards, and adjust ``document``."""
        ranks, source, old_size = self._ranks, snapshot.source, snapshot.record.world_size
        self._is_added_rank, self._iteration = ranks.rank >= old_size, snapshot.record.iteration
        ranks.on_root(lambda: self._require_equal_weights(source, old_size))
        shard = ranks.run_on_all(lambda: shards.in_memory(source))
        self._warnings.append(
            f"The snapshot of {old_size} rank(s) goes on with {ranks.size}, so the result is no "
            "longer the unbroken run's."
        )
        for name, iterator in self._iterators.items():
            self._note_batch_size(name, iterator, document, old_size)
            if name in document["data"]["sizes"]:
                self._move(name, iterator, snapshot, shard, document)
        # The other shards are no sign of other data.
        for state in document.get("inputs", {}).values():
            state["examples"] = None
        document["data"]["sizes"] = self._state.data.sizes()
        document["is_resharded"] = None
        return shard

    def finish(self, document: dict[str, Any], loading: Loading) -> None:
        """Once the state is restored, put in the new shards and an added rank's own generators."""
        for split, order in self._new_orders:
            split._order = order
        if self._is_added_rank:
            # A copy of another rank's generators would give both the same dropout and augmentation.
            origin = self._ranks.rank, self._ranks.size, self._iteration
            generators.reseed(self._state.data.generators(*Role).values(), repr(origin).encode())
            seeds = self._state.chainer.seeds if self._state.chainer else None
            if seeds is not None and seeds.base is not None:
                digest = hashlib.blake2b(repr((seeds.base, origin)).encode(), digest_size=4)
                seeds.base = int.from_bytes(digest.digest(), "little")
        # This part of the document is applied once more when the run begins.
        document["data"] = self._state.data.capture({})
        loading.warnings.extend(self._warnings)

    def _require_equal_weights(self, source: shards.ArraySource, old_size: int) -> None:
        assert isinstance(source, Archive)
        for rank in range(1, old_size):
            stored_as = shards.keys_of(source, rank)
            for key in self._state.shared_keys():
                if stored_as.get(key, key) != key:
                    raise SnapshotError(
                        f"{source.name} cannot go on with another number of ranks: {key} differs "
                        f"between rank 0 and rank {rank}. Launch it with {old_size} ranks."
                    )

    def _note_batch_size(
        self, name: str, iterator: Any, document: dict[str, Any], old_size: int
    ) -> None:
        now = getattr(iterator, "batch_size", None)
        saved = document.get("inputs", {}).get(name, {})
        was = saved.get("settings", {}).get("batch_size", now)
        if was != saved.get("scripted", {}).get("batch_size", was):
            now = was  # The run had changed it, and that is restored.
        if now is not None and self._ranks.rank == 0 and was * old_size != now * self._ranks.size:
            self._warnings.append(
                f"The global batch size of iterator {name!r} changes from {was * old_size} to "
                f"{now * self._ranks.size}. The learning rate is left as it was."
            )

    def _move(
        self,
        name: str,
        iterator: Any,
        snapshot: OpenSnapshot,
        shard: Shard,
        document: dict[str, Any],
    ) -> None:
        """Give an iterator's keys in ``shard`` their values for the new data."""
        ranks, prefix = self._ranks, self._prefixes[name]
        split = _scattered(iterator.dataset, ranks)
        has_position = prefix + "current_position" in shard.members
        epoch = None
        if all(ranks.allgather(split is not None and has_position)):
            epoch = ranks.on_root(lambda: self._read_epoch(name, iterator, split, snapshot))
        size, old_size = len(iterator.dataset), document["data"]["sizes"][name]
        has_order = (
            prefix + "order" in shard.members and not shard.members[prefix + "order"].is_none
        )
        if epoch is not None:
            position = self._deal(epoch, iterator, split, shard, prefix)
            changes = {"current_position": position, "epoch": epoch.number}
            if has_order:
                shard.put(prefix + "order", numpy.arange(size))
        else:
            self._warnings.append(
                f"Iterator {name!r} does not read a shard from scatter_dataset, so it only keeps "
                "its fraction of the epoch. In this epoch some examples are repeated or left out."
            )
            if not has_position:
                return
            position = int(shard.read(prefix + "current_position"))
            changes = {"current_position": position * size // max(old_size, 1)}
            if has_order and (size != old_size or self._is_added_rank):
                generator = numpy.random.RandomState([ranks.rank, snapshot.record.iteration])
                shard.put(prefix + "order", generator.permutation(size))
        for key, value in changes.items():
            shard.put(prefix + key, numpy.asarray(value))

    def _read_epoch(
        self, name: str, iterator: Any, split: SubDataset, snapshot: OpenSnapshot
    ) -> _Epoch | None:
        """On rank 0, pool the old ranks' places. Returns ``None`` if they were not scattered."""
        archive, old_size, total = snapshot.source, snapshot.record.world_size, len(split._dataset)
        assert isinstance(archive, Archive)
        path, prefix = self._state.baseline.by_id[id(split)].path, self._prefixes[name]
        olds = [shards.in_memory(archive, r, (prefix, stateful.DOCUMENT)) for r in range(old_size)]
        documents = [stateful.read_document(old) for old in olds]
        sizes = [document["data"]["sizes"][name] for document in documents]
        matching = (b for b in _shard_bounds(total, old_size) if [n for _, n in b] == sizes)
        bounds = next(matching, None)
        if bounds is None:
            return None
        was_seen, to_come = numpy.zeros(total, bool), []
        number = int(olds[0].read(prefix + "epoch"))
        for old, document, (start, size) in zip(olds, documents, bounds):
            order = document["data"]["splits"].get(path, numpy.arange(total))
            if len(order) != total:
                return None
            seed = document.get("inputs", {}).get(name, {}).get("settings", {}).get("seed")
            epoch = int(old.read(prefix + "epoch"))
            visits = _order_of_visits(iterator, old, prefix, size, epoch, seed)
            indices = numpy.asarray(order[start : start + size])[visits]
            position = size if epoch > number else int(old.read(prefix + "current_position"))
            was_seen[indices[:position]] = True
            to_come.append(indices)
        pooled = numpy.concatenate(to_come)
        unique, first = numpy.unique(pooled, return_index=True)
        if len(unique) != total:
            return None
        pooled = pooled[numpy.sort(first)]  # Without the padding of the old shards.
        return _Epoch(number, pooled[~was_seen[pooled]], pooled[was_seen[pooled]])

    def _deal(
        self, epoch: _Epoch, iterator: Any, split: SubDataset, shard: Shard, prefix: str
    ) -> int:
        """Make this rank's new shard, and return the position of its first unseen example."""
        ranks, total = self._ranks, len(split._dataset)
        sizes = ranks.allgather(len(split))
        tail = max(-(-len(epoch.unseen) // ranks.size), 1)
        # The last `tail` places of all shards are filled first, in turn, with the unseen examples.
        # The seen ones fill the rest, so that every example is in some shard in later epochs.
        positions = numpy.concatenate([numpy.arange(size) - size for size in sizes])
        owners = numpy.repeat(numpy.arange(ranks.size), sizes)
        slots = numpy.lexsort((owners, positions, positions < -tail))
        examples = numpy.empty(len(slots), numpy.intp)
        examples[slots] = numpy.resize(numpy.concatenate([epoch.unseen, epoch.seen]), len(slots))
        size, order = len(split), numpy.arange(total)
        visits = numpy.arange(size)
        if walk.is_a(iterator, "chainer_ext", "SeededIterator"):
            visits = _order_of_visits(iterator, shard, prefix, size, epoch.number, iterator.seed)
        order[split._start + visits] = examples[owners == ranks.rank]
        self._new_orders.append((split, order))
        return max(size - tail, 0)


def _scattered(dataset: Any, ranks: Ranks) -> SubDataset | None:
    """Return the ``SubDataset`` that ``scatter_dataset`` made for this rank, if there is one."""
    size = len(dataset)
    while not walk.is_a(dataset, "chainer", "SubDataset"):
        dataset = getattr(dataset, "_dataset", None)  # As in a TransformDataset.
        if not hasattr(dataset, "__len__") or len(dataset) != size:
            return None
    layouts = _shard_bounds(len(dataset._dataset), ranks.size)
    return dataset if any(b[ranks.rank] == (dataset._start, size) for b in layouts) else None


def _shard_bounds(total: int, ranks: int) -> list[list[tuple[int, int]]]:
    """Return each rank's start and size in ``scatter_dataset``: with padding, and without."""
    least, longer = divmod(total, ranks)
    return [
        [(total * rank // ranks, -(-total // ranks)) for rank in range(ranks)],
        [(least * rank + min(rank, longer), least + (rank < longer)) for rank in range(ranks)],
    ]


def _order_of_visits(
    iterator: Any, shard: Shard, prefix: str, size: int, epoch: int, seed: int | None
) -> numpy.ndarray:
    """Return the indices into its shard that an iterator visits in this epoch, in order."""
    if walk.is_a(iterator, "chainer_ext", "SeededIterator") and iterator.shuffle:
        from chainer_ext._chainer.loaders import seeded_iterator

        epoch += int(shard.read(prefix + "earlier_epochs"))
        return seeded_iterator.epoch_order(iterator.seed if seed is None else seed, epoch, size)
    member = shard.members.get(prefix + "order")
    return numpy.arange(size) if member is None or member.is_none else shard.read(prefix + "order")
