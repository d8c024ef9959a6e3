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
from typing import TYPE_CHECKING, Mapping, NamedTuple

import numpy
from isal import isal_zlib

from chainer_ext._npz import cuda
from chainer_ext._npz.slicing import Array
from chainer_ext._npz.staging import Staging
from chainer_ext._store.record import OTHER_RANK, Record

if TYPE_CHECKING:
    from chainer_ext._store.snapshot_store import SaveOptions

# The lengths of the pickle and of the buffer's used part, and the CRC of both.
_HEADER = struct.Struct("<QQI")


class HeldState(NamedTuple):
    """A snapshot that has not been written, with all that it takes to write it."""

    folder: str
    arrays: dict[str, numpy.ndarray]
    record: Record
    options: SaveOptions


class SharedMemory(Staging):
    """A staging buffer whose contents can outlive the process.

    Attributes:
        descriptors: The buffer's file and the index's, for `read`.
        is_usable: False once a state could not be shared. It then serves as any other buffer.

    Raises:
        OSError, AttributeError: The system has no such memory.
    """

    def __init__(self) -> None:
        super().__init__()
        with contextlib.ExitStack() as files:
            buffer, index = (
                files.enter_context(open(os.memfd_create(f"chainer_ext {name}"), "r+b", 0))
                for name in ("state", "index")
            )
            self._files = files.pop_all()
        self.descriptors = buffer.fileno(), index.fileno()
        self.is_usable = True
        self._mapping = contextlib.ExitStack()

    def copy(self, arrays: Mapping[str, Array]) -> dict[str, numpy.ndarray]:
        self.discard()
        return super().copy(arrays)

    def discard(self) -> None:
        """Keep the present contents from ever being used."""
        with contextlib.suppress(OSError):  # Then no header could be written either.
            os.pwrite(self.descriptors[1], bytes(_HEADER.size), 0)

    def publish(self, state: HeldState) -> None:
        """Make a state, whose arrays `copy` gave, the one that `read` finds."""
        # Another process may be unable to import the classes of the user's objects.
        self.is_usable &= not any(map(_holds_objects, state.arrays.values()))
        if not self.is_usable:
            return
        start, used = self._buffer.ctypes.data, 0
        entries: dict[str, object] = dict(state.arrays)
        for key, array in state.arrays.items():
            if self._holds(array):
                offset = array.ctypes.data - start
                entries[key] = array.shape, array.dtype, offset, array.strides
                used = max(used, offset + array.nbytes)
        name, _, previous, older, is_weight = state.options[:5]
        keys = {OTHER_RANK.sub("", key, count=1) for key in entries}
        weights = set(filter(is_weight, keys)).__contains__ if is_weight else None
        options = type(state.options)(name, previous=previous, older=older, is_weight=weights)
        index = pickle.dumps((state.folder, entries, state.record, options), protocol=5)
        crc = isal_zlib.crc32(self._buffer[:used].data, isal_zlib.crc32(index))
        try:
            with open(self.descriptors[1], "wb", closefd=False) as file:
                file.seek(_HEADER.size)
                file.write(index)
            os.pwrite(self.descriptors[1], _HEADER.pack(len(index), used, crc), 0)
        except OSError:
            self.is_usable = False

    def close(self) -> None:
        """Give the memory back."""
        with self._files:
            self.discard()
            self._mapping.close()

    def _holds(self, array: numpy.ndarray) -> bool:
        return array.base is not None and numpy.may_share_memory(array, self._buffer)

    def _allocate(self, size: int, device: object) -> numpy.ndarray:
        self._mapping.close()
        try:
            os.ftruncate(self.descriptors[0], size)
            mapped = mmap.mmap(self.descriptors[0], size)
            # Forked workers have the mapping too, and would keep its pages in use.
            self._mapping.callback(_free, mapped)
            buffer = numpy.frombuffer(mapped, numpy.uint8)
            if device is not None:
                self._mapping.enter_context(cuda.pinning(buffer, device))
            return buffer
        except (OSError, RuntimeError):  # Such as a limit on the size of files, or CUDA's refusal.
            self._mapping.close()
            self.is_usable = False
            return super()._allocate(size, device)


def read(buffer_descriptor: int, index_descriptor: int) -> HeldState | None:
    """Return the published state, or ``None`` if there is none that is whole."""
    with open(index_descriptor, "rb", closefd=False) as file:
        file.seek(0)
        length, used, crc = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
        index = file.read(min(length, os.fstat(index_descriptor).st_size))
    if not index or used > os.fstat(buffer_descriptor).st_size:
        return None
    buffer = mmap.mmap(buffer_descriptor, used, access=mmap.ACCESS_READ) if used else b""
    if isal_zlib.crc32(buffer, isal_zlib.crc32(index)) != crc:
        return None
    folder, entries, record, options = pickle.loads(index)
    for key, entry in entries.items():
        if type(entry) is tuple:
            entries[key] = numpy.ndarray(entry[0], entry[1], buffer, *entry[2:])
    return HeldState(folder, entries, record, options)


def _holds_objects(array: numpy.ndarray) -> bool:
    return array.dtype.hasobject and not (array.shape == () and array.item() is None)


def _free(mapped: mmap.mmap) -> None:
    with contextlib.suppress(OSError):
        mapped.madvise(mmap.MADV_REMOVE)
