"""Turns a signal to any rank, or the approach of a time limit, into an interruption of all."""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING, Iterable

from chainer_ext._engine import member
from chainer_ext._engine.clocks import Deadline
from chainer_ext._engine.signals import SignalWatch

if TYPE_CHECKING:
    from chainer_ext._engine.engine import Engine

TIME_LIMIT = "time limit"

# The request for a signal is this plus the signal's number, so a signal outranks the time limit.
_TIME_IS_UP = 1
# Until a save has been timed, assume a slow network disk.
_GUESSED_BYTES_PER_SECOND = 100e6


class Interrupter(member.Member):
    """Sets ``Engine.interruption``, on which the engine ends the run."""

    order = member.INTERRUPTION
    waits_for_cut = True

    def __init__(self, engine: Engine, watch: SignalWatch) -> None:
        self._engine = engine
        self.watch = watch
        self._deadline: Deadline | None = None
        self._guessed_save = 0.0

    def limit(self, deadlines: Iterable[Deadline | None], snapshot_bytes: int) -> None:
        """Stop in time to write about this many bytes before the earliest of the deadlines."""
        self._guessed_save = snapshot_bytes / _GUESSED_BYTES_PER_SECOND
        self._deadline = min(filter(None, deadlines), key=lambda it: it.end, default=None)
        if self._deadline is not None:
            self._deadline.start_counting_steps()

    def poll(self) -> int:
        if self.watch.received:
            return _TIME_IS_UP + self.watch.received
        if self._deadline is None:
            return 0
        save = self._engine.longest_save or self._guessed_save
        is_near = self._deadline.is_near(save + self._engine.uploads.longest)
        return _TIME_IS_UP if is_near else 0

    def handle(self, request: int) -> None:
        number = request - _TIME_IS_UP
        self._engine.interruption = signal.Signals(number).name if number else TIME_LIMIT

    def take_signal(self) -> bool:
        """Outside the safe point, agree on whether any rank has had a signal, and note it."""
        (number,) = self._engine.ranks.allreduce_max([self.watch.received])
        if number:
            self.handle(_TIME_IS_UP + number)
        return bool(number)
