"""Saves and opens the snapshot of all ranks: the one path that every front end takes.

All ranks call each function, and an error is raised on all of them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from typing import Any, Callable, Iterator

from chainer_ext._fs import atomic, lock
from chainer_ext._log import logger
from chainer_ext._npz import background
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._npz.writer import write_npz
from chainer_ext._run import launcher_events, shards
from chainer_ext._run.ranks import Ranks
from chainer_ext._store import catalog, tree
from chainer_ext._store.record import PREFIX, RECORD_KEY, Record

_STATE = PREFIX + "state"
_BASES: tuple[type, ...] = (dict, list, tuple, float, int)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """An open, verified snapshot, as one rank sees it.

    Attributes:
        source: This rank's arrays: an ``Archive``, or a ``Shard`` that reads like one.
        damaged: The paths of the damaged snapshots that were passed over.
    """

    path: str
    record: Record
    source: Any
    damaged: list[str]

    def read_state(self) -> Any:
        """Return what ``add_state`` stored, or ``None`` if the file is not one of ours."""
        if _STATE not in self.source.members:
            return None
        return tree.unpack(tree.from_member(self.source.read(_STATE)), self.source.read)


def add_state(arrays: tree.Arrays, state: Any) -> None:
    """Store nested values beside the arrays. One of an unknown type is kept as its text."""

    def simplify(value: Any, key: str) -> Any:
        for kind in _BASES:
            if isinstance(value, kind):
                return tree.pack(kind(value), key, arrays, simplify)
        return str(value)

    arrays[_STATE] = tree.to_member(tree.pack(state, _STATE, arrays, simplify))


@contextlib.contextmanager
def holding(ranks: Ranks, directory: str | os.PathLike[str]) -> Iterator[None]:
    """Keep other jobs out of a folder, and clear away the temporaries that dead ones left."""
    with contextlib.ExitStack() as stack:

        def take() -> None:
            stack.enter_context(lock.hold(directory))
            atomic.sweep(directory)
            stack.callback(atomic.sweep, directory)  # Another host's are swept only once old.
            stack.callback(background.wait)

        ranks.on_root(take)
        yield


def save(
    ranks: Ranks,
    path: str | os.PathLike[str],
    capture: Callable[[], tree.Arrays],
    record: Record,
    *,
    in_background: bool = False,
    keep_previous: str | None = None,
    on_saved: Callable[[], object] | None = None,
    on_failure: Callable[[], object] | None = None,
) -> None:
    """Write what ``capture`` returns on each rank into one file.

    In the foreground the file is durable on return, and a failure raises. In the background
    the call returns once the state is copied, and a failure is a warning.

    Args:
        record: The file's label. Its order, time and world size are filled in here.
        keep_previous: The name that the file now at ``path`` moves to.
        on_saved: Called on rank 0 once the file is durable, perhaps on the writer thread.
        on_failure: Called likewise when a background write fails.
    """
    members = shards.gather(ranks, ranks.run_on_all(capture))
    target = os.path.abspath(path)
    folder = os.path.dirname(target)
    taken = time.time()

    def write(arrays: tree.Arrays) -> None:
        os.makedirs(folder, exist_ok=True)
        order = catalog.next_order(folder)
        label = dataclasses.replace(record, order=order, time=taken, world_size=ranks.size)
        write_npz(target, {**arrays, RECORD_KEY: label.to_member()}, keep_previous=keep_previous)
        launcher_events.emit(f"saved {record.iteration} {target}")
        if on_saved is not None:
            on_saved()

    def write_or_warn(arrays: tree.Arrays) -> None:
        try:
            write(arrays)
        except Exception as error:
            warn_not_saved(path, error)
            if on_failure is not None:
                on_failure()

    def start() -> None:
        background.wait()  # Snapshots take their order as they land.
        if in_background:
            # Without room for a copy of the state, a longer pause beats no snapshot.
            with contextlib.suppress(MemoryError):
                background.submit(members, write_or_warn)
                return
        (write_or_warn if in_background else write)(members)

    ranks.on_root(start)


def warn_not_saved(path: str | os.PathLike[str], error: Exception) -> None:
    logger.warning(
        "%s could not be saved (%s). Training goes on, and will try again; "
        "earlier snapshots are unharmed.",
        os.fspath(path),
        error,
    )


@contextlib.contextmanager
def opened(
    ranks: Ranks,
    kind: str,
    find: Callable[[], str | os.PathLike[str] | list[catalog.Entry]],
    *,
    allow_pickle: bool = False,
) -> Iterator[Snapshot | None]:
    """Open a whole snapshot, or give ``None`` where there is none at all.

    Args:
        kind: The kind of record that is wanted.
        find: Called on rank 0. Returns one file's path, or catalog entries in the order to
            try them, of which the damaged are reported and passed over.
    """
    archive = None
    with contextlib.ExitStack() as stack:

        def choose() -> tuple[str, Record, list[str]] | None:
            nonlocal archive
            background.wait()
            wanted = find()
            if isinstance(wanted, list):
                choice = catalog.choose(wanted, kind)
            else:
                choice = catalog.Choice(*catalog.open_whole(wanted), [])
            if choice is None:
                return None
            archive = stack.enter_context(choice.archive)
            _require_fit(archive.name, choice.record, kind, ranks.size)
            for entry in choice.damaged:
                logger.warning(
                    "%s\nUsing the newest whole snapshot, %s, at iteration %d.",
                    entry.problem,
                    archive.name,
                    choice.record.iteration,
                )
            return archive.name, choice.record, [entry.path for entry in choice.damaged]

        found = ranks.on_root(choose)
        if found is None:
            yield None
        else:
            path, record, damaged = found
            source = shards.scatter(ranks, archive, path, allow_pickle=allow_pickle)
            yield Snapshot(path, record, source, damaged)


def _require_fit(name: str, record: Record, kind: str, size: int) -> None:
    if record.kind != kind:
        raise SnapshotError(f"{name} is a {record.kind} snapshot, not a {kind} snapshot.")
    # Stock Chainer's snapshots, whose order is 0, do not say how many ranks there were.
    if record.order and record.world_size != size:
        raise SnapshotError(
            f"{name} was saved with a world size of {record.world_size}, and this run has {size}. "
            f"Launch it with {record.world_size} rank(s), or load only the model with "
            "load_npz(file, model, path=...)."
        )
