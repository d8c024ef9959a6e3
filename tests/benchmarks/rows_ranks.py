"""The rows that run under mpiexec. Rank 0's tables are the ones that count."""

import re
import time
from pathlib import Path
from unittest import mock

import chainer
import measure
import numpy
import rows_training
import workloads
from measure import ratio, table
from mpi4py import MPI

import chainer_ext
from chainer_ext._mpi.ranks import find_ranks

WORLD = MPI.COMM_WORLD


def idle(setting):
    return rows_training.idle(setting, WORLD)


def ranks(setting):
    optimizer = chainer.optimizers.SGD().setup(workloads.as_link(workloads.large(setting)))
    out = setting.folder / "out"
    names = {1: "1 rank", 2: "2 ranks", 4: "4 ranks"}
    sizes = {}

    def turn(count):
        comm = WORLD.Split(0 if WORLD.rank < count else MPI.UNDEFINED)

        def save():
            took = 0
            if comm != MPI.COMM_NULL:
                numpy.random.seed(WORLD.rank)  # As in a real job, the generators differ.
                took = workloads.signal_to_saved(optimizer, out, comm)
            if WORLD.rank == 0:
                sizes[names[count]] = [(out / "trainer_snapshot.npz").stat().st_size / measure.MIB]
                measure.remove(out)
            _wait_for_all()
            return took

        return save

    samples = setting.interleave({name: turn(count) for count, name in names.items()}, 5)
    yield table(
        "Data-parallel ranks, 256 MiB: from SIGTERM to a durable snapshot",
        "ms",
        samples,
        *(
            ratio(f"{names[count]} / 1 rank", names[count], names[1], at_most=1.5)
            if count <= measure.cores()
            else ratio(f"{names[count]} / 1 rank, on too few cores", names[count], names[1])
            for count in (2, 4)
        ),
    )
    yield table(
        "Data-parallel ranks, 256 MiB: file size",
        "MiB",
        dict(sorted(sizes.items())),
        ratio("4 ranks / 1 rank", names[4], names[1], at_most=1.05),
    )


def _wait_for_all():
    # A blocking wait would spin, and take a core from the ranks that are being timed.
    request = WORLD.Ibarrier()
    while not request.Test():
        time.sleep(0.01)


def _resumer(optimizer, out, comm):
    """Returns a function that resumes a new trainer from ``out``."""
    manager = chainer_ext.Manager("bench", workloads.trainer_for(optimizer, out, 10), comm=comm)

    def resume():
        assert manager.resume()

    return resume


def resume(setting):
    arrays = workloads.large(setting)
    optimizer = chainer.optimizers.SGD().setup(workloads.as_link(arrays))
    one, two, floor = "1 rank", "2 ranks", "a bare broadcast"
    workloads.signal_to_saved(optimizer, setting.folder / two, WORLD)
    if WORLD.rank == 0:
        workloads.signal_to_saved(optimizer, setting.folder / one, MPI.COMM_SELF)

    def broadcast():
        for array in arrays.values():
            WORLD.Bcast(array)

    def turn(name, comm):
        def run():
            took = 0
            if comm is WORLD or WORLD.rank == 0:
                action = broadcast
                if name != floor:
                    action = _resumer(optimizer, setting.folder / name, comm)
                    measure.warm(setting.folder / name / "trainer_snapshot.npz")
                comm.Barrier()
                took = measure.milliseconds(action)
            _wait_for_all()
            return took

        return run

    turns = {one: turn(one, MPI.COMM_SELF), two: turn(two, WORLD), floor: turn(floor, WORLD)}
    yield table(
        "Data-parallel ranks, 256 MiB: resume from the page cache",
        "ms",
        setting.interleave(turns, 9),
        ratio("2 ranks / 1 rank", two, one, at_most=2),
        ratio("a bare broadcast / 1 rank", floor, one),
    )


def traffic(setting):
    arrays = workloads.large(setting)
    optimizer = chainer.optimizers.SGD().setup(workloads.as_link(arrays))
    shared, own, alone = (setting.folder / name for name in ("shared", "own", "alone"))
    read, memory, calls = {}, {}, {}
    if WORLD.rank == 0:
        workloads.signal_to_saved(optimizer, alone, MPI.COMM_SELF)
        read["1 rank"] = [_mib_read(_resumer(optimizer, alone, MPI.COMM_SELF))]
    _wait_for_all()

    def measured(name, action):
        ranks, counts = find_ranks(WORLD), []
        with mock.patch.object(ranks, "_comm", _Counting(ranks._comm, counts)):
            grown = WORLD.allgather(measure.growth_of_peak(action))
        memory[f"{name}, rank 0"], memory[f"{name}, another rank"] = grown[:1], [max(grown[1:])]
        together = sum(count[0].islower() for count in counts if count not in ("send", "recv"))
        calls[f"{name}, collectives"] = [together]
        calls[f"{name}, broadcast pieces"] = [counts.count("Ibcast")]
        calls[f"{name}, pieces for one rank"] = [counts.count("Send") + counts.count("Recv")]

    measured("save, shared", lambda: workloads.signal_to_saved(optimizer, shared, WORLD))
    measured("resume, shared", _resumer(optimizer, shared, WORLD))
    read["4 ranks"] = [_mib_read(_resumer(optimizer, shared, WORLD))]
    for array in arrays.values():
        array += WORLD.rank
    measured("save, own", lambda: workloads.signal_to_saved(optimizer, own, WORLD))
    measured("resume, own", _resumer(optimizer, own, WORLD))
    yield table(
        "Data-parallel ranks, 256 MiB: what rank 0 reads in a resume",
        "MiB",
        read,
        ratio("4 ranks / 1 rank", "4 ranks", "1 rank", at_most=1.05),
    )
    limited = ["resume, shared, another rank", "resume, own, another rank", "save, own, rank 0"]
    yield table(
        "Four ranks, with 256 MiB shared or each rank's own: extra memory",
        "MiB",
        memory,
        *(ratio(f"{name}, MiB", name, at_most=64) for name in limited),
    )
    title = "Four ranks, with 256 MiB shared or each rank's own: rank 0's messages"
    yield table(title, "calls", {name: count for name, count in calls.items() if count[0]})


def _mib_read(action):
    def so_far():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    before = so_far()
    action()
    return (so_far() - before) / measure.MIB


class _Counting:
    """A communicator that notes the name of each method that is called."""

    def __init__(self, comm, names):
        self._comm, self._names = comm, names

    def __getattr__(self, name):
        self._names.append(name)
        return getattr(self._comm, name)
