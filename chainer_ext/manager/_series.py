"""Follows HDNNP's loop of trainings, in which each Manager is asked ``check_to_resume(tag)``."""

from __future__ import annotations

import dataclasses

from chainer_ext._run.engine import FINISHED, STOPPED
from chainer_ext._store.record import Record


@dataclasses.dataclass
class Series:
    """One pass through the loop, in this process.

    Attributes:
        result: The dict that the script gives each Manager, if it gives one.
        resumed_time: When the snapshot of ``resume_tag`` was taken, once the loop has passed it.
    """

    resume_tag: str
    result: object
    tags: set[str] = dataclasses.field(default_factory=set)
    resumed_time: float | None = None

    def skips(self, newest: Record) -> bool:
        """Say whether a training with this snapshot was done before the interrupted one."""
        is_done = newest.reason in (FINISHED, STOPPED) or not newest.order
        return is_done and self.resumed_time is None

    def includes(self, newest: Record) -> bool:
        """Say whether a snapshot is of this series, and not left from an earlier one."""
        return self.resumed_time is None or newest.time >= self.resumed_time


_current: Series | None = None


def series_of(tag: str, resume_tag: str, result: object) -> Series:
    """Return the pass that this training belongs to. A tag that comes again starts a new one."""
    global _current
    series = _current
    if (
        series is None
        or series.resume_tag != resume_tag
        or series.result is not result
        or tag in series.tags
    ):
        series = _current = Series(resume_tag, result)
    series.tags.add(tag)
    return series
