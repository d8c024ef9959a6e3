"""How each library saves and loads the same arrays, each in its fastest ordinary way.

Every save ends with the file and its name synced, and every load fills the existing arrays.
"""

import contextlib
import dataclasses
import fcntl
import importlib.util
import os
from typing import Any

import chainer
import measure
import numpy

import chainer_ext

OURS, PLAIN, COPY, READINTO = "chainer_ext", "plain write", "memory copy", "readinto"
CHAINER, CHAINER_STORED = "Chainer (default)", "Chainer, uncompressed"
NUMPY, TORCH, ASYNC_SAVE = "NumPy", "torch", "torch async_save"
TORCH_MAPPED, SAFETENSORS, ORBAX = "torch, mmap=True", "safetensors", "Orbax"
DIRECT, DEFLATED = "direct write", "chainer_ext, compression=True"

_PAGE, _HUGE_PAGE = 4096, 2 << 20
# AMD's processors copy several times slower to an address just past the source's, modulo a page.
# A bare file and a large array lie just so, which would make the floors far too easy to beat.
_APART = _PAGE // 2


@dataclasses.dataclass(frozen=True)
class Contender:
    """``save`` and ``load`` take a path. ``start`` saves in the background and returns a wait."""

    save: Any = None
    load: Any = None
    start: Any = None


def everyone(obj, arrays):
    """Returns the contenders that are installed, for an object and the arrays that it holds."""
    found = {
        OURS: ours(obj),
        PLAIN: plain(arrays),
        CHAINER: stock(obj, compression=True),
        CHAINER_STORED: stock(obj, compression=False),
        NUMPY: with_numpy(arrays),
    }
    if importlib.util.find_spec("torch"):
        found.update(with_torch(arrays))
    if importlib.util.find_spec("orbax"):
        found[ORBAX] = with_orbax(arrays)
    return found


def durably(write):
    def save(path):
        write(path)
        measure.sync(path)

    return save


def ours(obj, compression=False):
    return Contender(
        lambda path: chainer_ext.save_npz(path, obj, compression),
        lambda path: chainer_ext.load_npz(path, obj),
        lambda path: chainer_ext.save_npz(path, obj, compression, background=True).result,
    )


def plain(arrays):
    def write(path):
        with open(path, "wb") as file:
            file.write(bytes(_APART))
            for array in arrays.values():
                file.write(array)

    def load(path):
        with open(path, "rb", buffering=0) as file:
            file.seek(_APART)
            for array in arrays.values():
                file.readinto(array)

    return Contender(durably(write), load)


def twins_of(arrays):
    """Returns copies in one buffer, which gets huge pages, each half a page from its original."""
    buffer = numpy.empty(sum(array.nbytes + _PAGE for array in arrays.values()), "u1")
    twins, offset = [], 0
    for array in arrays.values():
        offset += (array.ctypes.data + _APART - buffer.ctypes.data - offset) % _PAGE
        twins.append(numpy.ndarray(array.shape, array.dtype, buffer, offset))
        twins[-1][...] = array
        offset += array.nbytes
    return twins


def direct(arrays):
    """Returns the disk's own limit: a write from aligned memory, past the page cache."""
    size = sum(array.nbytes for array in arrays.values())
    buffer = numpy.empty(size + _HUGE_PAGE, "u1")
    data = buffer[-buffer.ctypes.data % _HUGE_PAGE :][:size]
    numpy.concatenate([array.reshape(-1).view("u1") for array in arrays.values()], out=data)

    def write(path):
        with open(path, "wb", buffering=0) as file:
            with contextlib.suppress(OSError):  # Some file systems have no direct writes.
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
            done = 0
            while done < size:  # Linux takes at most 2 GiB in a call.
                done += file.write(data[done:])

    return Contender(durably(write))


def memory_copy(arrays):
    twins = twins_of(arrays)

    def copy():
        for twin, array in zip(twins, arrays.values()):
            numpy.copyto(twin, array)

    return lambda: measure.milliseconds(copy)


def stock(obj, compression):
    return Contender(
        durably(lambda path: chainer.serializers.save_npz(str(path), obj, compression)),
        lambda path: chainer.serializers.load_npz(str(path), obj),
    )


def with_numpy(arrays):
    def write(path):
        with open(path, "wb") as file:
            numpy.savez(file, **arrays)

    def load(path):
        with numpy.load(path) as file:
            for key, array in arrays.items():
                array[...] = file[key]

    return Contender(durably(write), load)


def with_torch(arrays):
    import torch
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import staging

    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}

    def fill(loaded):
        for key, tensor in tensors.items():
            tensor.copy_(loaded[key])

    # Like ours, this stager keeps its buffers between saves. The default one allocates anew.
    stager = staging.DefaultStager(
        staging.StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=False,
            use_async_staging=False,
            use_non_blocking_copy=False,
        )
    )

    def start(path):
        return checkpoint.async_save(
            tensors, checkpoint_id=str(path), async_stager=stager, no_dist=True
        ).result

    found = {
        TORCH: Contender(
            durably(lambda path: torch.save(tensors, path)), lambda path: fill(torch.load(path))
        ),
        ASYNC_SAVE: Contender(durably(lambda path: start(path)()), start=start),
    }
    if importlib.util.find_spec("safetensors"):
        from safetensors.torch import load_file, save_file

        found[SAFETENSORS] = Contender(
            durably(lambda path: save_file(tensors, path)), lambda path: fill(load_file(path))
        )
    return found


def with_mapped_torch(arrays):
    import torch

    def load(path):
        for key, loaded in torch.load(path, mmap=True).items():
            torch.from_numpy(arrays[key]).copy_(loaded)

    return Contender(with_torch(arrays)[TORCH].save, load)


def with_orbax(arrays):
    import orbax.checkpoint as orbax

    checkpointer = orbax.AsyncCheckpointer(orbax.PyTreeCheckpointHandler(use_compression=False))

    def start(path):
        checkpointer.save(path, arrays)
        return checkpointer.wait_until_finished

    def load(path):
        for key, loaded in checkpointer.restore(path).items():
            arrays[key][...] = loaded

    return Contender(durably(lambda path: start(path)()), load, start)


def saving(contender, path, sizes=None):
    def turn():
        took = measure.milliseconds(contender.save, path)
        if sizes is not None:
            sizes.append(sum(each.stat().st_size for each in measure.files_in(path)) / measure.MIB)
        measure.remove(path)
        return took

    return turn


def pausing(contender, path):
    def turn():
        waits = []
        took = measure.milliseconds(lambda: waits.append(contender.start(path)))
        waits[0]()
        measure.remove(path)
        return took

    return turn


def loading(contender, path, arrays, prepare=measure.warm):
    """Saves once, and returns a turn that loads and checks that the load really happened."""
    contender.save(path)
    # Each file enters the page cache the same way, whether or not its writer left it there.
    measure.evict(path)
    probes = [array.reshape(-1) for array in arrays.values() if array.ndim and array.size]
    wanted = [probe[-1] for probe in probes]

    def turn():
        for probe in probes:
            probe[-1] = 123
        prepare(path)
        took = measure.milliseconds(contender.load, path)
        assert [probe[-1] for probe in probes] == wanted
        return took

    return turn
