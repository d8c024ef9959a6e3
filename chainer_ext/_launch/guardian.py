"""Runs the supervision as two processes, so that either cleans up if the other is killed.

The outer one is the process that the user started, and only passes signals on. The inner one has
a session of its own, which a terminal's Ctrl-C and a SIGKILL to the outer one's group both miss.
"""

from __future__ import annotations

import os
import select
import signal
import sys
import time
import traceback
from typing import Callable

from chainer_ext._launch import processes

# A scheduler may signal both processes, so a Ctrl-C counts as a second one only after this long.
_SECOND_CTRL_C_SECONDS = 1.0


class StopRequest:
    """Whether, and how urgently, the inner process has been asked to stop the job.

    Attributes:
        signal: The number of the first signal that came, or 0.
        since: When it came, on the monotonic clock.
        second_ctrl_c: Whether Ctrl-C was pressed a second time.
        orphaned: Whether the outer process has died.
    """

    def __init__(self, numbers: list[int], parent_read: int) -> None:
        self.signal = 0
        self.since = 0.0
        self.second_ctrl_c = self.orphaned = False
        self._first_ctrl_c: float | None = None
        self._parent_read = parent_read
        self._wakeup_read = _install_handlers(numbers, self._on_signal)

    def wait(self, seconds: float) -> None:
        """Sleep this long, or until a signal comes, a child ends or the outer process dies."""
        readable = select.select([self._wakeup_read, self._parent_read], [], [], seconds)[0]
        self.orphaned = self._parent_read in readable
        if self._wakeup_read in readable:
            os.read(self._wakeup_read, 4096)

    def _on_signal(self, number: int) -> None:
        now = time.monotonic()
        if not self.signal:
            self.signal, self.since = number, now
        if number == signal.SIGINT:
            self._first_ctrl_c = self._first_ctrl_c or now
            self.second_ctrl_c = now - self._first_ctrl_c >= _SECOND_CTRL_C_SECONDS


def run(supervise: Callable[[StopRequest], int], clean_up: Callable[[], object]) -> int:
    """Call ``supervise`` in the inner process, and return its status once no process is left."""
    # LSF sends SIGUSR2 ten minutes before its time limit.
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        numbers.append(signal.SIGHUP)
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # Each process takes them when it is ready.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.adopt_orphans()
    inherited = processes.descendants()  # Such as the `tee` of a script that became us by `exec`.
    # Nothing is written to this pipe. It closes when the outer process dies.
    parent_read, parent_write = os.pipe()
    sys.stdout.flush()
    inner = os.fork()
    status = 1
    try:
        if inner == 0:
            os.close(parent_write)
            os.setsid()
            processes.adopt_orphans()
            status = supervise(StopRequest(numbers, parent_read))
        else:
            status = _forward_signals(numbers, inner)
    except Exception:
        traceback.print_exc()
    finally:
        try:
            processes.kill_descendants(spared=inherited if inner else ())
            clean_up()
        finally:
            if inner == 0:
                os._exit(status)
    return status


def _forward_signals(numbers: list[int], inner: int) -> int:
    wakeup_read = _install_handlers(numbers, lambda number: processes.send(inner, number))
    while inner not in (ended := processes.reap()):
        select.select([wakeup_read], [], [])
        os.read(wakeup_read, 4096)
    # A late signal must not replace the status while Python shuts down.
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    return ended[inner]


def _install_handlers(numbers: list[int], on_signal: Callable[[int], object]) -> int:
    """Handle these signals, and return a pipe that they and a child's end make readable."""
    wakeup_read, wakeup_write = os.pipe()
    os.set_blocking(wakeup_write, False)
    signal.set_wakeup_fd(wakeup_write, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in numbers:
        signal.signal(number, lambda number, _: on_signal(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [*numbers, signal.SIGCHLD])
    return wakeup_read
