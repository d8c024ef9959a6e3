"""The promises that every loop keeps, tried on real processes. ``loops.py`` has the loops.

Each promise breaks a run in one way and says which step the next launch must resume from. That
launch must then end bit for bit as the unbroken run.
"""

import functools
import json
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from contract.loops import LOOPS

import harness
import rig

SCRIPT = Path(__file__).with_name("loop_job.py")
STEPS = 20
SET_LR = "set lr=0.02"


class Run:
    """The launches of one loop in one folder."""

    def __init__(self, folder, loop, ranks):
        self.folder, self.loop, self.ranks = folder, loop, ranks
        self.out = folder / "result"
        self.schedule = ""  # The commands that the unbroken run is given before it starts.

    def start(self, **options):
        options = json.dumps({"loop": self.loop, "mpi": bool(self.ranks), **options})
        command = [*harness.mpiexec(self.ranks), sys.executable, SCRIPT, options]
        self.process = harness.Process(command, self.folder)
        return self.process

    def steps(self):
        return [int(n) for n in re.findall(r"^step (\d+)$", self.process.output, re.MULTILINE)]

    def reach(self, step):
        self.process.wait_for(rf"^step {step}$")

    def release(self, step):
        (self.folder / f"go.{step}").touch()

    def kill_after(self, step, saved):
        self.reach(step)
        found = harness.wait_until(lambda: rig.snapshots(self.out).get(saved), f"snapshot {saved}")
        self.process.signal(signal.SIGKILL, rank=0)
        assert self.process.wait() not in (0, 75)
        return found


def signalled(run):
    run.start(wait_at=[7])
    run.reach(7)
    run.process.signal(signal.SIGTERM, rank=0)
    run.release(7)
    run.process.wait(75)
    return 7


def killed(run):
    run.start(wait_at=[8])
    run.kill_after(8, saved=6)
    return 6


def out_of_time(run):
    run.start(delay=0.05, limit={"time_limit": 0.6}).wait(75)
    return max(run.steps(), default=0)


def steered_then_killed(run):
    """The command runs after the last snapshot, so the resume has to repeat it."""
    run.start(wait_at=[4, 5])
    run.reach(4)
    rig.send(run.out, SET_LR)
    (journal,) = run.out.rglob("*journal")
    harness.wait_until(lambda: "adjust_hyperparams" in journal.read_text(), "the command")
    run.release(4)
    run.kill_after(5, saved=3)
    run.schedule = f"{SET_LR} at iteration 4\n"
    return 3


def damaged(run):
    run.start(wait_at=[11])
    newest = run.kill_after(11, saved=9)
    newest.write_bytes(newest.read_bytes()[:-100])
    return 6


def saved_by_release_0_1(run):
    """The folder is what version 0.1.0 left after ``steered_then_killed``."""
    shutil.copytree(harness.FROZEN / "runs_v1" / f"{run.loop}-{run.ranks or 1}", run.out)
    run.schedule = f"{SET_LR} at iteration 4\n"
    return 3


def cost(loop, promise, ranks):
    """Return the marks that say how often a case runs, as each launch is a process."""
    if promise is signalled:
        return [pytest.mark.long] if ranks and loop != "manager" else []
    if promise is saved_by_release_0_1:  # These matter most on the oldest Python and NumPy.
        return [pytest.mark.long] if ranks else []
    if promise is killed:  # The matrix kills each loop, and so do the other promises.
        return [pytest.mark.long]
    if loop != "manager" or (ranks and promise is not steered_then_killed):
        return [pytest.mark.long]
    return [pytest.mark.slow]


def cases():
    for loop, traits in LOOPS.items():
        promises = [killed, steered_then_killed, damaged]
        if traits.can_stop:
            promises += [signalled, out_of_time]
        if (harness.FROZEN / "runs_v1" / f"{loop}-1").exists():
            promises.append(saved_by_release_0_1)
        for promise in promises:
            name = f"{loop}-{promise.__name__}"
            yield pytest.param(loop, promise, None, id=name, marks=cost(loop, promise, None))
            marks = [pytest.mark.mpi, *cost(loop, promise, 2)]
            yield pytest.param(loop, promise, 2, id=f"{name}-n2", marks=marks)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @functools.lru_cache(maxsize=None)
    def finals(loop, ranks, schedule):
        run = Run(tmp_path_factory.mktemp("unbroken"), loop, ranks)
        run.out.mkdir()
        (run.out / "commands").write_text(schedule)
        run.start().wait(0)
        found = harness.finals(run.folder)
        assert found["final.0.npz:lr"] == (0.02 if schedule else 0.01)
        return found

    return finals


@pytest.mark.parametrize(("loop", "promise", "ranks"), list(cases()))
def test_the_resumed_run_ends_as_the_unbroken_one(tmp_path, unbroken, loop, promise, ranks):
    run = Run(tmp_path, loop, ranks)
    saved = promise(run)
    assert not list(tmp_path.glob("final*"))
    run.start().wait(0)
    assert run.steps() == list(range(saved + 1, STEPS + 1)), run.process.output
    harness.assert_identical(harness.finals(tmp_path), unbroken(loop, ranks, run.schedule))
