"""All that one rank needs to go on bit for bit: what Chainer saves, and what it leaves out."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterator, Mapping

import chainer
import numpy

from chainer_ext._chainer import layout, optimizer_state, saving, stop_triggers
from chainer_ext._chainer.data_state import DataState
from chainer_ext._chainer.hyperparams import Hyperparams, shifters
from chainer_ext._chainer.loading import Loader, scalar_types
from chainer_ext._chainer.mends import shadowed
from chainer_ext._control import snapshots
from chainer_ext._control.ranks import Ranks
from chainer_ext._log import logger
from chainer_ext._storage import tree
from chainer_ext._storage.arrays import is_array
from chainer_ext._storage.errors import SnapshotError


class TrainerState:
    """Captures and restores a trainer. ``before_run`` and ``begin`` complete a restore."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._optimizers = trainer.updater.get_all_optimizers()
        self._hyperparams: Hyperparams | None = None
        self._pending: Mapping[str, Any] | None = None
        self._begun = False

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
            "hyperparams": self._settings().capture(),
            "data": self._data.capture(),
            "observation": {k: _plain(v) for k, v in self._trainer.observation.items()},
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
        state = ranks.together(snapshot.read_state)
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

            ranks.together(check)
            ranks.together(lambda: loader.apply(self._trainer))

        stop_triggers.after_load(trigger)
        for name, optimizer in self._optimizers.items():
            optimizer_state.restore(optimizer, state["optimizers"].get(name, {}) if state else {})
        lines = self._start_fresh(new)
        if state is not None:
            lines += settings.restore(state["hyperparams"], leave=self._shifted(new))
            self._restore_volatile(state)
            self._pending = state
            if state["begun"]:  # At iteration 0 Chainer would call these a second time.
                for entry in layout.extension_entries(self._trainer).values():
                    entry.call_before_training = False
        for line in lines if ranks.rank == 0 else ():
            logger.info("%s", line)
        return state and state["run"]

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

    def _without(self, names: list[str]) -> contextlib.AbstractContextManager[None]:
        entries = layout.extension_entries(self._trainer)
        kept = {name: entry for name, entry in entries.items() if name not in names}
        return shadowed(self._trainer, "_extensions", kept)

    def _start_fresh(self, names: list[str]) -> list[str]:
        entries = layout.extension_entries(self._trainer)
        for name in names:
            stop_triggers.start_from_now(entries[name].trigger, self._trainer.updater)
        return [f"Extension {name} is not in the snapshot, and starts fresh." for name in names]

    def _shifted(self, by: list[str] | None = None) -> set[str]:
        return {
            f"{name}.{key}"
            for name, optimizer in self._optimizers.items()
            for key, extension in shifters(self._trainer, optimizer).items()
            if by is None or extension in by
        }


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
        with shadowed(trainer, "stop_trigger", trigger), shadowed(trainer, "serialize", whole):
            yield


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):  # A value and its weight.
        return tuple(map(_plain, value))
    if isinstance(value, (chainer.Variable, *chainer.get_array_types())):
        value = saving.as_array(value)
    # As a scalar, a number from the GPU can be added to one on either device.
    if is_array(value) and value.shape == () and not value.dtype.hasobject:
        return numpy.asarray(chainer.backend.CpuDevice().send(value))[()]
    return value
