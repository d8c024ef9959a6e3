"""At a launch: matches the folder's journal with the state that the loop starts from."""

from __future__ import annotations

from typing import Iterable

from chainer_ext._engine.engine import Engine
from chainer_ext._engine.rewinder import Rewinder
from chainer_ext._log import logger
from chainer_ext._steering.command import (
    DECISIONS,
    FAILURE,
    SUCCESS,
    Command,
    now,
    shorten,
)
from chainer_ext._steering.decision import Decision
from chainer_ext._steering.journal import Journal
from chainer_ext._steering.parse import entries
from chainer_ext._steering.queue import CommandQueue
from chainer_ext._steering.saved_state import SavedState
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import Record


def take_over(queue: CommandQueue, engine: Engine, saved: SavedState) -> None:
    """Leaves ``queue`` with the journal of the run that the loop continues, or with a new one."""
    journal = queue.journal
    if engine.restored is not None or is_loaded(engine, saved):
        if saved.run is None or saved.run in journal.runs:
            queue.resume()
        elif not queue.bring_back(saved.run):
            _adopt(queue, engine, saved)
        if not queue.journal.must_rewind:
            _align_decisions(queue, engine, saved)
    elif engine.request is not None and _died_before_saving(journal):
        queue.resume()
        if journal.records:
            logger.info(
                "The last launch left no snapshot, so this one starts over with its commands. "
                "For a run without them, delete %s and %s.",
                *(queue.folder.commands, queue.folder.journal),
            )
    else:
        queue.start_fresh()
    lineage = None if queue.journal.must_rewind else engine.lineage
    progress = engine.loop.progress()._asdict()
    queue.journal.add("start", time=now(), **progress, lineage=lineage)


def is_loaded(engine: Engine, saved: SavedState) -> bool:
    """Whether the state came by other means than ours, without its hyperparameters and length."""
    if engine.restored is not None:
        return engine.restored.record.reason == "stock"
    start = engine.began_at if engine.is_running else engine.loop.progress().iteration
    return saved.run is not None or start > 0


def _died_before_saving(journal: Journal) -> bool:
    """Whether there is no snapshot for that reason, and not because the user deleted them."""
    had_ended = journal.end is not None and journal.end["over"]
    had_snapshot = any(start["iteration"] for start in journal.starts)
    return bool(journal.starts) and not (had_ended or had_snapshot)


def _adopt(queue: CommandQueue, engine: Engine, saved: SavedState) -> None:
    """Starts a journal from what the snapshot holds, as its own is lost or in another folder."""
    if queue.journal.starts:
        queue.start_fresh()
    else:
        queue.resume()
    journal, iteration = queue.journal, engine.loop.progress().iteration
    decisions = [*(saved.applied or ()), *saved.pending]
    waiting = [entries.read_entry(dict(entry)) for entry in saved.waiting]
    # A commands file that outlived its journal knows better than the snapshot what still waits.
    if not any(command.uid in journal.records for command in waiting):
        typed_again = {_request(record.command) for record in journal.waiting.values()}
        waiting = [command for command in waiting if _request(command) not in typed_again]
        for command in waiting:
            queue.receive(command)
        if waiting:
            logger.info("The snapshot's waiting commands are kept: %s.", listing(waiting))
    known = {decision.uid for decision in decisions}
    lost = [
        record.command
        for record in journal.records.values()
        if _decided_after(record.command, iteration) and record.uid not in known
    ]
    if lost:
        logger.warning(
            "%s is lost, so these commands, which ran after the snapshot, are not applied again: "
            "%s.",
            *(journal.path, listing(lost)),
        )
    if saved.applied is None:
        logger.info("The snapshot comes without its journal, so any waiting commands are lost.")
    journal.add("rollback", iteration=iteration, decisions=decisions, parent=saved.run)


def _align_decisions(queue: CommandQueue, engine: Engine, saved: SavedState) -> None:
    """Makes the decisions that the snapshot includes the first of those in force."""
    journal, iteration, restored = queue.journal, engine.loop.progress().iteration, engine.restored
    applied = saved.applied_decisions(journal, iteration)

    def follows(decisions: list[Decision]) -> bool:
        later = decisions[len(applied) :]
        skips_one = bool(later) and later[0].iteration < iteration and saved.applied is not None
        return decisions[: len(applied)] == applied and not skips_one

    former = None  # The decisions of a branch that the run had left, and now returns to.
    if restored and journal.lineage and not journal.lineage.includes(restored.record):
        former = journal.left_branches.get(Lineage.of(restored.record).branch)
    if _is_going_back(engine, journal):
        decisions = applied
    elif former is not None and follows(former):
        decisions = former
    elif follows(journal.decisions):
        return
    else:
        decisions = [*applied, *saved.pending]
    for decision in applied:
        if decision.uid in journal.waiting:  # The journal has lost its answer.
            point = {"iteration": decision.iteration, "epoch": decision.epoch}
            response = {"executed_at": now(), **point, "status": SUCCESS, "body": None}
            queue.answer(journal.records[decision.uid], response)
    dropped = [decision for decision in journal.decisions if decision not in decisions]
    journal.add("rollback", iteration=iteration, decisions=decisions)
    if dropped:
        logger.warning("Going on from iteration %d drops: %s.", iteration, listing(dropped))


def _is_going_back(engine: Engine, journal: Journal) -> bool:
    """Whether the script chose a snapshot that is older than the newest undamaged one."""
    lineage, restored = engine.lineage, engine.restored
    if restored is not None and restored.record.notes.get("went_back"):
        return not (journal.lineage and journal.lineage.includes(restored.record))
    if lineage is None or (restored and Lineage.of(restored.record).branch == lineage.branch):
        return False

    def is_left_behind(record: Record) -> bool:
        if restored is None:  # The script loaded it by other means, so only iterations can tell.
            return record.iteration > engine.loop.progress().iteration
        return not lineage.includes(record)

    return Rewinder(engine).newest_matches(is_left_behind)


def listing(items: Iterable[object]) -> str:
    """Commands or decisions on one line of a message."""
    return shorten("; ".join(map(str, items)), 2000)


def _request(command: Command) -> str:
    return command._replace(extra={}).fingerprint()


def _decided_after(command: Command, iteration: int) -> bool:
    response = command.response or {"status": FAILURE}
    at = response.get("iteration")
    succeeded = command.name in DECISIONS and response.get("status") == SUCCESS
    return succeeded and isinstance(at, int) and at >= iteration
