"""Supervises a job: turns a stop signal into a save, and restarts the job after a crash.

The request to stop is sent straight to rank 0, once rank 0 has reported that it is ready. Rank 0
then stops the other ranks at the safe point. So it does not matter what ``mpiexec``, or a shell in
between, does with signals.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import signal
import sys
import time
from typing import NamedTuple

from chainer_ext._launch import processes
from chainer_ext._launch.event_reader import EventReader
from chainer_ext._launch.guardian import StopRequest
from chainer_ext._launch.hang_detector import HangDetector
from chainer_ext._launch.job_command import JobCommand
from chainer_ext._mirror import deadlines

INTERRUPTED = os.EX_TEMPFAIL
UNFINISHED = 1
KILLED = 128 + signal.SIGKILL

_MAX_RESTARTS_WITHOUT_PROGRESS = 2
_RESTART_DELAY_SECONDS = 1.0
# How long a stop request waits for a training to be ready. The first value fits into the usual
# 30 s of notice. With --grace, that fraction of the grace is used instead.
_READY_TIMEOUT_SECONDS, _READY_TIMEOUT_FRACTION = 20.0, 0.8
# The end of the grace is kept for exiting, so a wait for the mirror ends this much earlier.
_EXIT_FRACTION, _LONGEST_EXIT_SECONDS = 0.3, 10.0
# What the command leaves running, such as a `tee`, may be about to end by itself.
_LINGER_SECONDS = 1.0
_SRUN_EXIT_SECONDS = 10.0


class Limits(NamedTuple):
    """The options of ``chainer-ext run``. A time that was not given is infinite."""

    grace: float
    restarts: int
    hang_timeout: float


def supervise(command: JobCommand, stop: StopRequest, limits: Limits) -> int:
    """Run the command until it finishes, is interrupted or crashes too often.

    Returns:
        The exit status for ``chainer-ext run``.
    """
    highest_saved: dict[str, int] = {}
    restarts = limits.restarts
    restart = without_progress = 0
    while True:
        events = EventReader(command.events_path)
        try:
            attempt = _Attempt(command, events, stop, limits)
        except OSError as error:
            _say(f"cannot start {command.words[0]}: {error.strerror}.{command.advice()}")
            return 127 if error.errno == errno.ENOENT else 126
        status = attempt.wait()
        if events.interrupted_and_saved and not attempt.hung:
            return INTERRUPTED
        if status == 0 and events.unfinished:
            # Open MPI's mpiexec exits with 0 when it loses a node.
            _say("the command gave status 0, but its training did not end. That is a crash.")
            status = UNFINISHED
        if status in (0, INTERRUPTED) or stop.signal or stop.orphaned or not restarts:
            return status
        if events.went_back:  # What was saved before is no longer the mark to pass.
            highest_saved.clear()
        gains = {at: n for at, n in events.saved.items() if n > highest_saved.get(at, 0)}
        highest_saved.update(gains)
        without_progress = 0 if gains or not restart else without_progress + 1
        ended = f"the job ended with status {status}"
        if restart == restarts:
            _say(f"{ended}, and no restart is left.")
            return status
        if without_progress == _MAX_RESTARTS_WITHOUT_PROGRESS:
            _say(f"{ended}. Giving up, as {without_progress} restarts in a row saved nothing new.")
            return status
        restart += 1
        _say(f"{ended}. Restart {restart} of {restarts}.")
        resume_at = time.monotonic() + (0 if gains else _RESTART_DELAY_SECONDS)
        while time.monotonic() < resume_at:
            stop.wait(0.05)
            if stop.signal or stop.orphaned:
                return status


class _Attempt:
    """One execution of the command. Each restart is a new attempt.

    Attributes:
        hung: Whether it was killed for making no progress.
    """

    def __init__(
        self, command: JobCommand, events: EventReader, stop: StopRequest, limits: Limits
    ) -> None:
        grace = limits.grace
        self._command, self._events, self._stop, self._grace = command, events, stop, grace
        self._ready_timeout = (
            _READY_TIMEOUT_SECONDS if math.isinf(grace) else _READY_TIMEOUT_FRACTION * grace
        )
        self._last_seen_ready = 0.0
        self._announced = self._forwarded = self._killed = self.hung = False
        self._detector = None
        if not math.isinf(limits.hang_timeout):
            self._detector = HangDetector(os.path.dirname(command.events_path), limits.hang_timeout)
        variables = dict(self._detector.variables) if self._detector else {}
        self._grace_ending = f"{command.events_path}.grace-ending"
        if not math.isinf(grace):
            variables[deadlines.GRACE_VARIABLE] = self._grace_ending
        self._process = command.start(variables)
        self._started = time.monotonic()

    def wait(self) -> int:
        """Wait for the command to end, kill what it left running, and return its exit status."""
        stop, pid = self._stop, self._process.pid
        while pid not in (ended := processes.reap()):
            self._events.update()
            if stop.orphaned:
                self._kill("killed from outside")
            elif stop.second_ctrl_c:
                self._kill("Ctrl-C was pressed again")
            elif stop.signal and time.monotonic() - stop.since >= self._grace:
                self._kill(f"the grace of {self._grace:g} s has run out")
            elif stop.signal:
                self._ask_to_stop()
                self._tell_if_grace_is_ending()
            if self._detector and not self._killed and (hang := self._detector.check()):
                _say(hang)
                self.hung = True
                self._kill("the training hangs")
            idle_seconds = self._detector.interval if self._detector else 5.0
            stop.wait(0.02 if stop.signal else idle_seconds)
        self._process.returncode = ended[pid]
        deadline = time.monotonic() + _LINGER_SECONDS
        while ended[pid] == 0 and processes.descendants() and time.monotonic() < deadline:
            time.sleep(0.01)
            processes.reap()
        processes.send(-pid, signal.SIGKILL)
        processes.kill_descendants()
        self._events.update()
        return KILLED if self.hung else ended[pid]

    def _ask_to_stop(self) -> None:
        """Signal each training that is ready. If none becomes ready, signal the command."""
        ready, now = self._events.ready, time.monotonic()
        name = signal.Signals(self._stop.signal).name
        if not self._announced:
            self._announced = True
            when = "" if ready else " as soon as it is ready"
            hint = " Press Ctrl-C again to kill it." if name == "SIGINT" else ""
            _say(f"{name}: the training is asked to save and stop{when}.{hint}")
        unasked = [training for training in ready if not training.asked]
        for pid, number in {(t.pid or self._process.pid, t.stop_signals[-1]) for t in unasked}:
            processes.send(pid, number)
        for training in unasked:
            training.asked = True
        if ready:
            self._last_seen_ready = now
        elif self._forwarded:
            return
        elif now - self._started >= self._ready_timeout and self._cannot_hear_rank_0():
            self._forward("rank 0 has not been heard from", signal.SIGUSR1, [self._process.pid])
        elif now - max(self._stop.since, self._last_seen_ready) >= self._ready_timeout:
            # Each process is signalled by itself, as we have blocked this signal in Open MPI's
            # mpiexec.
            everyone = processes.descendants() or [-self._process.pid]
            reason = f"no training is ready after {self._ready_timeout:g} s"
            self._forward(reason, self._stop.signal, everyone)

    def _tell_if_grace_is_ending(self) -> None:
        left = self._stop.since + self._grace - time.monotonic()
        if left < min(_EXIT_FRACTION * self._grace, _LONGEST_EXIT_SECONDS):
            with contextlib.suppress(OSError):
                open(self._grace_ending, "xb").close()

    def _cannot_hear_rank_0(self) -> bool:
        return not self._events.trainings and self._command.may_have_rank_0_elsewhere()

    def _forward(self, reason: str, number: int, pids: list[int]) -> None:
        self._forwarded = True
        _say(f"{reason}, so the command is sent {signal.Signals(number).name}.")
        for pid in pids:
            processes.send(pid, number)

    def _kill(self, reason: str) -> None:
        if not self._killed:
            self._killed = True
            if self._command.is_srun:
                # Its tasks are not our descendants. SIGTERM makes it kill them.
                processes.send(self._process.pid, signal.SIGTERM)
                processes.wait_for_child(self._process.pid, _SRUN_EXIT_SECONDS)
            everyone = processes.descendants()
            processes.send(-self._process.pid, signal.SIGKILL)
            processes.kill(everyone)
            _say(f"{reason}, so the job is killed. Its last whole snapshot is unharmed.")


def _say(message: str) -> None:
    # A terminal that has gone away must not keep the job from saving.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        os.write(sys.stderr.fileno(), os.fsencode(f"chainer-ext run: {message}\n"))
