"""Numbered folders for the files of earlier runs, which a new run would otherwise replace."""

from __future__ import annotations

import os
import re
from typing import Callable

from chainer_ext._fs import atomic
from chainer_ext._store.retention import Leaderboard

# A job that crashes and restarts for a whole night must not fill the disk.
_LONGEST_KEPT = 3


class RunArchive:
    """The folder ``earlier_runs``, with a subfolder ``1``, ``2``, ... for each run."""

    NAME = "earlier_runs"

    def __init__(self, directory: str) -> None:
        self.path = os.path.join(directory, self.NAME)

    def folder_of(self, number: int) -> str:
        return os.path.join(self.path, str(number))

    def next_number(self, above: int = 0) -> int:
        return max([above, *self.numbers()]) + 1

    def sync(self, number: int) -> None:
        """Make the names of a run's files durable, and the name of its folder."""
        for folder, _, _ in os.walk(self.folder_of(number)):
            atomic.sync_folder(folder)
        atomic.sync_folder(self.path)
        atomic.sync_folder(os.path.dirname(self.path))

    def prune(
        self, newest: int, length_of: Callable[[str], int | None], delete: Callable[[str], None]
    ) -> None:
        """Delete all but the newest and the three longest, of which the earlier of equals stays.

        Args:
            length_of: The iterations of the run in a folder, or ``None`` if it must never go.
            delete: Deletes the run in a folder.
        """
        lengths = {n: length_of(self.folder_of(n)) for n in self.numbers() if n != newest}
        ranks = [(-length, n) for n, length in lengths.items() if length is not None]
        for _, number in Leaderboard(_LONGEST_KEPT).add(*ranks):
            delete(self.folder_of(number))

    def summary(self) -> str:
        """Say how much is kept here, for a warning."""
        sizes = {}
        for folder, _, names in os.walk(self.path):
            for status in (os.lstat(os.path.join(folder, name)) for name in names):
                sizes[status.st_ino] = status.st_size
        megabytes = sum(sizes.values()) / 1e6
        return f"{self.path} now holds {len(self.numbers())} run(s) in {megabytes:,.1f} MB."

    def numbers(self) -> list[int]:
        """List the numbers that are in use."""
        names = os.listdir(self.path) if os.path.isdir(self.path) else []
        return [int(name) for name in names if re.fullmatch("[1-9][0-9]*", name)]
