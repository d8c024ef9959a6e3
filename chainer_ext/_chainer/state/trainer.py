"""What a trainer adds to the list of parts."""

from __future__ import annotations

import functools
from typing import Any, Callable, Container, Mapping
from urllib.parse import quote

from chainer.training import Trainer

from chainer_ext._chainer import layout, saving
from chainer_ext._chainer.state.extensions import ExtensionState, turn_off_autoload
from chainer_ext._chainer.state.gradients import Gradients, always_clears
from chainer_ext._chainer.state.hyperparams import TrainerHyperparams
from chainer_ext._chainer.state.links import LinkState
from chainer_ext._chainer.state.optimizers import OptimizerState
from chainer_ext._chainer.state.run_state import RunState
from chainer_ext._chainer.state.serialized import Serialized
from chainer_ext._chainer.state.serialized_trainer import SerializedTrainer
from chainer_ext._chainer.stop_condition import StopCondition
from chainer_ext._state.holders import Role
from chainer_ext._state.stateful import Loading, Notes, Stateful, Value


class StandInState(RunState):
    """The state of an object that only imitates a trainer: what it serializes."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__("tracked/")
        self._trainer = trainer

    def parts(self) -> Mapping[str, Stateful]:
        return {"scalar_types": Serialized({"": self._trainer})}


class TrainerState(RunState):
    """The state of a real trainer.

    Chainer calls each extension's ``initialize`` between a resume and the first step. In the
    unbroken run those calls came long before the snapshot, so `before_initializers` and `begin`
    take back what they change.
    """

    def __init__(self, trainer: Trainer, stop: StopCondition) -> None:
        super().__init__("tracked/")
        self._trainer, self._stop = trainer, stop
        self._optimizers = trainer.updater.get_all_optimizers()
        self._serialized = SerializedTrainer(trainer, stop)
        self._extensions = ExtensionState(trainer, lambda: self._hyperparams.restarted_shifts)
        self._has_begun = False
        self.scripted_iterators: dict[str, Any] = {}  # The run may have replaced them.
        self.gradients = {
            name: Gradients(optimizer)
            for name, optimizer in self._optimizers.items()
            if not always_clears(trainer.updater, optimizer)
        }
        self.first_parts = {"scalar_types": self._serialized, "links": _TrainerLinks(trainer)}
        self.more_parts = {
            "begun": Value(lambda: self._has_begun, self._skip_calls_before_training),
            "run/length": stop,
            # Without a Manager, a Manager's result is not an error: the run has no use for it.
            "run/result": Value(lambda: None, lambda _: None),
        }

    def roots(self) -> dict[Role, dict[str, Any]]:
        entries = layout.extension_entries(self._trainer).items()
        iterators = {name: layout.unwrap_iterator(it) for name, it in self.iterators().items()}
        own = {**iterators, "updater": self._trainer.updater, "stop_trigger": self._stop.trigger}
        for name, optimizer in self._optimizers.items():
            own[f"optimizer:{name}"] = layout.unwrap(optimizer)
            own.update((f"model:{name}{at}", link) for at, link in optimizer.target.namedlinks())
        own.update((f"extension:{name}", entry.extension) for name, entry in entries)
        own.update((f"trigger:{name}", entry.trigger) for name, entry in entries)
        return {Role.OWN: {**own, "trainer": self._trainer}}

    def iterators(self) -> dict[str, Any]:
        return {**layout.iterators(self._trainer), **self.scripted_iterators}

    def own_optimizers(self) -> Mapping[str, Any]:
        return dict(self._trainer.updater.get_all_optimizers())

    def saved_by_loop(self) -> list[Any]:
        optimizers = list(self._optimizers.values())
        iterators = layout.iterators(self._trainer.updater).values()
        extensions = (entry.extension for entry in layout.extension_entries(self._trainer).values())
        return [*optimizers, *(it.target for it in optimizers), *iterators, *extensions]

    def old_roots(self) -> dict[str, Any]:
        hooks = {
            f"hook:{name}:{at}": hook
            for name, optimizer in self._optimizers.items()
            for at, hook in layout.hooks(optimizer).items()
        }
        return {**super().old_roots(), **hooks}

    def keyed_iterators(self) -> dict[str, tuple[str, Any]]:
        trained = layout.iterators(self._trainer.updater).items()
        return {name: (f"updater/iterator:{name}/", iterator) for name, iterator in trained}

    def links(self) -> dict[str, Any]:
        return {f"updater/model:{name}/": it.target for name, it in self._optimizers.items()}

    def weight_keys(self, own_keys: Container[str]) -> Callable[[str], bool]:
        weights = set(self.weights())
        # Another rank may have other parameters.
        return lambda key: (
            key in weights or (key.startswith("updater/model:") and key not in own_keys)
        )

    def note_script(self, allow_pickle: bool | None = None) -> None:
        super().note_script(allow_pickle)
        self.data.may_resize = self.iterators().keys() - self.keyed_iterators().keys()
        self._serialized.note_script()
        self._extensions.note_script()
        self._serialized.may_fail_later = bool(self.tracked)

    def middle_parts(self) -> Mapping[str, Stateful]:
        return {
            "optimizers": OptimizerState(self._optimizers, needs_all=True),
            "hyperparams": self._hyperparams,
            "extensions": self._extensions,
            **{f"gradients/{quote(name, safe='')}": part for name, part in self.gradients.items()},
            "observation": Value(self._read_observation, self._write_observation),
        }

    def before_initializers(self, document: Mapping[str, Any], notes: Notes) -> None:
        """Prepare for ``trainer.run()``, given the restored document."""
        self.set_up.before_initializers()
        self.note_script()
        assert self.chainer is not None
        self.chainer.start()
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
        self.changes.before_initializers()

    def begin(self, document: Mapping[str, Any], notes: Notes) -> None:
        self.changes.after_initializers()
        self.note_script()
        assert self.chainer is not None
        self.chainer.gradients = list(self.gradients.values())
        self.chainer.is_yet_to_fork = lambda: layout.is_yet_to_fork(self._trainer.updater)
        if document:
            self._write_observation(document["observation"])
        else:
            self._hyperparams.restore_again(None, notes)
        super().begin(document, notes)
        self._has_begun = True
        if layout.has_worker_processes(self._trainer.updater):
            self.gaps.add_for_good(
                "the iterators and generators of MultiprocessParallelUpdater's workers",
                "ParallelUpdater and ChainerMN resume exactly.",
            )

    def initialize_new_extensions(self, document: Mapping[str, Any]) -> None:
        """After a rollback, start the extensions that the snapshot lacks, as a launch would."""
        roots = (document.get("tracked", {}).get("values") or {}).get("roots")
        for name, entry in layout.extension_entries(self._trainer).items():
            is_new = name in self._serialized.new_extensions or (
                roots is not None and f"extension:{name}" not in roots
            )
            if is_new and not layout.is_ours(entry.extension):
                getattr(entry.extension, "initialize", bool)(self._trainer)
                self.data.restore_generators(document["data"])

    def close(self) -> None:
        super().close()
        self._hyperparams.note_end()  # A later trainer may use the same optimizers.

    @functools.cached_property
    def _hyperparams(self) -> TrainerHyperparams:
        return TrainerHyperparams(self._trainer, lambda: self._serialized.new_extensions)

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
