"""The Trainer extension that obeys a commands file."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, ClassVar, Container, Mapping, Sequence

from chainer import serializer as serializer_module
from chainer import training

from chainer_ext._chainer.adapter import TrainerAdapter
from chainer_ext._engine.engine import INTERRUPTED
from chainer_ext._mpi.ranks import CommArgument
from chainer_ext._steering import receivers as our_receivers
from chainer_ext._steering.command import ROLLBACK, Command
from chainer_ext._steering.executor import Steering
from chainer_ext._steering.parse import lines
from chainer_ext._steering.receivers import Receiver
from chainer_ext._steering.snapshot_note import NOTE_KEY
from chainer_ext.commands._trainer_loop import TrainerLoop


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
    trigger = staticmethod(lambda trainer: True)
    default_receivers: ClassVar[dict[str, Receiver]] = our_receivers.built_in(TrainerLoop)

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
        self._on_nan = _read_on_nan(on_nan, self._receivers)
        self._file_name = file_name
        self._comm = comm
        self._saved = ""
        self._session: tuple[TrainerLoop, Steering] | None = None
        self._in_loop = False

    def add_receiver(self, command_name: str, function: Receiver) -> None:
        """Adds or replaces the receiver ``function(trainer, body)`` of a command.

        Raises:
            ValueError: The name is ``None``, or the function cannot be called.
        """
        our_receivers.register(self._receivers, command_name, function)

    def initialize(self, trainer: training.Trainer) -> None:
        """Marks the job as running, and takes over the folder's commands."""
        self._close_steering(None)
        for command in self._on_nan:
            if command.name not in self._receivers:
                raise ValueError(f"In on_nan, {our_receivers.unknown(command, self._receivers)}")
        adapter = TrainerAdapter.of(trainer, self._comm)
        loop = TrainerLoop(trainer)
        steering = Steering(loop, adapter.ranks, trainer.out, self._file_name, self._receivers)
        self._session, self._in_loop = (loop, steering), adapter.in_loop
        self._hand_over()
        if self._in_loop:
            # It begins at the first safe point, as a later initializer may yet load a snapshot.
            adapter.attach(self, trainer.out)
            if any(command.name == ROLLBACK for command in self._on_nan):
                steering.save_start = loop.save_start
            adapter.engine.join(steering)
            adapter.engine.notes[NOTE_KEY] = steering.note
            # An unbroken run would leave a due schedule until the trigger, so a resumed one does.
            steering.listen(schedules=self._always)
        else:
            adapter.attach(self, trainer.out)
            steering.begin()

    def __call__(self, trainer: training.Trainer) -> None:
        """Has the due commands run: at the end of this iteration, or at once outside a run."""
        if self._session is None:
            self.initialize(trainer)
            assert self._session is not None
        if self._in_loop:
            if self._on_nan and not self._session[0].has_finite_weights():
                self._session[1].report_nan(self._on_nan)
            if self._always or self._trigger(trainer):
                self._session[1].listen()
        elif self._trigger(trainer):
            self._session[1].run_now()

    def finalize(self) -> None:
        """Marks the job as stopped."""
        if self._session is not None:
            adapter = self._session[0].adapter
            error = sys.exc_info()[1]
            if adapter.engine.outcome == INTERRUPTED:
                error = InterruptedError()
            elif adapter.engine.outcome is not None or not self._in_loop:
                error = None  # A run inside an `except` block sees that block's exception here.
            try:
                self._close_steering(error)
            finally:
                adapter.detach(self)

    def serialize(self, serializer: Any) -> None:
        """Saves or loads which changes of hyperparameters and length the state holds."""
        loading = isinstance(serializer, serializer_module.Deserializer)
        state = self._session[1].state() if self._session else self._saved
        # A snapshot from before this extension was added has none of these keys.
        with contextlib.suppress(*((KeyError,) if loading else ())):
            state = str(serializer("commands", state))
            if loading:
                self._saved = state
                self._hand_over()
            if not self._always and hasattr(self._trigger, "serialize"):
                self._trigger.serialize(serializer["trigger"])

    def _hand_over(self) -> None:
        if self._session is not None and self._saved:
            loop, steering = self._session
            loop.was_loaded, steering.saved, self._saved = True, self._saved, ""

    def _close_steering(self, error: BaseException | None) -> None:
        if self._session is not None:
            self._session[1].close(error)


def _read_on_nan(on_nan: Sequence[str] | str | None, receivers: Container[str]) -> list[Command]:
    """Refuses a faulty line now, and not in the night when it is needed."""
    texts = on_nan.splitlines() if isinstance(on_nan, str) else on_nan or []
    if not isinstance(texts, (list, tuple)) or not all(isinstance(text, str) for text in texts):
        raise TypeError(
            f"on_nan must be a list of lines, such as ['rollback']; not {on_nan!r:.80}."
        )
    commands = [lines.read_line(text, receivers) for text in texts]
    for text, command in zip(texts, commands):
        problem = command.problem or (command.schedule and "it runs at once, so leave out 'at'")
        if problem:
            raise ValueError(f"The line {text!r:.80} of on_nan cannot be used: {problem}.")
    return commands
