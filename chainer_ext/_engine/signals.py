"""Turns signals into a flag that the safe point reads. A handler never saves anything."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, Iterable

from chainer_ext._engine import launcher_events, workers
from chainer_ext._log import logger
from chainer_ext._mirror import deadlines

if TYPE_CHECKING:
    from chainer_ext._mpi.ranks import Ranks

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

_IMPATIENCE_SECONDS = 1.0
_held: list[SignalWatch] = []


class SignalWatch:
    """Holds the handlers inside a ``with`` block, and puts the earlier ones back after it.

    Attributes:
        received: The number of the first signal that came, or 0.
        will_save: Whether the answer to the first Ctrl-C may promise a snapshot.
    """

    def __init__(self, signals: Iterable[int] = STOP_SIGNALS) -> None:
        self.signals = tuple(dict.fromkeys(signal.Signals(number) for number in signals))
        if {signal.SIGKILL, signal.SIGSTOP} & set(self.signals):
            raise ValueError("SIGKILL and SIGSTOP cannot be caught; leave them out of signals.")
        self.received = 0
        self.will_save = False
        self._is_root = True
        self._first_ctrl_c: float | None = None
        self._earlier: dict[signal.Signals, Any] = {}
        self._announced = False
        self._pool_patch = contextlib.ExitStack()

    def __enter__(self) -> SignalWatch:
        self.received, self._first_ctrl_c = 0, None
        if threading.current_thread() is threading.main_thread():
            _held.append(self)
            self._earlier = {number: signal.signal(number, self._note) for number in self.signals}
            if self.signals:
                self._pool_patch.enter_context(workers.ignore_signals_in_pools(self.signals))
        elif self.signals:
            logger.warning(
                "Python gives signals to the main thread only, so a signal will not save this "
                "run. Train in the main thread. With a Manager, signals=() ends this warning."
            )
        return self

    def ready(self, ranks: Ranks) -> None:
        """Wait until every rank holds its handlers, and tell the launcher so."""
        self._is_root = ranks.rank == 0
        for number in self._earlier:
            signal.signal(number, self._note)  # Starting MPICH takes SIGUSR1 over.
        common = set.intersection(*map(set, ranks.allgather(list(self._earlier))))
        if ranks.rank == 0 and common:
            self._announced = True
            request = signal.SIGUSR1 if signal.SIGUSR1 in common else max(common)
            launcher_events.emit(f"ready {request:d}")
            launcher_events.warn_if_needed_and_absent()

    def __exit__(self, *exc_info: object) -> None:
        if self._announced:
            self._announced = False
            launcher_events.emit("busy")
        self._pool_patch.close()
        deadlines.note_signal(False)
        for number, handler in self._earlier.items():
            if handler in (None, signal.SIG_DFL):
                # The launcher's request may be on its way; it asks again at the next "ready".
                in_flight = number == signal.SIGUSR1 and launcher_events.is_present()
                signal.signal(number, signal.SIG_IGN if in_flight else signal.SIG_DFL)
            else:
                signal.signal(number, handler)
        self._earlier = {}
        if self in _held:
            _held.remove(self)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = self.received or number
        deadlines.note_signal(True)
        # Slurm and Hydra each forward the same SIGTERM, so only a later Ctrl-C is impatience.
        if number != signal.SIGINT:
            return
        now = time.monotonic()
        if self._first_ctrl_c is None:
            self._first_ctrl_c = now
            self._answer_ctrl_c()
        elif now - self._first_ctrl_c >= _IMPATIENCE_SECONDS:
            # Commits are atomic, so dying here harms no snapshot.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGINT)

    def _answer_ctrl_c(self) -> None:
        action = "save and stop" if self.will_save else "stop"
        line = (
            f"\nchainer_ext: Ctrl-C: the run will {action} after this iteration. A second Ctrl-C "
            "ends it at once, without saving.\n"
        )
        if self._is_root:
            # The signal may have interrupted a write to `sys.stderr`, which is not reentrant.
            with contextlib.suppress(OSError):
                os.write(2, line.encode())


def hide_traceback(error: BaseException, ranks: Ranks) -> None:
    """If nobody catches ``error``, have rank 0 print one line where all would print a stack."""
    earlier = sys.excepthook
    vars(error)["_chainer_ext_line"] = "" if ranks.rank else f"{type(error).__name__}: {error}\n"
    if getattr(earlier, "__module__", None) == __name__:
        return

    def hook(kind: type[BaseException], value: BaseException, tb: TracebackType | None) -> None:
        if hasattr(value, "_chainer_ext_line"):
            sys.stderr.write(value._chainer_ext_line)
        else:
            earlier(kind, value, tb)

    sys.excepthook = hook


def _detach_forked_worker() -> None:
    # If a forked loader worker dies of a signal sent to the process group, the iteration never
    # ends. If it keeps our handlers, it cannot be terminated. So the worker gets a process group
    # of its own, and then the default handlers.
    numbers = {number for watch in _held for number in watch.signals}
    if numbers:
        with contextlib.suppress(OSError):
            os.setpgid(0, 0)
    for number in numbers:
        signal.signal(number, signal.SIG_DFL)
    _held.clear()


os.register_at_fork(after_in_child=_detach_forked_worker)
