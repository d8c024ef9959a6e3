"""Moving CuPy arrays to and from the host through pinned memory.

Copies run on a stream of their own on each array's device, after the work already queued on that
device's current stream. They go through two reused pinned chunks, so the device fills or drains
one while the host works on the other. GPU memory grows by at most two chunks, and only for arrays
that are not contiguous. CuPy is used only if the program has imported it.
"""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, Callable, Iterable, Iterator

import numpy

from chainer_ext._npz.slicing import Array, as_bytes, blocks

_CHUNK_BYTES = 4 << 20
_HOST_ALLOC_PORTABLE = 1  # Pinned for every device, not only the current one.

_streams: dict[int, Any] = {}
_spare_chunks: list[numpy.ndarray] = []


def is_cuda(value: object) -> bool:
    """Says whether ``value`` is a CuPy array, without importing CuPy."""
    kind = getattr(sys.modules.get("cupy"), "ndarray", None)
    return isinstance(kind, type) and isinstance(value, kind)


def device_count() -> int:
    """Says how many GPUs can be used. That is 0 if the program has not imported CuPy."""
    cupy = sys.modules.get("cupy")
    if cupy is None:
        return 0
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError:  # Before CuPy 14, `is_available` raises this too if there is no driver.
        return 0


def pinned_bytes(nbytes: int, device: Any) -> numpy.ndarray:
    """Allocates page-locked host memory, which is freed with its last view."""
    cuda = sys.modules["cupy"].cuda
    # CuPy's pool would round up to a power of two and never give the memory back. Allocating
    # under the array's device keeps a rank from opening a context on device 0.
    with device:
        memory = cuda.PinnedMemory(nbytes, _HOST_ALLOC_PORTABLE)
    return numpy.frombuffer(cuda.PinnedMemoryPointer(memory, 0), numpy.uint8, nbytes)


@contextlib.contextmanager
def pinning(buffer: numpy.ndarray, device: Any) -> Iterator[None]:
    """Page-locks memory that CUDA has not allocated, for the block."""
    runtime = sys.modules["cupy"].cuda.runtime
    with device:
        runtime.hostRegister(buffer.ctypes.data, buffer.nbytes, _HOST_ALLOC_PORTABLE)
    try:
        yield
    finally:
        # After an error on the device every call fails, and that error is the one to show.
        with contextlib.suppress(RuntimeError), device:
            runtime.hostUnregister(buffer.ctypes.data)


def download(array: Array) -> Iterator[memoryview]:
    """Yields the bytes of ``array`` in C order. Each piece is valid until the next is asked for."""
    stream = _stream_after_compute(array.device)
    with _two_chunks(array.device, stream) as chunks:
        arriving = None
        for index, block in enumerate(blocks(array, _CHUNK_BYTES // array.itemsize)):
            host = chunks[index % 2][: block.nbytes]
            with _current(array.device, stream):
                _start_download(block, host, stream)
                started = stream.record(), host
            if arriving:
                arriving[0].synchronize()
                yield arriving[1].data
            arriving = started
        if arriving:
            arriving[0].synchronize()
            yield arriving[1].data


def download_all(pairs: Iterable[tuple[Array, numpy.ndarray]]) -> None:
    """Copies each CuPy array into its C-contiguous pinned array, and waits for all."""
    by_device: dict[int, list[tuple[Array, numpy.ndarray]]] = {}
    for pair in pairs:
        by_device.setdefault(pair[0].device.id, []).append(pair)
    with contextlib.ExitStack() as waits:
        for group in by_device.values():
            device = group[0][0].device
            stream = _stream_after_compute(device)
            waits.callback(stream.synchronize)
            with _current(device, stream):
                for array, host in group:
                    most = array.size if array.flags.c_contiguous else _CHUNK_BYTES // host.itemsize
                    for block, part in zip(blocks(array, most), blocks(host, most)):
                        _start_download(block, part, stream)


def upload(out: Array, fill: Callable[[numpy.ndarray], None], most_items: int) -> None:
    """Overwrites ``out``, and returns when the device has it all.

    Args:
        out: A CuPy array of any layout.
        fill: Called with a host array to fill for each of ``blocks(out, most_items)``, in order.
        most_items: From :func:`chunk_items`.
    """
    cupy = sys.modules["cupy"]
    stream = _stream_after_compute(out.device)
    with _two_chunks(out.device, stream) as chunks, _current(out.device, stream):
        sent: list[Any] = [None, None]
        for index, block in enumerate(blocks(out, most_items)):
            side = index % 2
            if sent[side] is not None:
                sent[side].synchronize()
            host = chunks[side][: block.nbytes]
            fill(host.view(out.dtype).reshape(block.shape))
            dense = block if block.flags.c_contiguous else cupy.empty(block.shape, block.dtype)
            dense.data.copy_from_host_async(host.ctypes.data, block.nbytes, stream)
            if dense is not block:
                cupy.copyto(block, dense)
            del dense
            sent[side] = stream.record()


def chunk_items(itemsize: int) -> int:
    """Says how many elements of this size fit into one pinned chunk."""
    return _CHUNK_BYTES // max(itemsize, 1)


def to_host(array: Array) -> numpy.ndarray:
    """Copies a CuPy array into new host memory."""
    host = numpy.empty(array.shape, array.dtype)
    rest = as_bytes(host)
    for piece in download(array):
        rest[: len(piece)] = piece
        rest = rest[len(piece) :]
    return host


def _start_download(block: Array, host: numpy.ndarray, stream: Any) -> None:
    # A temporary may be dropped while its copy is queued: CuPy's pool hands the memory out
    # again only on the stream that allocated it, which is this one.
    dense = block if block.flags.c_contiguous else block.copy(order="C")
    dense.data.copy_to_host_async(host.ctypes.data, block.nbytes, stream)


def _stream_after_compute(device: Any) -> Any:
    cuda = sys.modules["cupy"].cuda
    with device:
        if device.id not in _streams:
            _streams[device.id] = cuda.Stream(non_blocking=True)
        stream = _streams[device.id]
        stream.wait_event(cuda.get_current_stream().record())
    return stream


@contextlib.contextmanager
def _current(device: Any, stream: Any) -> Iterator[None]:
    """Makes a device and its stream current for the block."""
    with device:
        # Leaving `with stream` would undo the script's own `Stream.use()`.
        earlier = sys.modules["cupy"].cuda.get_current_stream()
        stream.use()
        try:
            yield
        finally:
            earlier.use()


@contextlib.contextmanager
def _two_chunks(device: Any, stream: Any) -> Iterator[numpy.ndarray]:
    try:
        chunks = _spare_chunks.pop()
    except IndexError:
        chunks = pinned_bytes(2 * _CHUNK_BYTES, device).reshape(2, -1)
    try:
        yield chunks
    finally:
        stream.synchronize()
        _spare_chunks.append(chunks)


# A CUDA context does not survive a fork, so a child must not even free what belongs to it.
_parents: list[object] = []


def _disown() -> None:
    _parents.append((dict(_streams), list(_spare_chunks)))
    _streams.clear()
    _spare_chunks.clear()


os.register_at_fork(after_in_child=_disown)
