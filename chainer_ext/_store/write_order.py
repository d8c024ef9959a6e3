"""Numbers a folder's snapshots in the order of writing, even if a machine's clock is wrong."""

from __future__ import annotations

import contextlib
import os
import time

from chainer_ext._store import catalog

_by_folder: dict[str, WriteOrder] = {}


class WriteOrder:
    """The highest ``Record.order`` in one folder. Get it with `of`.

    Another process may have saved since we last did. So the folder is listed again whenever it has
    changed since `note_own_changes`, and the files that are new or changed are read.
    """

    @classmethod
    def of(cls, directory: str) -> WriteOrder:
        """Return the instance that all writers to this folder in this process share."""
        folder = os.path.realpath(directory)
        if folder not in _by_folder:
            _by_folder[folder] = cls(folder)
        return _by_folder[folder]

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._highest = 0
        self._folder_version: tuple[int, ...] | None = None
        self._files_read: set[tuple[int, ...]] = set()

    def next(self) -> int:
        """Return an order above that of every snapshot in the folder."""
        if _version(self._folder) != self._folder_version:
            self._read_changed_files()
        self._highest = max(self._highest + 1, time.time_ns() // 1000)
        return self._highest

    def note_own_changes(self) -> None:
        """Call this after a save and its pruning, so that they cause no new listing."""
        self._folder_version = _version(self._folder)

    def _read_changed_files(self) -> None:
        present = set()
        for name in filter(catalog.may_be_snapshot, os.listdir(self._folder)):
            path = os.path.join(self._folder, name)
            with contextlib.suppress(OSError):
                version = _version(path)
                file = None if version in self._files_read else catalog.examine(path)
                if file is not None and file.record is not None:
                    self._highest = max(self._highest, file.record.order)
                present.add(version)
        self._files_read = present


def _version(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_ino, status.st_ctime_ns, status.st_size
