"""Timers and time limits. Clocks differ between ranks, so these only make requests."""

from __future__ import annotations

import datetime
import math
import numbers
import os
import time

SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600}

_RETRY_SECONDS = 60.0
# Slurm kills a job soon after its end, so an end that is this long past must have been extended.
_STALE_END_SECONDS = 120.0


class Timer:
    """A trigger that fires once ``seconds`` have passed since `start`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.start()

    def start(self) -> None:
        self._due = time.monotonic() + self._seconds

    def retry(self) -> None:
        """Come due again soon, after a failure."""
        self._due = min(self._due, time.monotonic() + _RETRY_SECONDS)

    def __call__(self) -> bool:
        return time.monotonic() >= self._due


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
    """Return a timer for a ``timedelta`` or a pair such as ``(30, "second")``, else ``None``."""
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
