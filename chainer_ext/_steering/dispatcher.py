"""Decides, on rank 0, which commands are due, and records their responses."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import weakref
from typing import Any, Mapping

from chainer_ext._engine import script_end
from chainer_ext._engine.engine import Engine
from chainer_ext._engine.rewinder import Rewinder
from chainer_ext._fs import lock
from chainer_ext._log import logger
from chainer_ext._steering import adjust, replay, takeover
from chainer_ext._steering import receivers as our_receivers
from chainer_ext._steering.command import (
    ADJUST,
    DECISIONS,
    FAILURE,
    ROLLBACK,
    SNAPSHOT,
    STOP,
    SUCCESS,
    Command,
    CommandError,
    now,
    remarks,
)
from chainer_ext._steering.decision import fingerprint
from chainer_ext._steering.folder import Folder
from chainer_ext._steering.heartbeat import BEAT_SECONDS, Heartbeat, furthest_possible
from chainer_ext._steering.journal import CommandRecord, Journal
from chainer_ext._steering.queue import CommandQueue
from chainer_ext._steering.receivers import BuiltIn, Receiver
from chainer_ext._steering.replay import Replay
from chainer_ext._steering.report import Reporter
from chainer_ext._steering.rollback import RoutePlanner
from chainer_ext._steering.saved_state import SavedState
from chainer_ext._steering.snapshot_note import SnapshotNote
from chainer_ext._steering.summary import Summarizer

_NEVER = float("inf")
_NAN_TRIES = 3
# Where `on_nan` goes back to must not depend on when snapshots were taken. Weights usually grow
# for some time before they overflow, so it is well before that.
_NAN_DISTANCE = 1000


class Dispatcher:
    """Owns a folder's commands from the first safe point until `close`.

    The heartbeat's thread also reads the file, once a second. Otherwise, during a long iteration,
    one writer could overwrite what another had written before the run had seen it.

    Attributes:
        lock: Keeps that thread away from the queue. Hold it from `read_file` to `finish_round`.
    """

    def __init__(
        self, engine: Engine, folder: Folder, receivers: Mapping[str, Receiver], saved: str
    ) -> None:
        loop = engine.loop
        self._engine, self._loop, self._receivers = engine, loop, receivers
        script_end.run_now(folder.journal)
        self.queue = queue = CommandQueue(folder, receivers)
        state = SavedState.from_text(saved)
        takeover.take_over(queue, engine, state)
        self._must_rewind = queue.journal.must_rewind
        self._killed_at = loop.progress().iteration if queue.journal.follows_crash else None
        self._reach = {unit: furthest_possible(folder, unit) for unit in ("iteration", "epoch")}
        self._nan_at: int | None = None
        self._start_replay(state)
        if (pending := self.replay.pending) and not self._must_rewind:
            logger.info(
                "%d change(s) of hyperparameters or length will be applied again, the last at "
                "iteration %d.",
                *(len(pending), pending[-1].iteration),
            )
        self._settings_before: dict[str, object] | None = None
        self._decision: object = None
        self._checked: set[str] = set()
        self._due_at = {"iteration": _NEVER, "epoch": _NEVER}
        self.lock = threading.RLock()
        self._report_at = time.monotonic() + BEAT_SECONDS
        self._read_by_thread = self._closed = False
        self._reporter, self._summarizer = Reporter(loop), Summarizer()
        self.read_file()
        after_beat = weakref.WeakMethod(self._read_in_background)
        self._heartbeat = Heartbeat(folder, self._report(), after_beat)
        # A test that never finalizes its extension must not leave a thread and files behind.
        self._release = weakref.finalize(self, _release, self._heartbeat, queue)
        self._release.atexit = False

    def _start_replay(self, saved: SavedState) -> None:
        is_loaded = takeover.is_loaded(self._engine, saved)
        self.replay = Replay(self.queue.journal, self._loop, is_loaded, saved)
        # A user's own receiver named `stop` is never run twice.
        self.replay.stop_is_pending &= isinstance(self._receivers.get(STOP), BuiltIn)

    def restart(self, saved: SavedState) -> None:
        """Goes on from a snapshot that a rollback has restored, and that the journal leads to."""
        self._start_replay(saved)
        self._reporter = Reporter(self._loop)
        self._killed_at = self._nan_at = None
        self.queue.flush()

    def reach_before_kill(self) -> Mapping[str, float] | None:
        """By unit, how far the run may have got, if it has only just resumed after a kill."""
        if self._killed_at != self._loop.progress().iteration:
            return None
        reach, length = dict(self._reach), self._loop.length()
        if length is not None:
            reach[length[1]] = min(reach[length[1]], length[0])
        return reach

    def has_work(self, listening: bool) -> bool:
        """Whether the file has changed or a command is due. This costs one ``stat`` at most."""
        queue, moment = self.queue, time.monotonic()
        self._heartbeat.note_step(moment)
        if moment > self._report_at:
            self._report_at = moment + BEAT_SECONDS
            self._heartbeat.report = self._report()
        # In this order, because the thread sets its flag before it reads a changed file.
        if listening and (queue.watcher.changed() or self._read_by_thread):
            return True
        replay_at, rollback = self.replay.next_iteration(), queue.journal.rollback
        if replay_at is None and rollback is None and not (listening and queue.journal.waiting):
            return False
        iteration, epoch, _, _ = self._loop.progress()
        if replay_at is not None and replay_at <= iteration:
            return True
        if rollback is not None:
            return self._must_rewind or rollback.is_reached(iteration, epoch)
        return listening and (
            iteration >= self._due_at["iteration"] or epoch >= self._due_at["epoch"]
        )

    def read_file(self) -> None:
        """Takes in new commands from the file and the inbox, and lists them in the file."""
        self._read_by_thread = False
        self.queue.read()
        due = self._plan()
        # If a command is due, the rewrite waits for its response. A file of bare lines is rewritten
        # at once, or the same lines written again during a slow command would go unnoticed.
        if not due or self.queue.is_draft():
            self.queue.write_file()

    def take_due(self, listening: bool, schedules: bool) -> list[Command]:
        """The next commands to run, in order. Call it until it gives none.

        A command that is carried out again has no uid. A rollback comes alone, as all that is due
        with it waits for its arrival.

        Args:
            listening: Whether new commands may run.
            schedules: Whether those with a schedule may.
        """
        journal, (iteration, epoch, _, _) = self.queue.journal, self._loop.progress()
        if self._must_rewind:
            self._must_rewind = False
            return [Command(ROLLBACK)]
        if changes := self.replay.take_changes(iteration):
            return changes
        if journal.rollback is not None:
            if not journal.rollback.is_reached(iteration, epoch):
                return []
            listening = schedules = True
            if record := journal.waiting.get(journal.rollback.uid):
                self.answer(record.command, journal.rollback.answer, None)
        due = [
            record.command
            for record in (journal.waiting.values() if listening else ())
            if record.is_due(iteration, epoch) and (schedules or record.command.schedule is None)
        ]
        rollbacks = [command for command in due if self.is_rollback(command)]
        return rollbacks[:1] or due or self.replay.take_stop(iteration)

    def is_rollback(self, command: Command) -> bool:
        """Whether it is our rollback, and not a command for a user's receiver of that name."""
        return command.name == ROLLBACK and isinstance(self._receivers.get(ROLLBACK), BuiltIn)

    def can_roll_back(self) -> bool:
        """Whether the run has any snapshot to go back to."""
        files, journal = Rewinder(self._engine).snapshots(), self.queue.journal
        return RoutePlanner(journal, self._engine.lineage, files, automatic=True).has_start

    def queue_on_nan(self, commands: list[Command]) -> str | None:
        """Queues the lines of ``on_nan``. Returns an error's text if they have had their tries."""
        journal, (iteration, epoch, _, _) = self.queue.journal, self._loop.progress()
        if journal.rollback is not None and not journal.rollback.is_reached(iteration, epoch):
            return None
        never_recovered, self._nan_at = self._nan_at == iteration - 1, iteration
        got_further = iteration > journal.nan_iteration and not never_recovered
        tries = 1 if got_further else journal.nan_tries + 1
        lines = takeover.listing(commands)
        if tries > _NAN_TRIES:
            journal.add("diverged", tries=0, furthest=0)
            return (
                f"The weights are not finite at iteration {iteration}, and {_NAN_TRIES} tries of "
                f"on_nan ({lines}) got no further. Correct the cause, or send `rollback to "
                "iteration N` and a smaller rate, and launch again."
            )
        logger.warning("The weights are not finite at iteration %d. Running: %s.", iteration, lines)
        journal.add("diverged", tries=tries, furthest=max(iteration, journal.nan_iteration))
        for command in commands:
            if self.is_rollback(command) and not command.body:
                target = max(journal.nan_iteration - _NAN_DISTANCE, 0)
                command = command._replace(body={"iteration": target})
            self.queue.receive(command._replace(extra={"sent_by": "on_nan"}))
        return None

    def refusal(self, command: Command) -> str | None:
        """Why a command fails without its receiver being called, or ``None``."""
        if command.name not in self._receivers and command.name != "?":
            return our_receivers.unknown(command, self._receivers)
        if command.uid is not None and self.queue.journal.records[command.uid].started:
            return "the run was killed while carrying this out, so it is not run again"
        return command.problem

    def starting(self, command: Command) -> None:
        """Prepares for a receiver: notes what a decision changes, and syncs the journal."""
        self._decision = command.body
        is_built_in = isinstance(self._receivers.get(command.name), BuiltIn)
        if command.name == ADJUST and is_built_in:
            resolved = adjust.resolve(self._loop, command.body)
            self._decision = {"hyperparam": resolved} if resolved else False
        if command.name in DECISIONS:
            with contextlib.suppress(Exception):
                self._settings_before = replay.settings(self._loop)
        if command.uid is not None and not is_built_in:
            self.queue.journal.add("started", uid=command.uid)
            self.queue.flush()
        elif command.name == SNAPSHOT:
            # The snapshot counts the answers so far, so they must be as durable as it is.
            self.queue.flush()

    def answer(self, command: Command, body: object, failure: str | None) -> None:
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
        if failure is None and self._settings_before is not None:
            self.replay.note(command.name, self._settings_before)
        self._settings_before = None
        if command.uid is not None:
            response = {
                "executed_at": now(),
                "epoch": progress.epoch,
                "iteration": progress.iteration,
                "elapsed_time": progress.elapsed_time,
                "status": SUCCESS if failure is None else FAILURE,
                "body": body if failure is None else {"message": failure},
            }
            details = self._decide(command) if failure is None else {}
            self.queue.answer(self.queue.journal.records[command.uid], response, **details)

    def _decide(self, command: Command) -> dict[str, object]:
        """Counts a new decision as applied. Returns what the journal needs to know of it."""
        if command.name == STOP:
            self.replay.stop_is_pending = False
        if command.name not in DECISIONS:
            return {}
        if self._decision is False:
            return {"decision": False}
        overrides = self.replay.overridden_by(command.name, self._decision)
        for decision in self.replay.pending:
            if decision.uid in overrides:
                logger.info("`%s` overrides the older `%s`.", command, decision)
        self.replay.applied += 1
        return {"decision": self._decision, "overrides": overrides}

    def finish_round(self, *, force_write: bool) -> None:
        """Writes the responses to the file, once every due command has been answered."""
        journal = self.queue.journal
        # Until now, a launch after a kill would have trained up to the target again.
        if journal.rollback is not None and journal.rollback.is_reached(*self._loop.progress()[:2]):
            journal.add("arrived")
        # Only a file that has been read as it now stands may be replaced.
        self.queue.read()
        self._plan()
        self.queue.write_file(now=force_write)
        self._heartbeat.report = self._report()

    def state(self) -> str:
        """The text to keep in a snapshot that is taken now."""
        with self.lock:
            return self.replay.state().to_text()

    def note(self) -> dict[str, object]:
        """The note for the record of a snapshot that is taken now."""
        journal = self.queue.journal
        applied = journal.decisions[: self.replay.applied]
        ends_epoch = self._loop.ends_epoch()
        return SnapshotNote(len(applied), fingerprint(applied), ends_epoch)._asdict()

    def close(self, *, over: bool, error: str | None) -> None:
        """Takes in the last commands, for a resume to run, and marks the run as stopped."""
        with self.lock:
            self._closed = True
        try:
            # A later round takes in what was written during the rewrite of an earlier one.
            for _ in range(3):
                self.queue.watcher.refresh()
                self.queue.read()
                self.queue.write_file(now=True)
            self.queue.read()
            journal = self.queue.journal
            is_stopped = journal.stop is not None
            journal.add("end", time=now(), over=over, stop_holds=is_stopped or error is not None)
            if is_stopped and error is None:
                lift = functools.partial(_lift_stop, self.queue.folder, journal.size)
                script_end.on_normal_end(self.queue.folder.journal, lift)
            self.queue.flush()
            with contextlib.suppress(Exception):
                ending = {"error": error, "outcome": self._engine.outcome}
                self._heartbeat.report = {**self._report(), **ending}
                self._summarize()
        finally:
            self._heartbeat.end()
            self._release()

    def _report(self) -> dict[str, Any]:
        problem = self.queue.disk_problem or self._engine.uploads.problem()
        return {**self._reporter(), "problem": problem}

    def _read_in_background(self) -> None:
        """Reads and rewrites the file, once a second on the heartbeat's thread. Runs no command."""
        if not self.lock.acquire(blocking=False):
            return
        try:
            queue = self.queue
            if not self._closed and os.path.isdir(queue.folder.directory):
                queue.watcher.refresh()
                self._read_by_thread |= queue.watcher.changed()
                size = queue.journal.size
                queue.read()
                self._read_by_thread |= queue.journal.size != size
                queue.write_file()
                self._summarize()
        finally:
            self.lock.release()

    def _summarize(self) -> None:
        watcher, file = self.queue.watcher, self.queue.watcher.current
        if file is not None and watcher.fully_read and not file.unfinished:
            self._heartbeat.commands = self._summarizer(self.queue.journal, file.seen)

    def _plan(self) -> bool:
        """Notes when the next waiting command is due, and says whether one is now."""
        iteration, epoch = self._loop.progress()[:2]
        self._due_at = {"iteration": _NEVER, "epoch": _NEVER}
        if self.queue.journal.rollback is not None:
            return False
        for record in list(self.queue.journal.waiting.values()):
            if not record.is_due(iteration, epoch) and record.uid not in self._checked:
                self._checked.add(record.uid)
                self._check_early(record)
            if record.command.response is None:
                schedule = None if record.deferred else record.command.schedule
                unit, count = schedule or ("iteration", 0)
                self._due_at[unit] = min(self._due_at[unit], count)
        return iteration >= self._due_at["iteration"] or epoch >= self._due_at["epoch"]

    def _check_early(self, record: CommandRecord) -> None:
        """Fails a faulty scheduled command now, while the user still has time to correct it."""
        command, receiver = record.command, self._receivers.get(record.command.name)
        failure = self.refusal(command)
        if failure is None and isinstance(receiver, BuiltIn):
            try:
                receiver.check(self._engine, command.body)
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


def _lift_stop(folder: Folder, size: int) -> None:
    """Lets the next launch train on, unless another has used the journal since it had this size."""
    with contextlib.suppress(OSError, lock.FolderInUseError):
        if os.path.getsize(folder.journal) == size:
            with lock.hold(folder.directory):
                journal = Journal(folder.journal)
                journal.add("end", time=now(), over=True, stop_holds=False)
                journal.flush()


def _release(heartbeat: Heartbeat, queue: CommandQueue) -> None:
    heartbeat.abandon()
    queue.watcher.close()
