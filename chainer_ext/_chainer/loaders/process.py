"""One worker process, which loads examples and hands them back through shared memory."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, Sequence

from chainer_ext._chainer.loaders.examples import Examples, Task
from chainer_ext._chainer.loaders.shared_memory import SharedMemory

# Ctrl-C and a scheduler signal every process of a job, and the training still needs its batch.
_IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_POLL_SECONDS = 0.25


class WorkerDiedError(RuntimeError):
    """A worker process ended before it had loaded its examples."""


class WorkerProcess:
    """Starts a process with a copy of the dataset. One thread at a time may call `load`."""

    def __init__(self, dataset: Any) -> None:
        context = _context()
        self._pipe, theirs = context.Pipe()
        self._memory = SharedMemory()
        arguments = dataset, theirs, self._memory, os.getpid()
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        # The process inherits the mask, which protects it until it has set its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED_SIGNALS)
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        # At exit, multiprocessing would send SIGTERM, and then wait for ever.
        self._process._popen.terminate = self._process._popen.kill

    def load(self, tasks: Sequence[Task]) -> list[Any]:
        """Return the examples, or raise what the dataset raised."""
        written, failure = self._ask(tasks)
        if failure is not None:
            error, text = failure
            raise error from RuntimeError(f"In a worker:\n{text}")
        return self._memory.read(written)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()

    def _ask(self, tasks: Sequence[Task]) -> Any:
        """Send the tasks, and return the examples as written, or an error and its traceback."""
        with contextlib.suppress(EOFError, OSError):
            self._pipe.send(tasks)
            # A child of the worker may keep the pipe open after the worker has died.
            while self._process.is_alive():
                if self._pipe.poll(_POLL_SECONDS):
                    return self._pipe.recv()
        raise WorkerDiedError(f"A data-loading worker {self._how_it_ended()}")

    def _how_it_ended(self) -> str:
        self._process.join(_POLL_SECONDS)
        status = self._process.exitcode
        if status is None:
            return "stopped answering"
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def _context() -> Any:
    # Chainer's scripts were written for "fork", which Python 3.14 no longer has as its default.
    if multiprocessing.get_start_method(allow_none=True) in (None, "fork"):
        return multiprocessing.get_context("fork")
    resource_tracker.ensure_running()  # Starting it later would unblock the signals.
    # Never "forkserver": a signal to the whole group kills the server.
    return multiprocessing.get_context("spawn")


def _serve(dataset: Any, pipe: Connection, memory: SharedMemory, parent: int) -> None:
    """Run in the worker: load what the pipe asks for, until the parent ends."""
    for number in _IGNORED_SIGNALS:
        # Not SIG_IGN, which a program started by the dataset would inherit.
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _IGNORED_SIGNALS)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    examples = None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            tasks = pipe.recv()
            try:
                if examples is None:
                    examples = Examples(dataset, in_worker=True)
                    examples.find_generators()
                written = memory.write(examples.load(tasks))
                if examples.must_load_again():
                    written = memory.write(examples.load(tasks))
                answer = ForkingPickler.dumps((written, None))
            except Exception as error:
                pipe.send((None, (_picklable(error), traceback.format_exc())))
                examples = None  # If it has refused the dataset, it must do so next time too.
            else:
                pipe.send_bytes(answer)


def _picklable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(1)
