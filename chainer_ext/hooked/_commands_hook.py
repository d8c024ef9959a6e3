"""The commands file and the command line, for a hooked loop."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, ClassVar, Mapping, Sequence

from chainer_ext._chainer.metrics import scalars
from chainer_ext._fs import scratch
from chainer_ext._fs.files import local_path
from chainer_ext._steering import adjust, replay
from chainer_ext._steering import receivers as our_receivers
from chainer_ext._steering.executor import Steering, read_on_nan
from chainer_ext._steering.receivers import Receiver
from chainer_ext._steering.saved_state import SavedCommands
from chainer_ext._store.record import PERIODIC
from chainer_ext.hooked._driver import Driver, SafePointHook
from chainer_ext.hooked._state import HookedState

if TYPE_CHECKING:
    from chainer_ext.hooked._iterator import PyHookedModelIterator


class CommandsHook(SafePointHook):
    """Lets an editor, a shell, ``chainer-ext`` or ChainerUI steer a loop through a file.

    Append it to ``iterator.hooks``, on every rank. Commands run between training steps, whatever
    ``hook_freq`` is. In test mode it does nothing.

    Args:
        iterator: The loop.
        directory: The folder of the ``commands`` file.
        optimizers: What ``set`` changes: an optimizer, or a dict of them by name. Each is
            Chainer's or PyTorch's, or has a dict named ``hyperparam``. The default is those among
            the objects of the loop's ``SnapshotHook``.
        on_nan: As for :class:`CommandsExtension`. The weights are the ``SnapshotHook``'s.

    Attributes:
        default_receivers: ``take_snapshot``, ``adjust_hyperparams``, ``stop``, ``set_length`` and
            ``rollback``.
    """

    default_receivers: ClassVar[dict[str, Receiver]] = our_receivers.built_in(
        lambda iterator: iterator._chainer_ext_setup.engine
    )

    def __init__(
        self,
        iterator: PyHookedModelIterator,
        directory: str | os.PathLike[str],
        optimizers: Any = None,
        *,
        on_nan: Sequence[str] | str | None = None,
    ) -> None:
        super().__init__(iterator)
        self._directory = scratch.redirect(local_path(directory))
        self._receivers = dict(self.default_receivers)
        if optimizers is not None and not isinstance(optimizers, Mapping):
            optimizers = {"main": optimizers}
        for name, optimizer in (optimizers or {}).items():
            if not (hasattr(optimizer, "hyperparam") or hasattr(optimizer, "param_groups")):
                raise TypeError(
                    f"The optimizer {name!r} is of type {type(optimizer).__name__}. Pass one of "
                    "Chainer's or PyTorch's, or an object with a dict named hyperparam."
                )
        self._optimizers = optimizers and {
            name: getattr(it, "actual_optimizer", it) for name, it in optimizers.items()
        }
        self._on_nan = read_on_nan(on_nan, self._receivers)

    def add_receiver(self, command_name: str, function: Receiver) -> None:
        """Add or replace the receiver ``function(iterator, body)`` of a command.

        Raises:
            ValueError: The name is ``None``, or the function cannot be called.
        """
        our_receivers.register(self._receivers, command_name, function)

    def _attach(self) -> None:
        driver = self._driver
        if sum(isinstance(hook, CommandsHook) for hook in driver.hooks) > 1:
            raise ValueError("A loop takes one CommandsHook, and this one has several.")
        driver.steered = self._optimizers
        driver.engine.hold(self, self._directory)
        driver.engine.join(_HookedSteering(driver, self))


class _HookedSteering(Steering):
    """Runs commands between training steps, and saves what they change outside the objects."""

    def __init__(self, driver: Driver, hook: CommandsHook) -> None:
        super().__init__(
            driver.engine, SavedCommands(), hook._directory, hook._receivers, hook._on_nan
        )
        self._driver, self._epochs = driver, driver.epochs
        self._scripted_limits = driver.epochs.limits()
        self._scripted: dict[str, dict[str, Any]] = {}

    def begin(self) -> None:
        super().begin()
        driver = self._driver
        if self._on_nan and driver.main_state is None:
            raise ValueError("on_nan checks the weights of a SnapshotHook, and the loop has none.")
        # A SnapshotHook carries the hyperparameters of its own optimizers, and we the others'.
        saved = [it for state in driver.states() for it in state.optimizers().values()]
        self._scripted = {
            name: adjust.current(optimizer)
            for name, optimizer in driver.optimizers().items()
            if not any(optimizer is other for other in saved)
        }
        for state in driver.states():
            assert isinstance(state, HookedState)
            state.commands = self._capture
        self.after_restore()

    def poll(self) -> int:
        epochs = self._epochs
        if epochs.position.split is None:
            self.listen()
            if epochs.position.batch == epochs.per_epoch or epochs.is_at_limit():
                self._driver.metrics()  # These may be the last, which `status` goes on showing.
        return super().poll()

    def handle(self, request: int) -> None:
        engine, position, lineage = self._engine, self._epochs.position, self._engine.lineage
        between_epochs = not (position.begun and position.split is None)
        before = replay.settings(self._driver) if between_epochs else None
        super().handle(request)
        # After a kill, a change is made again as soon as its step is done. That would be before
        # the epoch's last hooks, where this one came after them, so it goes into a snapshot.
        if between_epochs and engine.lineage is lineage and self._driver.progress().iteration:
            (changed,) = engine.ranks.allreduce_max([before != replay.settings(self._driver)])
            for checkpointer in engine.checkpointers if changed else []:
                checkpointer.save(PERIODIC)

    def after_restore(self) -> None:
        restored = self._engine.restored
        state = restored and restored.document["extras"].get("commands")
        self._epochs.length = None
        self._write_hyperparams(self._scripted)
        if not state:
            return
        self._saved.text = state["steering"]
        if state["scripted_limits"] == self._scripted_limits:
            self._epochs.length = state["length"]
        elif state["length"]:
            count, unit = state["length"]
            self._engine.say("The script's new length replaces `until %s %s`.", unit, count)
        self._write_hyperparams(state["hyperparams"])

    def _capture(self) -> dict[str, Any]:
        optimizers = self._driver.optimizers()
        changed = {
            name: {
                key: value
                for key, value in adjust.current(optimizers[name]).items()
                if scalars({key: value}) or isinstance(value, str)
                if value != scripted.get(key)
            }
            for name, scripted in self._scripted.items()
        }
        return {
            "steering": self._saved.capture(),
            "length": self._epochs.length,
            "scripted_limits": self._scripted_limits,
            "hyperparams": changed,
        }

    def _write_hyperparams(self, values: Mapping[str, Mapping[str, Any]]) -> None:
        for name in self._scripted.keys() & values.keys():
            for key, value in values[name].items():
                adjust.write(self._driver.optimizers()[name], key, value)
