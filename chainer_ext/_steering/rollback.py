"""The ``rollback`` command: where it goes, from which snapshot, and which decisions it drops."""

from __future__ import annotations

import itertools
import operator
from typing import Mapping, NamedTuple

from chainer_ext._engine.loop import Progress
from chainer_ext._log import logger
from chainer_ext._steering.command import SET_LENGTH, CommandError, Schedule
from chainer_ext._steering.decision import Decision
from chainer_ext._steering.journal import Journal
from chainer_ext._steering.parse import values
from chainer_ext._steering.snapshot_note import SnapshotNote, matching_note
from chainer_ext._store.catalog import SnapshotFile
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import Record


class Route(NamedTuple):
    """How a rollback reaches its target.

    Attributes:
        kept: The decisions that stay in force.
        snapshots: Those that the target can be reached from, nearest first.
    """

    target: Schedule
    kept: list[Decision]
    snapshots: list[SnapshotFile]


class _Start(NamedTuple):
    """A snapshot of the run's own history that has finite weights."""

    file: SnapshotFile
    record: Record
    note: SnapshotNote


def target_of(body: object) -> Schedule | None:
    """The target in a command's body, or ``None`` for a bare ``rollback``.

    Raises:
        CommandError: The body is something else.
    """
    return None if body in (None, {}) else values.point(body, "target")


class RoutePlanner:
    """Chooses among a run's snapshots, on rank 0.

    Args:
        lineage: The history that the run is in.
        automatic: Whether ``on_nan`` is asking. The decisions at the target are then kept, so that
            ``set lr*=0.5`` halves the rate again on a second try. So is every ``until``.
    """

    def __init__(
        self, journal: Journal, lineage: Lineage | None, files: list[SnapshotFile], automatic: bool
    ) -> None:
        self._journal, self._automatic = journal, automatic
        starts = [
            _Start(file, record, note)
            for file in files
            if (record := file.record)
            and record.is_finite
            and record.order
            and record.reason != "stock"
            if lineage and lineage.includes(record)
            if (note := matching_note(record, journal.decisions))
        ]
        self._starts = sorted(starts, key=lambda s: (-s.record.iteration, -s.record.order))

    @property
    def has_start(self) -> bool:
        """Whether there is any snapshot to go back to."""
        return bool(self._starts)

    def plan(
        self, target: Schedule | None, now: Progress, reach: Mapping[str, float] | None
    ) -> Route:
        """The route to ``target``, or to the newest earlier snapshot.

        Args:
            reach: If the run has just resumed after a kill: by unit, how far it may have got.

        Raises:
            CommandError: The target is out of reach.
        """
        if target is None:
            return self._to_newest(now.iteration if reach is None else now.iteration + 1)
        if self._automatic and self._starts and target.key == "iteration":
            # A kill may have taken the run back further. An old folder may not reach so far.
            if target.value < (earliest := self._starts[-1].record.iteration):
                logger.warning(
                    "No snapshot is left from %s, so on_nan goes back only to iteration %d.",
                    target,
                    earliest,
                )
                target = target._replace(value=earliest)
            return self.route(target, self._kept(target))
        furthest = max(getattr(point, target.key) for point in (now, *self._journal.decisions[-1:]))
        if target.value > max(furthest, reach[target.key] if reach else 0):
            raise CommandError(
                f"the run has not reached {target}: it is at {target.key} {furthest}"
            )
        route = self.route(target, self._kept(target))
        if not route.snapshots:
            raise CommandError(f"{target} is out of reach: {self._reach()}")
        return route

    def route(self, target: Schedule, kept: list[Decision]) -> Route:
        """The route to ``target`` with these decisions. It may have no snapshot."""
        same = sum(itertools.takewhile(bool, map(operator.eq, kept, self._journal.decisions)))
        usable = [s for s in self._starts if s.note.applied <= same and _leads_to(s, target)]
        return Route(target, kept, [start.file for start in usable])

    def _to_newest(self, before: int) -> Route:
        earlier = [start for start in self._starts if start.record.iteration < before]
        if not earlier:
            raise CommandError("the run has no earlier snapshot with finite weights")
        target = Schedule("iteration", earlier[0].record.iteration)
        route = self.route(target, self._kept(target))
        if route.snapshots:
            return route
        # That snapshot includes decisions of its own iteration, and none is left from before them.
        fewest = min(start.note.applied for start in earlier)
        return self.route(target, self._kept(target, at_least=fewest))

    def _kept(self, target: Schedule, at_least: int = 0) -> list[Decision]:
        def stays(decision: Decision) -> bool:
            at = getattr(decision, target.key)
            return bool(at < target.value or (at == target.value and self._automatic))

        decisions = self._journal.decisions
        kept = [*decisions[:at_least], *itertools.takewhile(stays, decisions[at_least:])]
        later = decisions[len(kept) :] if self._automatic else []
        return kept + [decision for decision in later if decision.name == SET_LENGTH]

    def _reach(self) -> str:
        if not self._starts:
            return "the run has no snapshot with finite weights to go back to"

        return f"the run can go back as far as iteration {min(map(self._earliest, self._starts))}"

    def _earliest(self, start: _Start) -> int:
        applied = self._journal.decisions[: start.note.applied]
        return max([start.record.iteration, *(d.iteration + 1 for d in applied[-1:])])


def _leads_to(start: _Start, target: Schedule) -> bool:
    if target.key == "iteration":
        return start.record.iteration <= target.value
    epoch = start.record.epoch
    return epoch is not None and (
        epoch < target.value or (epoch == target.value and start.note.ends_epoch)
    )
