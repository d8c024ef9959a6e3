"""Which names a Snapshotter saves a number under, and which files it deletes afterwards."""

from __future__ import annotations

import dataclasses
import functools
import os
from typing import Any, Mapping

from chainer_ext._fs import files
from chainer_ext._log import logger
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._store import earlier_runs, opening
from chainer_ext._store.catalog import OLDER, SnapshotFile
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.retention import Best, Retention
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore, wait_for_writer
from chainer_ext.snapshotter._finding import LAST, name_of


@dataclasses.dataclass
class NumberedSnapshots:
    """One Snapshotter's files. The folder is listed once, however many saves follow."""

    store: SnapshotStore
    mode: str
    gap: int
    keep_last: int | None
    best: Best | None
    lineage: Lineage | None = None  # That of the trainer, whose files alone count.

    def names(self, itr: int, metrics: Mapping[str, float] | None = None) -> list[str]:
        """Return the file names that the mode or a best score asks for, the numbered one first."""
        if self.mode in ("all", "last", "none"):
            numbered, last = self.mode == "all", self.mode == "last"
        elif self.mode in ("gap", "gap_and_last"):
            numbered, last = itr % self.gap == 0, self.mode == "gap_and_last"
        elif self.mode == "gap_overwrite":
            numbered, last = False, itr % self.gap == 0
        else:
            raise ValueError(
                f"Invalid snapshot mode {self.mode}. Use 'all', 'last', 'gap', 'gap_and_last', "
                "'gap_overwrite' or 'none'."
            )
        if not numbered and self.mode != "none" and self._score(metrics or {}) is not None:
            wait_for_writer()  # It may be pruning.
            numbered = self._retention.would_rank(itr, self._score(metrics or {}))
        names = [name_of(itr)] if numbered else []
        return [*names, LAST] if last else names

    def options(self, itr: int, names: list[str], metrics: Mapping[str, float]) -> SaveOptions:
        """Return the options to save under the first name, copy to the others, and then prune."""

        def on_saved() -> None:
            for name in names[1:]:
                files.copy(self.store.path(names[0]), self.store.path(name))
            self.prune(itr, metrics)

        return SaveOptions(names[0], on_saved=on_saved)

    def prune(self, itr: int, metrics: Mapping[str, float]) -> None:
        """Delete what is no longer wanted, now that the files of ``itr`` are durable."""
        has_limit = self.keep_last is not None or self.best is not None
        if has_limit and name_of(itr) in self.names(itr, metrics):
            for number in self._retention.admit(itr, self._score(metrics)):
                self.store.prune(name_of(number))

    def missing(self, itr: int, iteration: int, metrics: Mapping[str, float]) -> list[str]:
        """Return those files of ``itr`` that a run resumed at this iteration has yet to write."""
        wait_for_writer()
        return [
            n for n in self.names(itr, metrics) if _iteration_in(self.store.path(n)) < iteration
        ]

    def last_is_after(self, iteration: int) -> bool:
        """Say whether ``params.npz`` is there, and was saved after this iteration."""
        wait_for_writer()
        return _iteration_in(self.store.path(LAST)) > iteration

    def set_aside_from(self, itr: int) -> None:
        """If the folder has higher numbers, they are another run's, as is all from ``itr`` on."""
        folder = self.store.directory
        found = [*self.store.newest_first(), *SnapshotStore(self.store.path(OLDER)).newest_first()]
        later = [
            it
            for it in found
            if it.itr is not None
            and it.record
            and it.record.kind == "params"
            and it.itr >= itr
            and _is_ours(it)
        ]
        if any(file.itr != itr for file in later):
            kept = earlier_runs.move_aside(folder, later)
            logger.info("%s had files from %d on, which are moved to %s.", folder, itr, kept.folder)
            self.forget_listing()

    def forget_listing(self) -> None:
        """List the folder again when it is next needed, as a rollback has taken files away."""
        for name in ("_found", "_retention"):
            vars(self).pop(name, None)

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
        for entry in self.store.newest_first():
            itr = entry.itr
            if entry.record and self.lineage and not self.lineage.includes(entry.record):
                continue
            # A copy that the user made under another number is the user's.
            if entry.record and itr is not None and os.path.basename(entry.path) == name_of(itr):
                found[itr] = self._score(entry.record.notes.get("metrics", {}))
        return found

    def _score(self, metrics: Mapping[str, Any]) -> float | None:
        return None if self.best is None else metrics.get(self.best.metric)


def _is_ours(file: SnapshotFile) -> bool:
    """Say whether a Snapshotter gave it its name. A copy under another is the user's."""
    names = LAST, name_of(file.itr or 0), f"snapshot_iter_{file.itr}.npz"
    return os.path.basename(file.path) in names


def _iteration_in(path: str) -> int:
    try:
        archive, record, _ = opening.open_verified(path)
    except (SnapshotError, OSError):
        return -1
    archive.close()
    return record.iteration
