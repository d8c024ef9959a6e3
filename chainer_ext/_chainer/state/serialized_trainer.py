"""What ``Trainer.serialize`` stores, loaded into a trainer whose script may have changed since."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Iterator, Mapping

import chainer
from chainer.training import Trainer

from chainer_ext._chainer import layout, saving, stop_triggers
from chainer_ext._chainer.log_text import LongLogs
from chainer_ext._chainer.patches import patch_attribute
from chainer_ext._chainer.state.serialized import Serialized
from chainer_ext._chainer.stop_condition import StopCondition
from chainer_ext._chainer.undo import providing
from chainer_ext._mpi.shards import ArraySource
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state.stateful import Loading
from chainer_ext._store import tree


class SerializedTrainer(Serialized):
    """The trainer's own keys. The script may have other extensions or another stop trigger.

    Attributes:
        new_extensions: The names of the extensions that the restored snapshot knows nothing of.
    """

    def __init__(self, trainer: Trainer, stop: StopCondition) -> None:
        super().__init__({"": trainer})
        self.new_extensions: list[str] = []
        self._trainer = trainer
        self._stop = stop
        # By name, the snapshot's extensions that the trainer lacked: had each any state?
        self._absent: dict[str, bool] = {}
        self._patches = contextlib.ExitStack()
        self._loaded_trigger: Any = None
        self._stop_values: dict[str, Any] = {}
        self._long_logs = LongLogs(trainer)
        self._as_scripted: dict[str, list[tuple[Any, dict[str, Any]]]] = {}

    def note_script(self) -> None:
        """Copy each extension's first state, for a rollback to before it was attached."""
        for name, entry in layout.extension_entries(self._trainer).items():
            parts = (it for it in (entry.extension, entry.trigger) if hasattr(it, "serialize"))
            if name not in self._as_scripted and not layout.is_ours(entry.extension):
                with contextlib.suppress(Exception):  # It may be unable to save itself yet.
                    self._as_scripted[name] = [
                        (it, copy.deepcopy(saving.collect(it))) for it in parts
                    ]

    def capture(self, arrays: tree.Arrays) -> dict[str, str]:
        with self._long_logs.taken_out() as texts:
            types = super().capture(arrays)
        arrays.update(texts)
        return types

    def check(self, saved: Mapping[str, str] | None, loading: Loading) -> None:
        members = loading.source.members
        self.new_extensions = self._extensions_without_keys(members)
        self._patches = loading.undo.enter_context(contextlib.ExitStack())
        self._patches.enter_context(self._without(self.new_extensions))
        self._patches.enter_context(self._with_saved_stop_trigger(members))
        super().check(saved, loading)
        self._refuse_other_parameters(loading.source, self._loaders[0].present)

    def restore(self, saved: Mapping[str, str] | None, loading: Loading) -> None:
        (loader,) = self._loaders
        self._loaded_trigger = self._stop.trigger
        self._stop_values = {
            key: loader.fetch(key, None)
            for key, member in loading.source.members.items()
            if key.startswith((stop_triggers.STOCK_KEYS, stop_triggers.OUR_KEYS))
            and (loading.allow_pickle or not member.dtype.hasobject)
        }
        super().restore(saved, loading)
        self._patches.close()
        stop_triggers.after_load(self._stop.trigger)
        entries = layout.extension_entries(self._trainer)
        for name in self.new_extensions:
            entry = entries[name]
            for part, values in self._as_scripted.get(name, []) if loading.live else []:
                part.serialize(providing(values))
            for trigger in (entry.trigger, getattr(entry.extension, "_trigger", None)):
                stop_triggers.start_from_now(trigger, self._trainer)
            loading.messages.append(f"Extension {name} is not in the snapshot, and starts fresh.")
        self._absent = self._absent_extensions(loading.source.members)

    def load_late_stop_trigger(self) -> bool:
        """Before the run, load a stop trigger that was set after the resume. Says if one was."""
        trigger, values = self._stop.trigger, self._stop_values
        if self._loaded_trigger is None or trigger is self._loaded_trigger:
            return False
        own, provider = stop_triggers.collect(trigger).keys() & values.keys(), providing(values)
        if any(key.startswith(stop_triggers.STOCK_KEYS) for key in own):
            trigger.serialize(provider[stop_triggers.STOCK_KEYS])
        if any(key.startswith(stop_triggers.OUR_KEYS) for key in own):
            stop_triggers.serialize_early_stopping(trigger, provider[stop_triggers.OUR_KEYS])
        stop_triggers.after_load(trigger)
        self._loaded_trigger = trigger
        return True

    def check_late_extensions(self) -> list[str]:
        """Before the run, refuse extensions that were attached after the resume and lost state.

        Returns:
            The names of the extensions whose saved state has no owner, as they are not attached.
        """
        entries = layout.extension_entries(self._trainer)
        for name, entry in entries.items():
            if name not in self._absent:
                continue
            if self._absent[name] or type(entry.trigger) is not chainer.training.IntervalTrigger:
                raise RuntimeError(
                    f"Extension {name} was attached after the resume, so its saved state was "
                    "not restored. Call trainer.extend() first, and resume after it."
                )
            stop_triggers.start_from_now(entry.trigger, self._trainer)
        return [name for name, has_state in self._absent.items() if has_state]

    def _collect(self) -> dict[str, Any]:
        values = super()._collect()
        values = {k: v for k, v in values.items() if not k.startswith(stop_triggers.STOCK_KEYS)}
        return {**values, **self._stop.trigger_state()}

    def _refuse_other_parameters(self, source: ArraySource, own: Mapping[str, Any]) -> None:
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

    @contextlib.contextmanager
    def _with_saved_stop_trigger(self, members: Mapping[str, Any]) -> Iterator[None]:
        """Make ``serialize`` load as much of the stop trigger as the file has, and no more."""
        trainer, trigger, serialize = self._trainer, self._stop.trigger, self._trainer.serialize
        saved_keys = [key for key in stop_triggers.collect(trigger) if key in members]

        def with_early_stopping(serializer: chainer.AbstractSerializer) -> None:
            serialize(serializer)
            if any(key.startswith(stop_triggers.OUR_KEYS) for key in saved_keys):
                stop_triggers.serialize_early_stopping(trigger, serializer[stop_triggers.OUR_KEYS])

        has_stock_keys = any(key.startswith(stop_triggers.STOCK_KEYS) for key in saved_keys)
        visible = trigger if has_stock_keys else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(patch_attribute(trainer, "stop_trigger", visible))
            stack.enter_context(patch_attribute(trainer, "serialize", with_early_stopping))
            yield
