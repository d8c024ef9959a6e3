"""Copies a run's snapshots to the mirrors of its checkpointers. Only rank 0 uploads."""

from __future__ import annotations

from typing import Iterable

from chainer_ext._engine.checkpointer import Checkpointer
from chainer_ext._mirror.uploader import Uploader
from chainer_ext._store.snapshot_store import wait_for_writer


class Uploads:
    """The uploads of one run.

    Attributes:
        longest: The seconds that the slowest upload took.
    """

    def __init__(self) -> None:
        self.longest = 0.0
        self._uploaders: dict[str, Uploader] = {}

    def start(self, checkpointers: Iterable[Checkpointer], restored: str | None) -> None:
        """Start those that are not running, with the snapshot that the run was resumed from."""
        for checkpointer in checkpointers:
            directory = checkpointer.store.directory
            if checkpointer.mirror is not None and directory not in self._uploaders:
                uploader = Uploader(checkpointer.mirror, directory, self._note_time)
                self._uploaders[directory] = uploader
                if restored is not None:  # Its upload may have failed in the last launch.
                    uploader.offer(restored)

    def offer(self, path: str) -> None:
        """Upload a snapshot that has just become durable. The writer thread may call this."""
        for uploader in list(self._uploaders.values()):
            uploader.offer(path)

    def finish(self, outcome: str | None) -> None:
        """Wait for the last uploads. ``outcome`` is how the run ended, or ``None`` in a crash."""
        wait_for_writer()
        while self._uploaders:
            self._uploaders.popitem()[1].close()

    def _note_time(self, seconds: float) -> None:
        self.longest = max(self.longest, seconds)
