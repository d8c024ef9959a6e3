"""Reads every version of the commands file, and replaces the file without losing a write.

A writer that opened the file before it was replaced, by us or by anyone, goes on writing to the
old one. So replaced files are kept open and read until nobody can be writing to them.

A network file system may give a new file the inode number of the old one, or one file two numbers.
So a changed path is always opened anew, and the text decides what is new in it.
"""

from __future__ import annotations

import contextlib
import os
import time
from typing import Container, Iterator

from chainer_ext._fs import atomic, inodes, lease
from chainer_ext._log import logger
from chainer_ext._steering.command import UnreadableError, digest, new_uid
from chainer_ext._steering.file.open_file import (
    SETTLE_SECONDS,
    FileVersion,
    OpenFile,
    Signature,
    signature,
)
from chainer_ext._steering.file.reconcile import Change
from chainer_ext._steering.parse import document

# The coarsest time stamps in use, FAT's, are two seconds apart.
_TICK_SECONDS = 2
# How long an unchanged replaced file stays open: if the file system shows writers, and if not.
_KEEP_SECONDS, _KEEP_BLIND_SECONDS = 2.0, 60.0
_MAX_REPLACED = 32
_NEVER_SEEN: Signature = (-1, -1, -1, -1)


class FileWatcher:
    """Follows the file at ``path``, and the replaced files that may still be written to.

    Attributes:
        problem: Why the file now there cannot be read.
    """

    def __init__(self, path: str, receivers: Container[str]) -> None:
        self.path = path
        self.current: OpenFile | None = None
        self.problem: str | None = None
        self._receivers = receivers
        self._seen = _NEVER_SEEN
        self._replaced: list[OpenFile] = []
        self._being_written: list[OpenFile] = []
        self._read_again = False
        self._recheck_at: float | None = None

    def changed(self) -> bool:
        """Whether `versions` may give something. For a file left alone this is one ``stat``."""
        # For a file that stays missing, `stat` would make an exception at each iteration.
        is_missing = self._seen is None and not os.access(self.path, os.F_OK, follow_symlinks=False)
        if self._read_again or (not is_missing and self._stat() != self._seen):
            return True
        return bool(self._being_written) and any(map(_changed, self._being_written))

    def versions(self, *, wait_for_writer: bool = True) -> Iterator[FileVersion]:
        """Reads the new versions, oldest first. Merge each before asking for the next."""
        seen, previous = self._stat(), self.current
        if seen is None and previous is not None:
            # Some editors move the file away before they write it again.
            time.sleep(SETTLE_SECONDS)
            seen = self._stat()
        due = seen != self._seen or self._read_again
        removed = seen is None and self._seen is not None
        self._seen, self._read_again = seen, False
        if due:
            self._open()
        for file in self._replaced:
            if _changed(file):
                yield from self._read(file, wait_for_writer)
        if self.current is not None and due:
            for version in self._read(self.current, wait_for_writer):
                self._recheck_at = time.monotonic() + _TICK_SECONDS
                yield version._replace(after_pause=_seconds_between(previous, self.current) > 1)
            self.problem, self._read_again = self.current.problem, self.current.unfinished
            if self.problem is not None and self.current.active_at > time.monotonic() - 1:
                self._recheck_at = time.monotonic() + _TICK_SECONDS
        elif removed and self.problem is None:
            yield FileVersion(None, [], Change.SAVED)

    def leftovers(self) -> Iterator[FileVersion]:
        """Reads the hidden replaced files that a killed run left behind."""
        folder, prefix = os.path.split(self._hidden(""))
        with contextlib.suppress(OSError):
            for name in sorted(n for n in os.listdir(folder) if n.startswith(prefix)):
                file = self._keep(os.path.join(folder, name))
                for version in self._read(file, False) if file else ():
                    yield version._replace(change=Change.LEFTOVER)
                if file:
                    # It may be a rewrite of ours that the kill cut short.
                    file.problem = None

    def refresh(self) -> None:
        """Makes `changed` notice what a ``stat`` alone can miss. Call it once a second."""
        _ask_server(self.path)
        for file in self._replaced:
            _ask_server(file.name)
        if self._recheck_at is not None and time.monotonic() > self._recheck_at:
            # A second write of the same size may have fallen within one time stamp.
            self._recheck_at, self._read_again = None, True
        self._read_again |= self.current is None and self.problem is not None

    def release(self, *, crowded: bool = False) -> None:
        """Closes the replaced files that are fully read and that no writer has open."""
        self._being_written = []
        for file in list(self._replaced):
            writer = inodes.has_writer(file.descriptor)
            quiet = time.monotonic() - file.active_at
            keep = 1.0 if crowded else _KEEP_BLIND_SECONDS if writer is None else _KEEP_SECONDS
            is_due = quiet > keep or _has_other_name(file)
            if is_due:
                _ask_server(file.name)
            if writer or _changed(file) or (writer is None and quiet < 1):
                self._being_written.append(file)
            elif is_due:
                self._replaced.remove(file)
                self._discard(file)

    @property
    def fully_read(self) -> bool:
        """Whether all that is in the file has been read, so that it may be replaced."""
        return self.problem is None and (self.current is None or self.current.fully_read)

    def is_shared(self) -> bool:
        """Whether the file has a second name, as after ``cp -al``. A rewrite ends that."""
        with contextlib.suppress(OSError):
            return self.current is not None and os.fstat(self.current.descriptor).st_nlink > 1
        return False

    def is_crowded(self) -> bool:
        """Whether so many replaced files are open that the next rewrite had better wait."""
        if len(self._replaced) >= _MAX_REPLACED:
            self.release(crowded=True)
        return len(self._replaced) >= _MAX_REPLACED

    def rewrite(self, content: bytes, base: str) -> bool:
        """Puts ``content`` in place, unless the file has been saved anew since it was read."""
        path, name = os.path.realpath(self.path), self._hidden(new_uid())
        try:
            self._write(name, content)
            file = OpenFile(os.open(name, os.O_RDONLY), content, base)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(name)
            raise
        file.name = name
        try:
            self._prepare_to_replace()
            now, seen = self._stat(), self._seen
            if now is None or seen is None:
                done = now == seen and inodes.create(name, path)
            else:
                # Appends may never pause, and are not lost by going ahead.
                done = now == seen or (now[0] == seen[0] and now[1] > seen[1])
                if done:
                    inodes.exchange(name, path, self._follow)
        except OSError:
            file.close()
            raise
        if not done:
            file.close()
            return False
        file.name = None
        self._switch_to(file, name)
        # Otherwise a power cut could bring back the old text, after the journal has noted the new.
        atomic.sync_folder(os.path.dirname(path))
        return True

    def remove(self) -> None:
        """Takes the file away. What is being written to it is still read."""
        if self.current is not None:
            name = self._hidden(new_uid())
            self._prepare_to_replace()
            os.rename(os.path.realpath(self.path), name)
            self._switch_to(None, name)

    def close(self) -> None:
        """Closes every file."""
        for file in self._replaced:
            self._discard(file)
        if self.current is not None:
            self.current.close()
        self.current, self._replaced, self._being_written = None, [], []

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
        descriptor, self.problem = None, None
        try:
            descriptor = document.open_file(self.path)
        except FileNotFoundError:
            pass
        except (UnreadableError, OSError) as error:
            self.problem = str(error)
        if descriptor is not None and self.current and _may_be_same(descriptor, self.current):
            self.current.continue_in(descriptor)
            return
        if self.current is not None:
            # Its writer has saved over it, so a complaint about it is out of date.
            self.current.problem, self.current.active_at = None, time.monotonic()
            self._replaced.append(self.current)
        self.current = None if descriptor is None else OpenFile(descriptor)

    def _prepare_to_replace(self) -> None:
        """Checks that the folder is still ours, and copies a text that holds no command."""
        lease.require(self.path)
        if self.current is not None and self.current.foreign:
            copy = f"{self.path}.unread-{digest(self.current.foreign)[:8]}"
            atomic.write_bytes(copy, self.current.foreign)
            logger.warning("Nothing in %s is a command. Its text is kept as %s.", self.path, copy)
            self.current.foreign = b""

    def _follow(self, name: str) -> None:
        """Goes on reading the current file under the name that it gets as it is replaced."""
        if self.current is not None:
            with contextlib.suppress(OSError, UnreadableError):
                self.current.continue_in(document.open_file(name))
                self.current.name = name
                # FUSE renames onto a file that is still open in two steps, and an append between
                # them would be lost. This call gives it the time to close the old name.
                _ask_server(name)

    def _read(self, file: OpenFile, wait_for_writer: bool) -> Iterator[FileVersion]:
        try:
            version = file.read(self._receivers, wait_for_writer=wait_for_writer)
        except OSError as error:
            file.problem, file.unfinished = str(error.strerror), False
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

    def _switch_to(self, file: OpenFile | None, name: str) -> None:
        """Makes ``file`` the current file; ``name`` holds the one that it displaced."""
        self._follow(name)
        old, self.current = self.current, file
        if old is not None:
            old.active_at = time.monotonic()
            self._replaced.append(old)
        # Both files are looked at once more: a writer may have been quicker than we are.
        self._seen = _NEVER_SEEN if file else None
        self._read_again, self._recheck_at = True, None

    def _keep(self, name: str) -> OpenFile | None:
        try:
            file = OpenFile(document.open_file(name))
        except (OSError, UnreadableError):
            return None
        file.name = name
        self._replaced.append(file)
        return file

    def _discard(self, file: OpenFile) -> None:
        if file.problem is not None and file.name is not None:
            kept = f"{self.path}.unread-{new_uid()[:4]}"
            with contextlib.suppress(OSError):
                os.rename(file.name, kept)
                logger.warning(
                    "A save of %s crossed our rewrite and cannot be read (%s). It is kept as %s.",
                    *(self.path, file.problem, kept),
                )
        file.close()


def _changed(file: OpenFile) -> bool:
    try:
        return file.changed()
    except OSError:
        return False


def _ask_server(path: str | None) -> None:
    """Makes the next ``stat`` true. A network file system may cache one for up to a minute."""
    if path is not None:
        with contextlib.suppress(OSError, UnreadableError):
            descriptor = document.open_file(path)
            try:
                inodes.fresh_stat(descriptor)
            finally:
                os.close(descriptor)


def _may_be_same(descriptor: int, file: OpenFile) -> bool:
    """Whether a descriptor may be of this file. If not, both must be read."""
    with contextlib.suppress(OSError):
        return os.path.sameopenfile(descriptor, file.descriptor)
    return True  # The old one is stale, so there is nothing more to read from it.


def _has_other_name(file: OpenFile) -> bool:
    """Whether it is also a file such as ``commands.bak``. Edits there are not commands."""
    with contextlib.suppress(OSError):
        return os.fstat(file.descriptor).st_nlink > (0 if file.name is None else 1)
    return True


def _seconds_between(old: OpenFile | None, new: OpenFile) -> float:
    return (new.seen[2] - old.seen[2]) / 1e9 if old and old.seen and new.seen else 0.0
