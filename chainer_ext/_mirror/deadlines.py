"""Ends every wait for a mirror, whatever timeouts and retries its file system has.

A call that hangs cannot be interrupted. So it runs on a thread that can be left behind.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from concurrent import futures
from typing import Callable, Iterator, TypeVar

from chainer_ext._log import logger

T = TypeVar("T")
#: An operation calls this between its steps. It raises if nobody waits for the operation any more.
Beat = Callable[[], None]

#: Names a file that ``chainer-ext run`` creates when most of its ``--grace`` has passed.
GRACE_VARIABLE = "CHAINER_EXT_GRACE_ENDING"
TIMEOUT_VARIABLE = "CHAINER_EXT_MIRROR_TIMEOUT"

_TIMEOUT_SECONDS = 60.0
# The call in flight and one more fit into the usual 30 s of notice.
_HURRIED_TIMEOUT_SECONDS = 10.0
_POLL_SECONDS = 0.1
_QUIET_SECONDS = 2.0

_is_signalled = False


def note_signal(has_come: bool) -> None:
    """Once the job has been told to stop, every wait is a hurried one. A handler may call this."""
    global _is_signalled
    _is_signalled = has_come


class DeadlineError(Exception):
    """An operation was left behind."""


class Deadlines:
    """Runs operations, and waits for each only for as long as it advances."""

    def __init__(self) -> None:
        text = os.environ.get(TIMEOUT_VARIABLE) or _TIMEOUT_SECONDS
        self._timeout = math.nan
        with contextlib.suppress(ValueError):
            self._timeout = float(text)
        if not self._timeout > 0:
            raise ValueError(f"{TIMEOUT_VARIABLE} must be a number of seconds, not {text!r}.")

    def hurry(self) -> None:
        """Wait less from now on, if the job may be killed and no ``--grace`` says when."""
        if GRACE_VARIABLE not in os.environ:
            self._timeout = min(self._timeout, _HURRIED_TIMEOUT_SECONDS)

    def run(self, operation: Callable[[Beat], T]) -> T:
        """Return what ``operation`` returns, or raise what it raises, or `DeadlineError`."""
        result: futures.Future[T] = futures.Future()
        silence, is_left_behind = 0.0, False

        def beat() -> None:
            nonlocal silence
            if is_left_behind:
                raise DeadlineError
            silence = 0.0

        def work() -> None:
            try:
                result.set_result(operation(beat))
            except BaseException as error:
                result.set_exception(error)

        _require_grace()
        threading.Thread(target=work, name="chainer_ext mirror call", daemon=True).start()
        try:
            while not futures.wait([result], _POLL_SECONDS).done:
                _require_grace()
                silence += _POLL_SECONDS  # Unlike a clock, this stands still in a suspended job.
                if _is_signalled:
                    self.hurry()
                if silence > self._timeout:
                    raise DeadlineError(f"no answer for {self._timeout:g} s")
            return result.result()
        finally:
            is_left_behind = True


@contextlib.contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Say what the training waits for, if the block takes long enough to be noticed."""
    timer = threading.Timer(_QUIET_SECONDS, logger.info, ("Waiting for %s.", what))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _require_grace() -> None:
    if os.path.exists(os.environ.get(GRACE_VARIABLE, "")):
        raise DeadlineError("the grace is about to run out")
