"""What ``chainer-ext demo`` does: steer a training, interrupt it, resume it, and check it.

The demo does not depend on the machine's speed. The first launch would train almost for ever, so
the commands and the signal always arrive in mid-run. The unbroken run, with which the result is
compared, gets the same commands, scheduled for the iterations at which they really ran.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from chainer_ext._compat import probes, require_chainer
from chainer_ext.demo._process import TrainingProcess, launch

_SCRIPT = Path(__file__).with_name("train.py")
_MARKER = ".chainer-ext-demo"
_RUNS = ("interrupted", "unbroken")
_INTERRUPTED = 75  # The exit_code that train.py gives its Manager.
_OUT_OF_REACH = 10_000  # epochs
_LIVE_COMMANDS = ("set lr=0.05", "snapshot")


def run_demo(out: Path, device: int) -> bool:
    """Runs the demo in ``out``, and says whether both runs ended with the same weights."""
    start = time.monotonic()
    require_chainer()
    if device >= 0 and not (cuda := probes.probe_cuda()).works:
        raise ValueError(f"--device {device} needs CUDA, which does not work here: {cuda.detail}")
    with _claim(out):
        command = [*_training_command(), "--epochs", str(_OUT_OF_REACH), "--device", str(device)]
        interrupted, unbroken = (out / name for name in _RUNS)
        as_they_ran = _steer_and_interrupt(command, interrupted)
        schedule = _resume(command, interrupted)

        _say("\n3. For comparison, an unbroken run with the same commands at the same iterations.")
        _append(unbroken, *as_they_ran, *schedule)
        with launch([*command, "--out", str(unbroken)], unbroken / "output.txt") as run:
            run.wait_for_exit(0)

        differing = differing_arrays(interrupted / "model.npz", unbroken / "model.npz")
        accuracy = _read(interrupted / "log")[-1]["validation/main/accuracy"]
    _say(f"\nAccuracy on held-out digits: {accuracy:.1%}")
    _say(f"Weights identical: {'NO, see ' + ', '.join(differing) if differing else 'yes'}")
    _say(f"That took {time.monotonic() - start:.0f} s. The files are in {out}.")
    _say(f"The training script, to read and copy, is {_SCRIPT}")
    return not differing


def differing_arrays(first: Path, second: Path) -> list[str]:
    """Names the arrays that are not in both npz files, bit for bit."""

    def bits(path: Path) -> dict[str, object]:
        with np.load(path) as file:
            return {key: (a.dtype, a.shape, a.tobytes()) for key, a in file.items()}

    one, other = bits(first), bits(second)
    return sorted(key for key in {*one, *other} if one.get(key) != other.get(key))


def _training_command() -> list[str]:
    script = [sys.executable, "-m", "chainer_ext.demo.train"]
    mpi = probes.probe_mpi()
    if not mpi.works:
        _say(f"There is no MPI here, so the demo runs in one process ({mpi.detail}).")
        return [*script, "--no-mpi"]
    launcher = probes.mpiexec(2)
    _say(f"The demo runs on two ranks, under `{shlex.join(['mpiexec', *launcher[1:]])}`.")
    return [*launcher, *script]


def _steer_and_interrupt(command: list[str], folder: Path) -> list[str]:
    """Steers and interrupts the first launch. Returns its commands, with their iterations."""
    _say("\n1. Train on handwritten digits, steer the run, and interrupt it.")
    with launch([*command, "--out", str(folder)], folder / "output-1.txt") as run:
        run.wait_for("its second epoch", lambda: _read(folder / "log")[1:] or None)
        _append(folder, *_LIVE_COMMANDS)
        responses = run.wait_for("an answer to the commands", lambda: _responses(folder))
        # Of the signals that a Manager takes, this is the one that every mpiexec passes on.
        _say(f"   $ kill -USR1 {run.process.pid}")
        run.process.send_signal(signal.SIGUSR1)
        run.wait_for_exit(_INTERRUPTED)
    _relay(run)
    return [
        f"{line} at iteration {response['iteration']}"
        for line, response in zip(_LIVE_COMMANDS, responses)
    ]


def _resume(command: list[str], folder: Path) -> list[str]:
    """Resumes the run and lets it end. Returns the commands given, with their iterations."""
    _say("\n2. Schedule the rest, and launch it again.")
    last = max(20, _read(folder / "log")[-1]["epoch"] + 10)
    schedule = [f"set lr=0.01 at epoch {last - 5}", f"stop at epoch {last}"]
    _append(folder, *schedule)
    with launch([*command, "--out", str(folder)], folder / "output-2.txt") as run:
        run.wait_for_exit(0)
    _relay(run)
    return schedule


@contextlib.contextmanager
def _claim(out: Path) -> Iterator[None]:
    """Prepares the folder, which must be new, empty or left by an earlier demo."""
    marker = out / _MARKER
    if out.exists() and not marker.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(
            f"{out} is not the demo's own folder. Give --out a new or an empty one."
        )
    out.mkdir(parents=True, exist_ok=True)
    with marker.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"A demo is running in {out}. Give --out another.") from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        for name in _RUNS:
            if (out / name).exists():
                shutil.rmtree(out / name)
            (out / name).mkdir()
        yield


def _append(folder: Path, *lines: str) -> None:
    path = folder / "commands"
    for line in lines:
        _say(f"   $ echo '{line}' >> {shlex.quote(str(path))}")
        with path.open("a") as file:
            file.write(f"{line}\n")


def _responses(folder: Path) -> list[dict[str, Any]] | None:
    responses = [entry["response"] for entry in _read(folder / "commands") if entry.get("response")]
    return responses if len(responses) == len(_LIVE_COMMANDS) else None


def _read(path: Path) -> list[dict[str, Any]]:
    """Returns a JSON file's entries, or none if it is missing or is not valid JSON just now."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return []


def _relay(run: TrainingProcess) -> None:
    for line in run.lines():
        _, prefix, message = line.partition("chainer_ext: ")
        if prefix:
            _say(f"   {prefix}{message}")


def _say(line: str) -> None:
    print(line, flush=True)
