"""Takes a running loop back to one of its snapshots, and makes the files on disk follow."""

from __future__ import annotations

import contextlib
import os
from typing import Callable, Iterator

from chainer_ext._engine.engine import Engine
from chainer_ext._fs import atomic, files
from chainer_ext._log import logger
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._store import catalog, earlier_runs, opening
from chainer_ext._store.catalog import SnapshotFile
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import ABANDONED, ROLLBACK, START, Record
from chainer_ext._store.snapshot_store import SnapshotStore

RecordTest = Callable[[Record], bool]


class Rewinder:
    """The steps of a rollback: `set_aside`, `restore` and `settle`, each called on every rank.

    The caller records the rollback between the last two. Until then, no snapshot has left its
    folder. After that, the launch that follows a kill does `restore` and `settle` again.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._kind = engine, engine.loop.kind
        folders = [*engine.loop.directories(), *(it.store.directory for it in engine.checkpointers)]
        self._folders = list(dict.fromkeys(map(os.path.abspath, folders)))

    def snapshots(self) -> list[SnapshotFile]:
        """List those that can be restored on this number of ranks. Only rank 0 calls this."""
        size = self._engine.ranks.size
        return [file for file in self._all() if file.record and file.record.world_size == size]

    def _all(self) -> list[SnapshotFile]:
        folders = [*self._folders, *(os.path.join(f, catalog.OLDER) for f in self._folders)]
        return [SnapshotFile(*found) for folder in folders for found in self._list(folder)]

    def newest_matches(self, test: RecordTest) -> bool:
        """Say whether the newest undamaged snapshot of any folder passes a test. On rank 0."""
        for folder in self._folders:
            for path, record in self._list(folder):
                if not test(record):
                    break
                with contextlib.suppress(SnapshotError, OSError):
                    opening.open_verified(path).archive.close()
                    return True
        return False

    def set_aside(self, start: Record, iteration: int) -> str | None:
        """Keep the present state, and the snapshots after ``start``, in ``earlier_runs``.

        Returns:
            The folder that holds the present state, or ``None`` if that is the start's.
        """
        if iteration > start.iteration:
            self._engine.loop.snapshot(ABANDONED)
        return self._engine.ranks.on_root(lambda: self._link_later(start))

    def restore(self, candidates: list[SnapshotFile]) -> None:
        """Restore the first undamaged one of rank 0's candidates, or raise and change nothing."""
        self._engine.restore_live(candidates)

    def settle(self, lineage: Lineage, is_abandoned: RecordTest) -> bool:
        """Go on in a new history. Returns whether the abandoned snapshots have left the folders.

        Args:
            is_abandoned: Called on rank 0.
        """
        engine, restored = self._engine, self._engine.restored
        assert restored is not None
        engine.lineage = lineage
        try:
            # If the nearest snapshot was damaged, more is abandoned than `set_aside` knew.
            engine.ranks.on_root(lambda: self._link_later(restored.record))
            # A resume must find a snapshot at every moment, so new files come before removals.
            for checkpointer in engine.checkpointers:
                checkpointer.save(ROLLBACK)
            engine.ranks.on_root(lambda: self._remove(is_abandoned, restored.path, restored.record))
            is_done = True
        except OSError as error:
            is_done = False
            if engine.ranks.rank == 0:
                logger.warning("The abandoned snapshots stay where they are (%s).", error)
        engine.after_rollback()
        return is_done

    def _list(self, folder: str) -> Iterator[tuple[str, Record]]:
        for path, record, _ in SnapshotStore(folder).newest_first():
            if record is not None and record.kind == self._kind:
                yield path, record

    def _link_later(self, start: Record) -> str | None:
        lineage = Lineage.of(start).branched_at(start.iteration)
        kept = [earlier_runs.set_aside(f, self._kind, lineage, None) for f in self._folders]
        return kept[0].folder if kept[0] else None

    def _remove(self, is_abandoned: RecordTest, start_path: str, start: Record) -> None:
        parent, name = os.path.split(start_path)
        if os.path.basename(parent) == catalog.OLDER:
            folder = os.path.dirname(parent)
            staying = [record for _, record in self._list(folder) if not is_abandoned(record)]
            is_there = any(record.iteration == start.iteration for record in staying)
            if not is_there and start.reason != START:
                # A resume does not look in `older`.
                name = f"itr_{start.notes['itr']}.npz" if "itr" in start.notes else name
                files.copy(start_path, os.path.join(folder, name))
        paths = [file.path for file in self._all() if file.record and is_abandoned(file.record)]
        for path in paths:
            files.remove(path)
        for folder in set(map(os.path.dirname, paths)):
            atomic.sync_folder(folder)
