"""The list of a trainer's parts: all that one rank needs to go on bit for bit."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping
from urllib.parse import quote

import chainer
from chainer.training import Trainer

from chainer_ext._chainer import layout, models, saving
from chainer_ext._chainer.state.data import DataState
from chainer_ext._chainer.state.extensions import ExtensionState, turn_off_autoload
from chainer_ext._chainer.state.gradients import Gradients, always_clears
from chainer_ext._chainer.state.held import HeldObjects
from chainer_ext._chainer.state.hyperparams import TrainerHyperparams
from chainer_ext._chainer.state.inputs import Inputs
from chainer_ext._chainer.state.links import LinkState
from chainer_ext._chainer.state.optimizers import OptimizerState
from chainer_ext._chainer.state.serialized import Serialized
from chainer_ext._chainer.state.serialized_trainer import SerializedTrainer
from chainer_ext._chainer.stop_condition import StopCondition
from chainer_ext._chainer.tracking import Tracker
from chainer_ext._engine.engine import Restored
from chainer_ext._state.generators import CudaSeeds
from chainer_ext._state.stateful import Loading, Notes, Stateful, Value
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

    def weight_keys(self) -> Callable[[str], bool]:
        others: set[str] = set()
        for prefix, optimizer in layout.optimizers(self._trainer).items():
            at = prefix.replace("optimizer:", "model:", 1)
            others |= layout.persistent_keys(optimizer.target, at)
        return lambda key: key.startswith("updater/model:") and key not in others


class TrainerState(StandInState):
    """The ``LoopState`` of a real trainer.

    Chainer calls each extension's ``initialize`` between a resume and the first step. In the
    unbroken run those calls came long before the snapshot, so `before_initializers` and
    `after_initializers` take back what they change.

    Attributes:
        more_parts: The parts that front ends add, by path. They are restored last.
        cuda_seeds: What the random numbers on CUDA are derived from.
        tracker: What the script has passed to ``track``.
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
        self.tracker = Tracker("tracked/", self._in_trainers_keys)
        self._held = HeldObjects(self._holders, self._not_held)
        self._gradients = {
            name: Gradients(optimizer)
            for name, optimizer in self._optimizers.items()
            if not always_clears(trainer.updater, optimizer)
        }
        self._watches: list[Gradients] = []

    def parts(self) -> Mapping[str, Stateful]:
        tracked = self.tracker.parts()
        self._serialized.may_fail_later = bool(self.tracker.roots)
        return {
            "scalar_types": self._serialized,
            **tracked,
            "optimizers": OptimizerState(self._optimizers, needs_all=True),
            "links": _TrainerLinks(self._trainer),
            "hyperparams": self._hyperparams,
            "extensions": ExtensionState(self._trainer, lambda: self._hyperparams.restarted_shifts),
            **{f"gradients/{quote(name, safe='')}": part for name, part in self._gradients.items()},
            "held": self._held,
            "inputs": self._inputs,
            "observation": Value(self._read_observation, self._write_observation),
            "data": self.data,
            "begun": Value(lambda: self._has_begun, self._skip_calls_before_training),
            "run/length": self._stop,
            "run/cuda_seed": Value.attribute(self.cuda_seeds, "base"),
            "run/cuda_devices": Value.attribute(self.cuda_seeds, "devices"),
            **self.more_parts,
        }

    def note_script(self) -> None:
        """Note what the script has set up, before a restore or an initializer changes it."""
        self._inputs.capture({})
        self._held.find()

    def before_initializers(self, document: Mapping[str, Any], notes: Notes) -> None:
        """Prepare for ``trainer.run()``, given the restored document."""
        self.note_script()
        for name in self._serialized.check_late_extensions():
            notes.messages.append(
                f"Extension {name} is in the snapshot but not attached, so its state is dropped."
                + self._hyperparams.left_by(name, document.get("hyperparams", {}))
            )
        if self._serialized.load_late_stop_trigger():
            self._stop.restore(document.get("run", {}).get("length"), notes)
        if document:
            turn_off_autoload(self._trainer)
        notes.messages.extend(self._hyperparams.before_initializers())

    def after_initializers(self, restored: Restored | None, notes: Notes) -> None:
        """Restore again what an initializer may have made or changed."""
        self._hyperparams.after_initializers()
        # The script may have added extensions since the resume. And a large dataset is better
        # searched now than in a save that a signal has asked for.
        self.data = self._find_data(vars(self).get("data"))
        if restored is not None and restored.document and not self._has_begun:
            document = restored.document
            self._write_observation(document["observation"])
            self._held.apply(document.get("held", {}), notes)
            notes.warnings.extend(self.data.apply(document["data"]))
            self.data.require_sizes(document["data"], restored.path)
        self._has_begun = True
        self._held.find()
        tracked = self.tracker.chainer_objects.gradients if self.tracker.chainer_objects else []
        self._watches = [*self._gradients.values(), *self._held.gradients(), *tracked]
        for watch in self._watches:
            watch.start()

    def observe_step(self) -> None:
        """Call this before each safe point but the first."""
        for watch in self._watches:
            watch.observe()

    def after_run(self) -> None:
        """Call this when the training is over, as another may use its optimizers."""
        self._hyperparams.note_end()

    def parameters(self) -> list[chainer.Parameter]:
        """Return the parameters of all the links that a snapshot holds."""
        objects = [*self._not_held(), *self._held.find().values()]
        return [param for obj in objects if isinstance(obj, chainer.Link) for param in obj.params()]

    def _in_trainers_keys(self) -> list[Any]:
        optimizers = list(self._optimizers.values())
        iterators = layout.iterators(self._trainer.updater).values()
        extensions = (entry.extension for entry in layout.extension_entries(self._trainer).values())
        return [
            *optimizers,
            *(optimizer.target for optimizer in optimizers),
            *iterators,
            *extensions,
        ]

    def _not_held(self) -> list[Any]:
        tracked = self.tracker.chainer_objects.objects if self.tracker.chainer_objects else {}
        return [*self._in_trainers_keys(), *tracked.values()]

    def _holders(self) -> dict[str, Any]:
        entries = layout.extension_entries(self._trainer)
        extensions = {f"extension:{name}": entry.extension for name, entry in entries.items()}
        return {"updater": self._trainer.updater, **extensions}

    @functools.cached_property
    def _inputs(self) -> Inputs:
        return Inputs(layout.iterators(self._trainer))

    @functools.cached_property
    def _hyperparams(self) -> TrainerHyperparams:
        return TrainerHyperparams(self._trainer, lambda: self._serialized.new_extensions)

    @functools.cached_property
    def data(self) -> DataState:
        """The part that holds the generators and the splits."""
        return self._find_data(None)

    def _find_data(self, earlier: DataState | None) -> DataState:
        trainer, searched = self._trainer, self._holders()
        links: dict[str, chainer.Link] = {}
        for name, optimizer in self._optimizers.items():
            searched.update((f"hook:{name}:{at}", it) for at, it in layout.hooks(optimizer).items())
            links.update((f"model:{name}{at}", it) for at, it in optimizer.target.namedlinks())
        for name, held in self._held.find().items():
            if isinstance(held, chainer.Link):
                links.update((f"held:{name}{at}", it) for at, it in held.namedlinks())
        entries = layout.extension_entries(trainer)
        searched.update((f"trigger:{name}", entry.trigger) for name, entry in entries.items())
        searched["stop_trigger"] = self._stop.trigger
        trained = layout.iterators(trainer.updater)
        sizes = {name: size for name, size in self._inputs.sizes.items() if name in trained}
        return DataState(layout.iterators(trainer), searched, links, sizes, earlier)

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
