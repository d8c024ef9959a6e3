"""The Snapshotter's part at the safe point of a trainer."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from chainer_ext._chainer import metrics
from chainer_ext._log import logger
from chainer_ext._run import safe_point
from chainer_ext.snapshotter import _finding
from chainer_ext.snapshotter._shelf import Shelf

if TYPE_CHECKING:
    from chainer_ext._chainer.adapter import TrainerAdapter


class Saver:
    """Saves the trainer at the safe point of each iteration in which the extension was called.

    A run that resumes in such an iteration finishes that save, in case a kill cut it off.
    """

    order = safe_point.SNAPSHOTS

    def __init__(self, shelf: Shelf, unit: str, in_background: bool) -> None:
        self.gate: TrainerAdapter
        self._shelf = shelf
        self._unit = unit
        self._in_background = in_background
        self._due = self._called = False
        consequence = "in an iteration that was saved, so keep_best has nothing to rank"
        self._watch = metrics.Watch(shelf.best.metric, consequence) if shelf.best else None

    def begin(self, trigger: Any) -> None:
        gate = self.gate
        if gate.trainer.updater.iteration:
            self._due = self._has_just_fired(trigger)
            if gate.ranks.rank == 0:
                self._warn_of_another_unit()
        elif gate.ranks.rank == 0 and gate.restored is None:
            for entry in _finding.candidates(self._shelf.folder, "last")[:1]:
                logger.warning(
                    "Starting afresh, although there is %s, which stays the 'last' until this run "
                    "passes it. To go on from it, call restore(trainer) before trainer.run().",
                    entry.path,
                )

    def call(self) -> None:
        self._due = self._called = True

    def poll(self) -> int:
        due, self._due = self._due, False
        # Epochs differ between ranks where shards do, and rank 0's count.
        return due and self.gate.ranks.rank == 0 and bool(self._shelf.paths(self._itr()))

    def handle(self, request: int) -> None:
        itr, paths, scores = self.gate.ranks.on_root(self._plan)
        if paths:
            self.gate.save(
                paths[0],
                f"{self._unit} {itr}",
                notes={"itr": itr, "metrics": scores},
                on_saved=functools.partial(self._shelf.landed, itr, paths, scores),
                in_background=self._in_background,
            )

    def end(self, outcome: str) -> None:
        if self._watch is not None:
            self._watch.conclude()

    def _itr(self) -> int:
        return int(getattr(self.gate.trainer.updater, self._unit))

    def _warn_of_another_unit(self) -> None:
        other = "iteration" if self._unit == "epoch" else "epoch"
        for entry in _finding.candidates(self._shelf.folder, "last")[:1]:
            itr = _finding.itr_of(entry)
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

    def _has_just_fired(self, trigger: Any) -> bool:
        from chainer.training.triggers import IntervalTrigger

        updater, restored = self.gate.trainer.updater, self.gate.restored
        if not isinstance(trigger, IntervalTrigger):
            return restored is not None and restored.reason == f"{self._unit} {self._itr()}"
        if trigger.unit == "iteration":
            before, now = updater.iteration - 1, updater.iteration
        else:
            before, now = getattr(updater, "previous_epoch_detail", None), updater.epoch_detail
        return before is not None and before // trigger.period != now // trigger.period

    def _plan(self) -> tuple[int, list[str], dict[str, float]]:
        trainer, shelf, itr = self.gate.trainer, self._shelf, self._itr()
        seen = {
            name: float(value)
            for name, value in metrics.scalars(getattr(trainer, "observation", {})).items()
        }
        scores = {name: value for name, value in seen.items() if not math.isnan(value)}
        if self._called:
            if self._watch is not None and not shelf.has_scores:
                self._watch.see(seen, getattr(trainer.updater, "epoch", 0))
            return itr, shelf.paths(itr), scores
        paths = shelf.missing(itr, trainer.updater.iteration)
        if not paths:
            shelf.prune(itr, scores)
        return itr, paths, scores
