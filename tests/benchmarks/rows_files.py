"""The rows about saving and loading with ``save_npz`` and ``load_npz``."""

import time
from unittest import mock

import contenders as c
import measure
import workloads
from contenders import CHAINER, COPY, DEFLATED, NUMPY, OURS, PLAIN, READINTO, TORCH
from isal import isal_zlib
from measure import ratio, table

from chainer_ext._npz import direct, parallel

TWO_PASSES = "CRC and copy in memory, all cores"
READ_TWICE = "readinto, and again from the page cache"


def save(setting):
    arrays = workloads.large(setting)
    link, path = workloads.as_link(arrays), setting.folder / "state"
    everyone = {**c.everyone(link, arrays), DEFLATED: c.ours(link, compression=True)}
    everyone[c.DIRECT] = c.direct(arrays)
    sizes = {name: [] for name in everyone}
    turns = {name: c.saving(one, path, sizes[name]) for name, one in everyone.items()}
    peers = [name for name in everyone if name not in (OURS, PLAIN, c.DIRECT, CHAINER, DEFLATED)]
    few = {CHAINER: 1, DEFLATED: 3, **dict.fromkeys(peers, 5)}
    yield table(
        "Durable save, 256 MiB in 16 arrays",
        "ms",
        setting.interleave(turns, 9, few),
        ratio("ours / plain write", OURS, PLAIN, at_most=1),
        ratio("ours / direct write", OURS, c.DIRECT),
        *(ratio(f"{name} / ours", name, OURS, at_least=1) for name in peers),
        ratio("Chainer's default / ours", CHAINER, OURS, at_least=50),
        ratio("Chainer's default / direct write", CHAINER, c.DIRECT),
        ratio("Chainer's default / ours, both compressed", CHAINER, DEFLATED, at_least=10),
    )
    yield compressed_size("Compressed size, 256 MiB in 16 arrays", sizes)


def sinks(setting):
    arrays = workloads.large(setting)
    save = c.saving(c.ours(workloads.as_link(arrays)), setting.folder / "state")
    past, through = "past the page cache", "through the page cache"
    processor = {past: [], through: []}

    def turn(name):
        def run():
            with mock.patch.object(direct, "is_suitable", lambda descriptor: name == past):
                start = time.process_time()
                took = save()
                processor[name].append((time.process_time() - start) * 1e3)
                return took

        return run

    samples = setting.interleave({name: turn(name) for name in processor}, 15)
    ratios = [ratio("through / past", through, past)]
    yield table("Our two ways to write 256 MiB: time", "ms", samples, *ratios)
    counted = {name: spent[1:] for name, spent in processor.items()}
    yield table("Our two ways to write 256 MiB: processor time", "ms", counted, *ratios)


def compressed_size(title, sizes):
    return table(
        title,
        "MiB",
        {name: sizes[name][:1] for name in (DEFLATED, CHAINER)},
        ratio("ours / Chainer's", DEFLATED, CHAINER, at_most=1.03),
    )


def pause(setting):
    arrays = workloads.large(setting)
    everyone = c.everyone(workloads.as_link(arrays), arrays)
    turns = {
        n: c.pausing(one, setting.folder / "state") for n, one in everyone.items() if one.start
    }
    yield table(
        "Pause for a background save, 256 MiB in 16 arrays",
        "ms",
        setting.interleave({**turns, COPY: c.memory_copy(arrays)}, 7),
        ratio("ours / memory copy", OURS, COPY, at_most=1),
        *(ratio(f"{name} / ours", name, OURS, at_least=1) for name in turns if name != OURS),
    )


def load(setting):
    arrays = workloads.large(setting)
    everyone = c.everyone(workloads.as_link(arrays), arrays)
    everyone[READINTO] = everyone.pop(PLAIN)
    del everyone[CHAINER]
    if TORCH in everyone:
        everyone[c.TORCH_MAPPED] = c.with_mapped_torch(arrays)
    for where, prepare, rounds in [("page cache", measure.warm, 9), ("disk", measure.evict, 7)]:
        folder = setting.folder / where
        folder.mkdir()
        turns = {
            name: c.loading(one, folder / str(number), arrays, prepare)
            for number, (name, one) in enumerate(everyone.items())
            if one.load
        }
        if prepare is measure.warm:
            turns[TWO_PASSES] = _two_passes(arrays)
        else:
            turns[READ_TWICE] = c.loading(_twice(arrays), folder / "twice", arrays, prepare)
        yield table(
            f"Load from the {where}, 256 MiB in 16 arrays",
            "ms",
            setting.interleave(turns, rounds),
            ratio("ours / readinto", OURS, READINTO, at_most=1.3),
            ratio("ours / CRC and copy in memory", OURS, TWO_PASSES),
            ratio("ours / reading twice", OURS, READ_TWICE),
            *(ratio(f"{name} / ours", name, OURS, at_least=1) for name in (NUMPY, TORCH)),
            *(
                ratio(f"{name} / ours", name, OURS)
                for name in (c.TORCH_MAPPED, c.SAFETENSORS, c.ORBAX)
            ),
        )
        measure.remove(folder)


def _twice(arrays):
    """A check that comes first must have the whole file from the disk before the copy starts."""
    plain = c.plain(arrays)
    return c.Contender(plain.save, lambda path: [plain.load(path), plain.load(path)])


def _two_passes(arrays):
    """The floor of a load that checks everything before it changes anything, with no file."""
    pairs = list(zip(c.twins_of(arrays), arrays.values()))
    nbytes = sum(array.nbytes for array in arrays.values())

    def both():
        parallel.for_each(lambda pair: isal_zlib.crc32(pair[0]), pairs, nbytes)
        parallel.for_each(lambda pair: pair[1].__setitem__(..., pair[0]), pairs, nbytes)

    return lambda: measure.milliseconds(both)


def memory(setting):
    arrays = workloads.large(setting)
    link, path = workloads.as_link(arrays), setting.folder / "state"
    state = sum(array.nbytes for array in arrays.values()) / measure.MIB
    ours, deflated = c.ours(link), c.ours(link, compression=True)
    c.ours(workloads.as_link(workloads.noise(1, 4))).save(path)  # Imports are not counted.
    beyond = "background save, beyond one copy"
    samples = {
        "save": [measure.growth_of_peak(lambda: ours.save(path))],
        "load": [measure.growth_of_peak(lambda: ours.load(path))],
        "compressed save": [measure.growth_of_peak(lambda: deflated.save(path))],
        "compressed load": [measure.growth_of_peak(lambda: deflated.load(path))],
        beyond: [measure.growth_of_peak(lambda: [ours.start(path)() for _ in range(3)]) - state],
    }
    ratios = [ratio(f"{name}, MiB", name, at_most=32) for name in samples]
    yield table("Extra memory, 256 MiB in 16 arrays", "MiB", samples, *ratios)
