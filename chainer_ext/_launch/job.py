"""Supervises a job: turns a request to stop into a save, and starts it again after a crash.

A request goes straight to rank 0, as soon as that says it is ready, and rank 0 stops the others at
the safe point. So it does not matter what the launcher, or a shell in between, does with signals.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import signal
import sys
import time

from chainer_ext._launch import processes
from chainer_ext._launch.command import Command
from chainer_ext._launch.guardian import Inbox
from chainer_ext._launch.reports import Reports

INTERRUPTED = os.EX_TEMPFAIL

_FRUITLESS_RESTARTS = 2
_PAUSE_SECONDS = 1.0
# How long a request waits for a training to be ready: within the usual 30 s of notice, or else
# for this share of the grace.
_PATIENCE_SECONDS, _PATIENT_SHARE = 20.0, 0.8
# What the command leaves running, such as a `tee`, may be about to end by itself.
_LINGER_SECONDS = 1.0


def supervise(command: Command, inbox: Inbox, grace: float, restarts: int) -> int:
    """Run the command until it finishes, is interrupted or is given up. Returns the status."""
    best: dict[str, int] = {}
    restart = fruitless = 0
    while True:
        reports = Reports(command.events)
        try:
            launch = _Launch(command, reports, inbox, grace)
        except OSError as error:
            _say(f"cannot start {command.words[0]}: {error.strerror}.{command.advice()}")
            return 127 if error.errno == errno.ENOENT else 126
        status = launch.wait()
        if reports.interrupted_and_saved:
            return INTERRUPTED
        if status in (0, INTERRUPTED) or inbox.request or inbox.orphaned or not restarts:
            return status
        gains = {at: n for at, n in reports.saved.items() if n > best.get(at, 0)}
        best.update(gains)
        fruitless = 0 if gains or not restart else fruitless + 1
        ended = f"the job ended with status {status}"
        if restart == restarts:
            _say(f"{ended}, and no restart is left.")
            return status
        if fruitless == _FRUITLESS_RESTARTS:
            _say(f"{ended}. Giving up, as {fruitless} restarts in a row saved nothing new.")
            return status
        restart += 1
        _say(f"{ended}. Restart {restart} of {restarts}.")
        resume_at = time.monotonic() + (0 if gains else _PAUSE_SECONDS)
        while time.monotonic() < resume_at:
            inbox.wait(0.05)
            if inbox.request or inbox.orphaned:
                return status


class _Launch:
    """One run of the command."""

    def __init__(self, command: Command, reports: Reports, inbox: Inbox, grace: float) -> None:
        self._command, self._reports, self._inbox, self._grace = command, reports, inbox, grace
        self._patience = _PATIENCE_SECONDS if math.isinf(grace) else _PATIENT_SHARE * grace
        self._last_listener = 0.0
        self._announced = self._passed_on = self._killed = False
        self._process = command.start()
        self._started = time.monotonic()

    def wait(self) -> int:
        """Return the command's status, once nothing of it is left."""
        inbox, pid = self._inbox, self._process.pid
        while pid not in (ended := processes.reap()):
            self._reports.update()
            if inbox.orphaned:
                self._kill("killed from outside")
            elif inbox.impatient:
                self._kill("Ctrl-C was pressed again")
            elif inbox.request and time.monotonic() - inbox.since >= self._grace:
                self._kill(f"the grace of {self._grace:g} s has run out")
            elif inbox.request:
                self._ask()
            inbox.wait(0.02 if inbox.request else 5.0)
        self._process.returncode = ended[pid]
        deadline = time.monotonic() + _LINGER_SECONDS
        while ended[pid] == 0 and processes.descendants() and time.monotonic() < deadline:
            time.sleep(0.01)
            processes.reap()
        processes.send(-pid, signal.SIGKILL)
        processes.kill_descendants()
        self._reports.update()
        return ended[pid]

    def _ask(self) -> None:
        listening, now = self._reports.listening, time.monotonic()
        name = signal.Signals(self._inbox.request).name
        if not self._announced:
            self._announced = True
            when = "" if listening else " as soon as it is ready"
            hint = " Press Ctrl-C again to kill it." * (name == "SIGINT")
            _say(f"{name}: the training is asked to save and stop{when}.{hint}")
        unasked = [training for training in listening if not training.asked]
        for pid, number in {(t.pid or self._process.pid, t.listens_to[-1]) for t in unasked}:
            processes.send(pid, number)
        for training in unasked:
            training.asked = True
        if listening:
            self._last_listener = now
        elif self._passed_on:
            return
        elif now - self._started >= self._patience and self._is_out_of_earshot():
            self._pass_on("rank 0 has not been heard from", signal.SIGUSR1, [self._process.pid])
        elif now - max(self._inbox.since, self._last_listener) >= self._patience:
            # Each process by itself, as Open MPI's launcher has been made deaf to this.
            everyone = processes.descendants() or [-self._process.pid]
            reason = f"no training is ready after {self._patience:g} s"
            self._pass_on(reason, self._inbox.request, everyone)

    def _is_out_of_earshot(self) -> bool:
        return not self._reports.trainings and self._command.may_have_rank_0_elsewhere()

    def _pass_on(self, reason: str, number: int, pids: list[int]) -> None:
        self._passed_on = True
        _say(f"{reason}, so the command is sent {signal.Signals(number).name}.")
        for pid in pids:
            processes.send(pid, number)

    def _kill(self, reason: str) -> None:
        if not self._killed:
            self._killed = True
            for pid in (-self._process.pid, *processes.descendants()):
                processes.send(pid, signal.SIGKILL)
            _say(f"{reason}, so the job is killed. Its last whole snapshot is unharmed.")


def _say(message: str) -> None:
    # A terminal that has gone away must not keep the job from saving.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        os.write(sys.stderr.fileno(), os.fsencode(f"chainer-ext run: {message}\n"))
