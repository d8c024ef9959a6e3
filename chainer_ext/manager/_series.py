"""Follows HDNNP's loop of trainings, in which each Manager is asked ``check_to_resume(tag)``."""

from __future__ import annotations

import dataclasses
import math

from chainer_ext._store.record import FINISHED, STOPPED, Record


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

    def skips(self, tag: str, newest: Record) -> bool:
        """Say whether this training finished before the interrupted one, and can be skipped."""
        # Where the trainings share a folder, a later one has replaced this one's last snapshot.
        is_done = newest.reason in (FINISHED, STOPPED) or not newest.order or newest.tag != tag
        return is_done and self.resumed_time is None

    def resumes(self, tag: str, newest: Record) -> bool:
        """Say whether a snapshot is this training's own, and not left from an earlier series."""
        is_recent = self.resumed_time is None or newest.time >= self.resumed_time
        return is_recent and newest.tag == tag

    def note_resumed(self, record: Record) -> None:
        """Note the snapshot of ``resume_tag``. Stock Chainer's has no time, and counts as new."""
        self.resumed_time = record.time or math.inf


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
