"""Writing on another thread while the training goes on.

A process has at most one background write in flight (started and not finished). So files are
written in the order of the calls, and only one copy of the state is held. At exit, the write in
flight is finished, and its error is logged if no caller has seen it. A forked child starts with
no write in flight.
"""

from __future__ import annotations

import atexit
import os
import threading
import traceback
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Callable, Mapping, TypeVar

import numpy

from chainer_ext._log import logger
from chainer_ext._npz.slicing import Array
from chainer_ext._npz.staging import Staging

T = TypeVar("T")

if TYPE_CHECKING:
    _AnyFuture = Future[Any]
else:
    _AnyFuture = Future  # Python 3.8 cannot subscript it.


class _Write(_AnyFuture):
    """A future that knows whether anybody has seen its error."""

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _state.unseen.pop(self, None)
        return error


class _State:
    def __init__(self) -> None:
        # Re-entrant, as a signal handler may save while its thread is saving.
        self.lock = threading.RLock()
        self.submitting = False
        self.staging: Staging | None = None
        self.writer: threading.Thread | None = None
        self.finished = threading.Event()
        self.unseen: dict[_Write, str] = {}


_state = _State()
# Freeing the parent's pinned memory would call CUDA, which a forked child must not.
_parents: list[_State] = []


def submit(
    arrays: Mapping[str, Array],
    write: Callable[[dict[str, numpy.ndarray]], T],
    staging: Staging | None = None,
) -> Future[T]:
    """Waits for the write in flight, copies ``arrays``, and starts ``write`` on the copies.

    The copies are valid only until ``write`` returns. A given ``staging`` becomes the buffer of
    all later writes.
    """
    state = _state
    future = _Write()
    future.set_running_or_notify_cancel()
    if threading.current_thread() is state.writer:
        # A callback of the last write is saving again, and cannot wait for itself.
        _run(write, Staging().copy(arrays), future, threading.Event())
        return future
    with state.lock:
        if state.submitting:
            # A signal handler has interrupted a save, which is using the buffer.
            wait()
            _run(write, Staging().copy(arrays), future, threading.Event())
            return future
        try:
            state.submitting = True
            wait()
            state.staging = staging or state.staging or Staging()
            _start(write, state.staging.copy(arrays), future)
        finally:
            state.submitting = False
    return future


def wait() -> None:
    """Blocks until no write is in flight. Its error, if any, stays with its future."""
    writer, finished = _state.writer, _state.finished
    # Before Python 3.13, a Ctrl-C during `join` makes the interpreter forget the thread.
    if writer is not None and writer is not threading.current_thread() and writer.is_alive():
        finished.wait()


def is_busy() -> bool:
    """Says whether a write is in flight."""
    return _state.writer is not None and not _state.finished.is_set()


def release() -> None:
    """Waits for the write in flight, then frees the staging buffer."""
    wait()
    _state.staging = None


def _start(
    write: Callable[[dict[str, numpy.ndarray]], object],
    copies: dict[str, numpy.ndarray],
    future: _Write,
) -> None:
    finished = threading.Event()
    job = (write, copies, future, finished)
    # Not a daemon, so the interpreter waits for it.
    writer = threading.Thread(target=_run, args=job, name="chainer_ext-writer", daemon=False)
    _state.writer, _state.finished = writer, finished
    try:
        # Once the main thread has ended, a new thread may be refused or never waited for.
        if threading.main_thread().is_alive():
            writer.start()
            return
    except RuntimeError:
        pass
    _state.writer = None
    _run(*job)


def _run(
    write: Callable[[dict[str, numpy.ndarray]], object],
    copies: dict[str, numpy.ndarray],
    future: _Write,
    finished: threading.Event,
) -> None:
    try:
        try:
            result = write(copies)
        except BaseException as error:
            # The traceback would keep the staging buffer alive for as long as the future.
            traceback.clear_frames(error.__traceback__)
            copies.clear()
            _state.unseen[future] = f"{type(error).__name__}: {error}"
            future.set_exception(error)
        else:
            future.set_result(result)
    finally:
        finished.set()


@atexit.register
def _report_unseen() -> None:
    wait()
    while _state.unseen:
        logger.error("A background save failed: %s", _state.unseen.pop(next(iter(_state.unseen))))


def _start_afresh() -> None:
    global _state
    _parents.append(_state)
    _state = _State()


os.register_at_fork(after_in_child=_start_afresh)
