"""Copies a run's snapshots to the mirrors of its checkpointers. Only rank 0 uploads."""

from __future__ import annotations

from typing import Iterable

from chainer_ext._engine import progress
from chainer_ext._engine.checkpointer import Checkpointer
from chainer_ext._log import logger
from chainer_ext._mirror.storage import MirrorError
from chainer_ext._mirror.uploader import Uploader
from chainer_ext._store.record import FINISHED, STOPPED
from chainer_ext._store.snapshot_store import wait_for_writer


class Uploads:
    """The uploads of one run.

    Attributes:
        longest: The seconds that the slowest upload took.
    """

    def __init__(self) -> None:
        self.longest = 0.0
        self._uploaders: dict[str, Uploader] = {}
        self._started: set[Uploader] = set()

    def start(self, checkpointers: Iterable[Checkpointer], restored: str | None) -> None:
        """Start those that are not running, with the snapshot that the run was resumed from.

        Raises:
            MirrorError: If a mirror holds the run of another folder.
        """
        running = set(self._uploaders.values())
        for uploader in self._uploaders_of(checkpointers):
            if uploader not in self._started:
                self._started.add(uploader)
                with progress.excused():
                    uploader.claim()
            # Its upload may have failed in the last launch, or it was written after a crash.
            if restored is not None and uploader not in running:
                uploader.offer(restored)

    def problem(self) -> str | None:
        """Say why a mirror is not being kept up to date, if one is not."""
        problems = (uploader.problem for uploader in list(self._uploaders.values()))
        problem = next(filter(None, problems), None)
        return problem and f"{problem} A lost disk would lose all since the last upload."

    def offer(self, path: str) -> None:
        """Upload a snapshot that has just become durable. The writer thread may call this."""
        for uploader in list(self._uploaders.values()):
            uploader.offer(path)

    def upload_now(self, checkpointers: Iterable[Checkpointer], path: str) -> None:
        """Return once the mirror of its folder has this snapshot, or with a warning that it failed.

        This may come before `start`. In any case ``finish(None)`` must follow.
        """
        for uploader in self._uploaders_of(checkpointers):
            uploader.offer(path)
            uploader.flush()

    def finish(self, outcome: str | None) -> None:
        """Wait for the last uploads. ``outcome`` is how the run ended, or ``None`` on leaving.

        Raises:
            MirrorError: If one failed, and no launch is expected to follow and make up for that.
        """
        wait_for_writer()
        is_over, problems = outcome in (FINISHED, STOPPED), []
        for directory, uploader in list(self._uploaders.items()):
            problem = None
            try:
                with progress.excused():
                    problem = uploader.finish(in_a_hurry=not is_over)
            finally:
                # The journal records the run's end only as the loop is left, so the rest go on.
                if problem or outcome is None:
                    self._uploaders.pop(directory).close()
                    self._started.discard(uploader)
            if problem:
                problems.append(problem)
        if problems and is_over:
            raise MirrorError("\n".join(problems))
        for problem in problems:
            logger.error("%s", problem)

    def _uploaders_of(self, checkpointers: Iterable[Checkpointer]) -> list[Uploader]:
        found = []
        for checkpointer in checkpointers:
            if checkpointer.mirror is not None:
                directory = checkpointer.store.directory
                if directory not in self._uploaders:
                    uploader = Uploader(checkpointer.mirror, directory, self._note_time)
                    self._uploaders[directory] = uploader
                found.append(self._uploaders[directory])
        return found

    def _note_time(self, seconds: float) -> None:
        self.longest = max(self.longest, seconds)
