"""Numbered folders for the files of earlier runs, which a new run would otherwise replace."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
from typing import Callable

from chainer_ext._fs import atomic

# A job that crashes and restarts for a whole night must not fill the disk.
_LONGEST_KEPT = 3
_COPY_BYTES = 4 << 20


class RunArchive:
    """A folder of ``1``, ``2``, ..., made when the first is needed."""

    def __init__(self, path: str) -> None:
        self.path = path

    def room(self, number: int) -> str:
        return os.path.join(self.path, str(number))

    def next_number(self, above: int = 0) -> int:
        return max([above, *self._numbers()]) + 1

    def sync(self, number: int) -> None:
        """Make the names in a room durable, and the room's own."""
        for folder, _, _ in os.walk(self.room(number)):
            atomic.sync_folder(folder)
        atomic.sync_folder(self.path)
        atomic.sync_folder(os.path.dirname(self.path))

    def prune(self, newest: int, length_of: Callable[[str], int | None]) -> None:
        """Delete all but the newest and the three longest, of which the earlier of equals stays.

        Args:
            length_of: The iterations of the run in a room, or ``None`` if it must never go.
        """
        lengths = {n: length_of(self.room(n)) for n in self._numbers() if n != newest}
        ranked = sorted((-length, n) for n, length in lengths.items() if length is not None)
        for _, number in ranked[_LONGEST_KEPT:]:
            shutil.rmtree(self.room(number), ignore_errors=True)

    def summary(self) -> str:
        """Say how much is kept here, for a warning."""
        sizes = {}
        for folder, _, names in os.walk(self.path):
            for status in (os.lstat(os.path.join(folder, name)) for name in names):
                sizes[status.st_ino] = status.st_size
        megabytes = sum(sizes.values()) / 1e6
        return f"{self.path} now holds {len(self._numbers())} run(s) in {megabytes:,.1f} MB."

    def _numbers(self) -> list[int]:
        names = os.listdir(self.path) if os.path.isdir(self.path) else []
        return [int(name) for name in names if re.fullmatch("[1-9][0-9]*", name)]


def copy(path: str, target: str) -> None:
    """Copy a file, so that ``target`` is whole or as it was."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    with open(path, "rb") as source, atomic.commit(target) as file:
        shutil.copyfileobj(source, file, _COPY_BYTES)


def link(path: str, target: str) -> None:
    """Give a second name to a file that is never changed in place, unless that name is taken."""
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.link(os.path.realpath(path), target)
    except FileExistsError:
        pass
    except OSError:
        if not os.path.exists(target):
            copy(path, target)


def move(path: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    try:
        os.replace(path, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy(path, target)
    # Renaming onto another name of the same file leaves both names.
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)
