"""Runs commands at a loop's safe point: rank 0 reads, and every rank acts.

A front end makes one `Steering` on every rank and has it join the engine. It calls `listen`
before each safe point at which new commands may run.
"""

from __future__ import annotations

import contextlib
import copy
import os
from typing import Any, Callable, Container, Mapping, Sequence

from chainer_ext._engine import member
from chainer_ext._engine.engine import Engine
from chainer_ext._fs import atomic
from chainer_ext._fs.files import local_path
from chainer_ext._log import logger
from chainer_ext._mpi.ranks import mark_collective
from chainer_ext._steering import adjust, job_status, rollback_runner
from chainer_ext._steering.command import ADJUST, ROLLBACK, Command, to_json
from chainer_ext._steering.dispatcher import Dispatcher, describe
from chainer_ext._steering.folder import Folder
from chainer_ext._steering.parse import lines
from chainer_ext._steering.receivers import BuiltIn, Receiver, unknown
from chainer_ext._steering.saved_state import SavedCommands
from chainer_ext._steering.snapshot_note import NOTE_KEY

# The request of a rank whose weights are not finite. It outranks 1, which is any other work.
_NOT_FINITE = 2


class Steering(member.Member):
    """Runs commands at the safe point.

    Args:
        saved: The part of each snapshot that holds the state of commands.
        directory: The run's folder. Hold its lock until after `leave`.
        receivers: By name. It may still gain entries.
        on_nan: The commands to run when a weight stops being finite.
        file_name: The commands file in the folder.
    """

    order = member.COMMANDS
    waits_for_cut = True

    def __init__(
        self,
        engine: Engine,
        saved: SavedCommands,
        directory: str | os.PathLike[str],
        receivers: Mapping[str, Receiver],
        on_nan: Sequence[Command] = (),
        file_name: str = "commands",
    ) -> None:
        for command in on_nan:
            if command.name not in receivers:
                raise ValueError(f"In on_nan, {unknown(command, receivers)}")
        self._engine, self._loop, self._saved = engine, engine.loop, saved
        self._receivers, self._on_nan = receivers, list(on_nan)
        self._folder = Folder(local_path(directory), os.fspath(file_name))
        self._root: Dispatcher | None = None
        self._checked_at: int | None = None
        self._begun = self._closed = self._was_saved = self._at_once = False
        self._asked = self._listening = self._schedules = True

    def take_over(self) -> None:
        """Takes over the folder's commands. The first safe point calls this if need be."""
        self._begun = True
        self._engine.ranks.run_on_all(self._begin_on_root)

    def begin(self) -> None:
        self._checked_at = self._loop.progress().iteration

    def after_restore(self) -> None:
        """Called when a rollback has restored its snapshot, before the journal records that."""

    def after_rollback(self) -> None:
        self._checked_at = self._loop.progress().iteration

    def listen(self, *, schedules: bool = True) -> None:
        """Lets the next safe point read the file and run the commands that are due.

        Args:
            schedules: If false, commands with a schedule go on waiting.
        """
        self._asked, self._schedules = True, schedules

    def poll(self) -> int:
        """Whether the file has changed or a command is due. It reads and writes nothing."""
        self._listening, self._asked = self._asked, False
        if self._on_nan and self._has_just_diverged():
            return _NOT_FINITE
        if self._root is None:
            return not (self._begun or self._closed)
        return self._root.has_work(self._listening)

    def handle(self, request: int) -> None:
        """Reads the file, runs the commands that are due, and writes their responses."""
        if not self._begun:
            self.take_over()
            self._save_start()
        with self._root.lock if self._root else contextlib.nullcontext():
            if request == _NOT_FINITE:
                self._queue_on_nan(self._root)
            self._run_due(self._root)

    def _save_start(self) -> None:
        """Make sure that the run can go back to here, at its start or after a reshard."""
        engine, root = self._engine, self._root
        is_possible = engine.checkpointers and self._loop.obstacle_to_rollback() is None
        if is_possible and not engine.ranks.on_root(lambda: root and root.can_roll_back()):
            engine.save_start()

    def run_now(self) -> None:
        """Outside a loop: runs what is due, and returns with the responses in the file."""
        self._at_once = True
        self.listen()
        if self._engine.ranks.allreduce_max([int(self.poll())])[0]:
            self.handle(1)

    def notes(self) -> Mapping[str, Any]:
        return {NOTE_KEY: self._root.note()} if self._root else {}

    def leave(self, error: BaseException | None) -> None:
        """Marks the run as stopped. It raises nothing for the disk."""
        root, self._closed = self._root, True
        if root is None:
            return
        self._saved.text, self._saved.present, self._root = root.state(), None, None
        interrupted = isinstance(error, (InterruptedError, SystemExit))
        over = error is None or (interrupted and self._was_saved)
        cause = None if error is None else "interrupted" if interrupted else describe(error)
        root.close(over=over, error=cause)
        self._mark("stopped")

    def _begin_on_root(self) -> None:
        if self._engine.ranks.rank == 0:
            with contextlib.suppress(OSError):
                atomic.make_folder(os.path.dirname(self._folder.commands))
            self._root = Dispatcher(self._engine, self._folder, self._receivers, self._saved.text)
            self._saved.present = self._state
            self._mark("running")

    def _state(self) -> str:
        assert self._root is not None
        self._was_saved = True
        return self._root.state()

    def _has_just_diverged(self) -> bool:
        before, self._checked_at = self._checked_at, self._loop.progress().iteration
        return before != self._checked_at and not self._loop.state.has_finite_weights()

    def _mark(self, status: str) -> None:
        try:
            job_status.write(self._folder.directory, status)
        except OSError as error:
            logger.warning("Cannot mark the job as %s for ChainerUI: %s", status, error)

    def _queue_on_nan(self, root: Dispatcher | None) -> None:
        error = self._engine.ranks.broadcast(root.queue_on_nan(self._on_nan) if root else None)
        if error is not None:
            raise mark_collective(RuntimeError(error))
        self._listening = True

    def _run_due(self, root: Dispatcher | None) -> None:
        if root and (self._listening or root.queue.journal.rollback is not None):
            root.read_file()
        has_run = bool(root and root.queue.journal.rollback is not None)
        while batch := self._engine.ranks.broadcast(self._next_batch(root) if root else None):
            has_run = True
            for command, refusal in batch:
                is_ours = isinstance(self._receivers.get(command.name), BuiltIn)
                if refusal is None and is_ours and command.name == ROLLBACK:
                    if self._roll_back(command):
                        return  # The loop passes the safe point again, from the restored state.
                    continue
                body, failure = (None, refusal) if refusal else self._run(command)
                if root:
                    root.answer(command, body, failure)
        if root and has_run:
            root.finish_round(force_write=self._at_once)

    def _next_batch(self, root: Dispatcher) -> list[tuple[Command, str | None]]:
        due = root.take_due(self._listening, self._schedules)
        return [(command, root.refusal(command)) for command in due]

    def _roll_back(self, command: Command) -> bool:
        def restored_state() -> str:
            self.after_restore()
            return self._saved.text

        text, self._saved.text = self._saved.text, ""
        if rollback_runner.roll_back(self._engine, self._root, command, restored_state):
            return True
        self._saved.text = text
        return False

    def _run(self, command: Command) -> tuple[object, str | None]:
        """Returns rank 0's body, and the failure of any rank."""
        receiver, root = self._receivers.get(command.name), self._root
        _, failure = self._try_on_all(lambda: self._check(receiver, command))
        if failure is not None or receiver is None:
            return None, failure
        if root:
            root.starting(command)
        subject, body = self._loop.subject, copy.deepcopy(command.body)
        return self._try_on_all(lambda: to_json(receiver(subject, body)))

    def _check(self, receiver: Receiver | None, command: Command) -> None:
        if receiver is None:
            raise LookupError(f"{command.name} has no receiver here; add it on every rank")
        if isinstance(receiver, BuiltIn):
            receiver.check(self._engine, command.body)
            # Only rank 0 knows whether a new `set` overrides one that is still to be applied again.
            root = self._root if command.name == ADJUST and command.uid else None
            if root and not root.replay.overridden_by(ADJUST, command.body):
                adjust.require_change(self._loop, command.body)

    def _try_on_all(self, function: Callable[[], object]) -> tuple[object, str | None]:
        """Calls ``function`` on every rank. Returns its value here, and any rank's error text."""
        value = failure = None
        try:
            value = function()
        except (Exception, SystemExit) as error:
            failure = describe(error)
        failures = self._engine.ranks.allgather(failure)
        if len(set(failures)) == 1:
            return value, failure
        return value, "; ".join(f"rank {n}: {text}" for n, text in enumerate(failures) if text)


def read_on_nan(on_nan: Sequence[str] | str | None, receivers: Container[str]) -> list[Command]:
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
