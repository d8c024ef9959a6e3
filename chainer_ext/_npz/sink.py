"""A buffered file writer that has the kernel write to the disk while more bytes are produced.

Small pieces are gathered into one write. The kernel is told to start on what it has been given,
so the ``fsync`` at the end finds little left to do.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import io
import os
from typing import Any, BinaryIO

_GATHER_BYTES = 256 << 10
_WRITE_BACK_BYTES = 8 << 20
_SYNC_FILE_RANGE_WRITE = 2


class Sink:
    """Appends to a binary file, and never seeks. Leaving its ``with`` block flushes it.

    Args:
        file: Where the bytes go.
        write_back: Whether ``file`` is a new file of ours that will be synced.

    Attributes:
        position: The offset in the file of the next byte.
    """

    def __init__(self, file: BinaryIO, *, write_back: bool) -> None:
        self._file = file
        self._gathered = bytearray()
        self._start_write_back = _sync_file_range() if write_back else None
        try:
            self.position = file.tell()
        except (AttributeError, OSError):
            self.position = 0
        self._written_back = self.position

    def __enter__(self) -> Sink:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._flush()

    def write(self, data: bytes | bytearray | memoryview) -> None:
        """Appends ``data``, which the caller may change as soon as this returns."""
        self.position += len(data)
        if len(data) < _GATHER_BYTES:
            self._gathered += data
            if len(self._gathered) < _GATHER_BYTES:
                return
            self._flush()
        else:
            self._flush()
            self._send(data)
        pending = self.position - self._written_back
        if self._start_write_back and pending >= _WRITE_BACK_BYTES:
            # The last page is still growing, and would be written twice.
            pending -= self.position % _WRITE_BACK_BYTES
            # Only a hint: an error in writing is reported by the fsync.
            self._start_write_back(
                self._file.fileno(), self._written_back, pending, _SYNC_FILE_RANGE_WRITE
            )
            self._written_back += pending

    def _flush(self) -> None:
        if self._gathered:
            gathered, self._gathered = self._gathered, bytearray()
            self._send(gathered)

    def _send(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            count = self._file.write(rest)
            # An unbuffered file may take a part; a home-made one may not say how much it took.
            if count is None:
                if _is_non_blocking(self._file):
                    raise BlockingIOError(errno.EAGAIN, "The file is full; put it in blocking mode")
                return
            if count == 0:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            rest = rest[count:]


def _is_non_blocking(file: BinaryIO) -> bool:
    try:
        return isinstance(file, io.RawIOBase) and not os.get_blocking(file.fileno())
    except OSError:
        return False


@functools.lru_cache(maxsize=None)
def _sync_file_range() -> Any:
    function = getattr(ctypes.CDLL(None), "sync_file_range", None)  # Linux only.
    if function is not None:
        function.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
    return function
