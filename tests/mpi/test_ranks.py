"""The Manager under mpiexec."""

import signal

import pytest

import harness

pytestmark = pytest.mark.mpi


def test_signal_to_one_rank_stops_all_at_the_same_iteration(tmp_path):
    options = {"out": "disk{rank}", "ballast": 4}
    process = harness.run_job(tmp_path, 2, 75, events=[[7, 1, "SIGTERM"]], **options)
    assert process.output.count("interrupted by SIGTERM at epoch 0, iteration 7") == 1
    assert "Traceback" not in process.output
    assert not list((tmp_path / "disk1").iterdir())

    snapshot = tmp_path / "disk0/trainer_snapshot.npz"
    own = [key for key in harness.read_npz(snapshot) if key.startswith("_chainer_ext/rank1/")]
    assert "_chainer_ext/rank1/updater/model:main/predictor/bn/avg_mean" in own
    assert "_chainer_ext/rank1/updater/model:main/predictor/l1/W" not in own
    assert snapshot.stat().st_size < 1.05 * (4 << 20)

    alone = harness.run_job(tmp_path, None, 1, out="disk0", ballast=4)
    assert "world size of 2, and this run has 1" in alone.output


def test_signal_to_the_launcher_saves_once(tmp_path):
    process = harness.start_job(tmp_path, 2, epochs=10**6)
    process.wait_for("^iteration 3$")
    process.signal(signal.SIGUSR1 if harness.is_open_mpi() else signal.SIGTERM)
    process.wait(75)
    assert [path.name for path in tmp_path.glob("result/*.npz")] == ["trainer_snapshot.npz"]


def test_large_arrays_that_differ_by_rank_and_chainermn_iterators_come_back(tmp_path):
    source = """
import signal, chainer, chainermn, numpy, job, chainer_ext
from chainer_ext._mpi import gathering
from chainer_ext._mpi import scattering
gathering._PIECE_BYTES = scattering._PIECE_BYTES = 100_001
comm = chainermn.create_communicator("naive")

def train(out, stop=None):
    trainer = job.build(out, style="chainermn", epochs=2)
    shared = chainer.iterators.SerialIterator(job.dataset(80, 0), 8)
    shared = chainermn.iterators.create_multi_node_iterator(shared, comm)
    trainer.updater._iterators["main"] = shared
    side = trainer.updater.get_optimizer("side").target
    side.add_persistent("own", numpy.zeros((300, 301)).T)

    def step(trainer):
        side.own += numpy.random.rand(301, 300)
        if trainer.updater.iteration == stop:
            signal.raise_signal(signal.SIGTERM)

    trainer.extend(step, call_before_training=True)
    try:
        with chainer_ext.Manager("job", trainer) as manager:
            manager.resume()
            trainer.run()
    except InterruptedError:
        return None
    return job.fingerprint(trainer)

import harness
assert train("broken", 0) is None and train("broken", 13) is None
harness.assert_identical(train("broken"), train("unbroken"))
"""
    harness.start_script(tmp_path, source, 2).wait(0)


def test_independent_trainings_share_one_mpiexec(tmp_path):
    source = """
import signal, job, chainer_ext
from mpi4py import MPI
rank = MPI.COMM_WORLD.rank
trainer = job.build(f"out{rank}", epochs=1 + rank)
with chainer_ext.Manager("job", trainer, comm=MPI.COMM_SELF):
    trainer.run()
"""
    harness.start_script(tmp_path, source, 2).wait(0)
    for rank in (0, 1):
        saved = harness.read_npz(tmp_path / f"out{rank}/trainer_snapshot.npz")
        assert saved["updater/iteration"] == 10 + 10 * rank


def test_an_error_on_every_rank_can_be_caught_on_every_rank(tmp_path):
    source = """
import os, job, chainer_ext, pytest
from mpi4py import MPI
rank = MPI.COMM_WORLD.rank

def train(error, message, prepare):
    trainer = job.build("out", style="mpi4py", epochs=1)
    prepare(trainer)
    with pytest.raises(error, match=message), chainer_ext.Manager("job", trainer):
        trainer.run(show_loop_exception_msg=False)

train(ZeroDivisionError, "zero", lambda trainer: trainer.extend(lambda _: 1 / 0, name="bug"))
train(RuntimeError, "on every rank", lambda t: rank or t.extend(chainer_ext.CommandsExtension()))

def full(descriptor):
    raise OSError(28, "No space left on device")

train(OSError, "No space.*trainer_snapshot", lambda trainer: setattr(os, "fsync", full))
"""
    harness.start_script(tmp_path, source, 2).wait(0)


def test_an_exception_on_one_rank_aborts_the_job(tmp_path):
    process = harness.start_job(tmp_path, 2, events=[[3, 1, "raise"]])
    assert process.wait() not in (0, 75)
    assert "ZeroDivisionError: the job's own bug" in process.output
    assert "Rank 1 ended alone" in process.output


@pytest.mark.long
def test_an_exception_on_one_rank_between_two_trainings_aborts_the_job(tmp_path):
    source = """
import job, chainer_ext
from mpi4py import MPI
for tag in "ab":
    trainer = job.build(tag, style="mpi4py", epochs=1)
    with chainer_ext.Manager(tag, trainer):
        trainer.run()
    1 / MPI.COMM_WORLD.rank
"""
    process = harness.start_script(tmp_path, source, 2)
    assert process.wait() != 0
    assert "Rank 0 ended alone" in process.output


@pytest.mark.slow
def test_rank_0_decides_whether_to_save_and_a_lonely_resume_is_named(tmp_path):
    source = """
import job, chainer_ext
from mpi4py import MPI
first = MPI.COMM_WORLD.rank == 0
trainer = job.build("result", style="mpi4py", epochs=1)
with chainer_ext.Manager("job", trainer, None, first, trigger=(4, "iteration")):
    trainer.run()
trainer = job.build("result", style="mpi4py", epochs=2)
manager = chainer_ext.Manager("job", trainer)
if first:
    manager.resume()
with manager:
    trainer.run()
"""
    process = harness.start_script(tmp_path, source, 2, lockstep=False)  # As users have it.
    assert process.wait() != 0
    assert "job finished at epoch 1, iteration 10. Saved" in process.output
    assert "resume() included, on every rank" in process.output


def test_comm_false_keeps_tasks_apart_and_needs_no_mpi4py(tmp_path):
    source = """
sys.modules["mpi4py"] = None
import os, job, chainer_ext, pytest
out = f"out{os.getpid()}"
with pytest.raises(ImportError, match="comm=False"):
    chainer_ext.Manager("job", job.build(out)).resume()
trainer = job.build(out, epochs=1)
trainer.extend(chainer_ext.CommandsExtension())
trainer.extend(chainer_ext.Snapshotter(out, comm=False))
trainer.extend(chainer_ext.Persist(f"persist{os.getpid()}", comm=False))
with chainer_ext.Manager("job", trainer, comm=False):
    trainer.run()
"""
    harness.start_script(tmp_path, source, 2).wait(0)
    assert len(list(tmp_path.glob("out*/trainer_snapshot.npz"))) == 2


def test_the_size_of_an_outer_srun_step_is_not_taken_for_ours(tmp_path):
    inherited = {"SLURM_STEP_NUM_TASKS": "4", "PMIX_RANK": "0"}
    harness.run_job(tmp_path, 1, env=inherited, epochs=1)


@pytest.mark.parametrize("comm", ["None", "MPI.COMM_WORLD"])
@pytest.mark.long
def test_groups_with_an_optimizer_each_need_the_worlds_communicator(tmp_path, comm):
    source = f"""
import chainermn, job, chainer_ext
from mpi4py import MPI
world = chainermn.create_communicator("naive")
chainermn.create_communicator = lambda name: world.split(world.rank, 0)
trainer = job.build("result", style="chainermn", epochs=1)
trainer.extend(lambda trainer: world.mpi_comm.Barrier(), name="exchange")
with chainer_ext.Manager("job", trainer, comm={comm}):
    trainer.run()
"""
    process = harness.start_script(tmp_path, source, 2)
    assert (
        bool(process.wait()) == ("pass comm=MPI.COMM_WORLD" in process.output) == (comm == "None")
    )
