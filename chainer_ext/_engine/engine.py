"""The engine behind every loop. It knows no framework.

An adapter connects a loop to it, and calls these in order, on every rank:

1. `Engine.resume`, if the script asks for it.
2. `Engine.begin`, at the first safe point.
3. `Engine.sync` at every safe point: before the first step, and after each.
4. `Engine.end`, when the loop is finished, stopped or interrupted. Not after a crash.
5. `Engine.close`, always.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from typing import Any, Callable, Mapping, NamedTuple, Protocol

from chainer_ext._engine import history, launcher_events, progress
from chainer_ext._engine.safe_point import Participant, require_same
from chainer_ext._log import logger
from chainer_ext._mpi import snapshots
from chainer_ext._mpi.ranks import Ranks
from chainer_ext._mpi.shards import ArraySource
from chainer_ext._npz import background
from chainer_ext._state import stateful
from chainer_ext._state.stateful import Loading, Notes, Stateful
from chainer_ext._store import finite
from chainer_ext._store.catalog import SnapshotFile
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import Record
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore

FINISHED, STOPPED, INTERRUPTED = "finished", "stopped", "interrupted"


class LoopState(Protocol):
    """What an adapter gives the engine to save and restore.

    Attributes:
        kind: The ``kind`` in the records of its snapshots.
        unit: What messages call a step: ``iteration`` or ``step``.
    """

    kind: str
    unit: str

    def parts(self) -> Mapping[str, Stateful]:
        """Return all that a snapshot holds, by path, in the order to restore it."""

    def record(self, reason: str) -> Record:
        """Return the metadata for a snapshot that is taken now."""

    def weight_keys(self) -> Callable[[str], bool]:
        """Return a test for the keys of the weights. The writer thread will call it."""


class Resharder(Protocol):
    """Fits a snapshot to another number of ranks. Its methods are called on every rank."""

    def prepare(self, snapshot: snapshots.OpenSnapshot, document: dict[str, Any]) -> ArraySource:
        """Return the arrays to restore from, and change ``document`` to match."""

    def finish(self, document: dict[str, Any], loading: Loading) -> None:
        """Do what can only be done once the parts are restored."""


class PlannedSave(NamedTuple):
    """One snapshot to take. ``reason`` and ``notes`` go into its record."""

    store: SnapshotStore
    options: SaveOptions
    reason: str
    notes: Mapping[str, Any] = {}


class Restored(NamedTuple):
    """The snapshot that a run was resumed from.

    Attributes:
        document: What its parts had captured.
        damaged: The paths of the newer, damaged snapshots that were skipped.
    """

    path: str
    record: Record
    document: dict[str, Any]
    damaged: list[str]


class Engine:
    """One run, on one rank. All ranks make the same calls.

    Args:
        find_ranks: Called once, when the ranks are first needed, as it may have to start MPI.

    Attributes:
        on_begin: Callbacks for the next `begin`.
        last_saves: Callbacks that `end` calls first, with the reason for the last snapshot.
        on_end: Callbacks that `end` calls next, with the outcome.
        on_saved: Callbacks that get each snapshot's path once it is durable. They are called on
            rank 0, perhaps on the writer thread.
        rollback_saves: Callbacks that save the restored state during a rollback.
        on_rollback: Callbacks for the end of a rollback.
        rolled_back: Whether a rollback cut the last `sync` short. The adapter then passes the safe
            point again, as it would after a resume.
        notes: By name, functions that return a note for the record of every snapshot.
        allows_pickle: Whether the script's resume did.
        is_finished: Says whether the loop has reached its length, if it can tell during `sync`.
        stopping: Set it on every rank to end the loop normally at the safe point.
        interruption: What all ranks have agreed to be interrupted by: a signal's name, or
            ``time limit``.
        outcome: ``FINISHED``, ``STOPPED`` or ``INTERRUPTED``. ``None`` until then, or on a crash.
        resume_asked: Whether `resume` was called, even if there was nothing to restore.
        restored: What it restored.
        folders: Where the run saves. Add to it before `begin` is over.
        lineage: The history that new snapshots belong to.
        longest_save: The seconds that the slowest save took, on rank 0.
        longest_upload: Likewise for the copies to a mirror.
    """

    def __init__(self, find_ranks: Callable[[], Ranks]) -> None:
        self.on_begin: list[Callable[[], object]] = []
        self.last_saves: list[Callable[[str], object]] = []
        self.on_end: list[Callable[[str], object]] = []
        self.on_saved: list[Callable[[str], object]] = []
        self.rollback_saves: list[Callable[[], object]] = []
        self.on_rollback: list[Callable[[], object]] = []
        self.rolled_back = self.allows_pickle = False
        self.notes: dict[str, Callable[[], object]] = {}
        self.is_finished: Callable[[], bool] = lambda: False
        self.stopping = False
        self.interruption: str | None = None
        self.outcome: str | None = None
        self.resume_asked = False
        self.restored: Restored | None = None
        self.folders: list[history.RunFolder] = []
        self.lineage: Lineage | None = None
        self.longest_save = self.longest_upload = 0.0
        self._find_ranks = find_ranks
        self._order_at_launch = -1
        self._participants: list[Participant] = []
        self._reporting = contextlib.ExitStack()
        self._participants_compared = self._has_begun = False
        self._locks: dict[int, contextlib.ExitStack] = {}

    @functools.cached_property
    def ranks(self) -> Ranks:
        """The processes of the run. All of them must ask together the first time."""
        return self._find_ranks()

    @property
    def has_ranks(self) -> bool:
        """Whether `ranks` is settled, so that it is too late for another communicator."""
        return "ranks" in vars(self)

    def join(self, participant: Participant) -> None:
        """Add a participant to the safe point, once."""
        if participant not in self._participants:
            self._participants = sorted([*self._participants, participant], key=lambda p: p.order)
            self._participants_compared = False

    def leave(self, participant: Participant) -> None:
        """Take a participant out again."""
        self._participants = [p for p in self._participants if p is not participant]

    def hold(self, owner: object, directory: str | os.PathLike[str]) -> None:
        """Keep other jobs out of a folder, until each owner that holds it has released it."""
        locks = self._locks.setdefault(id(owner), contextlib.ExitStack())
        locks.enter_context(snapshots.holding(self.ranks, directory))

    def release(self, owner: object) -> None:
        """End the holds of one owner. This is local to the rank."""
        self._locks.pop(id(owner), contextlib.ExitStack()).close()

    def resume(
        self,
        state: LoopState,
        find: snapshots.Find,
        allow_pickle: bool,
        resharder: Resharder | None = None,
        *,
        live: bool = False,
    ) -> Restored | None:
        """Restore the snapshot that ``find`` leads to. Returns ``None`` if there is none.

        Args:
            live: Whether the loop has been running, as in a rollback.
        """
        ranks, self.resume_asked, self.allows_pickle = self.ranks, True, allow_pickle
        require_same(ranks, ["a resume"])
        with snapshots.opened(
            ranks, state.kind, find, allow_pickle=allow_pickle, any_size=resharder is not None
        ) as snapshot:
            if snapshot is None:
                return None
            document = ranks.run_on_all(lambda: stateful.read_document(snapshot.source))
            if not document or snapshot.record.world_size == ranks.size:
                resharder = None
            source = resharder.prepare(snapshot, document) if resharder else snapshot.source
            loading = Loading(source, allow_pickle, live)
            if not live:
                self._order_at_launch = snapshot.record.order
            loading.predates_launch = live and snapshot.record.order <= self._order_at_launch
            stateful.restore(ranks, ranks.run_on_all(state.parts), document, loading)
            if resharder is not None:
                resharder.finish(document, loading)
        self.restored = Restored(snapshot.path, snapshot.record, document, snapshot.damaged)
        self.say("Resumed from %s, at %s %d.", snapshot.path, state.unit, snapshot.record.iteration)
        self.report(loading)
        self.lineage = Lineage.of(snapshot.record)
        if not snapshot.record.is_finite and ranks.rank == 0:
            finite.warn(snapshot.path, os.path.dirname(snapshot.path) or ".", snapshot.record)
        return self.restored

    def begin(self, iteration: int) -> None:
        """Start the run, with the loop's state as it will be in the first step."""
        self.interruption = self.outcome = None
        while self.on_begin:
            self.on_begin.pop(0)()
        if self.ranks.rank == 0:
            self._reporting.enter_context(launcher_events.loop_running())
        self._reporting.enter_context(progress.reporting(self.ranks))
        restored, folders = self.restored, self.folders
        file = SnapshotFile(restored.path, restored.record) if restored else None
        damaged = restored.damaged if restored else []
        if not self._has_begun:
            self._has_begun = True
            self.lineage = self.ranks.on_root(
                lambda: history.lineage_to_continue(folders, iteration, file, damaged)
            )
        elif lineage := self.lineage:  # A second `trainer.run()` may save to other folders.
            in_use = restored.path if restored else None
            self.ranks.on_root(lambda: history.set_aside(folders, lineage, in_use))

    def sync(self, alert: bool = False) -> bool:
        """Pass the safe point: agree on all ranks' requests in one reduction, and handle them.

        Args:
            alert: A further flag of the adapter's to agree on.

        Returns:
            Whether any rank had a request or an alert.
        """
        progress.step()
        participants, ranks, self.rolled_back = self._participants, self.ranks, False
        if not self._participants_compared:
            require_same(ranks, [type(p).__name__ for p in participants])
            self._participants_compared = True
        requests = []
        for participant in participants:  # Before Python 3.12, a comprehension costs a call.
            requests.append(participant.poll())
        requests.append(alert)
        agreed = requests if ranks.size == 1 else ranks.allreduce_max(requests)
        if not any(agreed):
            return False
        for participant, request in zip(participants, agreed):
            if request and not self.rolled_back:
                participant.handle(request)
        return True

    def is_ending(self) -> bool:
        """Say, during `sync`, whether `end` will follow at this safe point."""
        return self.stopping or self.interruption is not None or self.is_finished()

    @progress.saving()
    def save(self, state: LoopState, plan: PlannedSave) -> None:
        """Take one snapshot of all ranks. Call it only at a safe point, or outside the loop."""
        started = time.monotonic()
        path = os.path.abspath(plan.store.path(plan.options.name))

        def on_saved() -> None:
            launcher_events.emit(f"saved {record.iteration} {path}")
            self.longest_save = max(self.longest_save, time.monotonic() - started)
            if plan.options.on_saved is not None:
                plan.options.on_saved()
            for listener in self.on_saved:
                listener(path)

        record = state.record(plan.reason)
        lineage = self.lineage.notes() if self.lineage else {}
        notes = {name: note for name, read in self.notes.items() if (note := read()) is not None}
        snapshots.save(
            self.ranks,
            plan.store,
            lambda: stateful.capture(state.parts()),
            record._replace(notes={**record.notes, **lineage, **notes, **plan.notes}),
            plan.options._replace(on_saved=on_saved, is_weight=state.weight_keys()),
        )

    @progress.saving()
    def end(self, outcome: str) -> None:
        """Take the last snapshots, and tell the front ends how the run ended."""
        reason = self.interruption if outcome == INTERRUPTED else outcome
        for save in self.last_saves:
            save(reason or outcome)
        for callback in self.on_end:
            callback(outcome)
        self.outcome = outcome

    def close(self) -> None:
        """Wait for the write in flight, and release every folder. This is local to the rank."""
        background.wait()
        self._reporting.close()
        self.folders.clear()
        while self._locks:
            self._locks.popitem()[1].close()

    def report(self, notes: Notes) -> None:
        """Show a restore's messages, and each warning of any rank once."""
        for message in notes.messages:
            self.say("%s", message)
        everyone = self.ranks.allgather(notes.warnings)
        if self.ranks.rank == 0:
            for warning in dict.fromkeys(line for lines in everyone for line in lines):
                logger.warning("%s", warning)

    def say(self, message: str, *args: object) -> None:
        """Log a line for the user, on rank 0 only."""
        if self.ranks.rank == 0:
            logger.info(message, *args)
