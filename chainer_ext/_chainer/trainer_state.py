"""All that one rank needs to go on bit for bit: what Chainer saves, and what it leaves out."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterator, Mapping

import chainer

from chainer_ext._chainer import (
    extension_state,
    layout,
    link_state,
    optimizer_state,
    saving,
    stop_triggers,
)
from chainer_ext._chainer.data_state import DataState
from chainer_ext._chainer.hyperparams import Hyperparams, shifters
from chainer_ext._chainer.loading import Loader, scalar_types
from chainer_ext._chainer.patches import patch_attribute
from chainer_ext._log import logger
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._run import snapshots
from chainer_ext._run.ranks import Ranks
from chainer_ext._store import tree


class TrainerState:
    """Captures and restores a trainer. ``before_run`` and ``begin`` complete a restore."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._optimizers = trainer.updater.get_all_optimizers()
        self._hyperparams: Hyperparams | None = None
        self._pending: Mapping[str, Any] | None = None
        self._begun = False
        # By name, the snapshot's extensions that were absent at the restore: had each any state?
        self._unclaimed: dict[str, bool] = {}

    @functools.cached_property
    def _data(self) -> DataState:
        holders = {"updater": self._trainer.updater}
        for name, entry in layout.extension_entries(self._trainer).items():
            holders[f"extension:{name}"] = entry.extension
        for name, optimizer in self._optimizers.items():
            holders.update(
                (f"model:{name}{at}", link) for at, link in optimizer.target.namedlinks()
            )
        return DataState(layout.iterators(self._trainer), holders)

    def _settings(self) -> Hyperparams:
        if self._hyperparams is None:
            # Once the run has started, a shift's initializer may have hidden the script's value.
            late = layout.is_running(self._trainer)
            self._hyperparams = Hyperparams(self._optimizers, self._shifted() if late else ())
        return self._hyperparams

    def before_run(self) -> None:
        for name, entry in layout.extension_entries(self._trainer).items():
            if name in self._unclaimed:
                if (
                    self._unclaimed[name]
                    or type(entry.trigger) is not chainer.training.IntervalTrigger
                ):
                    raise RuntimeError(
                        f"Extension {name} was attached after the resume, so its saved state was "
                        "not restored. Call trainer.extend() first, and resume after it."
                    )
                stop_triggers.start_from_now(entry.trigger, self._trainer)
        if self._pending is not None:
            extension_state.turn_off_autoload(self._trainer)
        self._settings().before_initializers()

    def begin(self) -> None:
        """Undo what ran between the restore and the first safe point: it ran before the save."""
        self._settings().after_initializers()
        self._begun = True
        if self._pending is not None:
            self._restore_volatile(self._pending)
            self._pending = None

    def capture(self, stop_trigger: Mapping[str, Any], run: Any) -> tree.Arrays:
        """Return the snapshot's members, with this state of the stop trigger and of the run."""
        values = saving.collect(self._trainer)
        values = {k: v for k, v in values.items() if not k.startswith(stop_triggers.STOCK_KEYS)}
        values.update(stop_trigger)
        arrays = saving.as_arrays(values)
        state = {
            "scalar_types": scalar_types(values),
            "optimizers": {n: optimizer_state.capture(o) for n, o in self._optimizers.items()},
            "links": {name: link_state.capture(model) for name, model in self._models().items()},
            "extensions": extension_state.capture(self._trainer),
            "hyperparams": self._settings().capture(),
            "data": self._data.capture(),
            "observation": {k: saving.as_plain(v) for k, v in self._trainer.observation.items()},
            "begun": self._begun,
            "run": run,
        }
        snapshots.add_state(arrays, state)
        return arrays

    def restore(
        self, ranks: Ranks, snapshot: snapshots.Snapshot, trigger: Any, allow_pickle: bool
    ) -> Any:
        """Restore every rank or none. Returns the state of the run, or ``None`` if it has none."""
        source, settings = snapshot.source, self._settings()
        state = ranks.run_on_all(snapshot.read_state)
        loader = Loader(source, allow_pickle=allow_pickle)
        loader.scalar_types = None if state is None else state["scalar_types"]
        new = self._extensions_without_keys(source.members)
        whole = _WithStopTrigger(self._trainer, trigger, source.members)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._without(new))
            stack.enter_context(whole.attached())

            def check() -> None:
                self._check(source, state)
                rollback = stack.enter_context(loader.checked(self._trainer))
                self._refuse_other_parameters(source, rollback.values)

            ranks.run_on_all(check)
            ranks.run_on_all(lambda: loader.apply(self._trainer))

        stop_triggers.after_load(trigger)
        for name, optimizer in self._optimizers.items():
            optimizer_state.restore(optimizer, state["optimizers"].get(name, {}) if state else {})
        lines = self._start_fresh(new)
        self._unclaimed = self._absent_extensions(source.members)
        if state is not None:
            for name, model in self._models().items():
                link_state.restore(model, state["links"].get(name, {}))
            lines += self._passed_over(source.members)
            lines += settings.restore(state["hyperparams"], leave=self._shifted(new))
            edited = settings.edited(state["hyperparams"])
            restarted = {by for setting, by in self._shifters().items() if setting in edited}
            extension_state.restore(self._trainer, state["extensions"], restarted)
            self._restore_volatile(state)
            self._pending = state
            if state["begun"]:  # At iteration 0 Chainer would call these a second time.
                for entry in layout.extension_entries(self._trainer).values():
                    entry.call_before_training = False
        for line in lines if ranks.rank == 0 else ():
            logger.info("%s", line)
        return state and state["run"]

    def _models(self) -> dict[str, Any]:
        return {name: optimizer.target for name, optimizer in self._optimizers.items()}

    def _passed_over(self, members: Mapping[str, Any]) -> list[str]:
        own = saving.collect(self._trainer.updater, "updater/")
        return [
            f"{key} is not restored: this model has no such persistent value yet."
            for key in members
            if key.startswith("updater/model:") and key not in own
        ]

    def _restore_volatile(self, state: Mapping[str, Any]) -> None:
        self._trainer.observation = dict(state["observation"])
        self._data.restore(state["data"])

    def _check(self, source: Any, state: Mapping[str, Any] | None) -> None:
        if state is not None:
            self._data.check(state["data"], source.name, layout.iterators(self._trainer.updater))
            if state["optimizers"].keys() != self._optimizers.keys():
                raise SnapshotError(
                    f"{source.name} does not fit: it has the optimizers "
                    f"{sorted(state['optimizers'])}, and this trainer {sorted(self._optimizers)}."
                )
            for name, optimizer in self._optimizers.items():
                optimizer_state.check(optimizer, state["optimizers"][name], name, source.name)

    def _refuse_other_parameters(self, source: Any, own: Mapping[str, Any]) -> None:
        for prefix, optimizer in layout.optimizers(self._trainer).items():
            # An updater of the user's own may lay out its keys in another way.
            if prefix + "t" in own and optimizer.target is not None:
                for key in source.members:
                    if key.startswith(prefix) and key.endswith("/t") and key not in own:
                        raise SnapshotError(
                            f"{source.name} does not fit: it has the parameter "
                            f"{key[len(prefix) : -2]}, which this model lacks. Resume with the "
                            "model that it was saved with."
                        )

    def _extensions_without_keys(self, members: Mapping[str, Any]) -> list[str]:
        keys = [key for key in members if key.startswith("extension")]
        return [
            name
            for name, entry in layout.extension_entries(self._trainer).items()
            if any(
                hasattr(part, "serialize")
                and not any(key.startswith(f"{home}/{name.strip('/')}/") for key in keys)
                and saving.collect(part)
                for home, part in (
                    ("extensions", entry.extension),
                    ("extension_triggers", entry.trigger),
                )
            )
        ]

    def _absent_extensions(self, members: Mapping[str, Any]) -> dict[str, bool]:
        parts = [key.split("/") for key in members if key.startswith("extension")]
        attached = layout.extension_entries(self._trainer)
        stateful = {part[1] for part in parts if part[0] == "extensions"}
        return {part[1]: part[1] in stateful for part in parts if part[1] not in attached}

    def _without(self, names: list[str]) -> contextlib.AbstractContextManager[None]:
        entries = layout.extension_entries(self._trainer)
        kept = {name: entry for name, entry in entries.items() if name not in names}
        return patch_attribute(self._trainer, "_extensions", kept)

    def _start_fresh(self, names: list[str]) -> list[str]:
        entries = layout.extension_entries(self._trainer)
        for name in names:
            for trigger in (
                entries[name].trigger,
                getattr(entries[name].extension, "_trigger", None),
            ):
                stop_triggers.start_from_now(trigger, self._trainer)
        return [f"Extension {name} is not in the snapshot, and starts fresh." for name in names]

    def _shifters(self) -> dict[str, str]:
        return {
            f"{name}.{key}": extension
            for name, optimizer in self._optimizers.items()
            for key, extension in shifters(self._trainer, optimizer).items()
        }

    def _shifted(self, by: list[str] | None = None) -> set[str]:
        return {setting for setting, name in self._shifters().items() if by is None or name in by}


class _WithStopTrigger:
    """Loads what the file has of the stop trigger, which the user may have replaced."""

    def __init__(self, trainer: Any, trigger: Any, members: Mapping[str, Any]) -> None:
        self._trainer = trainer
        self._trigger = trigger
        own = stop_triggers.collect(trigger)
        self._stock, self._early = (
            any(key.startswith(prefix) and key in members for key in own)
            for prefix in (stop_triggers.STOCK_KEYS, stop_triggers.OUR_KEYS)
        )

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        trainer, serialize = self._trainer, self._trainer.serialize

        def whole(serializer: Any) -> None:
            serialize(serializer)
            if self._early:
                stop_triggers.serialize_early_stopping(
                    self._trigger, serializer[stop_triggers.OUR_KEYS]
                )

        trigger = self._trigger if self._stock else None
        with patch_attribute(trainer, "stop_trigger", trigger), patch_attribute(
            trainer, "serialize", whole
        ):
            yield
