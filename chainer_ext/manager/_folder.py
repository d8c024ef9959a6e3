"""The snapshots that a Manager or a Run keeps in its folder and in its mirror."""

from __future__ import annotations

import math
import os
from typing import Callable

from chainer_ext._engine.engine import Engine, PlannedSave, Restored
from chainer_ext._fs import scratch
from chainer_ext._mirror.download import fetch_newest
from chainer_ext._mirror.remote import RemoteFolder
from chainer_ext._mirror.uploader import Uploader
from chainer_ext._store.catalog import SnapshotFile
from chainer_ext._store.older import DEFAULT_LIMIT, OlderLimit
from chainer_ext._store.retention import require_count
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore

NEWEST = "trainer_snapshot.npz"
PREVIOUS = "trainer_snapshot.previous.npz"


class ManagedFolder:
    """Says where to resume from and where to save, and keeps the mirror up to date.

    Args:
        directory: Returns the folder, which a script may change until its run begins.
        kind: That of the snapshots' records.
        keep: As for a Manager.
        mirror: As for a Manager.
    """

    def __init__(
        self,
        directory: Callable[[], str],
        kind: str,
        keep: int | None,
        mirror: str | os.PathLike[str] | None,
    ) -> None:
        if keep is not None:
            require_count("keep", keep, 0)
        self._directory, self._kind = directory, kind
        self._older = DEFAULT_LIMIT if keep is None else OlderLimit(keep, math.inf)
        # `chainer-ext check` must neither resume from the real run's mirror nor write to it.
        self._mirror = None if mirror is None or scratch.is_in_use() else RemoteFolder(mirror)
        self._uploader: Uploader | None = None
        self._newest_is_damaged = False

    @property
    def store(self) -> SnapshotStore:
        return SnapshotStore(self._directory())

    def fetch_from_mirror(self) -> None:
        """On rank 0, download the mirror's newest snapshot if the folder has none as new."""
        if self._mirror is not None:
            with self.store.locked():
                fetch_newest(self._mirror, self.store, self._kind, NEWEST, PREVIOUS)

    def resume_candidates(
        self, path: str | os.PathLike[str] | None, fallback: str | os.PathLike[str] | None
    ) -> str | list[SnapshotFile]:
        """On rank 0, return what a resume with these arguments is to try."""
        if not path:
            self.fetch_from_mirror()
        return self.store.resume_candidates(path, fallback)

    def note_resume(self, restored: Restored) -> None:
        """Keep a damaged newest file from pushing out the good one before it."""
        self._newest_is_damaged = NEWEST in map(os.path.basename, restored.damaged)

    def plan(self, reason: str) -> PlannedSave:
        options = SaveOptions(
            NEWEST,
            previous=None if self._newest_is_damaged else PREVIOUS,
            older=self._older,
            on_saved=lambda: setattr(self, "_newest_is_damaged", False),
        )
        return PlannedSave(self.store, options, reason)

    def start_uploads(self, engine: Engine) -> None:
        """From now on, copy each of the engine's snapshots to the mirror."""
        if self._mirror is None or engine.ranks.rank > 0:
            return

        def on_uploaded(seconds: float) -> None:
            # A time limit must leave room for the last upload too.
            engine.longest_upload = max(engine.longest_upload, seconds)

        self._uploader = Uploader(self._mirror, self.store.directory, on_uploaded)
        engine.on_saved.append(self._uploader.offer)
        if engine.restored is not None:  # Its upload may have failed in the last launch.
            self._uploader.offer(engine.restored.path)

    def finish_uploads(self, engine: Engine) -> None:
        """Wait for the last upload, if there are any. This is local to the rank."""
        uploader, self._uploader = self._uploader, None
        if uploader is not None:
            engine.on_saved.remove(uploader.offer)
            uploader.close()
