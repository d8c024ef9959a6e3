"""Notices a training that makes no progress, and finds the rank that holds it up.

It reads the files that ``_engine/progress.py`` writes. Only our own clock is used, as those of
other machines may differ.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import tempfile
import time
from pathlib import Path

import psutil

from chainer_ext._engine import launcher_events, progress
from chainer_ext._engine.progress import RankStatus
from chainer_ext._launch import processes

_REPORTS_PER_TIMEOUT = 10
_LONGEST_INTERVAL_SECONDS = 5.0
_STACK_TIMEOUT_SECONDS = 2.0
_MOST_RANKS_SHOWN = 8


@dataclasses.dataclass
class _Rank:
    """A rank's last report, and the time on the detector's clock at which that came."""

    path: Path
    status: RankStatus
    heard_at: float

    @property
    def pid(self) -> int | None:
        """The process id, or ``None`` on another machine."""
        return launcher_events.local_pid(self.path.stem)

    @property
    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            stopped = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP
            return self.pid is not None and psutil.Process(self.pid).status() in stopped
        return False


class HangDetector:
    """Watches the trainings of one attempt.

    Attributes:
        interval: How often the ranks report, and `check` must be called, in seconds.
        variables: What the job needs in its environment.
    """

    def __init__(self, parent_folder: str, timeout: float) -> None:
        self.interval = min(timeout / _REPORTS_PER_TIMEOUT, _LONGEST_INTERVAL_SECONDS)
        self._folder = Path(tempfile.mkdtemp(dir=parent_folder))
        self.variables = {progress.VARIABLE: f"{self.interval} {self._folder}"}
        self._timeout = timeout
        self._ranks: dict[Path, _Rank] = {}
        self._progress_at: dict[str, float] = {}  # By training.
        self._clock = 0.0
        self._checked_at = time.monotonic()

    def check(self) -> str | None:
        """Return a description of the hang, with stacks, if there is one."""
        now = time.monotonic()
        # A long gap means that we were suspended along with the job, which is no hang.
        self._clock += min(now - self._checked_at, 3 * self.interval)
        self._checked_at = now
        self._read_reports()
        trainings = collections.defaultdict(list)
        for rank in sorted(self._ranks.values(), key=lambda rank: rank.status.rank):
            trainings[rank.status.training].append(rank)
        for training, ranks in trainings.items():
            if any(rank.status.is_excused for rank in ranks):
                # That counts as progress only for as long as every rank still answers.
                all_heard_at = min(rank.heard_at for rank in ranks)
                self._progress_at[training] = max(self._progress_at[training], all_heard_at)
            if self._clock - self._progress_at[training] > self._timeout:
                return self._describe(ranks)
        return None

    def _read_reports(self) -> None:
        earlier, self._ranks = self._ranks, {}
        for path in self._folder.glob(f"*{progress.STATUS_SUFFIX}"):
            try:
                rank = _Rank(path, RankStatus(**json.loads(path.read_bytes())), self._clock)
            except (OSError, ValueError):
                continue  # Its training has just ended.
            if rank.pid is not None and not psutil.pid_exists(rank.pid):
                continue
            last = earlier.get(path)
            if last is None or _work_done(last.status) != _work_done(rank.status):
                self._progress_at[rank.status.training] = self._clock
            elif last.status.beat == rank.status.beat:
                rank.heard_at = last.heard_at
            self._progress_at.setdefault(rank.status.training, self._clock)
            self._ranks[path] = rank

    def _describe(self, ranks: list[_Rank]) -> str:
        lagging, reason = self._find_lagging(ranks)
        names = ", ".join(f"rank {number}" for number in lagging[:_MOST_RANKS_SHOWN])
        if len(lagging) > _MOST_RANKS_SHOWN:
            names += f" and {len(lagging) - _MOST_RANKS_SHOWN} more"
        verdict = f"Lagging: {names} ({reason})." if lagging else f"No rank lags: {reason}."
        shown = sorted(ranks, key=lambda rank: rank.status.rank not in lagging)[:_MOST_RANKS_SHOWN]
        return "\n".join([f"no progress for {self._timeout:g} s. {verdict}", *map(_stacks, shown)])

    def _find_lagging(self, ranks: list[_Rank]) -> tuple[list[int], str]:
        """Return the ranks that the others wait for, by the strongest evidence that there is."""
        heard = {rank.status.rank for rank in ranks}
        unheard = [number for number in range(ranks[0].status.size) if number not in heard]
        silent = [rank for rank in ranks if self._clock - rank.heard_at > self._timeout / 2]
        most_steps = max(rank.status.steps for rank in ranks)
        busy = [rank for rank in ranks if not rank.status.waiting]
        for suspects, reason in [
            ([rank for rank in ranks if rank.is_stopped], "its process is stopped"),
            (silent, "it does not answer, so it holds the GIL or its machine is lost"),
            ([rank for rank in busy if rank.status.steps < most_steps], "it is a step behind"),
            (busy, "it is not waiting for another rank"),
        ]:
            if suspects:
                return [rank.status.rank for rank in suspects], reason
        if unheard:
            return unheard, "all others are waiting; it is on another machine, or has ended"
        return [], "each one is waiting for another"


def _work_done(status: RankStatus) -> tuple[int, int]:
    return status.steps, status.saved_bytes


def _stacks(rank: _Rank) -> str:
    """Ask a rank for the stacks of its threads. Of a stopped or remote one, give the last line."""
    title = f"Process {rank.path.stem.partition(':')[0]} (rank {rank.status.rank})"
    if rank.pid is not None and not rank.is_stopped:
        processes.send(rank.pid, progress.STACK_SIGNAL)
        text, deadline = "", time.monotonic() + _STACK_TIMEOUT_SECONDS
        with contextlib.suppress(OSError):
            while time.monotonic() < deadline:
                time.sleep(0.05)
                path = rank.path.with_suffix(progress.STACK_SUFFIX)
                earlier, text = text, path.read_text(errors="replace")
                if text and text == earlier:
                    return f"{title}:\n{text.rstrip()}"
    return f"{title} was last seen at {rank.status.where}."
