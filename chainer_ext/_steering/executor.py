"""Runs commands at a loop's safe point: rank 0 reads, and every rank acts.

A front end makes one `Steering` on every rank and adds it to the safe point. It calls `listen`
before each safe point at which new commands may run, keeps `state` in its snapshots, and calls
`close` at the end.
"""

from __future__ import annotations

import contextlib
import copy
import os
from typing import TYPE_CHECKING, Callable, Mapping

from chainer_ext._engine import safe_point
from chainer_ext._fs import atomic
from chainer_ext._fs.files import local_path
from chainer_ext._log import logger
from chainer_ext._mpi.ranks import mark_collective
from chainer_ext._steering import job_status, rollback_runner
from chainer_ext._steering.command import ROLLBACK, Command, to_json
from chainer_ext._steering.dispatcher import Dispatcher, describe
from chainer_ext._steering.folder import Folder
from chainer_ext._steering.loop import Loop
from chainer_ext._steering.receivers import BuiltIn, Receiver

if TYPE_CHECKING:
    from chainer_ext._mpi.ranks import Ranks

# The request of a rank whose weights are not finite. It outranks 1, which is any other work.
_NOT_FINITE = 2


class Steering:
    """Runs commands at the safe point.

    Args:
        loop: What the commands act on.
        ranks: Those of the safe point.
        directory: The run's folder. Hold its lock until after `close`.
        file_name: The commands file in it.
        receivers: By name. It may still gain entries.

    Attributes:
        saved: Set it, before the first safe point, to the `state` in the restored snapshot.
        save_start: If set, the first safe point calls it if the run has no snapshot yet.
    """

    order = safe_point.COMMANDS

    def __init__(
        self,
        loop: Loop,
        ranks: Ranks,
        directory: str | os.PathLike[str],
        file_name: str,
        receivers: Mapping[str, Receiver],
    ) -> None:
        self.saved = ""
        self.save_start: Callable[[], object] | None = None
        self._loop, self._ranks, self._receivers = loop, ranks, receivers
        self._folder = Folder(local_path(directory), os.fspath(file_name))
        self._root: Dispatcher | None = None
        self._on_nan: list[Command] = []
        self._is_not_finite = False
        self._begun = self._closed = self._was_saved = self._at_once = False
        self._asked = self._listening = self._schedules = True

    def begin(self) -> None:
        """Takes over the folder's commands. The first safe point calls this if need be."""
        self._begun = True
        self._ranks.run_on_all(self._begin_on_root)

    def listen(self, *, schedules: bool = True) -> None:
        """Lets the next safe point read the file and run the commands that are due.

        Args:
            schedules: If false, commands with a schedule go on waiting.
        """
        self._asked, self._schedules = True, schedules

    def report_nan(self, on_nan: list[Command]) -> None:
        """Has the next safe point run these commands, as this rank's weights are not finite."""
        self._on_nan, self._is_not_finite = on_nan, True

    def poll(self) -> int:
        """Whether the file has changed or a command is due. It reads and writes nothing."""
        self._listening, self._asked = self._asked, False
        if self._is_not_finite:
            self._is_not_finite = False
            return _NOT_FINITE
        if self._root is None:
            return not (self._begun or self._closed)
        return self._root.has_work(self._listening)

    def handle(self, request: int) -> None:
        """Reads the file, runs the commands that are due, and writes their responses."""
        if not self._begun:
            self.begin()
        with self._root.lock if self._root else contextlib.nullcontext():
            if request == _NOT_FINITE:
                self._queue_on_nan(self._root)
            self._run_due(self._root)
            save, self.save_start = self.save_start, None
            if save and not self._ranks.on_root(lambda: self._root and self._root.can_roll_back()):
                _, failure = self._try_on_all(save)
                if failure and self._root:
                    logger.warning("The start of the run could not be saved (%s).", failure)

    def run_now(self) -> None:
        """Outside a loop: runs what is due, and returns with the responses in the file."""
        self._at_once = True
        self.listen()
        if self._ranks.allreduce_max([int(self.poll())])[0]:
            self.handle(1)

    def state(self) -> str:
        """The text to keep in a snapshot. Only rank 0's counts."""
        self._was_saved |= self._root is not None
        return self._root.state() if self._root else self.saved

    def note(self) -> dict[str, object] | None:
        """The note for the record of a snapshot, on rank 0."""
        return self._root.note() if self._root else None

    def close(self, error: BaseException | None = None) -> None:
        """Marks the run as stopped. It is local to the rank, and raises nothing for the disk.

        Args:
            error: What is ending the loop, if it is not ending normally.
        """
        root, self._closed = self._root, True
        if root is None:
            return
        self.saved, self._root = root.state(), None
        interrupted = isinstance(error, (InterruptedError, SystemExit))
        over = error is None or (interrupted and self._was_saved)
        cause = None if error is None else "interrupted" if interrupted else describe(error)
        root.close(over=over, error=cause)
        self._mark("stopped")

    def _begin_on_root(self) -> None:
        if self._ranks.rank == 0:
            with contextlib.suppress(OSError):
                atomic.make_folder(os.path.dirname(self._folder.commands))
            self._root = Dispatcher(self._loop, self._folder, self._receivers, self.saved)
            self._mark("running")

    def _mark(self, status: str) -> None:
        try:
            job_status.write(self._folder.directory, status)
        except OSError as error:
            logger.warning("Cannot mark the job as %s for ChainerUI: %s", status, error)

    def _queue_on_nan(self, root: Dispatcher | None) -> None:
        commands = max(self._ranks.allgather(self._on_nan), key=len)  # Rank 0's may be finite.
        error = self._ranks.broadcast(root.queue_on_nan(commands) if root else None)
        if error is not None:
            raise mark_collective(RuntimeError(error))
        self._listening = True

    def _run_due(self, root: Dispatcher | None) -> None:
        if root and (self._listening or root.queue.journal.rollback is not None):
            root.read_file()
        has_run = bool(root and root.queue.journal.rollback is not None)
        while batch := self._ranks.broadcast(self._next_batch(root) if root else None):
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
            self._loop.after_restore()
            return self.saved

        saved, self.saved = self.saved, ""
        if rollback_runner.roll_back(self._loop, self._ranks, self._root, command, restored_state):
            return True
        self.saved = saved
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
            receiver.check(self._loop, command.body)

    def _try_on_all(self, function: Callable[[], object]) -> tuple[object, str | None]:
        """Calls ``function`` on every rank. Returns its value here, and any rank's error text."""
        value = failure = None
        try:
            value = function()
        except (Exception, SystemExit) as error:
            failure = describe(error)
        failures = self._ranks.allgather(failure)
        if len(set(failures)) == 1:
            return value, failure
        return value, "; ".join(f"rank {n}: {text}" for n, text in enumerate(failures) if text)
