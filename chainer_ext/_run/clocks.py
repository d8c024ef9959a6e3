"""Decisions made by the clock. They are only requests, as clocks differ between ranks."""

from __future__ import annotations

import datetime
import math
import numbers
import os
import time
from typing import Any

SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600}

_RETRY_SECONDS = 60.0
# Slurm kills a job soon after its end, so an end this long ago was extended since.
_STALE_END_SECONDS = 120.0


class Timer:
    """Is due a period after it was last started."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.start()

    def start(self) -> None:
        self._due = time.monotonic() + self._seconds

    def retry(self) -> None:
        """Come due again soon, after a failure."""
        self._due = min(self._due, time.monotonic() + _RETRY_SECONDS)

    def __call__(self, trainer: object = None) -> bool:
        return time.monotonic() >= self._due


class Deadline:
    """Says when to stop so that one more step and a save would still have fitted."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds - min(10.0, 0.05 * abs(seconds))  # Time to exit.
        self._last_step: float | None = None
        self._longest_step = 0.0

    def is_near(self, longest_save: float) -> bool:
        """Call this once a step."""
        now = time.monotonic()
        if self._last_step is not None and now - self._last_step > self._longest_step:
            self._longest_step = now - self._last_step
        self._last_step = now
        # Twice, because the next may be slower, and a save may wait for the one in flight.
        return now + 2 * (self._longest_step + longest_save) >= self._end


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


def is_positive(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) > 0
