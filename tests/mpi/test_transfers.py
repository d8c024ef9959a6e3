"""What the ranks of a save and a resume read, hold and do after an error."""

import pytest

import harness

pytestmark = pytest.mark.mpi

RIG = """
import errno, os, tracemalloc, chainer, numpy, pytest, harness
from mpi4py import MPI
from chainer_ext._chainer.state.serialized import Serialized
from chainer_ext._npz import background
from chainer_ext._npz import reader
from chainer_ext._npz import sink
from chainer_ext._npz import source
from chainer_ext._npz import writer
from chainer_ext._mpi import gathering
from chainer_ext._mpi import scattering
from chainer_ext._mpi import snapshots
from chainer_ext._state import stateful
from chainer_ext._mpi.ranks import find_ranks
from chainer_ext._store import older
from chainer_ext._store.record import Record
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore

WORLD, MIB = MPI.COMM_WORLD, 1 << 20
ranks, rank = find_ranks(), WORLD.rank

def noise(seed, *shape):
    return numpy.random.default_rng(seed).random(shape, dtype="f4")

def as_link(arrays, kind=chainer.Link):
    link = kind()
    for name, array in arrays.items():
        link.add_persistent(name, array)
    return link

def blank(arrays):
    return {key: numpy.zeros_like(array) for key, array in arrays.items()}

def save(parts, ranks=ranks, name="a.npz", **options):
    arrays, options = stateful.capture(parts), SaveOptions(name, **options)
    snapshots.save(ranks, SnapshotStore("."), arrays, Record("loop", 1), options)
    background.wait()

def resume(parts, ranks=ranks, name="a.npz"):
    with snapshots.opened(ranks, "loop", lambda: name) as snapshot:
        document = ranks.run_on_all(lambda: stateful.read_document(snapshot.source))
        stateful.restore(ranks, parts, document, stateful.Loading(snapshot.source))

def parts_of(arrays, kind=chainer.Link):
    return {"model": Serialized({"model/": as_link(arrays, kind)})}

def assert_resumes(arrays, into=None, kind=chainer.Link):
    into = into or blank(arrays)
    resume(parts_of(into, kind))
    harness.assert_identical(into, arrays)

def peak(action):
    tracemalloc.start()
    action()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most

def bytes_read(action):
    counts, preadv = [], os.preadv
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or len(args[1][0]))
        action()
    return sum(counts)

class OneByOne(stateful.Stateful):
    '''Reads as an optimizer with no state yet does.'''

    def __init__(self, arrays):
        self.arrays = arrays

    def capture(self, arrays):
        arrays.update(self.arrays)

    def restore(self, saved, loading):
        self.arrays.update({key: loading.source.read(key) for key in self.arrays})
"""

COSTS = """
shared = {f"w{n}": noise(n, 2, MIB) for n in range(3)}
save(parts_of(shared))
alone = find_ranks(False)
save(parts_of(shared), alone, f"alone{rank}.npz")
once = bytes_read(lambda: resume(parts_of(blank(shared)), alone, f"alone{rank}.npz"))
assert 48 * MIB <= once < 49 * MIB
assert bytes_read(lambda: assert_resumes(shared)) <= (1.01 * once if rank == 0 else 0)
parts = parts_of(blank(shared))
assert peak(lambda: resume(parts)) < 6 * MIB

# Rank 1 asks for one array more than the others, and they still read the rest together.
uneven = {**({"extra": noise(9, 9000)} if rank == 1 else {}), **shared}
save({"part": OneByOne(uneven)})
part = OneByOne(blank(uneven))
assert bytes_read(lambda: resume({"part": part})) <= 1.01 * once
harness.assert_identical(part.arrays, uneven)

own = {"w": noise(rank, 8, MIB)}
assert peak(lambda: save(parts_of(own))) < 8 * MIB
parts = parts_of(blank(own))
assert peak(lambda: resume(parts)) < 6 * MIB
assert_resumes(own)
"""

LAYOUTS = """
scattering._PIECE_BYTES = 300_001
mixed = {
    "all": noise(0, 700, 401),
    "transposed": noise(1, 700, 401).T,
    "all_but_1": noise(rank == 1, 700, 401),
    "strided": noise(rank, 1100, 2002)[:, ::2],
    "ragged": noise(2, 5000 + rank),
    "text": numpy.array(str(rank) * 9000),
    "empty": noise(3, 0, rank),
    f"only_on_{rank}": noise(4, 9000),
}
for in_background in (False, True):
    save(parts_of(mixed), in_background=in_background)
    assert_resumes(mixed)
    order = "FC"[rank % 2]
    assert_resumes(mixed, {key: numpy.zeros_like(a, order=order) for key, a in mixed.items()})
if rank == 0:
    stored = harness.read_npz("a.npz")
    assert (stored["_chainer_ext/rank2/model/strided"] == noise(2, 1100, 2002)[:, ::2]).all()
    assert "_chainer_ext/rank2/model/all_but_1" not in stored

class Talks(chainer.Link):
    def serialize(self, serializer):
        WORLD.Barrier()
        super().serialize(serializer)
        WORLD.Barrier()

assert_resumes(mixed, kind=Talks)

lopsided = {"w": noise(5, 9000 if rank else 1)}
talking = stateful.Value(lambda: 1, lambda saved: WORLD.Barrier())
for more in ({}, {f"rank{rank}": stateful.Value(lambda: 1, id)}):
    part = OneByOne(blank(lopsided))
    save({"part": OneByOne(lopsided), **more, "talking": talking})
    resume({"part": part, **more, "talking": talking})
    harness.assert_identical(part.arrays, lopsided)

diverged = {"w": noise(rank, 9000)}
for finite in (True, False):
    diverged["w"][-1] = 1 if finite or rank != 2 else numpy.nan
    save(parts_of(diverged), is_weight=lambda key: key == "model/w")
    with snapshots.opened(ranks, "loop", lambda: "a.npz") as snapshot:
        assert snapshot.record.is_finite == finite
"""

ERRORS = """
scattering._PIECE_BYTES = MIB
state = {"shared": noise(0, 3, MIB // 4), "own": noise(rank, 5, MIB // 4)}
save(parts_of(state))

def failing(owner, name, nth, on_rank, code=errno.EIO):
    patch, original, calls = pytest.MonkeyPatch(), getattr(owner, name), iter(range(1, 9999))

    def fail(*args):
        if rank == on_rank and next(calls) == nth:
            raise OSError(code, "it failed")
        return original(*args)

    patch.setattr(owner, name, fail)
    return patch

def assert_all_raise(action, patch):
    with pytest.raises(OSError, match="it failed"):
        action()
    patch.undo()
    assert_resumes(state)

writer._DIRECT_BYTES = 1 << 40
newer = parts_of({key: array + 1 for key, array in state.items()})
assert_all_raise(lambda: save(newer), failing(sink.Sink, "_send", 14, 0))
assert_all_raise(lambda: save(newer), failing(gathering, "as_bytes", 2, 1))
assert_all_raise(lambda: save(newer, in_background=True), failing(gathering, "as_bytes", 2, 2))
reads = [(source.Stored, "read_into", nth, 0) for nth in (2, 6)]
for place in [*reads, (reader, "fill", 1, 1)]:
    assert_all_raise(lambda: resume(parts_of(blank(state))), failing(*place))

into = {**blank(state), "own": numpy.zeros((5, MIB // 4 + (rank == 2)), "f4")}
with pytest.raises(ValueError, match="does not fit"):
    resume(parts_of(into))
assert not into["shared"].any()

# A write that is tried again, after room was made on a full disk, asks for the arrays again.
older.OlderSnapshots.make_room = lambda self: True
failing(sink.Sink, "_send", 14, 0, errno.ENOSPC)
state["own"] += 1
save(parts_of(state))
assert_resumes(state)
"""


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(
            COSTS,
            id="shared arrays are read once and no rank holds a second copy",
            marks=pytest.mark.long,
        ),
        pytest.param(LAYOUTS, id="any mix of shared and own arrays comes back"),
        pytest.param(
            ERRORS,
            id="an error half-way reaches every rank and loses nothing",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_on_three_ranks(tmp_path, script):
    harness.start_script(tmp_path, RIG + script, 3).wait(0)
