"""Starts real processes, alone or under mpiexec, and waits on what they print."""

import contextlib
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy
import psutil

JOB = Path(__file__).with_name("job.py")
FROZEN = Path(__file__).with_name("frozen")
LOCKSTEP = Path(__file__).with_name("lockstep")
PATIENCE = 120

_started = []


def find_mpiexec():
    here = os.path.dirname(sys.executable)
    return shutil.which("mpiexec", path=here + os.pathsep + os.environ.get("PATH", ""))


@functools.lru_cache(maxsize=None)
def is_open_mpi():
    version = subprocess.run([find_mpiexec(), "--version"], capture_output=True, text=True)
    return "HYDRA" not in version.stdout


def mpiexec(ranks, lockstep=True):
    """Return the start of a command that runs on this many ranks; nothing for ``None``.

    With ``lockstep``, the job is aborted if its ranks are ever in different collective calls.
    """
    if ranks is None:
        return []
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"] * is_open_mpi()
    command = [find_mpiexec(), *flags, "-n", str(ranks)]
    if lockstep:
        # A shell, so that it adds to the path of the launch, which may differ from this process's.
        extend_path = 'export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$0"; exec "$@"'
        command += ["sh", "-c", extend_path, str(LOCKSTEP)]
    return command


def wait_until(condition, what="the condition", seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what}."
        time.sleep(0.002)
    return value


class Process:
    """A command in a session of its own, with stdout and stderr together in ``output``."""

    def __init__(self, command, cwd, env=None):
        Path(cwd).mkdir(parents=True, exist_ok=True)
        self.cwd = Path(cwd)
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self.popen = subprocess.Popen(
            [str(word) for word in command],
            cwd=cwd,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        _started.append(self)

    @property
    def output(self):
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait_for(self, pattern):
        """Return the match, once the output has one."""

        def look():
            ended = self.popen.poll() is not None
            match = re.search(pattern, self.output, re.MULTILINE)
            assert match or not ended, f"Ended without printing {pattern!r}:\n{self.output}"
            return match

        return wait_until(look, repr(pattern))

    def pid(self, rank=0):
        return int(self.wait_for(rf"^pid {rank} (\d+)\n")[1])

    def signal(self, number, rank=None):
        """Signal one rank, or the launcher."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.popen.pid if rank is None else self.pid(rank), number)

    def wait(self, expect=None):
        """Return the exit status, which must be ``expect`` if that is given."""
        try:
            status = self.popen.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"It hangs:\n{self.output}") from None
        assert expect in (None, status), f"Status {status}, not {expect}:\n{self.output}"
        return status

    def close(self):
        if self.popen.poll() is None:
            # MPI launchers put their ranks into process groups of their own.
            for child in psutil.Process(self.popen.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()
        self._log.close()


def close_all():
    while _started:
        _started.pop().close()


def job_command(ranks=None, **options):
    if ranks is not None:
        options.setdefault("style", "chainermn")
    return [*mpiexec(ranks), sys.executable, JOB, json.dumps(options, default=str)]


def start_job(cwd, ranks=None, env=None, **options):
    """Start ``job.py`` with these options in ``cwd``: alone, or on ``ranks`` ranks."""
    return Process(job_command(ranks, **options), cwd, env)


def run_job(cwd, ranks=None, expect=0, env=None, **options):
    process = start_job(cwd, ranks, env, **options)
    process.wait(expect)
    return process


def start_script(cwd, source, ranks=None, env=None, lockstep=True):
    """Start Python source, which can ``import job``."""
    Path(cwd).mkdir(parents=True, exist_ok=True)
    script = Path(cwd, "script.py")
    script.write_text(f"import sys; sys.path.append({str(JOB.parent)!r})\n{source}")
    return Process([*mpiexec(ranks, lockstep), sys.executable, script], cwd, env)


def read_npz(path):
    with numpy.load(path, allow_pickle=True) as file:
        return dict(file)


def finals(cwd):
    """Return what every rank of a finished job ended with."""
    paths = sorted(Path(cwd).glob("final.*.npz"))
    assert paths, f"No job has finished in {cwd}."
    return {f"{path.name}:{key}": a for path in paths for key, a in read_npz(path).items()}


def assert_identical(got, expected):
    """Compare two dicts of arrays bit for bit."""
    assert sorted(got) == sorted(expected)

    def bits(array):
        return (
            array.dtype,
            array.shape,
            array.tolist() if array.dtype.hasobject else array.tobytes(),
        )

    assert [key for key in got if bits(got[key]) != bits(expected[key])] == []
