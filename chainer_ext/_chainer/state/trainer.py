"""The list of a trainer's parts: all that one rank needs to go on bit for bit."""

from __future__ import annotations

import functools
from typing import Any, Mapping

from chainer.training import Trainer

from chainer_ext._chainer import layout, models, saving
from chainer_ext._chainer.state.data import DataState
from chainer_ext._chainer.state.extensions import ExtensionState, turn_off_autoload
from chainer_ext._chainer.state.hyperparams import TrainerHyperparams
from chainer_ext._chainer.state.links import LinkState
from chainer_ext._chainer.state.optimizers import OptimizerState
from chainer_ext._chainer.state.serialized import Serialized
from chainer_ext._chainer.state.serialized_trainer import SerializedTrainer
from chainer_ext._chainer.stop_condition import StopCondition
from chainer_ext._run.generators import CudaSeeds
from chainer_ext._run.stateful import Loading, Stateful, Value
from chainer_ext._store.record import Record


class StandInState:
    """The ``LoopState`` of an object that only imitates a trainer: what it serializes.

    Attributes:
        tag: The Manager's tag, for the record of every snapshot.
    """

    kind = "trainer"
    unit = "iteration"

    def __init__(self, trainer: Trainer) -> None:
        self.tag: str | None = None
        self._trainer = trainer

    def parts(self) -> Mapping[str, Stateful]:
        return {"scalar_types": Serialized({"": self._trainer})}

    def record(self, reason: str) -> Record:
        epoch = getattr(self._trainer.updater, "epoch", None)
        return Record(
            self.kind,
            models.iteration_of(self._trainer),
            None if epoch is None else int(epoch),
            reason,
            self.tag,
            notes={"elapsed_time": models.seconds_of(self._trainer)},
        )


class TrainerState(StandInState):
    """The ``LoopState`` of a real trainer.

    Chainer calls each extension's ``initialize`` between a resume and the first step. In the
    unbroken run those calls came long before the snapshot, so `before_initializers` and
    `after_initializers` take back what they change.

    Attributes:
        more_parts: The parts that front ends add, by path. They are restored last.
        cuda_seeds: What the random numbers on CUDA are derived from.
    """

    def __init__(self, trainer: Trainer, stop: StopCondition) -> None:
        super().__init__(trainer)
        # Without a Manager, a Manager's result is not an error: the run just has no use for it.
        self.more_parts: dict[str, Stateful] = {"run/result": Value(lambda: None, lambda _: None)}
        self.cuda_seeds = CudaSeeds()
        self._stop = stop
        self._optimizers = trainer.updater.get_all_optimizers()
        self._serialized = SerializedTrainer(trainer, stop)
        self._has_begun = False

    def parts(self) -> Mapping[str, Stateful]:
        return {
            "scalar_types": self._serialized,
            "optimizers": OptimizerState(self._optimizers, needs_all=True),
            "links": _TrainerLinks(self._trainer),
            "hyperparams": self._hyperparams,
            "extensions": ExtensionState(self._trainer, lambda: self._hyperparams.restarted_shifts),
            "observation": Value(self._read_observation, self._write_observation),
            "data": self._data,
            "begun": Value(lambda: self._has_begun, self._skip_calls_before_training),
            "run/length": self._stop,
            "run/cuda_seed": Value.attribute(self.cuda_seeds, "base"),
            **self.more_parts,
        }

    def before_initializers(self, document: Mapping[str, Any]) -> list[str]:
        """Prepare for ``trainer.run()``, given the restored document. Returns lines to show."""
        absent = self._serialized.check_late_extensions()
        if document:
            turn_off_autoload(self._trainer)
        self._hyperparams.before_initializers()
        return [
            f"Extension {name} is in the snapshot but not attached, so its state is dropped."
            for name in absent
        ]

    def after_initializers(self, document: Mapping[str, Any]) -> None:
        """Restore the hyperparameters, observation and generators again."""
        self._hyperparams.after_initializers()
        if document and not self._has_begun:
            self._write_observation(document["observation"])
            self._data.apply(document["data"])
        self._has_begun = True

    @functools.cached_property
    def _hyperparams(self) -> TrainerHyperparams:
        return TrainerHyperparams(self._trainer, lambda: self._serialized.new_extensions)

    @functools.cached_property
    def _data(self) -> DataState:
        trainer = self._trainer
        holders = {"updater": trainer.updater}
        for name, entry in layout.extension_entries(trainer).items():
            holders[f"extension:{name}"] = entry.extension
        for name, optimizer in self._optimizers.items():
            for path, link in optimizer.target.namedlinks():
                holders[f"model:{name}{path}"] = link
        return DataState(layout.iterators(trainer), holders, layout.iterators(trainer.updater))

    def _read_observation(self) -> dict[str, Any]:
        return {key: saving.as_plain(value) for key, value in self._trainer.observation.items()}

    def _write_observation(self, saved: Mapping[str, Any]) -> None:
        self._trainer.observation = dict(saved)

    def _skip_calls_before_training(self, had_begun: bool) -> None:
        if had_begun:  # At iteration 0, Chainer would call these extensions a second time.
            for entry in layout.extension_entries(self._trainer).values():
                entry.call_before_training = False


class _TrainerLinks(LinkState):
    """Also names the saved values that the models have no place for."""

    def __init__(self, trainer: Trainer) -> None:
        optimizers = trainer.updater.get_all_optimizers()
        super().__init__({name: optimizer.target for name, optimizer in optimizers.items()})
        self._updater = trainer.updater

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is None:
            return
        super().restore(saved, loading)
        own = saving.collect(self._updater, "updater/")
        loading.messages.extend(
            f"{key} is not restored: this model has no such persistent value yet."
            for key in loading.source.members
            if key.startswith("updater/model:") and key not in own
        )
