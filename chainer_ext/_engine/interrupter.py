"""Turns a signal to any rank, or the approach of a time limit, into an interruption of all."""

from __future__ import annotations

import signal

from chainer_ext._engine import safe_point
from chainer_ext._engine.clocks import Deadline
from chainer_ext._engine.engine import Engine
from chainer_ext._engine.signals import SignalWatch

TIME_LIMIT = "time limit"

# The request for a signal is this plus the signal's number, so a signal outranks the time limit.
_TIME_IS_UP = 1
# Until a save has been timed, assume a slow network disk.
_GUESSED_BYTES_PER_SECOND = 100e6


class Interrupter:
    """The participant that sets ``Engine.interruption``. The adapter then ends the loop."""

    order = safe_point.INTERRUPTION

    def __init__(self, engine: Engine, watch: SignalWatch) -> None:
        self._engine = engine
        self._watch = watch
        self._deadline: Deadline | None = None
        self._guessed_save = 0.0

    def add_deadline(self, deadline: Deadline | None, snapshot_bytes: int) -> None:
        """Stop in time to write about this many bytes before a deadline. The earliest counts."""
        self._guessed_save += snapshot_bytes / _GUESSED_BYTES_PER_SECOND
        if deadline is not None and (self._deadline is None or deadline.end < self._deadline.end):
            self._deadline = deadline
            deadline.start_counting_steps()

    def poll(self) -> int:
        if self._watch.received:
            return _TIME_IS_UP + self._watch.received
        if self._deadline is None:
            return 0
        save = self._engine.longest_save or self._guessed_save
        is_near = self._deadline.is_near(save + self._engine.longest_upload)
        return _TIME_IS_UP if is_near else 0

    def handle(self, request: int) -> None:
        number = request - _TIME_IS_UP
        self._engine.interruption = signal.Signals(number).name if number else TIME_LIMIT

    def take_signal(self) -> bool:
        """Outside the safe point, agree on whether any rank has had a signal, and note it."""
        (number,) = self._engine.ranks.allreduce_max([self._watch.received])
        if number:
            self.handle(_TIME_IS_UP + number)
        return bool(number)

    @property
    def cause(self) -> str:
        """The interruption, as the end of "interrupted by ..."."""
        reason = self._engine.interruption
        return f"the {TIME_LIMIT}" if reason == TIME_LIMIT else str(reason)
