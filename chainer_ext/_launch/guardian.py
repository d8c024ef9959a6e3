"""Runs the supervision as two processes, so that either clears up if the other is killed.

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

# A scheduler may signal both processes, so only a later Ctrl-C is impatience.
_IMPATIENCE_SECONDS = 1.0


class Inbox:
    """What the inner process has been asked to do.

    Attributes:
        request: The number of the first signal that came, or 0.
        since: When it came, on the monotonic clock.
        impatient: Whether Ctrl-C was pressed a second time.
        orphaned: Whether the outer process has died.
    """

    def __init__(self, numbers: list[int], lifeline: int) -> None:
        self.request = 0
        self.since = 0.0
        self.impatient = self.orphaned = False
        self._first_ctrl_c: float | None = None
        self._lifeline = lifeline
        self._bell = _listen(numbers, self._note)

    def wait(self, seconds: float) -> None:
        """Sleep until a signal comes, a child ends or the outer process dies, at the longest."""
        readable = select.select([self._bell, self._lifeline], [], [], seconds)[0]
        self.orphaned = self._lifeline in readable
        if self._bell in readable:
            os.read(self._bell, 4096)

    def _note(self, number: int) -> None:
        now = time.monotonic()
        if not self.request:
            self.request, self.since = number, now
        if number == signal.SIGINT:
            self._first_ctrl_c = self._first_ctrl_c or now
            self.impatient = now - self._first_ctrl_c >= _IMPATIENCE_SECONDS


def run(supervise: Callable[[Inbox], int], clear_up: Callable[[], object]) -> int:
    """Call ``supervise`` in the inner process, and return its status once no process is left."""
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        numbers.append(signal.SIGHUP)
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # Each process takes them when it is ready.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.adopt_orphans()
    inherited = processes.descendants()  # Such as the `tee` of a script that became us by `exec`.
    lifeline, held_end = os.pipe()
    sys.stdout.flush()
    inner = os.fork()
    status = 1
    try:
        if inner == 0:
            os.close(held_end)
            os.setsid()
            processes.adopt_orphans()
            status = supervise(Inbox(numbers, lifeline))
        else:
            status = _relay(numbers, inner)
    except Exception:
        traceback.print_exc()
    finally:
        try:
            processes.kill_descendants(spared=inherited if inner else ())
            clear_up()
        finally:
            if inner == 0:
                os._exit(status)
    return status


def _relay(numbers: list[int], inner: int) -> int:
    bell = _listen(numbers, lambda number: processes.send(inner, number))
    while inner not in (ended := processes.reap()):
        select.select([bell], [], [])
        os.read(bell, 4096)
    # A late signal must not replace the status while Python shuts down.
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    return ended[inner]


def _listen(numbers: list[int], note: Callable[[int], object]) -> int:
    """Handle these signals, and return a pipe that they and a child's end make readable."""
    bell, clapper = os.pipe()
    os.set_blocking(clapper, False)
    signal.set_wakeup_fd(clapper, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in numbers:
        signal.signal(number, lambda number, _: note(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [*numbers, signal.SIGCHLD])
    return bell
