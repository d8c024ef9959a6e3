"""Copies and hashes NumPy and CuPy arrays of any dtype and layout, with little extra memory."""

from __future__ import annotations

import pickle
from typing import Iterator

import numpy
import xxhash
from isal import isal_zlib

from chainer_ext._npz import cuda
from chainer_ext._npz.slicing import Array, as_bytes, blocks
from chainer_ext._npz.streamed import StreamedArray

# Small enough to stay in the processor's cache between a checksum and a write.
PIECE_BYTES = 1 << 20
_CACHED_ITEMS = 1 << 17


def is_array(value: object) -> bool:
    """Says whether ``value`` is a NumPy or a CuPy array."""
    return isinstance(value, numpy.ndarray) or cuda.is_cuda(value)


def to_host(array: Array) -> numpy.ndarray:
    """Gives a NumPy array as it is, and a CuPy array as a copy on the host."""
    return cuda.to_host(array) if cuda.is_cuda(array) else numpy.asarray(array)


def is_finite(array: Array) -> bool:
    """Says whether an array is free of NaN and infinities, without a mask of its full size."""
    if isinstance(array, StreamedArray):
        return array.is_finite
    if array.dtype.kind not in "fc":
        return True
    return all(numpy.isfinite(part).all() for part in blocks(to_host(array), _CACHED_ITEMS))


def copy_into(out: Array, host_array: numpy.ndarray) -> None:
    """Overwrites ``out``, on any device, with a host array of its shape, cast to its dtype."""
    if out.shape != host_array.shape:
        raise ValueError(f"cannot copy shape {host_array.shape} into shape {out.shape}")
    if cuda.is_cuda(out):
        most = cuda.chunk_items(out.itemsize)
        parts = blocks(host_array, most)
        cuda.upload(out, lambda block: numpy.copyto(block, next(parts), "unsafe"), most)
    else:
        numpy.copyto(out, host_array, "unsafe")


def digest(array: Array) -> bytes:
    """Hashes dtype, shape and contents. The layout and the device make no difference."""
    dtype = array.dtype
    state = xxhash.xxh3_128(f"{dtype if dtype.names else dtype.str}{array.shape}".encode())
    if dtype.hasobject:
        state.update(pickle.dumps(array.tolist(), protocol=4))
    else:
        for piece in pieces(array):
            state.update(piece)
    return state.digest()


def crc32(array: Array, crc: int = 0) -> int:
    """Gives the CRC-32 of the bytes of ``array`` in C order, after bytes that had ``crc``."""
    if isinstance(array, StreamedArray) and not crc:
        return array.crc
    for piece in pieces(array):
        crc = isal_zlib.crc32(piece, crc)
    return crc


def pieces(array: Array) -> Iterator[memoryview]:
    """Yields the bytes of ``array`` in C order. Each piece is valid until the next is asked for."""
    if not array.nbytes:
        return
    if isinstance(array, StreamedArray):
        yield from array.pieces()
    elif not isinstance(array, numpy.ndarray):
        yield from cuda.download(array)
    elif array.flags.c_contiguous:
        whole = as_bytes(array)
        for start in range(0, len(whole), PIECE_BYTES):
            yield whole[start : start + PIECE_BYTES]
    else:
        for block in blocks(numpy.asarray(array), PIECE_BYTES // array.itemsize):
            yield memoryview(block.tobytes())
