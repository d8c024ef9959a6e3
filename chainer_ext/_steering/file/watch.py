"""Seeing every version of the commands file, and replacing it without losing one.

A writer that opened the file before it was replaced, by us or by anyone, goes on writing to the
old one. So replaced files are kept open and read until nobody can be writing to them.
"""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace
from typing import Container, Iterator

from chainer_ext._fs import inodes
from chainer_ext._log import logger
from chainer_ext._steering.command import UnreadableError, new_uid
from chainer_ext._steering.file.open_file import (
    SETTLE_SECONDS,
    Signature,
    Source,
    Version,
    signature,
)
from chainer_ext._steering.file.reconcile import Change
from chainer_ext._steering.parse import document

# The coarsest time stamps in use, FAT's, are two seconds apart.
_TICK_SECONDS = 2
# How long a quiet replaced file is kept, where its writers can be seen and where they cannot.
_KEEP_SECONDS, _KEEP_BLIND_SECONDS = 2.0, 60.0
_MOST_KEPT = 32
_NEVER_SEEN: Signature = (-1, -1, -1, -1)


class Watch:
    """The file at ``path``, and the files that were there.

    Attributes:
        problem: Why the file now there cannot be read.
    """

    def __init__(self, path: str, receivers: Container[str]) -> None:
        self.path = path
        self.current: Source | None = None
        self.problem: str | None = None
        self._receivers = receivers
        self._seen = _NEVER_SEEN
        self._replaced: list[Source] = []
        self._held: list[Source] = []
        self._again = False
        self._recheck_at: float | None = None

    def changed(self) -> bool:
        """Whether `versions` may give something. For a file left alone this is one ``stat``."""
        if self._stat() != self._seen or self._again:
            return True
        return bool(self._held) and any(map(_changed, self._held))

    def versions(self, *, cautious: bool = True) -> Iterator[Version]:
        """What is new, oldest first. Merge each before asking for the next."""
        seen, previous = self._stat(), self.current
        if seen is None and previous is not None:
            # Some editors move the file away before they write it again.
            time.sleep(SETTLE_SECONDS)
            seen = self._stat()
        due = seen != self._seen or self._again
        removed = seen is None and self._seen is not None
        self._seen, self._again = seen, False
        if due:
            self._open()
        for source in self._replaced:
            if _changed(source):
                yield from self._read(source, cautious)
        if self.current is not None and due:
            for version in self._read(self.current, cautious):
                self._recheck_at = time.monotonic() + _TICK_SECONDS
                yield replace(version, unhurried=_seconds_between(previous, self.current) > 1)
            self.problem, self._again = self.current.problem, self.current.unfinished
            if self.problem is not None and self.current.active_at > time.monotonic() - 1:
                self._recheck_at = time.monotonic() + _TICK_SECONDS
        elif removed and self.problem is None:
            yield Version(None, [], Change.SAVED)

    def left_over(self) -> Iterator[Version]:
        """The replaced files of a run that was killed."""
        folder, prefix = os.path.split(self._hidden(""))
        with contextlib.suppress(OSError):
            for name in sorted(n for n in os.listdir(folder) if n.startswith(prefix)):
                source = self._keep(os.path.join(folder, name))
                for version in self._read(source, False) if source else ():
                    yield replace(version, change=Change.LEFT_OVER)
                if source:
                    # It may be a rewrite of ours that the kill cut short.
                    source.problem = None

    def tend(self) -> None:
        """The work of once a second: makes `changed` notice what one ``stat`` cannot."""
        # Opening makes an NFS client ask the server, instead of its cache of up to a minute.
        with contextlib.suppress(OSError, UnreadableError):
            os.close(document.open_file(self.path))
        if self._recheck_at is not None and time.monotonic() > self._recheck_at:
            # A second write of the same size may have fallen within one time stamp.
            self._recheck_at, self._again = None, True
        self._again |= self.current is None and self.problem is not None

    def release(self, *, crowded: bool = False) -> None:
        """Lets go of the replaced files that are read to the end, and that nobody has open."""
        self._held = []
        for source in list(self._replaced):
            writer = inodes.has_writer(source.descriptor)
            quiet = time.monotonic() - source.active_at
            keep = 1.0 if crowded else _KEEP_BLIND_SECONDS if writer is None else _KEEP_SECONDS
            if writer or _changed(source) or (writer is None and quiet < 1):
                self._held.append(source)
            elif quiet > keep or _moved_by_user(source):
                self._replaced.remove(source)
                self._discard(source)

    @property
    def settled(self) -> bool:
        """Whether all that is in the file has been read, so that it may be replaced."""
        return self.problem is None and (self.current is None or self.current.understood)

    def crowded(self) -> bool:
        """Whether so many replaced files are open that the next rewrite had better wait."""
        if len(self._replaced) >= _MOST_KEPT:
            self.release(crowded=True)
        return len(self._replaced) >= _MOST_KEPT

    def rewrite(self, content: bytes, base: str) -> bool:
        """Puts ``content`` in place, unless the file has been saved anew since it was read."""
        path, name = os.path.realpath(self.path), self._hidden(new_uid())
        try:
            self._write(name, content)
            source = Source(os.open(name, os.O_RDONLY), content, base)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(name)
            raise
        source.name = name
        try:
            now, seen = self._stat(), self._seen
            if now is None or seen is None:
                done = now == seen and inodes.create(name, path)
            else:
                # Appends may never pause, and are not lost by going ahead.
                done = now == seen or (now[0] == seen[0] and now[1] > seen[1])
                if done:
                    inodes.exchange(name, path)
        except OSError:
            source.close()
            raise
        if not done:
            source.close()
            return False
        source.name = None
        self._succeed(source, name)
        return True

    def remove(self) -> None:
        """Takes the file away. What is being written to it is still read."""
        if self.current is not None:
            name = self._hidden(new_uid())
            os.rename(os.path.realpath(self.path), name)
            self._succeed(None, name)

    def close(self) -> None:
        """Lets go of every file."""
        for source in self._replaced:
            self._discard(source)
        if self.current is not None:
            self.current.close()
        self.current, self._replaced, self._held = None, [], []

    def _stat(self) -> Signature:
        try:
            return signature(os.stat(self.path))
        except FileNotFoundError:
            return None
        except OSError as error:
            return -1, error.errno or 0, 0, 0

    def _hidden(self, suffix: str) -> str:
        folder, name = os.path.split(os.path.realpath(self.path))
        return os.path.join(folder, f".{name}.replaced-{suffix}")

    def _open(self) -> None:
        opened, self.problem = None, None
        try:
            opened = Source(document.open_file(self.path))
        except FileNotFoundError:
            pass
        except (UnreadableError, OSError) as error:
            self.problem = str(error)
        if opened and self.current and opened.inode == self.current.inode:
            opened.close()
            return
        if self.current is not None:
            # Its writer has saved over it, so a complaint about it is out of date.
            self.current.problem, self.current.active_at = None, time.monotonic()
            self._replaced.append(self.current)
        self.current = opened

    def _read(self, source: Source, cautious: bool) -> Iterator[Version]:
        try:
            version = source.read(self._receivers, cautious=cautious)
        except OSError as error:
            source.problem, source.unfinished = str(error.strerror), False
        else:
            if version is not None:
                yield version

    def _write(self, name: str, content: bytes) -> None:
        with open(name, "xb") as file:
            file.write(content)
            file.flush()
            with contextlib.suppress(OSError):
                if self.current is not None:
                    os.fchmod(file.fileno(), os.fstat(self.current.descriptor).st_mode & 0o777)
                # Dated back, so that any later write changes the time stamp, however coarse.
                earlier = os.fstat(file.fileno()).st_mtime - _TICK_SECONDS
                os.utime(file.fileno(), (earlier, earlier))
            os.fsync(file.fileno())

    def _succeed(self, source: Source | None, name: str) -> None:
        """Makes ``source`` the current file; ``name`` holds the one that it displaced."""
        old, self.current = self.current, source
        if old is not None:
            old.active_at = time.monotonic()
            self._replaced.append(old)
        with contextlib.suppress(OSError):
            inode = os.stat(name).st_ino
            if old is not None and inode == old.inode:
                old.name = name
            else:
                self._keep(name)
        # Both files are looked at once more: a writer may have been quicker than we are.
        self._seen = _NEVER_SEEN if source else None
        self._again, self._recheck_at = True, None

    def _keep(self, name: str) -> Source | None:
        try:
            source = Source(document.open_file(name))
        except (OSError, UnreadableError):
            return None
        source.name = name
        self._replaced.append(source)
        return source

    def _discard(self, source: Source) -> None:
        if source.problem is not None and source.name is not None:
            kept = f"{self.path}.unread-{new_uid()[:4]}"
            with contextlib.suppress(OSError):
                os.rename(source.name, kept)
                logger.warning(
                    "A save of %s crossed our rewrite and cannot be read (%s). It is kept as %s.",
                    *(self.path, source.problem, kept),
                )
        source.close()


def _changed(source: Source) -> bool:
    try:
        return source.changed()
    except OSError:
        return False


def _moved_by_user(source: Source) -> bool:
    """Whether it lives on under a name such as ``commands.bak``, where edits are not for us."""
    with contextlib.suppress(OSError):
        return source.name is None and os.fstat(source.descriptor).st_nlink > 0
    return True


def _seconds_between(old: Source | None, new: Source) -> float:
    return (new.seen[2] - old.seen[2]) / 1e9 if old and old.seen and new.seen else 0.0
