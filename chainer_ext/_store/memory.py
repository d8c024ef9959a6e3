"""The newest state in shared memory, where another process can read it once this one has died.

One anonymous file is the buffer that background saves copy the large arrays into. A second holds
the index: a header, and a pickle of the small arrays and of where the large ones lie. The header
is wiped before each copy and written last, with a checksum of all the rest.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import pickle
import struct
from typing import Mapping, NamedTuple

import numpy
from isal import isal_zlib

from chainer_ext._fs import inodes
from chainer_ext._npz import cuda
from chainer_ext._npz.slicing import Array
from chainer_ext._npz.staging import Staging
from chainer_ext._store.older import OlderLimit
from chainer_ext._store.record import Record

# The used lengths of the buffer and of the index, and the checksum of both.
_HEADER = struct.Struct("<QQQ")


class HeldState(NamedTuple):
    """A snapshot that has not been written, with all that it takes to write it.

    Attributes:
        weights: The keys that ``SaveOptions.is_weight`` accepts. The three before are as there.
    """

    folder: str
    arrays: dict[str, numpy.ndarray]
    record: Record
    name: str
    previous: str | None = None
    older: OlderLimit | None = None
    weights: frozenset[str] = frozenset()


class SharedMemory(Staging):
    """A staging buffer whose contents can outlive the process.

    Attributes:
        descriptors: The buffer's file and the index's, for `read`.
        is_usable: False once a state could not be shared. It then serves as any other buffer.
        is_displaced: Whether a published state has been overwritten or discarded, and no other
            has taken its place.

    Raises:
        OSError: The system has no such memory.
    """

    def __init__(self) -> None:
        super().__init__()
        with contextlib.ExitStack() as files:
            buffer, index = (
                files.enter_context(open(inodes.memory_file(f"chainer_ext {name}"), "r+b", 0))
                for name in ("state", "index")
            )
            self._files = files.pop_all()
        self.descriptors = buffer.fileno(), index.fileno()
        self.is_usable, self.is_displaced = True, False
        self._is_published = False
        self._mapped: mmap.mmap | None = None
        self._pinning = contextlib.ExitStack()

    def copy(self, arrays: Mapping[str, Array]) -> dict[str, numpy.ndarray]:
        self.discard()
        return super().copy(arrays)

    def discard(self) -> None:
        """Keep the present contents from ever being used."""
        self.is_displaced, self._is_published = self._is_published, False
        with contextlib.suppress(OSError):  # Then no header could be written either.
            os.pwrite(self.descriptors[1], bytes(_HEADER.size), 0)

    def publish(self, state: HeldState) -> None:
        """Make a state, whose arrays `copy` gave, the one that `read` finds."""
        # Another process may be unable to import the classes of the user's objects.
        if any(map(_holds_objects, state.arrays.values())):
            self.is_usable = False
        if not self.is_usable:
            return
        start, used = self._buffer.ctypes.data, 0
        entries: dict[str, object] = dict(state.arrays)
        for key, array in state.arrays.items():
            if array.base is not None and numpy.may_share_memory(array, self._buffer):
                offset = array.ctypes.data - start
                entries[key] = array.shape, array.dtype, offset, array.strides
                used = max(used, offset + array.nbytes)
        contents = state._replace(arrays={}), entries
        try:
            with open(self.descriptors[1], "wb", closefd=False) as file:
                file.seek(_HEADER.size)
                pickle.dump(contents, file, protocol=5)
                length = file.tell()
            with mmap.mmap(self.descriptors[1], length) as index:
                checksum = _checksum(self._buffer[:used].data, index)
                index[: _HEADER.size] = _HEADER.pack(used, length, checksum)
        except OSError:
            self.is_usable = False
        self._is_published, self.is_displaced = True, False

    def close(self) -> None:
        """Give the memory back, although forked workers may still have its files."""
        with self._files:
            self._free()
            os.ftruncate(self.descriptors[1], 0)

    def _allocate(self, size: int, device: object) -> numpy.ndarray:
        self._pinning.close()
        try:
            # A file that grows keeps its pages, which cost more to get than to fill.
            os.ftruncate(self.descriptors[0], size)
            self._mapped = mmap.mmap(self.descriptors[0], size)
            buffer = numpy.frombuffer(self._mapped, numpy.uint8)
            if device is not None:
                self._pinning.enter_context(cuda.pinning(buffer, device))
            return buffer
        except (OSError, RuntimeError):  # Such as a limit on the size of files, or CUDA's refusal.
            self._free()
            self.is_usable = False
            return super()._allocate(size, device)

    def _free(self) -> None:
        self._pinning.close()
        if self._mapped is not None:
            # Truncating would turn a later look at an array, as in a debugger, into a SIGBUS.
            with contextlib.suppress(OSError):
                self._mapped.madvise(mmap.MADV_REMOVE)


def read(buffer_descriptor: int, index_descriptor: int) -> HeldState | None:
    """Return the published state, or ``None`` if there is none that is whole."""
    header = os.pread(index_descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
    used, length, checksum = _HEADER.unpack(header)
    fits = _HEADER.size < length <= os.fstat(index_descriptor).st_size
    if not fits or used > os.fstat(buffer_descriptor).st_size:
        return None
    buffer = mmap.mmap(buffer_descriptor, used, access=mmap.ACCESS_READ) if used else b""
    with mmap.mmap(index_descriptor, length, access=mmap.ACCESS_READ) as index:
        if _checksum(memoryview(buffer), index) != checksum:
            return None
        state, entries = pickle.loads(memoryview(index)[_HEADER.size :])
    for key, entry in entries.items():
        if type(entry) is tuple:
            entries[key] = numpy.ndarray(entry[0], entry[1], buffer, *entry[2:])
    return state._replace(arrays=entries)


def _checksum(buffer: memoryview, index: mmap.mmap) -> int:
    return isal_zlib.crc32(memoryview(index)[_HEADER.size :], isal_zlib.crc32(buffer))


def _holds_objects(array: numpy.ndarray) -> bool:
    return array.dtype.hasobject and not (array.shape == () and array.item() is None)
