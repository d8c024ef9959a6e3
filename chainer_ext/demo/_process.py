"""Runs the demo's training script as a child process that never outlives the demo."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator, Sequence, TypeVar

_T = TypeVar("_T")

_TIMEOUT_SECONDS = 300
# Ranks that each start a thread per core only get in each other's way.
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


@dataclass(frozen=True)
class TrainingProcess:
    """A running training, and the file that takes its output."""

    process: subprocess.Popen[bytes]
    output: Path

    def wait_for(self, what: str, find: Callable[[], _T | None]) -> _T:
        """Polls ``find`` until it returns something other than ``None``, and returns that."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while (found := find()) is None:
            if self.process.poll() is not None:
                raise self._failure(f"ended with status {self.process.returncode} before {what}")
            if time.monotonic() > deadline:
                raise self._failure(f"ran for {_TIMEOUT_SECONDS} s without {what}")
            time.sleep(0.01)
        return found

    def wait_for_exit(self, status: int) -> None:
        """Waits for the end, which must come with this exit status."""
        try:
            actual = self.process.wait(_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise self._failure(f"did not end within {_TIMEOUT_SECONDS} s") from None
        if actual != status:
            raise self._failure(f"ended with status {actual}, not {status}")

    def lines(self) -> list[str]:
        """Returns what it has printed."""
        return self.output.read_text(errors="replace").splitlines()

    def _failure(self, what: str) -> ChildProcessError:
        tail = "\n".join(self.lines()[-25:])
        return ChildProcessError(f"The training {what}. {self.output} ends:\n{tail}")


@contextlib.contextmanager
def launch(command: Sequence[str], output: Path) -> Iterator[TrainingProcess]:
    """Starts the command, and ends it if the block is left while it still runs."""
    env = {**os.environ, **dict.fromkeys(_THREADS, "1")}
    with contextlib.ExitStack() as stack:
        with _signals_deferred(), output.open("wb") as file:
            process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT
            )
            stack.callback(_end, process)
        yield TrainingProcess(process, output)


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Delays SIGINT and SIGTERM until the block ends, without a mask that a child would inherit."""
    came: list[int] = []
    numbers = signal.SIGINT, signal.SIGTERM
    usual = [signal.signal(number, lambda number, _: came.append(number)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, usual):
            signal.signal(number, handler)
        if came:
            signal.raise_signal(came[0])
