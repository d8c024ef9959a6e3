"""One seeded trial: a folder, the launches made in it, and what must hold at its end."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import harness

SABOTEUR = Path(__file__).with_name("saboteur.py")
CHAINER_EXT = [sys.executable, "-m", "chainer_ext"]
PERIOD = 3  # Iterations between snapshots, of 20 in all.
NEWEST, PREVIOUS = "trainer_snapshot.npz", "trainer_snapshot.previous.npz"

_MARK = "CHAINER_EXT_TRIAL"


def environment(folder):
    """Return variables by which ``processes`` knows all that descends from a launch."""
    return {_MARK: str(folder), "OMPI_MCA_mpi_yield_when_idle": "1"}


def processes(folder):
    """List the processes of the launches in ``folder``. It is empty only if all have ended."""
    seen, found = set(), []
    # One that forks and ends after a listing leaves a child that only the next listing has.
    while not found and (new := set(filter(str.isdecimal, os.listdir("/proc"))) - seen):
        seen |= new
        found = [int(pid) for pid in new if _belongs(Path("/proc", pid), folder)]
    return found


def _belongs(process, folder):
    try:
        if variables := _read_at_once(process / "environ"):
            return os.fsencode(f"{_MARK}={folder}") in variables.split(b"\0")
        # A process shows no variables in the middle of an exec, but it keeps its directory.
        return (process / "cwd").samefile(folder)
    except OSError:
        return False


def _read_at_once(path):
    """Read with one system call, since an exec between two would cut the text short."""
    with path.open("rb", buffering=0) as file:
        return file.read(1 << 20)


def signal_all(folder, number):
    for pid in processes(folder):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def need_namespaces(*flags):
    """Return the start of a command that runs in namespaces of its own, or skip the test."""
    words = ["unshare", "--map-root-user", *flags]
    if not shutil.which("unshare") or subprocess.run([*words, "true"]).returncode:
        pytest.skip("needs unshare and user namespaces")
    return words


def whole_iterations(out):
    """Return the iterations of the whole snapshots, judged without the package's reader."""
    found = []
    for path in Path(out).glob("trainer_snapshot*.npz"):
        with zipfile.ZipFile(path) as file:
            assert file.testzip() is None
        found.append(int(harness.read_npz(path)["updater/iteration"]))
    return found


class Trial:
    """Launches ``job.py`` in one folder. ``shared`` keeps runs that other trials need too."""

    def __init__(self, folder, shared, ranks, seed):
        self.folder, self.ranks = Path(folder), ranks
        self.random = random.Random(seed)
        self.out = self.folder / "result"
        self.options = {"epochs": 2, "plugin": SABOTEUR}  # Those that the unbroken run has too.
        self._shared = shared

    def moment(self):
        """Draw an iteration that has two snapshots before it, and two periods after it."""
        return self.random.randint(2 * PERIOD + 1, 20 - 2 * PERIOD)

    def rank(self):
        return self.random.randrange(self.ranks or 1)

    def signal_name(self):
        return self.random.choice(["SIGTERM", "SIGINT", "SIGUSR1"])

    def command(self, **changes):
        manager = {"exit_code": 75, "trigger": [PERIOD, "iteration"]}
        options = {
            "ranks": self.ranks,
            "manager": manager,
            "commands": True,
            **self.options,
            **changes,
        }
        return harness.job_command(**options)

    def start(self, wrap=None, prefix=(), **changes):
        """Start the job: under ``chainer-ext run`` if ``wrap`` lists options for that."""
        wrapper = [] if wrap is None else [*CHAINER_EXT, "run", *wrap, "--"]
        words = [*prefix, *wrapper, *self.command(**changes)]
        return harness.Process(words, self.folder, environment(self.folder))

    def end(self, process, status=None):
        """Wait for all of a launch to end: with ``status``, or else as a failure."""
        got = process.wait(status)
        assert status is not None or got not in (0, 75), f"Status {got}:\n{process.output}"
        harness.wait_until(lambda: not processes(self.folder), "every process to end")
        return process.output

    def interrupt(self, at, **changes):
        self.end(self.start(events=[[at, self.rank(), self.signal_name()]], **changes), 75)

    def start_from_interrupted(self):
        """Fill the folder as a run does that is interrupted at 11, after a snapshot at 9."""
        earlier = self._once("interrupted", 75, events=[[11, 0, "SIGTERM"]])
        shutil.copytree(earlier / "result", self.out)

    def refuse(self, message, **changes):
        """Require a launch to fail with this message, before it trains or touches a snapshot."""
        before = {path: path.read_bytes() for path in self.out.glob("*.npz")}
        output = self.end(self.start(**changes))
        assert re.search(message, output), output
        assert not re.search(r"^iteration ", output, re.MULTILINE), output
        assert {path: path.read_bytes() for path in self.out.glob("*.npz")} == before

    def resume(self, *expected, **changes):
        """Require a launch to go on from one of these iterations, and to end exactly."""
        output = self.end(self.start(**changes), 0)
        resumed = re.search(r"Resumed from \S+, at iteration (\d+)", output)
        assert (int(resumed[1]) if resumed else None) in expected, output
        self.check()
        return output

    def resume_after_crash(self, reached):
        """Resume from the newest snapshot. Only the one in flight at ``reached`` may be lost."""
        newest = max(whole_iterations(self.out), default=0)
        assert newest >= ((reached - 1) // PERIOD - 1) * PERIOD
        self.resume(newest or None)

    def check(self, place=list):
        """Require the weights, optimizer state and log of a run without Manager or faults."""
        unbroken = self._once("unbroken", 0, place, manager=None, commands=False, out="result")
        harness.assert_identical(harness.finals(self.folder), harness.finals(unbroken))
        assert max(whole_iterations(self.out)) == 20
        assert not list(self.out.glob(".*.tmp*"))

    def close(self):
        signal_all(self.folder, signal.SIGKILL)

    def _once(self, name, status, place=list, **changes):
        command = place(self.command(**changes))
        key = json.dumps(command, default=str)
        if key not in self._shared:
            folder = self.folder.with_name(f"{self.folder.name}-{name}")
            harness.Process(command, folder, environment(self.folder)).wait(status)
            self._shared[key] = folder
        return self._shared[key]
