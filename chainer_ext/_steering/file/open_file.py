"""One open file that is, or was, the commands file, and how far it has been read.

A write is not atomic. While a writer may still be at work, its text is held back, so that half of
``set lr=0.01`` or of ``stop at epoch 50`` is never run.
"""

from __future__ import annotations

import contextlib
import os
import time
import zlib
from typing import Container, NamedTuple, Optional, Tuple

from chainer_ext._fs import inodes
from chainer_ext._steering.command import Command, UnreadableError, digest
from chainer_ext._steering.file.reconcile import Change
from chainer_ext._steering.parse import document

Signature = Optional[Tuple[int, int, int, int]]

#: On a file system that does not show writers, a text that looks unfinished is read only after
#: it has stayed unchanged for this long.
SETTLE_SECONDS = 0.05
#: How long a writer that has rewritten the file and keeps it open is waited for.
WRITER_WAIT_SECONDS = 1.0


def signature(status: os.stat_result) -> Signature:
    """The inode, size and time stamps: a change of the file changes at least one of them."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class FileVersion(NamedTuple):
    """What was read from a file that had changed. The fields are the arguments of ``merge``.

    ``file`` is ``None`` if the change is that the file was removed.
    """

    file: OpenFile | None
    commands: list[Command]
    change: Change
    digest: str = ""
    after_pause: bool = False


class OpenFile:
    """An open descriptor of the commands file. It stays valid after the file is replaced.

    Attributes:
        base: The base of commands that are appended to it; see ``reconcile``.
        name: The hidden name that we gave it when we replaced it.
        seen: Its signature at the last reading.
        unfinished: A writer is at work on it, so it has to be read again even if unchanged.
        fully_read: All that is in it has been read, but perhaps for half an appended line.
        blank: It holds no more than ``[]``.
        foreign: Its bytes, if nothing in them is a command. It may be someone else's file.
    """

    def __init__(self, descriptor: int, content: bytes = b"", base: str | None = None) -> None:
        self.descriptor = descriptor
        self.base = base
        self.name: str | None = None
        self.seen: Signature = None
        self.problem: str | None = None
        self.unfinished = self.blank = False
        self.fully_read = True
        self.foreign = b""
        self.active_at = time.monotonic()
        self._length, self._crc = len(content), zlib.crc32(content)
        self._read_before = base is not None
        self._waiting_since: float | None = None
        self._half_line = False

    def continue_in(self, descriptor: int) -> None:
        """Reads from this descriptor from now on. The text alone then shows what is new."""
        with contextlib.suppress(OSError):
            os.close(self.descriptor)
        self.descriptor = descriptor

    def changed(self) -> bool:
        """Whether `read` may find something new."""
        return self.unfinished or signature(os.fstat(self.descriptor)) != self.seen

    def read(
        self, receivers: Container[str], *, wait_for_writer: bool = True
    ) -> FileVersion | None:
        """Reads what has come since the last time, if it is ready and readable.

        Args:
            receivers: See `document.parse`.
            wait_for_writer: Do not read a text that a writer still has open. Set it when
                mistaking a part of the text for the whole could cancel or repeat a command.
        """
        before = signature(inodes.fresh_stat(self.descriptor))
        if self._half_line and before == self.seen and inodes.has_writer(self.descriptor):
            return None
        if before != self.seen:
            self.active_at = time.monotonic()
        self.seen = before
        self.unfinished = self.fully_read = self._half_line = False
        try:
            data = document.read_bytes(self.descriptor)
            grown = self._read_before and zlib.crc32(data[: self._length]) == self._crc
            whole_lines = data.endswith((b"\n", b"\r", b"\n\0"))
            writer = inodes.has_writer(self.descriptor)
            if writer is None and not (grown and (whole_lines or len(data) == self._length)):
                time.sleep(SETTLE_SECONDS)
            if writer or signature(os.fstat(self.descriptor)) != before:
                self.unfinished = True
                appending = grown and self.base is not None
                if not appending and (wait_for_writer or not whole_lines) and self._wait():
                    return None
                if not whole_lines and (appending or not data.endswith((b"]", b"}"))):
                    data = data[: max(data.rfind(b"\n") + 1, self._length if grown else 0)]
                    self._half_line = True
            version = self._parse(data, grown, receivers)
        except UnreadableError as error:
            if not (self.unfinished and self._wait()):
                self.problem, self.unfinished = str(error), False
            self._half_line = False
            return None
        self.unfinished = self._half_line
        self.problem, self.fully_read, self._waiting_since = None, True, None
        self._length, self._crc, self._read_before = len(data), zlib.crc32(data), True
        self.blank = len(data) < 100 and b"".join(data.split()) in (b"", b"[]")
        if version is not None and version.change is not Change.APPENDED:
            is_ours = self.blank or any(_is_command(c, receivers) for c in version.commands)
            self.foreign = b"" if is_ours else data
        return version

    def close(self) -> None:
        """Closes the file, and removes its hidden name if it has one."""
        with contextlib.suppress(OSError):
            os.close(self.descriptor)
        if self.name is not None:
            with contextlib.suppress(OSError):
                os.unlink(self.name)

    def _wait(self) -> bool:
        self._waiting_since = self._waiting_since or time.monotonic()
        return time.monotonic() - self._waiting_since < WRITER_WAIT_SECONDS

    def _parse(self, data: bytes, grown: bool, receivers: Container[str]) -> FileVersion | None:
        if grown and len(data) == self._length:
            return None
        grown = grown and self.base is not None
        if grown and data.endswith(b"\n", 0, self._length):
            # If this fails, reading the whole gives the error its right line.
            with contextlib.suppress(UnreadableError):
                return FileVersion(
                    self, document.parse(data[self._length :], receivers), Change.APPENDED
                )
        change = Change.GROWN if grown else Change.SAVED
        return FileVersion(self, document.parse(data, receivers), change, digest(data))


def _is_command(command: Command, receivers: Container[str]) -> bool:
    return command.uid is not None or (command.name in receivers and command.problem is None)
