"""Whatever happens to a run, it ends as an unbroken one does that is given its ``history``.

Each sequence is a few launches of one kind of loop in real processes, with random commands,
rollbacks, NaN, signals, kills, lost disks, forgotten resumes and resumes from older files.
``CHAINER_EXT_HISTORIES=long`` runs 300 of them, and ``CHAINER_EXT_HISTORY_SEED`` moves their seeds.
"""

import contextlib
import io
import json
import math
import multiprocessing
import os
import pkgutil
import random
import shutil
import signal
import sys

import numpy
import pytest
from commands import history_job

import chainer_ext
import harness
from chainer_ext import cli

LONG = os.environ.get("CHAINER_EXT_HISTORIES") == "long"
FIRST = int(os.environ.get("CHAINER_EXT_HISTORY_SEED", 0))
ALONE, ON_TWO_RANKS = (280, 20) if LONG else (3, 1)

# Each launch is forked from a process that has imported these, which saves most of its time.
MODULES = [
    module.name
    for module in pkgutil.walk_packages(chainer_ext.__path__, "chainer_ext.")
    if not module.name.endswith("__main__")
]


class Story:
    """One folder, and what has been done to it."""

    def __init__(self, cwd, seed, ranks=None):
        self.cwd, self.out, self.ranks = cwd, cwd / "result", ranks
        self.out.mkdir(parents=True)
        self.random = random.Random(seed)
        self.plans, self.marks, self.has_lost_disk = [], 0, False
        self.was_killed = False
        self.script = {
            "loop": ["managed", "plain", "managed", "hooked"][seed % 4],
            "style": "chainermn" if ranks else "alone",
            "mirror": self.random.choice([None, "mirror"]),
            "nan_at": self.random.choice([None, self.random.randrange(1, 25)]),
        }

    def line(self):
        pick, self.marks = self.random, self.marks + 1
        point = pick.choice([f"iteration {pick.randrange(30)}", f"epoch {pick.randrange(3)}"])
        command = pick.choice(
            [
                f"set beta1={pick.uniform(0.1, 0.9)}",
                f"set beta1={pick.uniform(0.1, 0.9)} side.momentum={pick.random()}",
                "set beta2*=0.9",
                "set alpha*=0.5",
                f"until iteration {pick.randrange(15, 45)}",
                f"mark {self.marks}",
                f"rollback to {point}",
                f"rollback to iteration {pick.randrange(15)}",
                "rollback",
                pick.choice(["snapshot", "snapshot", "stop"]),
            ]
        )
        return command + pick.choice(["", "", f" at iteration {pick.randrange(30)}"])

    def step(self):
        """Perhaps queue some commands, and then make a launch that is likely to end badly."""
        pick = self.random
        if self.script["mirror"] and pick.random() < 0.3:
            shutil.rmtree(self.out)
            self.plans.append("the disk is lost")
            self.has_lost_disk = True
        for _ in range(pick.choice([0, 0, 1, 2])):
            history_job.append(self.out / "commands", self.line())
        events = [[pick.randrange(1, 25), self.line()] for _ in range(pick.randrange(6))]
        end = pick.choice(["SIGTERM", "SIGKILL", "in a call", None])
        if end in ("SIGTERM", "SIGKILL"):
            events.append([pick.randrange(1, 25), end])
        start = pick.choice([None] * 5 + ["forget", "older"])
        if start == "older":
            files = [*self.out.glob("older/*.npz"), *self.out.glob("snapshot_step*.npz")]
            files += self.out.glob("earlier_runs/*/*snapshot*.npz")
            start = pick.choice([None, *map(str, sorted(files))])
        self.launch(start, events, pick.randrange(1, 200) if end == "in a call" else None)

    def launch(self, start=None, events=(), kill_in=None):
        plan = {**self.script, "start": start, "events": events, "kill_in": kill_in}
        self.plans.append(plan)
        may_be_killed = kill_in or any(action == "SIGKILL" for _, action in events)
        self.was_killed |= bool(may_be_killed)
        for path in self.cwd.glob("final.*"):
            path.unlink()
        if self.ranks:
            command = [sys.executable, history_job.__file__, json.dumps(plan)]
            process = harness.Process([*harness.mpiexec(self.ranks), *command], self.cwd)
            process.wait(None if may_be_killed else 0)
            assert "Traceback" not in process.output
            return
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["pytest", *MODULES])
        child = context.Process(target=history_job.launch, args=(self.cwd, plan))
        child.start()
        child.join(harness.PATIENCE)
        child.kill()
        assert child.exitcode in (0, -signal.SIGKILL if may_be_killed else 0), self.plans

    def history(self):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert cli.main(["history", str(self.out)]) == 0
        return output.getvalue()

    def results(self):
        """Return Persist's rows and the best model."""
        found = {"rows": [path.read_text() for path in self.out.glob("model/training_info.jsonl")]}
        for path in [*self.out.glob("best.npz"), *self.out.glob("model/*_state.npz")]:
            with numpy.load(path, allow_pickle=True) as file:
                keys = [key for key in file if not key.startswith("_chainer_ext/")]
                found.update({f"{path.name}/{key}": repr(file[key].tolist()) for key in keys})
        return found

    def check_responses(self):
        """No mark has run twice, and each rollback was answered at its target."""
        path = self.cwd / "marks.0"
        marks = path.read_text().split() if path.exists() else []
        # The mirror follows the journal only within a second.
        assert self.has_lost_disk or len(marks) == len(set(marks)), self.plans
        path = self.out / "commands"
        for entry in json.loads(path.read_text()) if path.exists() else []:
            response, target = entry["response"], entry["request"]["body"]
            assert response or entry["request"]["schedule"], self.plans
            if entry["request"].get("sent_by") == "on_nan":
                continue  # It goes only as far back as the run can.
            if entry["name"] == "rollback" and response and response["status"] == "SUCCESS":
                assert all(response[unit] == n for unit, n in (target or {}).items()), self.plans


def reached(history):
    """Leave out what is yet to be applied again beyond a stop, which a repeat never gets to."""
    lines = {line: int(line.rpartition(" ")[2]) for line in history.splitlines()}
    end = min((at for line, at in lines.items() if line.startswith("stop")), default=math.inf)
    return [line for line in history.splitlines() if lines[line] <= end]


def check(tmp_path, seed, ranks=None):
    story = Story(tmp_path / "story", seed, ranks)
    for _ in range(story.random.randrange(2, 4 if ranks else 7)):
        story.step()
    story.launch()
    story.check_responses()
    unbroken = Story(tmp_path / "unbroken", seed, ranks)
    (unbroken.out / "commands").write_text(story.history())
    unbroken.launch()
    print(*story.plans, story.history(), sep="\n")
    harness.assert_identical(harness.finals(story.cwd), harness.finals(unbroken.cwd))
    assert reached(unbroken.history()) == reached(story.history())
    found, expected = story.results(), unbroken.results()
    if story.was_killed and not (unbroken.out / "best.npz").exists():
        # No snapshot knows of a file that was first written just before a kill, so it stays.
        found = {key: value for key, value in found.items() if not key.startswith("best.npz")}
    assert [key for key in {*found, *expected} if found.get(key) != expected.get(key)] == []


@pytest.mark.parametrize("seed", range(FIRST, FIRST + ALONE))
@pytest.mark.slow
def test_a_history_repeats_its_run(tmp_path, seed):
    check(tmp_path, seed)


@pytest.mark.mpi
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST, FIRST + ON_TWO_RANKS))
def test_a_history_repeats_its_run_on_two_ranks(tmp_path, seed):
    check(tmp_path, 1000 + seed, ranks=2)
