"""Taking turns between contenders, and the tables that come of it."""

import dataclasses
import gc
import os
import random
import re
import shutil
import time
from pathlib import Path

MIB = 1 << 20


@dataclasses.dataclass(frozen=True)
class Setting:
    """Where to write, and whether this is only a rehearsal on tiny inputs."""

    folder: Path
    rehearsal: bool

    def scaled(self, full, tiny):
        return tiny if self.rehearsal else full

    def interleave(self, contenders, rounds, few=None):
        """Runs the contenders in a new order each round, after one round that does not count.

        Each returns its own figure. Those in ``few`` are slow, and run only that many times.
        """
        samples = {name: [] for name in contenders}
        order, draw, few = list(contenders), random.Random(0), few or {}
        for turn in range(-1, self.scaled(rounds, 1)):
            draw.shuffle(order)
            for name in order:
                if name not in few or 0 <= turn < few[name]:
                    figure = contenders[name]()
                    if turn >= 0:
                        samples[name].append(figure)
        return samples


def table(title, unit, samples, *ratios):
    kept = [ratio for ratio in ratios if {ratio["of"], ratio["to"] or ratio["of"]} <= set(samples)]
    return {"title": title, "unit": unit, "samples": samples, "ratios": kept}


def ratio(label, of, to=None, *, at_most=None, at_least=None):
    """Asks for the median of ``of``, over that of ``to`` if given, with its target if any."""
    return {"label": label, "of": of, "to": to, "at_most": at_most, "at_least": at_least}


def milliseconds(action, *args):
    # Every contender starts with no garbage of another's waiting to be collected.
    gc.collect()
    start = time.perf_counter()
    action(*args)
    return (time.perf_counter() - start) * 1e3


def files_in(path):
    return [path] if path.is_file() else [p for p in path.rglob("*") if p.is_file()]


def sync(path):
    """Makes a file, or a folder of files, durable along with its name."""
    inside = list(path.rglob("*")) if path.is_dir() else []
    for each in [*inside, path, path.parent]:
        fsync(each)


def fsync(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path):
    """Deletes a result, and lets the file system finish with that before the next turn."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
    fsync(path.parent)


def warm(path):
    buffer = bytearray(MIB)
    for each in files_in(path):
        with open(each, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(path):
    for each in files_in(path):
        with open(each, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cores():
    return len(os.sched_getaffinity(0))


def growth_of_peak(action):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")  # Lowers the peak to the present.
    before = peak()
    action()
    return peak() - before
