"""A hooked loop as the ``Loop`` that commands act on."""

from __future__ import annotations

import math
from typing import Any, Mapping

from chainer_ext._chainer.conversion import hooks_of
from chainer_ext._chainer.metrics import scalars
from chainer_ext._engine.checkpointer import PERIODIC
from chainer_ext._engine.engine import Restored
from chainer_ext._engine.rewinder import Rewinder
from chainer_ext._state.nesting import walk
from chainer_ext._steering import adjust, replay
from chainer_ext._steering.command import CommandError
from chainer_ext._steering.executor import Steering
from chainer_ext._steering.loop import Origin, Progress
from chainer_ext._steering.receivers import Receiver
from chainer_ext._steering.snapshot_note import NOTE_KEY
from chainer_ext._store.lineage import Lineage
from chainer_ext.hooked._adapter import HookedAdapter
from chainer_ext.hooked._checkpoint_hook import LambdaCheckpointHook
from chainer_ext.hooked._snapshot_hook import SnapshotHook

_ATTRIBUTE = "_chainer_ext_loop"
_EXTRA = "commands"


class SteeredLoop:
    """Steers one run, inside a ``with`` block, and stands for ``Steering`` at the safe point."""

    order = Steering.order

    def __init__(
        self,
        adapter: HookedAdapter,
        directory: str,
        optimizers: Mapping[str, Any] | None,
        receivers: Mapping[str, Receiver],
    ) -> None:
        self.subject = adapter.iterator
        self._adapter = adapter
        self._loop = adapter.loop
        self._snapshot_hooks = [hook for hook in adapter.hooks if isinstance(hook, SnapshotHook)]
        saved: dict[str, Any] = {}
        for hook in self._snapshot_hooks:
            if hook._objects.chainer_objects is not None:
                saved.update(hook._objects.chainer_objects.optimizers)
        saved = unwrapped(saved)
        self._optimizers = saved if optimizers is None else optimizers
        # A SnapshotHook carries the hyperparameters of its own optimizers, and we the others'.
        self._scripted = {
            name: adjust.current(optimizer)
            for name, optimizer in self._optimizers.items()
            if not any(optimizer is other for other in saved.values())
        }
        self._scripted_limits = self._loop.limits()
        self._metrics: Mapping[str, Any] = {}
        self._steering = Steering(self, adapter.ranks, directory, "commands", receivers)

    def __enter__(self) -> SteeredLoop:
        setattr(self.subject, _ATTRIBUTE, self)
        self._adapter.engine.join(self)
        self._adapter.extras[_EXTRA] = self._capture
        self._adapter.engine.on_begin.append(self._restore)
        self._adapter.engine.notes[NOTE_KEY] = self._steering.note
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._steering.close(error)
        delattr(self.subject, _ATTRIBUTE)

    def poll(self) -> int:
        loop = self._loop
        if loop.position.split is None:
            self._steering.listen()
            if loop.position.batch == loop.per_epoch or loop.is_at_limit():
                self.metrics()  # These may be the last, which `status` goes on showing.
        return self._steering.poll()

    def handle(self, request: int) -> None:
        adapter, position = self._adapter, self._loop.position
        between_epochs = not (position.begun and position.split is None)
        before = replay.settings(self) if between_epochs else None
        self._steering.handle(request)
        # After a kill, a change is made again as soon as its step is done. That would be before
        # the epoch's last hooks, where this one came after them, so it goes into a snapshot.
        if between_epochs and not adapter.engine.rolled_back and self.subject.get_global_step():
            (changed,) = adapter.ranks.allreduce_max([before != replay.settings(self)])
            if changed:
                for checkpointer in adapter.checkpointers:
                    checkpointer.save(PERIODIC)

    def origin(self) -> Origin:
        if self._adapter.resumption is not None:
            return Origin.RESTORED
        if self.subject.get_global_step() > 0:
            return Origin.LOADED
        asked = any(hook._found_nothing for hook in self._snapshot_hooks)
        return Origin.NOTHING_FOUND if asked else Origin.FRESH

    def restored(self) -> Restored | None:
        return self._adapter.resumption.snapshot if self._adapter.resumption else None

    def lineage(self) -> Lineage | None:
        return self._adapter.engine.lineage

    def rewinder(self) -> Rewinder:
        if len(self._snapshot_hooks) != 1:
            raise CommandError(
                f"a rollback needs one SnapshotHook, and the loop has {len(self._snapshot_hooks)}"
            )
        return self._snapshot_hooks[0]._rewinder(self._adapter)

    def after_restore(self) -> None:
        self._loop.length, self._metrics = None, {}
        self._write_hyperparams(self._scripted)
        self._restore()

    def ends_epoch(self) -> bool:
        return float(self._loop.epochs_done).is_integer()

    def progress(self) -> Progress:
        epochs, step = self._loop.epochs_done, int(self.subject.get_global_step())
        return Progress(step, int(epochs), float(epochs), self._adapter.elapsed_time)

    def optimizers(self) -> Mapping[str, Any]:
        return self._optimizers

    def hooks(self, optimizer: object) -> Mapping[str, object]:
        return hooks_of(optimizer)

    def shifters(self, optimizer: Any) -> Mapping[str, str]:
        return {}

    def metrics(self) -> Mapping[str, Any]:
        leaves: dict[str, Any] = {}
        walk(self._loop.results or {}, leaves.__setitem__, pass_key=True)
        leaves.pop("global_step", None)
        self._metrics = {**self._metrics, **scalars(leaves)}
        return self._metrics

    def length(self) -> tuple[float, str] | None:
        epochs, steps = self._loop.limits()
        if steps < epochs * self._loop.per_epoch:
            return steps, "iteration"
        return None if math.isinf(epochs) else (epochs, "epoch")

    def set_length(self, length: int, unit: str) -> str | None:
        self._loop.length = length, unit
        return None

    def stop(self) -> None:
        self._adapter.engine.stopping = True

    def snapshot(self) -> None:
        adapter = self._adapter
        others = [hook for hook in adapter.hooks if isinstance(hook, LambdaCheckpointHook)]
        if not (adapter.checkpointers or others):
            raise CommandError("the loop has no SnapshotHook or LambdaCheckpointHook to save with")
        for checkpointer in adapter.checkpointers:
            checkpointer.save("command")
        for hook in others:
            hook.save(force_active=True)

    def _capture(self) -> dict[str, Any]:
        changed = {
            name: {
                key: value
                for key, value in adjust.current(self._optimizers[name]).items()
                if scalars({key: value}) or isinstance(value, str)
                if value != scripted.get(key)
            }
            for name, scripted in self._scripted.items()
        }
        return {
            "steering": self._steering.state(),
            "length": self._loop.length,
            "scripted_limits": self._scripted_limits,
            "hyperparams": changed,
        }

    def _restore(self) -> None:
        resumption = self._adapter.resumption
        state = resumption and resumption.snapshot.document["extras"].get(_EXTRA)
        if not state:
            return
        self._steering.saved = state["steering"]
        if state["scripted_limits"] == self._scripted_limits:
            self._loop.length = state["length"]
        elif state["length"]:
            count, unit = state["length"]
            self._adapter.engine.say("The script's new length replaces `until %s %s`.", unit, count)
        self._write_hyperparams(state["hyperparams"])

    def _write_hyperparams(self, values: Mapping[str, Mapping[str, Any]]) -> None:
        for name in self._scripted.keys() & values.keys():
            settings = self._optimizers[name].hyperparam
            for key, value in values[name].items():
                (settings if isinstance(settings, Mapping) else vars(settings))[key] = value  # type: ignore[index]


def loop_of(iterator: Any) -> SteeredLoop:
    if not hasattr(iterator, _ATTRIBUTE):
        raise RuntimeError("This receiver works only while a loop with a CommandsHook is running.")
    return getattr(iterator, _ATTRIBUTE)


def unwrapped(optimizers: Mapping[str, Any]) -> dict[str, Any]:
    """Return the real optimizers inside ChainerMN's wrappers, without needing Chainer."""
    return {name: getattr(o, "actual_optimizer", o) for name, o in optimizers.items()}
