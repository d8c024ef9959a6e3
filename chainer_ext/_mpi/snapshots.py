"""A ``SnapshotStore`` as all ranks use it: rank 0 alone touches the disk.

All ranks call each function, and an error on one is raised on all of them.
"""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Callable, Iterator, List, NamedTuple, Union

from chainer_ext._log import logger
from chainer_ext._mpi import gathering, scattering, shards
from chainer_ext._mpi.ranks import Ranks
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._store import opening, tree
from chainer_ext._store.catalog import SnapshotFile
from chainer_ext._store.record import Record
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore, wait_for_writer

# Called on rank 0. It returns the path of one file, or the files to try in order.
Find = Callable[[], Union[str, List[SnapshotFile]]]


class OpenSnapshot(NamedTuple):
    """An open, verified snapshot, as one rank sees it.

    Attributes:
        source: This rank's arrays.
        damaged: The paths of the damaged snapshots that were skipped.
    """

    path: str
    record: Record
    source: shards.ArraySource
    damaged: list[str]


@contextlib.contextmanager
def holding(ranks: Ranks, directory: str | os.PathLike[str]) -> Iterator[None]:
    """Keep other jobs out of a folder. Leaving the block is local to the rank."""
    folders = ranks.allgather(ranks.run_on_all(lambda: os.path.abspath(directory)))
    other = next((rank for rank, folder in enumerate(folders) if folder != folders[0]), None)
    if ranks.rank == 0 and other is not None:
        _warn_of_other_folder(folders[0], other, folders[other])
    with contextlib.ExitStack() as stack:
        ranks.on_root(lambda: stack.enter_context(SnapshotStore(directory).locked()))
        yield


@functools.lru_cache(maxsize=None)  # So that it is said once.
def _warn_of_other_folder(own: str, rank: int, theirs: str) -> None:
    logger.warning(
        "Rank 0 names the folder %s and rank %d names %s. They count as one training, which is "
        "saved only in rank 0's folder. If they are independent trainings, pass comm=False.",
        *(own, rank, theirs),
    )


def save(
    ranks: Ranks,
    store: SnapshotStore,
    arrays: tree.Arrays,
    record: Record,
    options: SaveOptions,
) -> None:
    """Write each rank's arrays into one file."""
    sized = record._replace(world_size=ranks.size)
    write = functools.partial(store.save, record=sized, options=options)
    gathering.write_on_root(ranks, arrays, options.is_weight, write)


@contextlib.contextmanager
def opened(
    ranks: Ranks, kind: str, find: Find, *, allow_pickle: bool = False, any_size: bool = False
) -> Iterator[OpenSnapshot | None]:
    """Open the first undamaged snapshot of this kind, or give ``None`` if there is no snapshot."""
    archive = None
    with contextlib.ExitStack() as stack:

        def choose() -> tuple[str, Record, list[str]] | None:
            nonlocal archive
            wait_for_writer()
            wanted = find()
            if isinstance(wanted, list):
                choice = opening.open_first_undamaged(wanted, kind)
            else:
                choice = opening.open_verified(wanted)
            if choice is None:
                return None
            archive = stack.enter_context(choice.archive)
            _require_fit(archive.name, choice.record, kind, None if any_size else ranks.size)
            for entry in choice.damaged:
                logger.warning(
                    "%s\nUsing the newest whole snapshot, %s, at iteration %d.",
                    entry.problem,
                    archive.name,
                    choice.record.iteration,
                )
            return archive.name, choice.record, [entry.path for entry in choice.damaged]

        with ranks.finishing_with(ranks.wait_for_all):  # The check uses several cores.
            found = ranks.on_root(choose)
        if found is None:
            yield None
            return
        path, record, damaged = found
        is_other_size = bool(record.order) and record.world_size != ranks.size
        source: shards.ArraySource | None = archive
        if source is None or ranks.size > 1 or is_other_size:
            source = stack.enter_context(
                scattering.scattered(
                    ranks, archive, path, record.world_size, allow_pickle=allow_pickle
                )
            )
            if is_other_size:
                # Resharding changes each rank's arrays, and reads every old rank's on rank 0.
                ranks.run_on_all(source.fetch_all)
                source = archive or source
        yield OpenSnapshot(path, record, source, damaged)


def _require_fit(name: str, record: Record, kind: str, size: int | None) -> None:
    if record.kind != kind:
        raise SnapshotError(f"{name} is a {record.kind} snapshot, not a {kind} snapshot.")
    # Stock Chainer's snapshots, whose order is 0, do not say how many ranks there were.
    if record.order and size not in (None, record.world_size):
        raise SnapshotError(
            f"{name} was saved with a world size of {record.world_size}, and this run has {size}. "
            f"Launch it with {record.world_size} rank(s), or load only the model with "
            "load_npz(file, model, path=...). To go on with this number, call resume(reshard=True)."
        )
