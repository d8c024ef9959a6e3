"""The rows that need a CUDA device."""

import contextlib

import contenders as c
import cupy
import cupyx
import measure
import workloads
from contenders import CHAINER_STORED, OURS, PLAIN
from measure import ratio, table

from chainer_ext._state.generators import CudaSeeds
from chainer_ext._store.memory import SharedMemory

PINNED = "pinned device-to-host copy"


def gpu(setting):
    on_host = workloads.large(setting)
    on_device = {key: cupy.asarray(array) for key, array in on_host.items()}
    link = workloads.as_link(on_host)
    link.to_device("@cupy:0")
    ours, stock = c.ours(link), c.stock(link, compression=False)
    path = setting.folder / "state"
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    pinned = [cupyx.empty_like_pinned(array) for array in on_host.values()]

    def copy():
        for array, twin in zip(on_device.values(), pinned):
            array.data.copy_to_host_async(twin.ctypes.data, array.nbytes)
        cupy.cuda.Device().synchronize()

    turns = {OURS: c.pausing(ours, path), PINNED: lambda: measure.milliseconds(copy)}
    yield table(
        f"{name}: pause for a background save, 256 MiB",
        "ms",
        setting.interleave(turns, 15),
        ratio("ours / pinned copy", OURS, PINNED, at_most=1.2),
    )
    shared = SharedMemory()
    turns[OURS] = lambda: measure.milliseconds(shared.copy, on_device)
    with contextlib.closing(shared):
        samples = setting.interleave(turns, 15)
    assert shared.is_usable, "CUDA would not pin the shared memory."
    yield table(
        f"{name}: copy into shared memory, 256 MiB",
        "ms",
        samples,
        ratio("ours / pinned copy", OURS, PINNED, at_most=1.2),
    )
    everyone = {OURS: ours, PLAIN: c.plain(on_host), CHAINER_STORED: stock}
    yield table(
        f"{name}: durable save, 256 MiB",
        "ms",
        setting.interleave({name: c.saving(one, path) for name, one in everyone.items()}, 11),
        ratio("ours / plain write", OURS, PLAIN, at_most=1.2),
        ratio("Chainer, uncompressed / ours", CHAINER_STORED, OURS),
    )
    ours.save(path)

    def loading(contender):
        def load():
            contender.load(path)
            cupy.cuda.Device().synchronize()

        return lambda: measure.milliseconds(load)

    yield table(
        f"{name}: load from the page cache, 256 MiB",
        "ms",
        setting.interleave({OURS: loading(ours), CHAINER_STORED: loading(stock)}, 11),
        ratio("Chainer, uncompressed / ours", CHAINER_STORED, OURS),
    )

    seeds, steps = CudaSeeds(), setting.scaled(200, 2)
    seeds.use([0])

    def draw(reseeds):
        for step in range(steps):
            if reseeds:
                seeds.reseed(step)
            cupy.random.rand(1024, dtype=cupy.float32)  # cuRAND rebuilds its state here.
        cupy.cuda.Device().synchronize()

    turns = {
        "with reseeding": lambda: measure.milliseconds(draw, True) / steps,
        "without": lambda: measure.milliseconds(draw, False) / steps,
    }
    yield table(
        f"{name}: one draw of random numbers in each iteration",
        "ms",
        setting.interleave(turns, 11),
        ratio("with reseeding, ms", "with reseeding"),
        ratio("with reseeding / without", "with reseeding", "without"),
    )
