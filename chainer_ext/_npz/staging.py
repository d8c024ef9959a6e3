"""The private copy of the state that a background write works from.

The page faults of newly allocated memory cost several times more than the copy itself. So one
buffer, and the arrays that view it, are reused from save to save.
"""

from __future__ import annotations

import copy
from typing import Mapping

import numpy

from chainer_ext._npz import cuda, parallel
from chainer_ext._npz.slicing import Array, as_bytes, blocks, is_fortran
from chainer_ext._npz.streamed import StreamedArray

_ALIGNMENT = 64
_SHARE_BYTES = 4 << 20
# Below this, threads spend longer handing over the GIL than copying.
_ALONE_BYTES = 64 << 10
# Logs and random states grow a little between saves, which should not cost a new buffer.
_SLACK_BYTES = 1 << 20


class Unchanging(bytearray):
    """A buffer whose owner waits for the write in flight before changing it. It needs no copy."""


class Staging:
    """A reused buffer, pinned if any array is on a GPU."""

    def __init__(self) -> None:
        self._buffer: numpy.ndarray = numpy.empty(0, numpy.uint8)
        self._pinned = False

    def copy(self, arrays: Mapping[str, Array]) -> dict[str, numpy.ndarray]:
        """Gives host copies of ``arrays``, which are valid until the next call."""
        copies: dict[str, numpy.ndarray] = {}
        large, size, device = [], 0, None
        for key, array in arrays.items():
            if type(array) is not numpy.ndarray:
                if cuda.is_cuda(array):
                    device = array.device
                elif not isinstance(array, StreamedArray):
                    array = numpy.asarray(array)
            if type(array) is numpy.ndarray:
                if array.dtype.hasobject:
                    copies[key] = copy.deepcopy(array)
                    continue
                if isinstance(array.base, Unchanging):
                    copies[key] = array
                    continue
                if array.nbytes < _ALONE_BYTES:
                    # The allocator reuses these, faster than a view can be made and filled.
                    copies[key] = array.copy("A")
                    continue
            copies[key] = array  # Holds the key's place in the order.
            large.append((key, array, size))
            size += array.nbytes + -array.nbytes % _ALIGNMENT
        self._reserve(size, device)
        shares: list[tuple[numpy.ndarray, numpy.ndarray]] = []
        downloads = []
        for key, array, offset in large:
            fortran = not isinstance(array, StreamedArray) and is_fortran(array)
            source = array.T if fortran else array
            twin: numpy.ndarray = numpy.ndarray(source.shape, source.dtype, self._buffer, offset)
            copies[key] = twin.T if fortran else twin
            if isinstance(source, numpy.ndarray):
                most = _SHARE_BYTES // source.itemsize
                shares += zip(blocks(twin, most), blocks(source, most))
            elif isinstance(source, StreamedArray):
                source.copy_to(as_bytes(twin))
            else:
                downloads.append((source, twin))
        cuda.download_all(downloads)
        parallel.for_each(lambda share: numpy.copyto(*share), shares, size)
        return copies

    def _reserve(self, size: int, device: object) -> None:
        pinned = device is not None
        if size <= self._buffer.size and (self._pinned or not pinned):
            return
        # The old buffer goes first, so that there are never two.
        self._buffer, self._pinned = numpy.empty(0, numpy.uint8), False
        size += _SLACK_BYTES
        self._buffer, self._pinned = self._allocate(size, device), pinned

    def _allocate(self, size: int, device: object) -> numpy.ndarray:
        return numpy.empty(size, numpy.uint8) if device is None else cuda.pinned_bytes(size, device)
