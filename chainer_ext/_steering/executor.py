"""Runs commands at a loop's safe point: rank 0 reads, and every rank acts.

A front end makes one `Steering` on every rank, joins it to the safe point, calls `listen` before
each crossing at which the file is to be read, keeps `state` in its snapshots, and calls `close`.
"""

from __future__ import annotations

import contextlib
import copy
import os
from typing import TYPE_CHECKING, Any, Mapping

from chainer_ext._log import logger
from chainer_ext._run import safe_point
from chainer_ext._steering import job_status, replay
from chainer_ext._steering.command import DECISIONS, Command, to_json
from chainer_ext._steering.dispatcher import Dispatcher, describe
from chainer_ext._steering.folder import Folder
from chainer_ext._steering.loop import Loop
from chainer_ext._steering.receivers import BuiltIn, Receiver

if TYPE_CHECKING:
    from chainer_ext._run.ranks import Ranks


class Steering:
    """The participant for commands.

    Args:
        loop: What the commands act on.
        ranks: Those of the safe point.
        directory: The run's folder. Hold its lock until after `close`.
        file_name: The commands file in it.
        receivers: By name. It may still gain entries.

    Attributes:
        saved: Set it, before the first crossing, to the `state` in the restored snapshot.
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
        self._loop, self._ranks, self._receivers = loop, ranks, receivers
        self._folder = Folder(os.path.abspath(directory), os.fspath(file_name))
        self._root: Dispatcher | None = None
        self._begun = self._closed = self._was_saved = self._at_once = False
        self._asked = self._listening = self._schedules = True

    def begin(self) -> None:
        """Takes over the folder's commands. The first crossing does it if nobody has."""
        self._begun = True
        self._ranks.run_on_all(self._begin_on_root)

    def listen(self, *, schedules: bool = True) -> None:
        """Has the next crossing read the file and run what is due, or only the unscheduled."""
        self._asked, self._schedules = True, schedules

    def poll(self) -> int:
        """Whether a command is due."""
        self._listening, self._asked = self._asked, False
        if self._root is None:
            return not (self._begun or self._closed)
        return self._root.anything_due(self._listening)

    def handle(self, request: int) -> None:
        """Runs the commands that are due."""
        if not self._begun:
            self.begin()
        with self._root.lock if self._root else contextlib.nullcontext():
            self._run_due(self._root)

    def run_now(self) -> None:
        """Outside a loop: runs what is due, and returns with the responses in the file."""
        self._at_once = True
        self.listen()
        if self._ranks.allreduce_max([int(self.poll())])[0]:
            self.handle(1)

    def state(self) -> str:
        """The text to keep in a snapshot. Only rank 0's counts."""
        self._was_saved |= self._root is not None
        return self._root.replay.state() if self._root else self.saved

    def close(self, error: BaseException | None = None) -> None:
        """Marks the run as stopped. It is local to the rank, and raises nothing for the disk.

        Args:
            error: What is ending the loop, if it is not ending normally.
        """
        root, self._closed = self._root, True
        if root is None:
            return
        self.saved, self._root = root.replay.state(), None
        interrupted = isinstance(error, (InterruptedError, SystemExit))
        over = error is None or (interrupted and self._was_saved)
        cause = None if error is None else "interrupted" if interrupted else describe(error)
        root.close(over=over, error=cause)
        self._mark("stopped")

    def _begin_on_root(self) -> None:
        if self._ranks.rank == 0:
            with contextlib.suppress(OSError):
                os.makedirs(os.path.dirname(self._folder.commands), exist_ok=True)
            self._root = Dispatcher(self._loop, self._folder, self._receivers, self.saved)
            self._mark("running")

    def _mark(self, status: str) -> None:
        try:
            job_status.write(self._folder.directory, status)
        except OSError as error:
            logger.warning("Cannot mark the job as %s for ChainerUI: %s", status, error)

    def _run_due(self, root: Dispatcher | None) -> None:
        due = root.take_due(self._listening) if root else []
        due = [command for command in due if self._schedules or command.schedule is None]
        refusals = [root.refusal(command) for command in due] if root else []
        for command, refusal in self._ranks.broadcast(list(zip(due, refusals))):
            body, failure = (None, refusal) if refusal else self._run(command)
            if root:
                root.answer(command, body, failure)
        if root:
            root.finish_round(show_now=self._at_once)

    def _run(self, command: Command) -> tuple[Any, str | None]:
        """Returns rank 0's body, and the failure of any rank."""
        receiver, root = self._receivers.get(command.name), self._root
        _, failure = self._everywhere(lambda: self._check(receiver, command))
        if failure is not None or receiver is None:
            return None, failure
        before = None
        if root:
            root.starting(command)
            with contextlib.suppress(Exception):
                before = replay.settings(self._loop) if command.name in DECISIONS else None
        subject, body = self._loop.subject, copy.deepcopy(command.body)
        body, failure = self._everywhere(lambda: to_json(receiver(subject, body)))
        if root and before is not None and failure is None:
            root.replay.note(command.name, before)
        return body, failure

    def _check(self, receiver: Receiver | None, command: Command) -> None:
        if receiver is None:
            raise LookupError(f"{command.name} has no receiver here; add it on every rank")
        if isinstance(receiver, BuiltIn):
            receiver.check(self._loop, command.body)

    def _everywhere(self, function: Any) -> tuple[Any, str | None]:
        value = failure = None
        try:
            value = function()
        except (Exception, SystemExit) as error:
            failure = describe(error)
        failures = self._ranks.allgather(failure)
        if len(set(failures)) == 1:
            return value, failure
        return value, "; ".join(f"rank {n}: {text}" for n, text in enumerate(failures) if text)
