"""The rows that run under mpiexec. Rank 0's tables are the ones that count."""

import time

import chainer
import measure
import numpy
import rows_training
import workloads
from measure import ratio, table
from mpi4py import MPI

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
            # A blocking wait would spin, and take a core from the ranks that are being timed.
            request = WORLD.Ibarrier()
            while not request.Test():
                time.sleep(0.01)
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
