"""The Snapshotter's policy as a Trainer extension: when a save is due, and under which names."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from chainer_ext._chainer import metrics
from chainer_ext._engine import member
from chainer_ext._engine.checkpointer import SAVE, Checkpointer, Save
from chainer_ext._log import logger
from chainer_ext._store.record import INTERRUPTED, ROLLBACK, Record
from chainer_ext._store.snapshot_store import SaveOptions
from chainer_ext.snapshotter import _finding
from chainer_ext.snapshotter._numbered import NumberedSnapshots

if TYPE_CHECKING:
    from chainer_ext._chainer.adapter import TrainerAdapter


class TrainerPolicy(Checkpointer):
    """Saves the trainer at the safe point of each iteration in which the extension was called.

    A run that resumes in such an iteration finishes that save, in case a kill cut it off.
    """

    # Of two snapshots of one iteration, the one that a resume looks for first is written last.
    order = member.NUMBERED_SNAPSHOTS
    is_main = saves_last = waits_for_cut = False
    way_back = "Snapshotter({!r}).restore(trainer)"

    def __init__(
        self, adapter: TrainerAdapter, series: NumberedSnapshots, unit: str, in_background: bool
    ) -> None:
        self.adapter = adapter
        self._series = series
        self._unit = unit
        self._due = self._called = False
        self.in_background = in_background
        self._extension_trigger: object = None
        super().__init__(
            adapter.engine, adapter.state, lambda: series.store.directory, lambda: self._is_due
        )
        consequence = "in an iteration that was saved, so keep_best has nothing to rank"
        best = series.best
        self._warning = metrics.MissingMetricWarning(best.metric, consequence) if best else None

    def attach(self, trigger: object) -> None:
        """Take part in the run that is starting, given the trigger of the extension."""
        self._extension_trigger = trigger
        self.engine.join(self)

    def request_save(self) -> None:
        """Save at the next safe point, or now if the trainer is not running."""
        self._due = self._called = True
        if not self.adapter.in_loop:
            self.handle(SAVE)

    def begin(self) -> None:
        super().begin()
        adapter = self.adapter
        if adapter.trainer.updater.iteration:
            self._due = self._has_just_fired(self._extension_trigger)
            if adapter.ranks.rank == 0:
                self._warn_of_another_unit()
        elif adapter.ranks.rank == 0 and adapter.engine.restored is None:
            for entry in _finding.candidates(self._series.store.directory, "last")[:1]:
                logger.warning(
                    "Starting afresh, although there is %s, which stays the 'last' until this run "
                    "has saved. To go on from it, call restore(trainer) before trainer.run().",
                    entry.path,
                )

    def after_rollback(self) -> None:
        self._series.forget_listing()
        self._called = False
        self._due = bool(self.adapter.trainer.updater.iteration) and self._has_just_fired(
            self._extension_trigger
        )

    def _plan_rollback(self) -> Save | None:
        """Replace the file that holds the last state, if it is from after the restored one."""
        series, iteration = self._series, self.adapter.trainer.updater.iteration
        if not self.adapter.ranks.on_root(lambda: series.last_is_after(iteration)):
            return None
        notes = {"itr": self._itr(), "metrics": {}}
        return Save(series.store, SaveOptions(_finding.LAST), ROLLBACK, notes)

    def _is_due(self) -> bool:
        due, self._due = self._due, False
        # Epochs differ between ranks where shards do, and rank 0's count.
        if not due or self.adapter.ranks.rank > 0:
            return False
        self._series.lineage = self.engine.lineage
        return bool(self._series.names(self._itr(), self._observed() if self._series.best else {}))

    def _observed(self) -> dict[str, float]:
        observation = metrics.scalars(getattr(self.adapter.trainer, "observation", {}))
        return {name: float(value) for name, value in observation.items()}

    def names_for(self, record: Record) -> tuple[str, str | None]:
        itr = record.notes.get("itr", record.iteration)
        is_last = self._series.mode in ("last", "gap_overwrite")
        return (_finding.LAST if is_last else _finding.name_of(itr)), None

    def plan(self, reason: str) -> Save | None:
        if reason == ROLLBACK:
            return self._plan_rollback()
        itr, names, scores = self.adapter.ranks.on_root(self._choose_names)
        if not names:
            return None
        options = self._series.options(itr, names, scores)
        notes = {"itr": itr, "metrics": scores}
        return Save(self._series.store, options, f"{self._unit} {itr}", notes)

    def end(self, outcome: str) -> None:
        if self._warning is not None and outcome != INTERRUPTED:
            self._warning.conclude()

    def _itr(self) -> int:
        return int(getattr(self.adapter.trainer.updater, self._unit))

    def _warn_of_another_unit(self) -> None:
        other = "iteration" if self._unit == "epoch" else "epoch"
        for entry in _finding.candidates(self._series.store.directory, "last")[:1]:
            itr = entry.itr
            counted_so = entry.record is not None and entry.record.reason == f"{other} {itr}"
            if (
                itr
                and counted_so
                and itr > self._itr()
                and entry.path.endswith(_finding.name_of(itr))
            ):
                logger.warning(
                    "%s is numbered by %s, and this run counts by %s. So it stays the 'last', and "
                    "restore() would go back to it. Keep the unit, or save to a new folder.",
                    *(entry.path, other, self._unit),
                )

    def _has_just_fired(self, trigger: object) -> bool:
        from chainer.training.triggers import IntervalTrigger

        updater, restored = self.adapter.trainer.updater, self.adapter.engine.restored
        if not isinstance(trigger, IntervalTrigger):
            return restored is not None and restored.record.reason == f"{self._unit} {self._itr()}"
        if trigger.unit == "iteration":
            before, now = updater.iteration - 1, updater.iteration
        else:
            before, now = getattr(updater, "previous_epoch_detail", None), updater.epoch_detail
        return before is not None and before // trigger.period != now // trigger.period

    def _choose_names(self) -> tuple[int, list[str], dict[str, float]]:
        trainer, series, itr = self.adapter.trainer, self._series, self._itr()
        seen = self._observed()
        scores = {name: value for name, value in seen.items() if not math.isnan(value)}
        if self._called:
            if self._warning is not None and not series.has_scores:
                self._warning.see(seen, getattr(trainer.updater, "epoch", 0))
            return itr, series.names(itr, scores), scores
        names = series.missing(itr, trainer.updater.iteration, scores)
        if not names:
            series.prune(itr, scores)
        return itr, names, scores
