"""Writing an npz file straight from the arrays' memory.

The file is written front to back, with no seek and a bounded amount of extra memory. The
same arrays give the same bytes, and ``numpy.load`` reads them on NumPy 1 and 2.
"""

from __future__ import annotations

import io
import itertools
import os
import stat
from typing import Any, BinaryIO, Iterable, Mapping, Union

import numpy
from isal import isal_zlib

from chainer_ext._fs import atomic
from chainer_ext._npz import background, cuda, direct, npy, zipformat
from chainer_ext._npz.arrays import crc32, pieces
from chainer_ext._npz.sink import Sink
from chainer_ext._npz.slicing import Array, is_fortran
from chainer_ext._npz.streamed import StreamedArray

# Up to this size a member is put together in memory, as one copy costs less than a second write.
_SMALL_BYTES = 64 << 10
# From this size on, a direct write makes up for its buffers and its thread.
_DIRECT_BYTES = 16 << 20
_DEFLATE_LEVEL = 1

_AnySink = Union[Sink, direct.DirectSink]


def write_npz(
    file: Any,
    arrays: Mapping[str, Array],
    *,
    compression: bool = False,
    keep_previous: atomic.Path | None = None,
) -> None:
    """Writes ``arrays`` as an npz file, after any background write that is in flight.

    Args:
        file: A path, which is replaced atomically and durably, or an open binary file, which is
            flushed and left open. It need not be seekable.
        arrays: NumPy or CuPy arrays by key. Object arrays are pickled.
        compression: Whether to deflate the members.
        keep_previous: If given, the old file at the path is kept under this name.
    """
    background.wait()
    if not is_open(file):
        committing = atomic.commit(file, keep_previous=keep_previous)
        with committing as opened, _sink_for(opened, arrays) as sink:
            _write(sink, arrays, compression)
        return
    if keep_previous is not None:
        raise ValueError("keep_previous needs a path, not an open file")
    with Sink(file, write_back=False) as sink:
        _write(sink, arrays, compression)
    if hasattr(file, "flush"):
        file.flush()


def is_open(file: object) -> bool:
    """Returns true for an open binary file and false for a path, and raises for anything else."""
    if isinstance(file, (str, bytes, os.PathLike)):
        return False
    if isinstance(file, io.TextIOBase):
        raise TypeError("the file is open in text mode; open it with 'wb'")
    if not hasattr(file, "write"):
        raise TypeError(f"expected a path or an open binary file, not {type(file).__name__}")
    return True


def _sink_for(file: BinaryIO, arrays: Mapping[str, Array]) -> _AnySink:
    large = sum(getattr(array, "nbytes", 0) for array in arrays.values()) >= _DIRECT_BYTES
    # A device or a pipe reports the file system that its name lies on.
    if (
        large
        and stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        and direct.is_suitable(file.fileno())
    ):
        return direct.DirectSink(file.fileno())
    return Sink(file, write_back=True)


def _write(sink: _AnySink, arrays: Mapping[str, Array], compression: bool) -> None:
    method = zipformat.DEFLATED if compression else zipformat.STORED
    directory = bytearray()
    for key, array in arrays.items():
        name = (key + ".npy").encode()
        # `numpy.load` would cut the name off at the NUL.
        if len(name) > 0xFFFF or "\0" in key:
            raise ValueError(f"{key[:40]!r} cannot be a key: it is too long, or has a NUL in it")
        if isinstance(array, StreamedArray):
            header = npy.build_header(array.dtype, array.shape, False)
            directory += _write_large(sink, name, method, header, array)
            continue
        if type(array) is not numpy.ndarray and not cuda.is_cuda(array):
            array = numpy.asarray(array)
        dtype = array.dtype
        if dtype.hasobject:
            data = npy.build_header(dtype, array.shape, False) + npy.dump_objects(array)
            directory += _write_whole(sink, name, method, data)
            continue
        fortran = is_fortran(array)
        header = npy.build_header(dtype, array.shape, fortran)
        if fortran:
            array = array.T
        if array.nbytes > _SMALL_BYTES:
            directory += _write_large(sink, name, method, header, array)
        else:
            host = array if type(array) is numpy.ndarray else cuda.to_host(array)
            directory += _write_whole(sink, name, method, header + host.tobytes())
    end = zipformat.end_records(len(arrays), len(directory), sink.position)
    sink.write(directory)
    sink.write(end)


def _write_whole(sink: _AnySink, name: bytes, method: int, data: bytes) -> bytes:
    """Writes a member whose bytes are all in memory, and gives its directory entry."""
    size = len(data)
    if size > 2 * _SMALL_BYTES:
        return _write_large(sink, name, method, b"", numpy.frombuffer(data, numpy.uint8))
    crc, offset, flags = isal_zlib.crc32(data), sink.position, zipformat.UTF8
    if method == zipformat.DEFLATED:
        data = isal_zlib.compress(data, _DEFLATE_LEVEL, -15)
    sink.write(zipformat.local_header(name, flags, method, crc, len(data), size) + data)
    return zipformat.directory_entry(name, flags, method, crc, len(data), size, offset)


def _write_large(sink: _AnySink, name: bytes, method: int, header: bytes, array: Array) -> bytes:
    """Writes a member piece by piece, and gives its directory entry."""
    offset, size = sink.position, len(header) + array.nbytes
    if method == zipformat.DEFLATED:
        parts = itertools.chain([memoryview(header)], pieces(array))
        return _write_deflated(sink, name, parts, size)
    # A reader of a stream needs the CRC before the data, so that takes a pass of its own.
    crc = isal_zlib.crc32_combine(isal_zlib.crc32(header), crc32(array), array.nbytes)
    sink.write(zipformat.aligned_header(name, crc, size, offset) + header)
    for piece in pieces(array):
        sink.write(piece)
    return zipformat.directory_entry(name, zipformat.UTF8, method, crc, size, size, offset)


def _write_deflated(sink: _AnySink, name: bytes, parts: Iterable[memoryview], size: int) -> bytes:
    offset, flags = sink.position, zipformat.UTF8 | zipformat.HAS_DESCRIPTOR
    sink.write(zipformat.deflated_header(name, size))
    start, crc = sink.position, 0
    deflater = isal_zlib.compressobj(_DEFLATE_LEVEL, wbits=-15)
    for part in parts:
        crc = isal_zlib.crc32(part, crc)
        sink.write(deflater.compress(part))
    sink.write(deflater.flush())
    packed = sink.position - start
    sink.write(zipformat.descriptor(crc, packed, size))
    return zipformat.directory_entry(name, flags, zipformat.DEFLATED, crc, packed, size, offset)
