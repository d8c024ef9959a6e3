"""Rank 0's decisions: which commands are due, which fail at once, and what each is answered."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from typing import Any, Mapping

from chainer_ext._log import logger
from chainer_ext._steering import receivers as our_receivers
from chainer_ext._steering.command import (
    FAILURE,
    SNAPSHOT,
    SUCCESS,
    Command,
    CommandError,
    now,
    remarks,
)
from chainer_ext._steering.folder import Folder
from chainer_ext._steering.heartbeat import BEAT_SECONDS, Heartbeat
from chainer_ext._steering.journal import Record
from chainer_ext._steering.loop import Loop, Origin
from chainer_ext._steering.queue import CommandQueue
from chainer_ext._steering.receivers import BuiltIn, Receiver
from chainer_ext._steering.replay import Replay
from chainer_ext._steering.report import Reporter

_NEVER = float("inf")


class Dispatcher:
    """Takes over a folder's commands at the first safe point, and keeps them until `close`.

    The heartbeat's thread also reads the file. During a long iteration, one writer could otherwise
    overwrite what another had written before the run had seen it.

    Attributes:
        lock: Keeps that thread off the desk. Hold it from `take_due` to `finish_round`.
    """

    def __init__(
        self, loop: Loop, folder: Folder, receivers: Mapping[str, Receiver], saved: str
    ) -> None:
        self._loop, self._receivers = loop, receivers
        self.desk = desk = CommandQueue(folder, receivers)
        origin, journal = loop.origin(), desk.journal
        # No snapshot was found because the earlier run's were deleted, or it was killed too soon.
        had_ended = journal.end is not None and journal.end["over"]
        had_snapshot = any(start["iteration"] for start in journal.starts)
        relaunch = origin is Origin.NOTHING_FOUND and journal.starts
        resumed = origin in (Origin.RESTORED, Origin.LOADED)
        if resumed or (relaunch and not (had_ended or had_snapshot)):
            desk.carry_on()
            if not resumed and journal.records:
                logger.info(
                    "The last launch left no snapshot, so this one starts over with its commands. "
                    "For a run without them, delete %s and %s.",
                    *(folder.commands, folder.journal),
                )
        else:
            desk.start_afresh()
        self.replay = Replay(desk.journal, loop, origin, saved)
        if self.replay.pending:
            logger.info(
                "%d change(s) of hyperparameters or length will be applied again, the last at "
                "iteration %d.",
                *(len(self.replay.pending), self.replay.pending[-1][0]),
            )
        desk.journal.add("start", time=now(), **loop.progress()._asdict())
        self._checked: set[str] = set()
        self._due_at = {"iteration": _NEVER, "epoch": _NEVER}
        self.lock = threading.RLock()
        self._report_at = time.monotonic() + BEAT_SECONDS
        self._tended = self._closed = False
        self._reporter = Reporter(loop)
        self._read()
        self._heartbeat = Heartbeat(folder, self._report(), weakref.WeakMethod(self._tend))
        # A test that never finalizes its extension must not leave a thread and files behind.
        self._let_go = weakref.finalize(self, _let_go, self._heartbeat, desk)
        self._let_go.atexit = False

    def anything_due(self, listening: bool) -> bool:
        """Looks for new commands, and says whether `take_due` has any."""
        desk = self.desk
        if time.monotonic() > self._report_at:
            self._report_at = time.monotonic() + BEAT_SECONDS
            self._heartbeat.report = self._report()
        # In this order: `_tend` raises its flag before it can make the file look unchanged.
        if listening and (desk.watch.changed() or self._tended):
            with self.lock:
                self._tended = False
                self._read()
        pending = self.replay.pending
        if not pending and not (listening and desk.journal.waiting):
            return False
        iteration, epoch, _, _ = self._loop.progress()
        if pending and pending[0][0] <= iteration:
            return True
        return listening and (
            iteration >= self._due_at["iteration"] or epoch >= self._due_at["epoch"]
        )

    def take_due(self, listening: bool) -> list[Command]:
        """What to run now, in order. A decision that is applied again has no uid."""
        iteration, epoch = self._loop.progress()[:2]
        again = [Command(c.name, c.body) for c in self.replay.take_due(iteration)]
        waiting = self.desk.journal.waiting.values() if listening else ()
        return again + [r.command for r in waiting if r.command.is_due(iteration, epoch)]

    def refusal(self, command: Command) -> str | None:
        """Why a command is not even to be tried."""
        if command.name not in self._receivers and command.name != "?":
            return our_receivers.unknown(command, self._receivers)
        if command.uid is not None and self.desk.journal.records[command.uid].started:
            return "the run was killed while carrying this out, so it is not run again"
        return command.problem

    def starting(self, command: Command) -> None:
        """Called before a receiver runs."""
        if command.uid is not None and not isinstance(self._receivers.get(command.name), BuiltIn):
            self.desk.journal.add("started", uid=command.uid)
            self.desk.flush()
        elif command.name == SNAPSHOT:
            # The snapshot counts the answers so far, so they must be as durable as it is.
            self.desk.flush()

    def answer(self, command: Command, body: Any, failure: str | None) -> None:
        """Records and logs how a command went."""
        progress = self._loop.progress()
        what = f"{command}{'' if command.uid else ', applied again'}"
        if failure is None:
            ours = isinstance(self._receivers.get(command.name), BuiltIn)
            remark = remarks(body) if ours else ""
            what += f" ({remark})" if remark else ""
            logger.info("Command at iteration %d: %s", progress.iteration, what)
        else:
            logger.warning("Command failed at iteration %d: %s: %s", progress[0], what, failure)
        if command.uid is not None:
            response = {
                "executed_at": now(),
                "epoch": progress.epoch,
                "iteration": progress.iteration,
                "elapsed_time": progress.elapsed_time,
                "status": SUCCESS if failure is None else FAILURE,
                "body": body if failure is None else {"message": failure},
            }
            self.desk.answer(self.desk.journal.records[command.uid], response)

    def finish_round(self, *, show_now: bool) -> None:
        """Called when all that was due has been answered."""
        # Only a file that has been read as it now stands may be replaced.
        self.desk.read()
        self._plan()
        self.desk.show(now=show_now)
        self._heartbeat.report = self._report()

    def close(self, *, over: bool, error: str | None) -> None:
        """Takes in the last commands, for a resume to run, and marks the run as stopped."""
        with self.lock:
            self._closed = True
        try:
            # The second round takes in what crossed the first one's rewrite.
            for _ in range(3):
                self.desk.watch.tend()
                self.desk.read()
                self.desk.show(now=True)
            self.desk.read()
            self.desk.journal.add("end", time=now(), over=over)
            self.desk.flush()
            with contextlib.suppress(Exception):
                self._heartbeat.report = {**self._report(), "error": error}
        finally:
            self._heartbeat.end()
            self._let_go()

    def _report(self) -> dict[str, Any]:
        return {**self._reporter(), "problem": self.desk.disk_problem}

    def _tend(self) -> None:
        """The work of once a second, on the heartbeat's thread. It runs no command."""
        if not self.lock.acquire(blocking=False):
            return
        try:
            if not self._closed and os.path.isdir(self.desk.folder.directory):
                self._tended = True
                self.desk.watch.tend()
                self.desk.read()
                self.desk.show()
        finally:
            self.lock.release()

    def _read(self) -> None:
        self.desk.read()
        due = self._plan()
        # A slow command must not leave time for the same text to be written again unseen.
        if not due or self.desk.is_draft():
            self.desk.show()

    def _plan(self) -> bool:
        """Notes when the next waiting command is due, and says whether one is now."""
        iteration, epoch = self._loop.progress()[:2]
        self._due_at = {"iteration": _NEVER, "epoch": _NEVER}
        for record in list(self.desk.journal.waiting.values()):
            if not record.command.is_due(iteration, epoch) and record.uid not in self._checked:
                self._checked.add(record.uid)
                self._check_early(record)
            if record.command.response is None:
                unit, count = record.command.schedule or ("iteration", 0)
                self._due_at[unit] = min(self._due_at[unit], count)
        return iteration >= self._due_at["iteration"] or epoch >= self._due_at["epoch"]

    def _check_early(self, record: Record) -> None:
        """A slip in a command for next week is answered now, while it can be put right."""
        command, receiver = record.command, self._receivers.get(record.command.name)
        failure = self.refusal(command)
        if failure is None and isinstance(receiver, BuiltIn):
            try:
                receiver.check(self._loop, command.body)
            except Exception as error:
                failure = describe(error)
        if failure is not None:
            self.answer(command, None, failure)


def describe(error: BaseException) -> str:
    """An exception as the message of a response."""
    with contextlib.suppress(Exception):
        text = str(error).encode(errors="replace").decode()[:2000]
        return text if isinstance(error, CommandError) else f"{type(error).__name__}: {text}"
    return type(error).__name__


def _let_go(heartbeat: Heartbeat, desk: CommandQueue) -> None:
    heartbeat.abandon()
    desk.watch.close()
