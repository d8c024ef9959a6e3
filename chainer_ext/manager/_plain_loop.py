"""A loop of the script's own, as the engine sees it."""

from __future__ import annotations

import time
from typing import Any, Mapping

from chainer_ext._chainer.metrics import scalars
from chainer_ext._chainer.state.run_state import RunState
from chainer_ext._engine.checkpointer import Save
from chainer_ext._engine.engine import Engine
from chainer_ext._engine.loop import Loop, Progress, Restored
from chainer_ext._engine.member import Member
from chainer_ext._mpi.ranks import CommArgument, find_ranks
from chainer_ext._state.loop_variables import LoopVariables
from chainer_ext._state.stateful import Value
from chainer_ext._steering.saved_state import SavedCommands
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore
from chainer_ext.manager._metrics_log import MetricsLog
from chainer_ext.manager._opening import Opening


class PlainLoop(Loop, Member):
    """Counts the steps of a `Run`, and keeps its metrics.

    Attributes:
        stopped_at: The iteration at which a command ended the run.
    """

    kind = "run"

    def __init__(self, run: object, directory: str, comm: CommArgument) -> None:
        self.subject = run
        self.engine = Engine(self, lambda: find_ranks(comm))
        self.iteration = 0
        self.stopped_at: int | None = None
        self.commands = SavedCommands()
        self._store = SnapshotStore(directory)
        self._log = MetricsLog(self._store.path("log"))
        self._length: tuple[float, str] | None = None
        self._latest: dict[str, Any] = {}
        self._metrics: dict[str, Any] = {}
        self._counter: Any = None
        self._earlier_epochs = 0
        self._position = 0.0
        self._started = time.monotonic()
        state = self._state = RunState(is_plain_loop=True)
        self.variables = LoopVariables(run, lambda: (state.baseline, state.gaps), state.weights)
        self.opening = Opening(self.engine, state, self.variables)
        self._state.more_parts.update(
            {
                "iteration": Value.attribute(self, "iteration"),
                "observation": Value(lambda: _plain(self._latest), self._write_latest),
                "run/metrics": Value(lambda: _plain(self._metrics), self._write_metrics),
                "run/log": self._log,
                "run/length": Value.attribute(self, "_length"),
                "run/earlier_epochs": Value.attribute(self, "_earlier_epochs"),
                "run/commands": self.commands,
                "run/variables": self.variables,
                "run/has_entered": Value.attribute(self.opening, "has_entered"),
            }
        )

    @property
    def state(self) -> RunState:
        return self._state

    def track(self, objects: Mapping[str, object]) -> None:
        self._state.track(objects)
        # A script that does not resume trains its first iteration before we hear from it again.
        self._state.forget_script()
        self._state.note_script()
        counters = (obj for obj in self._state.tracked.values() if hasattr(obj, "epoch"))
        # Chainer's optimizers have an `epoch` too, which a plain loop leaves at 0.
        self._counter = next((obj for obj in counters if not hasattr(obj, "target")), None)

    def advance(self, metrics: Mapping[str, object]) -> None:
        """Count an iteration, and note its metrics."""
        self.iteration += 1
        self._count_epochs()
        self._latest = scalars(metrics)
        self._metrics = {**self._metrics, **self._latest}  # Another thread may be reading the old.
        if self.engine.ranks.rank == 0:
            iteration, epoch, _, seconds = self.progress()
            self._log.add(
                {"iteration": iteration, "epoch": epoch, "elapsed_time": seconds}, self._latest
            )

    def progress(self) -> Progress:
        earlier, epoch = self._earlier_epochs, int(getattr(self._counter, "epoch", 0))
        detail = earlier + self._epoch_detail()
        return Progress(self.iteration, earlier + epoch, detail, time.monotonic() - self._started)

    def has_epochs(self) -> bool:
        return self._counter is not None

    def ends_epoch(self) -> bool:
        return self.iteration == 0 or bool(getattr(self._counter, "is_new_epoch", False))

    def may_finish(self) -> bool:
        if self._length is None or self.stopped_at is not None:
            return False
        now, (length, unit) = self.progress(), self._length
        return (now.iteration if unit == "iteration" else now.epoch_detail) >= length

    def is_finished(self, is_eventful: bool) -> bool:
        ranks = self.engine.ranks
        return (is_eventful or ranks.size == 1) and ranks.broadcast(self.may_finish())

    def length(self) -> tuple[float, str] | None:
        return self._length

    def set_length(self, length: int, unit: str) -> str | None:
        self._length = length, unit
        if unit == "epoch" and self._counter is None:
            return (
                "the script tracks no iterator, so the run has no epochs and will not end by this"
            )
        return "the script's own loop may still end the run earlier"

    def optimizers(self) -> Mapping[str, Any]:
        return self._state.optimizers()

    def metrics(self) -> Mapping[str, object]:
        return self._metrics

    def directories(self) -> list[str]:
        return [self._store.directory]

    def snapshot(self, reason: str) -> str:
        options = SaveOptions(f"snapshot_iter_{self.iteration}")
        return self.engine.save(Save(self._store, options, reason))

    def after_restore(self, restored: Restored, is_live: bool) -> None:
        self._started = time.monotonic() - restored.record.notes["elapsed_time"]
        self.opening.has_entered |= self.iteration > 0 or self.opening.has_stepped
        self._length, self._position = restored.document["run"]["length"], self._epoch_detail()

    def begin(self) -> None:
        if self.engine.restored is None:
            self._started, self._position = time.monotonic(), self._epoch_detail()

    def after_rollback(self) -> None:
        self.stopped_at = None
        self.end("")

    def end(self, outcome: str) -> None:
        if self.engine.ranks.rank == 0:
            self._log.write()

    def _epoch_detail(self) -> float:
        return float(getattr(self._counter, "epoch_detail", getattr(self._counter, "epoch", 0)))

    def _count_epochs(self) -> None:
        """Go on counting where the script resets its iterator, which then says epoch 0 again."""
        before, self._position = self._position, self._epoch_detail()
        is_one_batch = before == self._position == 1 and not getattr(self._counter, "repeat", True)
        if self._position < before or is_one_batch:
            self._earlier_epochs += int(-(-before // 1))

    def _write_latest(self, saved: Mapping[str, Any]) -> None:
        self._latest = dict(saved)

    def _write_metrics(self, saved: Mapping[str, Any]) -> None:
        self._metrics = dict(saved)


def _plain(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()
    }
