"""Carries out a ``rollback`` on every rank, in the order that lets a kill lose nothing.

1. Rank 0 plans the route.
2. The present state is saved, and linked into ``earlier_runs`` with the later snapshots.
3. The snapshot is restored. Up to here, a failure or a kill leaves the run as it was.
4. The journal records the rollback. From here on, the launch after a kill completes it.
5. The abandoned snapshots leave the folders, and the logs are rewritten.

The loop then trains up to the target, where the dispatcher answers the command.
"""

from __future__ import annotations

from typing import Callable

from chainer_ext._engine.engine import Engine
from chainer_ext._engine.rewinder import Rewinder
from chainer_ext._log import logger
from chainer_ext._steering import rollback
from chainer_ext._steering.command import BUILT_IN, SUCCESS, Command, CommandError
from chainer_ext._steering.dispatcher import Dispatcher, describe
from chainer_ext._steering.journal import Rollback
from chainer_ext._steering.rollback import Route, RoutePlanner
from chainer_ext._steering.saved_state import SavedState
from chainer_ext._steering.snapshot_note import matching_note
from chainer_ext._steering.takeover import listing
from chainer_ext._store.catalog import SnapshotFile
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import Record

_OF_UNKNOWN_HISTORY = (
    "the snapshot is from an earlier release, which did not record its history. If a run in this "
    "folder had started afresh or gone back, check that the snapshot is this run's"
)


def roll_back(
    engine: Engine, root: Dispatcher | None, command: Command, restored_state: Callable[[], str]
) -> bool:
    """Returns whether the loop has gone back. If it has not, the command has its FAILURE.

    Args:
        root: The dispatcher on rank 0, and ``None`` on the others.
        command: With no uid, it completes the journal's rollback after a kill.
        restored_state: Returns the state of commands in the snapshot just restored.
    """
    loop, ranks = engine.loop, engine.ranks
    leader = None if root is None else _Leader(engine, root, command)
    is_new, set_aside = command.uid is not None, None
    try:
        if (obstacle := loop.obstacle_to_rollback()) is not None:
            raise CommandError(obstacle)
        rewinder = Rewinder(engine)
        candidates = ranks.on_root(lambda: leader.plan(rewinder.snapshots()) if leader else [])
        if is_new and candidates[0].record is not None:
            set_aside = rewinder.set_aside(candidates[0].record, loop.progress().iteration)
        rewinder.restore(candidates)
    except Exception as error:
        if not is_new:  # The loop may be in the abandoned state, and must not train on from it.
            raise
        if root:
            root.answer(command, None, describe(error))
        return False
    saved = SavedState.from_text(restored_state())
    lineage = ranks.broadcast(leader.commit(saved, set_aside) if leader else None)
    assert lineage is not None
    is_settled = rewinder.settle(lineage, lambda record: bool(leader and leader.abandons(record)))
    if root and is_settled:
        root.queue.journal.add("settled")
        root.queue.flush()
    return True


class _Leader:
    """Rank 0's part in one rollback."""

    def __init__(self, engine: Engine, dispatcher: Dispatcher, command: Command) -> None:
        self._engine, self._dispatcher, self._command = engine, dispatcher, command
        self._journal = dispatcher.queue.journal
        self._left_at = engine.loop.progress()
        self._left = engine.lineage

    def plan(self, files: list[SnapshotFile]) -> list[SnapshotFile]:
        """Chooses the route, and returns its snapshots.

        Raises:
            CommandError: There is none.
        """
        journal, command, now = self._journal, self._command, self._left_at
        if command.uid is not None:
            planner = RoutePlanner(journal, self._left, files, command.is_automatic)
            reach = self._dispatcher.reach_before_kill()
            self._route = planner.plan(rollback.target_of(command.body), now, reach)
            return self._route.snapshots
        planner = RoutePlanner(journal, journal.lineage, files, automatic=False)
        self._route = planner.route(self._under_way().target, journal.decisions)
        if not self._route.snapshots:
            raise CommandError(
                f"The rollback to {self._route.target} cannot be completed, as the snapshots "
                f"before it are gone. Put one back, or delete {journal.path} to train on from "
                f"iteration {now.iteration}."
            )
        return self._route.snapshots

    def commit(self, saved: SavedState, set_aside: str | None) -> Lineage | None:
        """Records the rollback, now that a snapshot is restored. Returns the new history."""
        if self._command.uid is not None:
            self._record(self._route, saved, set_aside)
        self._dispatcher.restart(saved)
        return self._journal.lineage

    def abandons(self, record: Record) -> bool:
        """Whether a snapshot was on the run's way to the state that it has left, and is no more."""
        left, lineage = self._under_way().left, self._journal.lineage
        if left is None or lineage is None or not record.order or not left.includes(record):
            return False
        return not (lineage.includes(record) and matching_note(record, self._journal.decisions))

    def _under_way(self) -> Rollback:
        assert self._journal.rollback is not None
        return self._journal.rollback

    def _record(self, route: Route, saved: SavedState, set_aside: str | None) -> None:
        journal, restored, target = self._journal, self._engine.restored, route.target
        assert restored is not None
        dropped = [decision for decision in journal.decisions if decision not in route.kept]
        if journal.stop is not None:
            dropped.append(journal.stop)
        records = [journal.records.get(decision.uid) for decision in dropped]
        users = [str(d) for d, r in zip(dropped, records) if not (r and r.command.is_automatic)]
        if users and self._command.is_automatic:
            logger.warning("The rollback of on_nan drops your commands: %s.", ", ".join(users))
        answer: dict[str, object] = {
            target.key: target.value,
            "snapshot": restored.path,
            "dropped": [str(decision) for decision in dropped],
            "set_aside": set_aside,
        }
        skipped = [
            record.command
            for record in journal.records.values()
            if record.number > saved.answers and record.command.name not in BUILT_IN
            if (response := record.command.response) and response["status"] == SUCCESS
            if response[target.key] < target.value
        ]
        notes = []
        if skipped:
            notes.append(f"these ran before the target and do not run again: {listing(skipped)}")
        if "branch" not in restored.record.notes:
            notes.append(_OF_UNKNOWN_HISTORY)
            logger.warning("%s: %s.", restored.path, _OF_UNKNOWN_HISTORY)
        if notes:
            answer["note"] = "; ".join(notes)
        deferred = [
            uid
            for uid, record in journal.waiting.items()
            if uid != self._command.uid and record.is_due(*self._left_at[:2])
        ]
        journal.add(
            "rollback",
            iteration=restored.record.iteration,
            decisions=route.kept,
            lineage=Lineage.of(restored.record).branched_at(restored.record.iteration),
            uid=self._command.uid,
            target=target,
            answer=answer,
            deferred=deferred,
            left=self._left,
        )
        kept = f" The abandoned state is kept in {set_aside}." if set_aside else ""
        logger.info("Rolling back from iteration %d to %s.%s", self._left_at[0], target, kept)
