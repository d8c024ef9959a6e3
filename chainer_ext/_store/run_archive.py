"""Numbered folders for the files of earlier runs, and the one rule for which are deleted."""

from __future__ import annotations

import enum
import os
import re
from typing import Callable, NamedTuple

from chainer_ext._fs import atomic
from chainer_ext._log import logger

# A job that crashes and restarts for a whole night must not fill the disk.
_UNFINISHED_KEPT = 3
_COMPLETE_KEPT, _COMPLETE_BYTES = 100, 50 << 30


class Worth(enum.Enum):
    """What became of an earlier run. Each kind has a budget of its own."""

    LEFTOVER = "abandoned by a rollback, or not finite"
    INTERRUPTED = "interrupted"
    COMPLETE = "finished or stopped"


class EarlierRun(NamedTuple):
    worth: Worth
    iterations: int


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
        self,
        newest: int,
        describe: Callable[[str], EarlierRun | None],
        delete: Callable[[str], None],
    ) -> None:
        """Delete the runs that are over their kind's budget. The ``newest`` always stays.

        Of the leftovers, the latest few stay. Of the interrupted runs, the longest few do. Complete
        runs stay until there are too many or they are too large, and then the oldest go.

        Args:
            describe: Describes the run in a folder, or returns ``None`` if it must never go.
            delete: Deletes the run in a folder.
        """
        numbers = sorted(set(self.numbers()) - {newest}, reverse=True)
        runs = {n: run for n in numbers if (run := describe(self.folder_of(n))) is not None}
        of = {worth: [n for n in runs if runs[n].worth is worth] for worth in Worth}
        of[Worth.INTERRUPTED].sort(key=lambda n: (-runs[n].iterations, n))
        unwanted = of[Worth.LEFTOVER][_UNFINISHED_KEPT:] + of[Worth.INTERRUPTED][_UNFINISHED_KEPT:]
        size = 0
        for count, number in enumerate(of[Worth.COMPLETE]):
            # The budget is checked before a run is counted, so even one huge run stays.
            if count >= _COMPLETE_KEPT or size > _COMPLETE_BYTES:
                unwanted.append(number)
            size += _size_of(self.folder_of(number))
        for number in unwanted:
            delete(self.folder_of(number))
            logger.info(
                "Deleted %s, a run of %d iterations that was %s, as enough such runs are kept.",
                *(self.folder_of(number), runs[number].iterations, runs[number].worth.value),
            )

    def summary(self) -> str:
        """Say how much is kept here, for a warning."""
        megabytes = _size_of(self.path) / 1e6
        return f"{self.path} now holds {len(self.numbers())} run(s) in {megabytes:,.1f} MB."

    def numbers(self) -> list[int]:
        """List the numbers that are in use."""
        names = os.listdir(self.path) if os.path.isdir(self.path) else []
        return [int(name) for name in names if re.fullmatch("[1-9][0-9]*", name)]


def _size_of(top: str) -> int:
    sizes = {}
    for folder, _, names in os.walk(top):
        for status in (os.lstat(os.path.join(folder, name)) for name in names):
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())
