"""Writing a large file past the page cache, on local Linux file systems.

Filling the page cache costs more processor time than a fast disk needs for the write itself, and
it evicts the training's data set. Here the bytes are copied into a small ring of aligned buffers,
which a second thread hands to the disk. The file still needs its ``fsync``.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import queue
import sys
import threading

import numpy

_BUFFER_BYTES = 4 << 20
_BUFFERS = 3
_HUGE_PAGE_BYTES = 2 << 20
_BLOCK_BYTES = 4096
_SHORT_BYTES = 64 << 10
# ext4, XFS and overlayfs. On a network file system each direct write would wait for the server.
_LOCAL_FILE_SYSTEMS = (0xEF53, 0x58465342, 0x794C7630)


def is_suitable(descriptor: int) -> bool:
    """Says whether the file lies on a file system where direct writes are faster."""
    if sys.platform != "linux":
        return False
    # The first field of `struct statfs` is the file system's type.
    status = (ctypes.c_long * 64)()
    return ctypes.CDLL(None).fstatfs(descriptor, status) == 0 and status[0] in _LOCAL_FILE_SYSTEMS


class DirectSink:
    """Writes a new file with ``O_DIRECT``. Leaving its ``with`` block writes what is buffered.

    If the kernel refuses direct writes, ordinary ones take their place.

    Attributes:
        position: The offset in the file of the next byte.
    """

    def __init__(self, descriptor: int) -> None:
        self.position = 0
        self._descriptor = descriptor
        self._flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        self._direct = False
        self._error: BaseException | None = None
        self._free: queue.SimpleQueue[numpy.ndarray] = queue.SimpleQueue()
        self._full: queue.SimpleQueue[tuple[numpy.ndarray, int] | None] = queue.SimpleQueue()
        for buffer in _allocate():
            self._free.put(buffer)
        self._buffer = self._free.get()
        self._view, self._filled = self._buffer.data, 0
        self._thread: threading.Thread | None = None

    def __enter__(self) -> DirectSink:
        with contextlib.suppress(OSError):
            self._set_direct(True)
        # A daemon, or a Ctrl-C before the block is entered would keep the process alive.
        thread = threading.Thread(target=self._drain, name="chainer_ext-disk", daemon=True)
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting, or out of threads.
            thread.start()
            self._thread = thread
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._full.put(None)
            if error is not None:
                self._error = error
            if self._thread:
                self._thread.join()
        except BaseException as interrupt:
            self._error = interrupt  # The file is about to be closed, so the thread must stop.
            raise
        if error is not None:
            return
        if self._error is not None:
            raise self._error
        start = self.position - self._filled
        whole_blocks = self._filled - self._filled % _BLOCK_BYTES
        self._write_at(self._view[:whole_blocks], start)
        self._set_direct(False)
        self._write_at(self._view[whole_blocks : self._filled], start + whole_blocks)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        """Appends ``data``, which the caller may change as soon as this returns."""
        length, start = len(data), self._filled
        if length < _SHORT_BYTES and start + length < _BUFFER_BYTES:
            self._view[start : start + length] = data
            self._filled += length
            self.position += length
            return
        # Unlike a memoryview, NumPy lets the training run while it copies.
        rest = numpy.frombuffer(data, numpy.uint8)
        while rest.size:
            count = min(rest.size, _BUFFER_BYTES - self._filled)
            self._buffer[self._filled : self._filled + count] = rest[:count]
            rest = rest[count:]
            self._filled += count
            self.position += count
            if self._filled == _BUFFER_BYTES:
                self._hand_over()

    def _hand_over(self) -> None:
        offset = self.position - _BUFFER_BYTES
        if self._thread:
            self._full.put((self._buffer, offset))
            self._buffer = self._free.get()
        else:
            self._write_at(self._view, offset)
        self._view, self._filled = self._buffer.data, 0
        if self._error is not None:
            raise self._error

    def _drain(self) -> None:
        while (job := self._full.get()) is not None:
            buffer, offset = job
            try:
                if self._error is None:
                    self._write_at(buffer.data, offset)
            except BaseException as error:
                self._error = error
            self._free.put(buffer)

    def _write_at(self, data: memoryview, offset: int) -> None:
        while data:
            try:
                count = os.pwrite(self._descriptor, data, offset)
            except OSError as error:
                # The device has larger blocks, or a short write has broken the alignment.
                if error.errno != errno.EINVAL or not self._direct:
                    raise
                self._set_direct(False)
                continue
            data, offset = data[count:], offset + count

    def _set_direct(self, direct: bool) -> None:
        flag = getattr(os, "O_DIRECT", 0) if direct else 0
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, self._flags | flag)
        self._direct = direct


def _allocate() -> numpy.ndarray:
    size = _BUFFERS * _BUFFER_BYTES
    memory = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    # With huge pages a buffer reaches the disk as one request, which was twice as fast.
    with contextlib.suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = numpy.frombuffer(memory, numpy.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE_BYTES
    return whole[start : start + size].reshape(_BUFFERS, _BUFFER_BYTES)
