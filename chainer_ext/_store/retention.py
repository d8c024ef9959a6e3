"""The rules for which files to keep. Nothing here touches the disk."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import math
import numbers
from typing import Any, Mapping, Sequence, Tuple

# Where a file stands: lower is better. The integer identifies the file, and decides a tie.
Standing = Tuple[float, int]


@dataclasses.dataclass(frozen=True)
class Best:
    """The ``keep`` lowest or highest values of a metric."""

    metric: str
    mode: str
    keep: int

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str) or not self.metric:
            raise ValueError(f"The metric must be a name like 'main/loss', not {self.metric!r}.")
        if self.mode not in ("min", "max"):
            raise ValueError(f"The metric's mode must be 'min' or 'max', not {self.mode!r}.")
        require_count("The number of best files to keep", self.keep, 1)

    def standing(self, score: float | None, number: int) -> Standing | None:
        """Return a key that sorts the best first, and the earlier of equals. NaN has none."""
        if score is None or math.isnan(score):
            return None
        return (score if self.mode == "min" else -score), number


def require_count(what: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{what} must be an integer of at least {least}, not {value!r}.")


class Leaderboard:
    """The ``size`` best standings that were added. Every limit on a number of files is one.

    Attributes:
        standings: The best first.
    """

    def __init__(self, size: int) -> None:
        self.standings: list[Standing] = []
        self._size = size

    def position_for(self, standing: Standing) -> int | None:
        """Return the index that a new standing would get, or ``None`` if it is not good enough."""
        position = bisect.bisect(self.standings, standing)
        return position if position < self._size else None

    def add(self, *standings: Standing) -> list[Standing]:
        """Add standings, and return those, old or new, for which there is no room."""
        for standing in standings:
            bisect.insort(self.standings, standing)
        dropped = self.standings[self._size :]
        del self.standings[self._size :]
        return dropped


def least_missed(iterations: Sequence[int], now: int) -> int:
    """Pick one of the sorted iterations to drop, so that the gaps grow wider into the past.

    It is the one that would leave the smallest gap for its age. The oldest goes last, as it decides
    how far back a run can be rolled.
    """
    bounds = [*iterations, now]
    costs = [
        ((bounds[i + 1] - bounds[i - 1]) / max(now - bounds[i], 1), bounds[i])
        for i in range(1, len(iterations))
    ]
    return min(costs)[1] if costs else iterations[0]


class Retention:
    """Keeps the latest few and the best few of a numbered series of files.

    A file numbered above the one that has just been saved is from before a resume. It is left alone
    until the run reaches it, so it can push out none of the files on the way there.

    Args:
        last: How many of the latest to keep. ``None`` keeps the newest. With ``None`` or 0, all
            stay until one has a score: a misspelt metric must not cost the best file.
        found: The scores of the files that are there already, by number.
    """

    def __init__(self, last: int | None, best: Best | None, found: Mapping[int, float | None]):
        self._last = last
        self._best = best
        self._scores = dict(found)
        self._reached: float
        self._ahead: list[int]
        self._rewind()

    def admit(self, number: int, score: float | None) -> list[int]:
        """Note a new file, and return the numbers of those to delete."""
        if number <= self._reached:
            self._rewind()
        self._reached = number
        self._scores[number] = score
        doubtful = []
        while self._ahead and self._ahead[-1] <= number:
            if (passed := self._ahead.pop()) < number:
                doubtful += self._add(passed)
        doubtful += self._add(number)
        unwanted = sorted({n for n in doubtful if n not in self._recent and n not in self._winners})
        for n in unwanted:
            del self._scores[n]
        return unwanted

    def would_rank(self, number: int, score: float | None) -> bool:
        """Say whether a file with this score would be among the best."""
        best = self._best
        if best is None or (standing := best.standing(score, number)) is None:
            return False
        others = (best.standing(it, n) for n, it in self._scores.items() if n < number)
        return sum(other < standing for other in others if other is not None) < best.keep

    def _rewind(self) -> None:
        self._reached = -math.inf
        self._ahead = sorted(self._scores, reverse=True)
        self._recent: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._ranking = Leaderboard(self._best.keep if self._best else 0)
        self._winners: set[int] = set()

    def _add(self, number: int) -> list[int]:
        pushed_out = []
        standing = self._best.standing(self._scores[number], number) if self._best else None
        if standing is not None:
            self._winners.add(number)
            pushed_out = [loser for _, loser in self._ranking.add(standing)]
            self._winners.difference_update(pushed_out)
        self._recent[number] = None
        room: float = 1 if self._last is None else self._last
        if not self._last and not self._winners:
            room = math.inf
        while len(self._recent) > room:
            pushed_out.append(self._recent.popitem(last=False)[0])
        return pushed_out
