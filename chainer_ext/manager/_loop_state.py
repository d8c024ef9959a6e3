"""The list of a plain loop's parts: all that one rank needs to go on bit for bit."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any, Callable, Mapping

from chainer_ext._chainer.metrics import scalars
from chainer_ext._chainer.tracking import Tracker
from chainer_ext._engine.engine import Restored
from chainer_ext._state import stateful
from chainer_ext._state.generators import Generators, not_restored
from chainer_ext._state.stateful import Loading, Notes, Stateful, Value
from chainer_ext._store import tree
from chainer_ext._store.record import Record
from chainer_ext.manager._loop_log import MetricsLog

if TYPE_CHECKING:
    from chainer_ext._chainer.state.surroundings import Surroundings


class PlainLoopState:
    """The ``LoopState`` of a `Run`.

    Attributes:
        metrics: The latest value of each metric.
        more_parts: The parts that others add, by path.
    """

    kind = "run"
    unit = "iteration"

    def __init__(self, log_path: str) -> None:
        self.iteration = 0
        self.metrics: dict[str, Any] = {}
        self.tracker = Tracker("")
        self.log = MetricsLog(log_path)
        self.more_parts: dict[str, Stateful] = {}
        self._latest: dict[str, Any] = {}
        self._generators = _ScriptGenerators()
        self._chainer: Surroundings | None = None
        self._counter: Any = None
        self._started = time.monotonic()

    @property
    def elapsed_time(self) -> float:
        """The seconds trained, in this launch and those before it."""
        return time.monotonic() - self._started

    @property
    def epoch(self) -> int | None:
        return None if self._counter is None else int(self._counter.epoch)

    def count(self, unit: str) -> float:
        """Return how far the run is in iterations, or in epochs with their fraction."""
        if unit == "iteration":
            return self.iteration
        return float(getattr(self._counter, "epoch_detail", self.epoch or 0))

    def track(self, objects: Mapping[str, object]) -> None:
        self.tracker.track(objects)
        counters = (obj for obj in self.tracker.roots.values() if hasattr(obj, "epoch"))
        # Chainer's optimizers have an `epoch` too, which a plain loop leaves at 0.
        self._counter = next((obj for obj in counters if not hasattr(obj, "target")), None)
        if self.tracker.chainer_objects is not None:
            from chainer_ext._chainer.state.surroundings import Surroundings

            self._chainer = Surroundings(self.tracker.chainer_objects)

    def optimizers(self) -> dict[str, Any]:
        """Return the tracked optimizers by path, without ChainerMN's wrappers."""
        found = {
            path: getattr(obj, "actual_optimizer", obj) for path, obj in self.tracker.holders()
        }
        return {path: obj for path, obj in found.items() if hasattr(obj, "hyperparam")}

    def parts(self) -> Mapping[str, Stateful]:
        return {
            **self.tracker.parts(),
            **(self._chainer.parts() if self._chainer else {"data": self._generators}),
            "iteration": Value.attribute(self, "iteration"),
            "observation": Value(lambda: _plain(self._latest), self._write_observation),
            "run/metrics": Value(lambda: _plain(self.metrics), self._write_metrics),
            "run/log": self.log,
            **self.more_parts,
        }

    def record(self, reason: str) -> Record:
        notes = {"elapsed_time": self.elapsed_time}
        return Record(self.kind, self.iteration, self.epoch, reason, notes=notes)

    def weight_keys(self) -> Callable[[str], bool]:
        return self.tracker.weight_keys().__contains__

    def size(self) -> int:
        """Return about how many bytes a snapshot has."""
        return sum(array.nbytes for array in stateful.capture(self.tracker.parts()).values())

    def begin(self, restored: Restored | None) -> Notes:
        """Start the clock and the watches, before the first safe point."""
        self.set_clock(restored)
        notes = Notes()
        if self._chainer is not None:
            self._chainer.begin(restored, notes)
        return notes

    def set_clock(self, restored: Restored | None) -> None:
        """Count the time trained on from a snapshot's, or from zero."""
        before = restored.record.notes["elapsed_time"] if restored else 0.0
        self._started = time.monotonic() - before

    def ends_epoch(self) -> bool:
        """Say whether the last iteration completed an epoch."""
        return self.iteration == 0 or bool(getattr(self._counter, "is_new_epoch", False))

    def warn_of_prefetching(self) -> None:
        if self._chainer is not None:
            self._chainer.warn_of_prefetching()

    def advance(self, metrics: Mapping[str, object], keeps_log: bool) -> None:
        """Count an iteration, and note its metrics."""
        self.iteration += 1
        self._latest = scalars(metrics)
        self.metrics = {**self.metrics, **self._latest}  # Another thread may be reading the old.
        if keeps_log:
            position = {"iteration": self.iteration, "epoch": self.epoch or 0}
            self.log.add({**position, "elapsed_time": self.elapsed_time}, self._latest)
        if self._chainer is not None:
            self._chainer.observe_step()

    def reseed(self) -> None:
        """After the safe point, seed the CUDA devices for the next iteration."""
        if self._chainer is not None:
            self._chainer.reseed(self.iteration)

    def close(self) -> None:
        if self._chainer is not None:
            self._chainer.close()

    def _write_observation(self, saved: Mapping[str, Any]) -> None:
        self._latest = dict(saved)

    def _write_metrics(self, saved: Mapping[str, Any]) -> None:
        self.metrics = dict(saved)


class _ScriptGenerators(Stateful):
    """The global generators and the script's own, in the form that ``DataState`` gives them."""

    def __init__(self) -> None:
        self._generators = Generators({}, {})

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        return {"sizes": {}, "splits": {}, **self._generators.capture()}

    def restore(self, saved: Mapping[str, Any], loading: Loading) -> None:
        if lost := self._generators.restore(saved):
            loading.warnings.append(not_restored(lost))


def _plain(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()
    }
