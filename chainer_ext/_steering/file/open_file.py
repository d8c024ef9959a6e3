"""One open file that is, or was, the commands file, and how far it has been read.

Writers do not write in one step. A text is held back while its writer may be in the middle of
it, so that half of ``set lr=0.01`` or of ``stop at epoch 50`` is never run.
"""

from __future__ import annotations

import contextlib
import os
import time
import zlib
from dataclasses import dataclass
from typing import Container, Optional, Tuple

from chainer_ext._fs import inodes
from chainer_ext._steering.command import Command, UnreadableError, digest
from chainer_ext._steering.file.reconcile import Change
from chainer_ext._steering.parse import document

Signature = Optional[Tuple[int, int, int, int]]

#: How long a text that looks unfinished must stand still, where its writer cannot be seen.
SETTLE_SECONDS = 0.05
#: How long a writer that has rewritten the file and keeps it open is waited for.
PATIENCE_SECONDS = 1.0


def signature(status: os.stat_result) -> Signature:
    """What changes when a file does."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class Version:
    """What a source holds that is new. ``source`` is ``None`` for a file that was removed."""

    source: Source | None
    commands: list[Command]
    change: Change
    digest: str = ""
    unhurried: bool = False


class Source:
    """An open file, whatever its name is by now.

    Attributes:
        base: What commands appended to it are typed into; see ``merge``.
        name: The hidden name that we gave it when we replaced it.
        seen: Its signature at the last reading.
        unfinished: A writer is at work on it, so it has to be read again even if unchanged.
        understood: All that is in it has been read, but perhaps for half an appended line.
        blank: It holds no more than ``[]``.
    """

    def __init__(self, descriptor: int, content: bytes = b"", base: str | None = None) -> None:
        self.descriptor = descriptor
        self.inode = os.fstat(descriptor).st_ino
        self.base = base
        self.name: str | None = None
        self.seen: Signature = None
        self.problem: str | None = None
        self.unfinished = self.blank = False
        self.understood = True
        self.active_at = time.monotonic()
        self._length, self._crc = len(content), zlib.crc32(content)
        self._read_before = base is not None
        self._waiting_since: float | None = None
        self._half_line = False

    def changed(self) -> bool:
        """Whether `read` may give something."""
        return self.unfinished or signature(os.fstat(self.descriptor)) != self.seen

    def read(self, receivers: Container[str], *, cautious: bool = True) -> Version | None:
        """Reads what has come since the last time, if it is ready and readable.

        Args:
            receivers: See `document.parse`.
            cautious: Whether a part of a text, taken for the whole, could cancel or repeat
                a command.
        """
        before = signature(os.fstat(self.descriptor))
        if self._half_line and before == self.seen and inodes.has_writer(self.descriptor):
            return None
        if before != self.seen:
            self.active_at = time.monotonic()
        self.seen = before
        self.unfinished = self.understood = self._half_line = False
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
                if not appending and (cautious or not whole_lines) and self._wait():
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
        self.problem, self.understood, self._waiting_since = None, True, None
        self._length, self._crc, self._read_before = len(data), zlib.crc32(data), True
        self.blank = len(data) < 100 and b"".join(data.split()) in (b"", b"[]")
        return version

    def close(self) -> None:
        """Lets go of the file, and of our name for it."""
        with contextlib.suppress(OSError):
            os.close(self.descriptor)
        if self.name is not None:
            with contextlib.suppress(OSError):
                os.unlink(self.name)

    def _wait(self) -> bool:
        self._waiting_since = self._waiting_since or time.monotonic()
        return time.monotonic() - self._waiting_since < PATIENCE_SECONDS

    def _parse(self, data: bytes, grown: bool, receivers: Container[str]) -> Version | None:
        if grown and len(data) == self._length:
            return None
        grown = grown and self.base is not None
        if grown and data.endswith(b"\n", 0, self._length):
            # If this fails, reading the whole gives the error its right line.
            with contextlib.suppress(UnreadableError):
                return Version(
                    self, document.parse(data[self._length :], receivers), Change.APPENDED
                )
        change = Change.GROWN if grown else Change.SAVED
        return Version(self, document.parse(data, receivers), change, digest(data))
