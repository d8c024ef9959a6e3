"""Timers and time limits. Clocks differ between ranks, so these only make requests."""

from __future__ import annotations

import collections
import contextlib
import datetime
import math
import numbers
import os
import statistics
import threading
import time
from typing import Any, Callable, Iterator

SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600}

# The limits of the "auto" trigger.
AUTO = "auto"
SHORTEST_SECONDS, LONGEST_SECONDS = 5.0, 600.0
SHARE_OF_TIME = 0.01
BYTES_PER_SECOND = 2e6
# Between two saves it refreshes a copy in memory, in the share of the time that they leave.
SHORTEST_REFRESH_SECONDS = 1.0

# The first saves of a launch come sooner, but even they may take only this share of the time.
_EARLY_SHARE_OF_TIME = 0.1
# Refreshes leave this share of the time unused, as their cost varies. They get at least as much.
_SPARE_SHARE_OF_TIME = 0.001
_SAVES_REMEMBERED = 5
_RETRY_SECONDS = 60.0
# Slurm kills a job soon after its end, so an end that is this long past must have been extended.
_STALE_END_SECONDS = 120.0


class Timer:
    """A trigger that fires once ``seconds`` have passed since `start`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.begin()

    def begin(self) -> None:
        """Call this when the loop starts."""
        self.start()

    def start(self) -> None:
        """Call this when the timer has fired."""
        self._due = time.monotonic() + self._seconds

    def retry(self) -> None:
        """Come due again soon, after a failure."""
        self._due = min(self._due, time.monotonic() + _RETRY_SECONDS)

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    __call__ = is_due  # Calling the method is quicker, which counts at every step.


class AutoTimer(Timer):
    """The ``"auto"`` trigger. Its interval follows the cost and the size of its own saves.

    The cost of a save is the training's pause plus the writer thread's processor time. Only rank 0
    learns of a finished write, so it is rank 0's timer that sets the pace.
    """

    def __init__(self) -> None:
        self._costs: collections.deque[float] = collections.deque(maxlen=_SAVES_REMEMBERED)
        self._size = 0
        self._lock = threading.Lock()
        super().__init__(SHORTEST_SECONDS)

    def begin(self) -> None:
        self._began = self._started = time.monotonic()
        self._due = self._began + SHORTEST_SECONDS

    def start(self) -> None:
        """Wait for the save that is about to be made, which sets the next time."""
        self._started = time.monotonic()
        self._due = self._started + LONGEST_SECONDS

    def retry(self) -> None:
        wait = min(self._started - self._began, _RETRY_SECONDS)  # Twice as long each time.
        self._due = min(self._due, time.monotonic() + wait)

    def note_save(self, cost: float, size: int) -> None:
        """Come due again, after a save that cost so many seconds and wrote so many bytes."""
        self._costs.append(cost)
        self._size = size
        self._due = self._started + self._next_interval()

    @contextlib.contextmanager
    def measuring(
        self, path: str, then: Callable[[], object] | None = None
    ) -> Iterator[Callable[[], None]]:
        """Time a save's pause. Gives what to call once the file is written, before ``then``."""
        path, training_thread = os.path.abspath(path), threading.get_ident()
        began, size = time.monotonic(), self._size
        costs: list[float] = []

        def add(cost: float) -> None:
            with self._lock:  # The pause and the write may end in either order.
                costs.append(cost)
                if len(costs) == 2:
                    self.note_save(sum(costs), size)

        def on_saved() -> None:
            nonlocal size
            with contextlib.suppress(OSError):
                size = os.path.getsize(path)
            # Each background write has a new thread, so all of that thread's time is the write's.
            add(0.0 if threading.get_ident() == training_thread else time.thread_time())
            if then is not None:
                then()

        yield on_saved
        add(time.monotonic() - began)

    def notes(self, refresh_interval: float | None = None) -> dict[str, Any]:
        """Return the entry for the ``notes`` of a snapshot's record, which ``status`` shows."""
        with self._lock:
            if not self._costs:
                return {}
            pace = {"interval": self._interval(), "cost": self._cost(), "size": self._size}
        return {AUTO: {**pace, "refresh_interval": refresh_interval}}

    def share_of_time(self) -> float:
        """Return the share of the time that the saves take, once the early ones are over."""
        with self._lock:
            return self._cost() / self._interval()

    def _cost(self) -> float:
        # The median, so that one save on a busy disk does not put off the next for minutes.
        return statistics.median_low(self._costs) if self._costs else 0.0

    def _interval(self) -> float:
        needed = max(self._cost() / SHARE_OF_TIME, self._size / BYTES_PER_SECOND)
        return min(max(needed, SHORTEST_SECONDS), LONGEST_SECONDS)

    def _next_interval(self) -> float:
        # No longer than the launch has run, so a job that keeps being killed still makes progress.
        early = max(self._started - self._began, self._cost() / _EARLY_SHARE_OF_TIME)
        return min(self._interval(), max(early, SHORTEST_SECONDS))


class RefreshTimer(Timer):
    """Says when to refresh the state in memory: as often as the saves leave time for.

    Its cost is counted as a save's is: the pause, and the writer thread's processor time.
    """

    def __init__(self, saves: AutoTimer) -> None:
        self._saves = saves
        self._pauses: collections.deque[float] = collections.deque(maxlen=_SAVES_REMEMBERED)
        self._write = 0.0
        super().__init__(2 * SHORTEST_REFRESH_SECONDS)

    @property
    def interval(self) -> float:
        return self._seconds

    @contextlib.contextmanager
    def measuring(self) -> Iterator[Callable[[], None]]:
        """Time a refresh's pause, and start again. Gives what the writer thread is to call."""
        began, training_thread = time.monotonic(), threading.get_ident()

        def on_held() -> None:
            if threading.get_ident() != training_thread:
                self._write = time.thread_time()

        yield on_held
        self._pauses.append(time.monotonic() - began)
        pause = statistics.median_low(self._pauses)
        if len(self._pauses) == 1:
            pause /= 10  # The first also gets the buffer's pages, which takes that much longer.
        left = SHARE_OF_TIME - self._saves.share_of_time() - _SPARE_SHARE_OF_TIME
        needed = (pause + self._write) / max(left, _SPARE_SHARE_OF_TIME)
        self._seconds = max(SHORTEST_REFRESH_SECONDS, needed)
        self.start()


class Deadline:
    """A time limit. It is near once there may not be time for one more step and a save."""

    def __init__(self, seconds: float) -> None:
        self.end = time.monotonic() + seconds - min(10.0, 0.05 * abs(seconds))  # Time to exit.
        self._last_step: float | None = None
        self._longest_step = 0.0

    def start_counting_steps(self) -> None:
        """Do not take the time since the last step, of an earlier loop, for a step."""
        self._last_step = None

    def is_near(self, longest_save: float) -> bool:
        """Call this once a step."""
        now = time.monotonic()
        if self._last_step is not None and now - self._last_step > self._longest_step:
            self._longest_step = now - self._last_step
        self._last_step = now
        # Twice, because the next may be slower, and a save may wait for the one in flight.
        return now + 2 * (self._longest_step + longest_save) >= self.end


def find_deadline(limit: float | datetime.timedelta | None) -> Deadline | None:
    """Return the deadline that is ``limit`` from now, else Slurm's, else ``None``."""
    if limit is None:
        end = os.environ.get("SLURM_JOB_END_TIME", "")
        left = int(end) - time.time() if end.isdecimal() else -math.inf
        return Deadline(left) if left > -_STALE_END_SECONDS else None
    seconds = limit.total_seconds() if isinstance(limit, datetime.timedelta) else limit
    if not is_positive(seconds):
        raise ValueError(
            f"time_limit must be a positive number of seconds or a timedelta, not {limit!r}."
        )
    return None if math.isinf(seconds) else Deadline(seconds)


def timer_for(period: object) -> Timer | None:
    """Return a timer for ``"auto"``, a ``timedelta`` or a pair like ``(30, "second")``."""
    if isinstance(period, str) and period == AUTO:
        return AutoTimer()
    if isinstance(period, datetime.timedelta):
        period = period.total_seconds(), "second"
    count, unit = count_and_unit(period)
    return Timer(count * SECONDS_IN[unit]) if unit in SECONDS_IN else None


def count_and_unit(period: object) -> tuple[float, str]:
    """Read a pair such as ``(2, "hours")`` as ``(2, "hour")``, and anything else as ``(0, "")``."""
    if isinstance(period, (tuple, list)) and len(period) == 2 and is_positive(period[0]):
        unit = str(period[1])
        return period[0], unit[:-1] if unit.endswith("s") else unit
    return 0, ""


def is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) > 0
