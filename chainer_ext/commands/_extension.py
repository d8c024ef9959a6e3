"""The Trainer extension that obeys a commands file."""

from __future__ import annotations

import contextlib
import os
from typing import Any, ClassVar, Mapping, Sequence

from chainer import serializer as serializer_module
from chainer import training

from chainer_ext._chainer.adapter import TrainerAdapter
from chainer_ext._mpi.ranks import CommArgument
from chainer_ext._steering import receivers as our_receivers
from chainer_ext._steering.executor import Steering, read_on_nan
from chainer_ext._steering.receivers import Receiver
from chainer_ext._steering.saved_state import SavedCommands


class CommandsExtension(training.Extension):
    """Lets an editor, a shell, ``chainer-ext`` or ChainerUI steer a run through a file.

    Each command in the file runs once, after the iteration's last extension, and its response is
    written back. Under MPI, extend the trainer on every rank: rank 0 reads, and all ranks run the
    command at the same iteration.

    Args:
        trigger: When to run what is due. Commands that were queued without a
            schedule run before the first update, whatever the trigger.
        receivers: More receivers by name, or replacements for the default ones. A receiver is
            ``function(trainer, body)``, and what it returns is the response's body.
        file_name: The commands file in ``trainer.out``.
        comm: The mpi4py or ChainerMN communicator. By default it is found as the Manager's is.
        on_nan: Lines to run when a weight stops being finite, such as
            ``["rollback", "set lr*=0.5"]`` or ``["stop"]``. All weights are then checked after
            every update. After three tries that get no further, ``trainer.run()`` raises
            ``RuntimeError``.

    Attributes:
        default_receivers: ``take_snapshot``, ``adjust_hyperparams``, ``stop``, ``set_length`` and
            ``rollback``.
    """

    priority = training.PRIORITY_READER
    # The same as (1, "iteration"), without the microseconds that an IntervalTrigger takes.
    trigger = staticmethod(bool)
    default_receivers: ClassVar[dict[str, Receiver]] = our_receivers.built_in(
        lambda trainer: TrainerAdapter.of(trainer).engine
    )

    def __init__(
        self,
        trigger: Any = (1, "iteration"),
        receivers: Mapping[str, Receiver] | None = None,
        file_name: str = "commands",
        *,
        comm: CommArgument = None,
        on_nan: Sequence[str] | str | None = None,
    ) -> None:
        if isinstance(trigger, (str, os.PathLike)):
            raise TypeError(
                f"The first argument is a trigger, such as (1, 'iteration'), not {trigger!r}. The "
                "commands file is always in trainer.out. To give it another name, pass file_name=."
            )
        self._trigger = training.trigger.get_trigger(trigger)
        self._always = isinstance(trigger, tuple) and trigger == (1, "iteration")
        self._receivers = dict(self.default_receivers)
        for name, function in (receivers or {}).items():
            self.add_receiver(name, function)
        self._on_nan = read_on_nan(on_nan, self._receivers)
        self._file_name = file_name
        self._comm = comm
        self._saved = SavedCommands()
        self._session: tuple[TrainerAdapter, Steering] | None = None
        self._in_loop = False

    def add_receiver(self, command_name: str, function: Receiver) -> None:
        """Adds or replaces the receiver ``function(trainer, body)`` of a command.

        Raises:
            ValueError: The name is ``None``, or the function cannot be called.
        """
        our_receivers.register(self._receivers, command_name, function)

    def initialize(self, trainer: training.Trainer) -> None:
        """Marks the job as running, and takes over the folder's commands."""
        if self._session is not None:
            self._session[1].leave(None)
        adapter = TrainerAdapter.of(trainer, self._comm)
        steering = Steering(
            adapter.engine, self._saved, trainer.out, self._receivers, self._on_nan, self._file_name
        )
        self._session, self._in_loop = (adapter, steering), adapter.in_loop
        adapter.attach(self, trainer.out)
        adapter.engine.join(steering)
        if self._in_loop:
            # It begins at the first safe point, as a later initializer may yet load a snapshot.
            # An unbroken run would leave a due schedule until the trigger, so a resumed one does.
            steering.listen(schedules=self._always)
        else:
            steering.take_over()

    def __call__(self, trainer: training.Trainer) -> None:
        """Has the due commands run: at the end of this iteration, or at once outside a run."""
        if self._session is None:
            self.initialize(trainer)
            assert self._session is not None
        if self._in_loop:
            if self._always or self._trigger(trainer):
                self._session[1].listen()
        elif self._trigger(trainer):
            self._session[1].run_now()

    def finalize(self) -> None:
        """Marks the job as stopped."""
        if self._session is not None:
            adapter, steering = self._session
            try:
                steering.leave(adapter.ending_error() if self._in_loop else None)
            finally:
                adapter.detach(self)

    def serialize(self, serializer: Any) -> None:
        """Saves or loads which changes of hyperparameters and length the state holds."""
        loading = isinstance(serializer, serializer_module.Deserializer)
        state = self._saved.capture()
        # A snapshot from before this extension was added has none of these keys.
        with contextlib.suppress(*((KeyError,) if loading else ())):
            state = str(serializer("commands", state))
            if loading:
                self._saved.restore(state)
            if not self._always and hasattr(self._trigger, "serialize"):
                self._trigger.serialize(serializer["trigger"])
