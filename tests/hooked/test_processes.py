"""Whole jobs, alone and under mpiexec, signalled from outside.

``CHAINER_EXT_HOOKED_SIGNALS=10`` interrupts each job ten times, where the default is twice.
"""

import json
import os
import random
import re
import signal
import sys
import time
from pathlib import Path

import pytest

import harness

JOB = Path(__file__).with_name("digits_job.py")
CHAINER_EXT = [sys.executable, "-m", "chainer_ext"]
SIGNALS = int(os.environ.get("CHAINER_EXT_HOOKED_SIGNALS", "2"))
# An epoch has at least 19 ticks, so this many leave work for every launch.
EPOCHS = 2 * SIGNALS + 1


def start(cwd, ranks=None, wrapper=(), **options):
    (cwd / "go").unlink(missing_ok=True)
    options = json.dumps({"mpi": bool(ranks), "epochs": EPOCHS, **options})
    return harness.Process([*wrapper, *harness.mpiexec(ranks), sys.executable, JOB, options], cwd)


def release(process):
    (process.cwd / "go").touch()
    return process


def heard(process):
    return sorted(re.findall(r"^rank (\d) heard (\w+) at step (\d+)$", process.output, re.M))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    finals = {}

    def get(ranks):
        if ranks not in finals:
            folder = tmp_path_factory.mktemp("unbroken")
            start(folder, ranks).wait(0)
            finals[ranks] = harness.finals(folder)
        return finals[ranks]

    return get


@pytest.mark.parametrize(
    "ranks", [pytest.param(None, marks=pytest.mark.long), pytest.param(2, marks=pytest.mark.mpi)]
)
@pytest.mark.long
def test_signals_at_random_moments_resume_bit_for_bit(tmp_path, unbroken, ranks):
    chance = random.Random(3)
    for _ in range(SIGNALS):
        tick = chance.randint(1, 30)
        process = start(tmp_path, ranks, hold_at=tick + 3)
        process.wait_for(rf"^tick {tick}\n")
        time.sleep(chance.uniform(0, 0.003))
        number = chance.choice([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
        process.signal(number, rank=chance.randrange(ranks or 1))
        release(process).wait(0)
        (step,) = re.findall(rf"interrupted by {number.name} at step (\d+)", process.output)
        assert heard(process) == [(str(n), "ShutdownRequest", step) for n in range(ranks or 1)]
        assert not list(tmp_path.glob("final*"))
    start(tmp_path, ranks).wait(0)
    harness.assert_identical(harness.finals(tmp_path), unbroken(ranks))


@pytest.mark.mpi
@pytest.mark.slow
def test_ranks_stop_together_in_an_evaluation_that_one_has_finished(tmp_path, unbroken):
    # After 15 training steps, rank 0 has 8 batches to evaluate and rank 1 has 4.
    process = start(tmp_path, 2, hold_at=21, config={"exit_code": 75})
    process.wait_for(r"^tick 21\n")
    process.signal(signal.SIGTERM, rank=0)
    release(process).wait(75)
    assert heard(process) == [(rank, "ShutdownRequest", "15") for rank in "01"]
    assert "Traceback" not in process.output

    start(tmp_path, 2).wait(0)
    harness.assert_identical(harness.finals(tmp_path), unbroken(2))


@pytest.mark.mpi
@pytest.mark.slow
def test_the_command_line_supervises_steers_and_inspects_a_loop(tmp_path):
    def chainer_ext(*words):
        process = harness.Process([*CHAINER_EXT, *words], tmp_path)
        process.wait(0)
        return process.output

    process = start(tmp_path, 2, [*CHAINER_EXT, "run", "--"], epochs=10**6, interval=10**6)
    process.wait_for(r"^tick 1\n")
    chainer_ext("set", "result", "lr=0.025")
    assert "running" in chainer_ext("status", "result")
    process.signal(signal.SIGTERM)
    process.wait(75)
    assert len(heard(process)) == 2

    chainer_ext("stop", "result")
    start(tmp_path, 2, epochs=10**6).wait(0)
    finals = harness.finals(tmp_path)
    for rank in range(2):
        assert finals[f"final.{rank}.npz:lr"] == 0.025
        assert finals[f"final.{rank}.npz:step"] == int(heard(process)[0][2])


@pytest.mark.mpi
@pytest.mark.slow
def test_bars_are_rank_0s_and_a_mistake_on_one_rank_leaves_none_waiting(tmp_path):
    source = """
import io, os
from mpi4py import MPI
from hooked.rig import Loop, crash, lists

class Terminal(io.StringIO):
    def isatty(self):
        return True

rank, sys.stderr = MPI.COMM_WORLD.rank, Terminal()
Loop().iterate(lists())
try:
    Loop().iterate(lists(train=1 - rank))
except ValueError as error:
    os.write(1, f"{rank} {'Epoch' in sys.stderr.getvalue()} {error}\\n".encode())
try:
    Loop(num_epochs=rank).iterate(lists())
except ValueError as error:
    os.write(1, f"{rank}: {error}\\n".encode())
Loop(num_epochs=rank, comm=MPI.COMM_SELF).iterate(lists())

sys.stderr, loop = sys.__stderr__, Loop()
loop.actions[2] = crash if rank else list
loop.iterate(lists())
"""
    process = harness.start_script(tmp_path, source, 2)
    assert process.wait() != 0
    assert "Rank 1 ended alone (ZeroDivisionError" in process.output
    for start_of_line in ("0 True", "1 False"):
        assert f"{start_of_line} The split 'train' is empty" in process.output
    assert process.output.count("but rank 1 starts at step 0, and ends at epoch 1") == 2


@pytest.mark.mpi
@pytest.mark.slow
def test_chainermns_iterators_give_each_rank_the_same_batches_across_a_resume(tmp_path):
    source = """
import contextlib, numpy, chainer_ext
import chainer, chainermn
from hooked.rig import Loop, evaluate, send

comm = chainermn.create_communicator("naive")
data = numpy.arange(7, dtype="f4")

def launch(out, wrap, repeat, at=None):
    numpy.random.seed(comm.rank if at is not None or out == "whole" else 9)
    batches = {
        name: wrap(chainer.iterators.SerialIterator(data, 3, repeat))
        for name in ("train", "validation")
    }
    loop = Loop()
    loop.loss = lambda model, x: Loop.loss(loop, model, x.tolist()) or 1
    snapshots = chainer_ext.SnapshotHook(loop, f"{out}{wrap.__name__}{repeat}", {})
    loop.hooks += [chainer_ext.ExpandHook(["validation/loss"], 1), snapshots]
    loop.epoch_hooks.append(evaluate())
    loop.actions[at] = send
    snapshots.resume()
    with contextlib.suppress(SystemExit):
        loop.iterate(batches)
    return loop.ran

def multi_node(iterator):
    return chainermn.iterators.create_multi_node_iterator(iterator, comm, rank_master=1)

def synchronized(iterator):
    return chainermn.iterators.create_synchronized_iterator(iterator, comm)

for how in [(multi_node, True), (multi_node, False), (synchronized, False)]:
    whole = launch("whole", *how)
    assert len(whole) == 18 and comm.mpi_comm.allgather(whole) == [whole] * 2
    assert launch("a", *how, 2) + launch("a", *how) == whole
    launch("b", *how, 7)
    assert launch("b", *how) == whole[6:]  # The evaluation's steps so far are shown again.
"""
    harness.start_script(tmp_path, source, 2).wait(0)


def test_the_loop_its_snapshots_and_its_commands_need_no_chainer(tmp_path):
    source = """
sys.modules["chainer"] = sys.modules["mpi4py"] = None
import pathlib, numpy, chainer_ext
from hooked.rig import Training

generator = numpy.random.default_rng()
Training("out").interrupt(8)
drawn = generator.random()
pathlib.Path("out/commands").write_text("set lr=0.5\\n")
training = Training("out")
training.hooks.append(chainer_ext.CommandsHook(training, "out", training.optimizer))
training.go()
assert (training.get_global_step(), training.optimizer.hyperparam) == (12, {"lr": 0.5})
assert generator.random() == drawn, "The script's own generators are restored too."
"""
    harness.start_script(tmp_path, source).wait(0)
