"""The subfolder ``older``: snapshots from further back, and the newest one with finite weights.

Its files are hard links to snapshots that were about to be replaced, so keeping one writes nothing.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from chainer_ext._fs import atomic, files
from chainer_ext._store import catalog
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import START, Record
from chainer_ext._store.retention import least_missed


class OlderLimit(NamedTuple):
    """How many older snapshots to keep, and in how many bytes."""

    files: int
    size: float


DEFAULT_LIMIT = OlderLimit(8, 1 << 30)


class OlderSnapshots:
    """The older snapshots of one folder, as seen by the save that writes ``newest``."""

    def __init__(self, directory: str, newest: Record) -> None:
        self._parent = directory
        self._directory = os.path.join(directory, catalog.OLDER)
        self._newest = newest
        self._lineage = Lineage.of(newest)

    def add(self, path: str, record: Record) -> str:
        """Give a snapshot a second name here, and return that path."""
        unit = "step" if record.kind == "loop" else "iter"
        target = os.path.join(self._directory, f"snapshot_{unit}_{record.iteration}.npz")
        if os.path.exists(target) and not os.path.samefile(path, target):
            files.remove(target)  # It is of the same iteration, or has been set aside.
        files.link(path, target)
        # The name that it has now is about to go.
        atomic.sync_folder(self._directory)
        atomic.sync_folder(self._parent)
        return target

    def last_finite(self) -> catalog.SnapshotFile | None:
        """Return the newest snapshot here of this history whose weights are finite."""
        own = (file for file in self._list() if file.record and self._lineage.includes(file.record))
        return next((file for file in own if file.record and file.record.is_finite), None)

    def prune(self, limit: OlderLimit) -> None:
        """Delete what is beyond the limit."""
        own = {}
        for path, record in self._deletable():
            if self._lineage.includes(record):
                own[record.iteration] = path
        sizes = {iteration: os.path.getsize(path) for iteration, path in own.items()}
        # The run's start always stays, and counts towards the limit.
        starts = [path for path, it, _ in self._list() if it and it.reason == START]
        count, size = limit.files - len(starts), limit.size - sum(map(os.path.getsize, starts))
        while sizes and (len(sizes) > count or sum(sizes.values()) > size):
            iteration = least_missed(sorted(sizes), self._newest.iteration)
            files.remove(own[iteration])
            del sizes[iteration]

    def make_room(self) -> bool:
        """Delete one file because the disk is full. Returns whether there was one to delete."""
        paths = {record.iteration: path for path, record in self._deletable()}
        if paths:
            files.remove(paths[least_missed(sorted(paths), self._newest.iteration)])
        return bool(paths)

    def _list(self) -> list[catalog.SnapshotFile]:
        return catalog.scan(self._directory)

    def _deletable(self) -> list[tuple[str, Record]]:
        """List our own files, but for the one to go back to while the weights are not finite."""
        needed = None if self._newest.is_finite else self.last_finite()
        return [
            (path, record)
            for path, record, _ in self._list()
            if record is not None and record.order and record.kind == self._newest.kind
            if record.reason != START
            if needed is None or path != needed.path
            if os.path.basename(path).endswith(f"_{record.iteration}.npz")
        ]
