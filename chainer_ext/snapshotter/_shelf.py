"""The writing side of a folder: which names a number is saved under, and what goes afterwards."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import shutil
from typing import Any, Mapping

from chainer_ext._fs import atomic
from chainer_ext._log import logger
from chainer_ext._npz import background
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._store import catalog
from chainer_ext._store.retention import Best, Retention
from chainer_ext.snapshotter._finding import LAST, itr_of, name_of

_COPY_BYTES = 4 << 20


@dataclasses.dataclass
class Shelf:
    """One Snapshotter's files. The folder is listed once, however many saves follow."""

    folder: str
    mode: str
    gap: int
    keep_last: int | None
    best: Best | None

    def paths(self, itr: int) -> list[str]:
        """Return the files that the mode asks for, the numbered one first."""
        if self.mode in ("all", "last", "none"):
            numbered, last = self.mode == "all", self.mode == "last"
        elif self.mode in ("gap", "gap_and_last"):
            numbered, last = itr % self.gap == 0, self.mode == "gap_and_last"
        elif self.mode == "gap_overwrite":
            numbered, last = False, itr % self.gap == 0
        else:
            raise ValueError(f"Invalid snapshot mode {self.mode}")
        names = [name_of(itr)] * numbered + [LAST] * last
        return [os.path.join(self.folder, name) for name in names]

    def landed(self, itr: int, paths: list[str], metrics: Mapping[str, float]) -> None:
        """Finish a save whose first file is durable. This may run on the writer thread."""
        for path in paths[1:]:
            with open(paths[0], "rb") as source, atomic.commit(path) as copy:
                shutil.copyfileobj(source, copy, _COPY_BYTES)
        self.prune(itr, metrics)

    def prune(self, itr: int, metrics: Mapping[str, float]) -> None:
        """Delete what is no longer wanted, now that the files of ``itr`` are durable."""
        numbered = os.path.join(self.folder, name_of(itr)) in self.paths(itr)
        if not numbered or (self.keep_last is None and self.best is None):
            return
        for number in self._retention.admit(itr, self._score(metrics)):
            path = os.path.join(self.folder, name_of(number))
            try:
                with contextlib.suppress(FileNotFoundError):
                    os.remove(path)
            except OSError as error:
                logger.warning("%s could not be pruned (%s).", path, error.strerror)

    def missing(self, itr: int, iteration: int) -> list[str]:
        """Return those files of ``itr`` that a run resumed at this iteration has yet to write."""
        background.wait()
        return [path for path in self.paths(itr) if _iteration_in(path) < iteration]

    @functools.cached_property
    def has_scores(self) -> bool:
        """Whether the files of an earlier run show that the metric does get reported."""
        return any(score is not None for score in self._found.values())

    @functools.cached_property
    def _retention(self) -> Retention:
        return Retention(self.keep_last, self.best, self._found)

    @functools.cached_property
    def _found(self) -> dict[int, float | None]:
        found = {}
        for entry in catalog.scan(self.folder):
            itr = itr_of(entry)
            # A copy that the user made under another number is the user's.
            if entry.record and itr is not None and os.path.basename(entry.path) == name_of(itr):
                found[itr] = self._score(entry.record.notes.get("metrics", {}))
        return found

    def _score(self, metrics: Mapping[str, Any]) -> float | None:
        return None if self.best is None else metrics.get(self.best.metric)


def _iteration_in(path: str) -> int:
    try:
        archive, record = catalog.open_whole(path)
    except (SnapshotError, OSError):
        return -1
    archive.close()
    return record.iteration
