"""Takes snapshots at the safe point, for every loop. A front end supplies only the files' names."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Optional

from chainer_ext._engine import member
from chainer_ext._engine.clocks import AutoTimer, RefreshTimer, Timer
from chainer_ext._engine.history import RunFolder
from chainer_ext._engine.keeper import Keeper
from chainer_ext._engine.loop import LoopState
from chainer_ext._fs import scratch
from chainer_ext._mirror.download import fetch_newest
from chainer_ext._mirror.remote import RemoteFolder
from chainer_ext._store import catalog
from chainer_ext._store.catalog import SnapshotFile
from chainer_ext._store.memory import SharedMemory
from chainer_ext._store.record import FINISHED, PERIODIC, ROLLBACK, START, Record
from chainer_ext._store.results import NOTE, ResultFiles, bring_along
from chainer_ext._store.snapshot_store import (
    SaveOptions,
    SnapshotStore,
    is_writing,
    wait_for_writer,
)

if TYPE_CHECKING:
    from chainer_ext._engine.engine import Engine

Trigger = Optional[Callable[[], bool]]
# What a rank may ask for. A save includes a refresh.
REFRESH, SAVE = 1, 2


class Save(NamedTuple):
    """One snapshot to take. ``reason`` and ``notes`` go into its record.

    Attributes:
        taken: The record and the arrays of an earlier moment, to write in place of the present.
    """

    store: SnapshotStore
    options: SaveOptions
    reason: str
    notes: Mapping[str, Any] = {}
    taken: tuple[Record, dict[str, Any]] | None = None


class Checkpointer(member.Member):
    """Saves whenever its trigger fires on any rank, and at the end of the run.

    Under the ``"auto"`` trigger it also refreshes a copy in memory between the saves, which a
    `Keeper` writes if the training dies.

    Args:
        directory: Returns the folder, which a script may change until its run begins.
        make_trigger: Called when the run begins and after each rollback. The trigger that it
            returns is asked on each rank at each safe point. ``None`` is never.
        mirror: The URL that the snapshots are copied to.

    Attributes:
        is_on: Whether it saves. Rank 0's value counts.
        is_main: Whether the run would normally resume from its folder.
        saves_last: Whether it saves when the run ends, in place of a periodic save due then.
        way_back: The call that resumes from another folder, with ``{!r}`` for that folder.
        saved_at: The iteration of its last save, or of the resume.
        resume_call: The call that a fresh start has left out.
    """

    order = member.SNAPSHOTS
    waits_for_cut = is_on = is_main = saves_last = in_background = True
    way_back = resume_call = ""

    def __init__(
        self,
        engine: Engine,
        state: LoopState,
        directory: Callable[[], str],
        make_trigger: Callable[[], Trigger],
        mirror: RemoteFolder | None = None,
    ) -> None:
        self.engine, self.state, self.mirror = engine, state, mirror
        self._directory = directory
        self._make_trigger = make_trigger
        self._trigger: Trigger = None
        self.saved_at: int | None = None
        self._timer: Timer | None = None
        self._starts: dict[str, list[str]] = {}  # By branch.
        # Only rank 0 has these two.
        self._refresh: RefreshTimer | None = None
        self._keeper: Keeper | None = None

    @property
    def store(self) -> SnapshotStore:
        return SnapshotStore(self._directory())

    def plan(self, reason: str) -> Save | None:
        """Say where to save. It is called on every rank, and ``None`` on all skips the save."""
        raise NotImplementedError

    def names_for(self, record: Record) -> tuple[str, str | None]:
        """Return the name for a snapshot from the mirror, and one for the file that it replaces."""
        raise NotImplementedError

    def folder(self) -> RunFolder:
        return RunFolder(self.store.directory, self.engine.loop.kind, self.way_back, self.is_main)

    def candidates(
        self, path: str | os.PathLike[str] | None, fallback: str | os.PathLike[str] | None
    ) -> str | list[SnapshotFile]:
        """On rank 0, return what a resume with these arguments is to try."""
        if not path and self.mirror is not None:
            with self.store.locked():
                fetch_newest(self.mirror, self.store, self.engine.loop.kind, self.names_for)
        return self.store.resume_candidates(path, fallback)

    def begin(self) -> None:
        engine = self.engine
        # Scripts pass is_snapshot=(rank == 0), but a save takes every rank.
        self.is_on = engine.ranks.broadcast(bool(self.is_on))
        self.saved_at = engine.restored.record.iteration if engine.restored else None
        if self.is_on:
            self._start_trigger()
        if self.mirror is not None:
            engine.put_back(ResultFiles(START, self.store.directory, []))
        is_fresh = engine.lineage is None and engine.loop.progress().iteration == 0
        if is_fresh and self.is_on and self.resume_call and engine.ranks.rank == 0:
            self._warn_of_fresh_start()

    def results(self) -> ResultFiles | None:
        """Name the run's start as a result, so that it reaches the mirror and comes back."""
        lineage, directory = self.engine.lineage, self.store.directory
        if self.mirror is None or lineage is None:
            return None
        if not self._starts.get(lineage.branch):  # Once it is there, no refresh need look again.
            self._starts[lineage.branch] = [
                os.path.relpath(path, directory)
                for path, record, _ in catalog.scan(self.store.path(catalog.OLDER))
                if record and lineage.includes(record)
                if record.reason == START or not record.iteration
            ]
        return ResultFiles(START, directory, self._starts[lineage.branch])

    def poll(self) -> int:
        if self._trigger is not None and self._trigger():
            return SAVE
        if self._refresh is None:
            return 0
        # Another background save, such as a Snapshotter's, may have needed the buffer.
        is_due = self._refresh.is_due() or (
            self._keeper is not None and self._keeper.memory.is_displaced
        )
        return REFRESH if is_due and not is_writing() and self._memory() is not None else 0

    def handle(self, request: int) -> None:
        if self._timer is not None and request == SAVE:
            self._timer.start()
        if self.saves_last and self.engine.is_ending():
            return
        if request == SAVE:
            self.save(PERIODIC, in_background=self.in_background)
        elif self._refresh is None:
            self._hold(lambda: None)
        else:
            with self._refresh.measuring() as on_held:
                self._hold(on_held)

    def forget_memory(self) -> None:
        """Keep the state in memory from being written, as the run has left it behind."""
        if self._keeper is not None:
            wait_for_writer()
            self._keeper.memory.discard()

    def leave(self, error: BaseException | None) -> None:
        if self.engine.outcome is not None:
            self.forget_memory()
        keeper, self._keeper, self._refresh = self._keeper, None, None
        if keeper is not None and (path := keeper.close()):
            self.engine.uploads.offer(path)

    def after_rollback(self) -> None:
        if self.is_on:
            self._start_trigger()

    def save(
        self, reason: str, *, in_background: bool = False, only_if: Callable[[], bool] | None = None
    ) -> str | None:
        """Save now, on every rank. Returns the file's path, or ``None`` if the policy skips it.

        If a background save fails, a warning is logged and training continues. A time-based
        trigger then retries within a minute.
        """
        save, timer = self.plan(reason), self._timer
        if save is None:
            return None
        if reason == ROLLBACK and self.engine.restored is not None:
            # The result files have yet to follow.
            results = self.engine.restored.record.notes.get(NOTE, {})
            if self.engine.ranks.rank == 0:
                bring_along(self.engine.restored.path, results, save.store.directory)
            save = save._replace(notes={**save.notes, NOTE: results})
        retry = None if timer is None else timer.retry
        options = save.options._replace(
            in_background=in_background, on_failure=retry, only_if=only_if
        )
        self.saved_at = self.engine.loop.progress().iteration
        if not isinstance(timer, AutoTimer):
            return self.engine.save(save._replace(options=options), self.state)
        if in_background and self._refresh is not None:
            self._refresh.start()
            options = options._replace(memory=self._memory())
        save = save._replace(notes={**save.notes, **self._pace()})
        if reason != PERIODIC:
            return self.engine.save(save._replace(options=options), self.state)
        with timer.measuring(save.store.path(options.name), options.on_saved) as on_saved:
            options = options._replace(on_saved=on_saved)
            return self.engine.save(save._replace(options=options), self.state)

    def save_last(self, reason: str) -> str | None:
        """Take the snapshot that ends the run, if one is needed."""
        restored, iteration = self.engine.restored, self.engine.loop.progress().iteration
        # Launching a finished run again must not push out the snapshot before its last.
        was_finished = restored is not None and restored.record.reason == reason == FINISHED
        is_saved = was_finished and restored and restored.record.iteration == iteration
        if not self.saves_last or (is_saved and self.state is self.engine.loop.state):
            return None
        return self.save(reason)

    def _hold(self, on_held: Callable[[], None]) -> None:
        """Take a snapshot, on every rank, that goes no further than rank 0's shared memory."""
        if (save := self.plan(PERIODIC)) is not None:
            memory, notes = self._memory(), {**save.notes, **self._pace()}
            options = save.options._replace(in_background=True, memory=memory, on_held=on_held)
            self.engine.save(save._replace(options=options, notes=notes), self.state)

    def _memory(self) -> SharedMemory | None:
        """Return the shared memory. If none can be had, the run goes on without refreshes."""
        if self._refresh is not None:
            self._keeper = self._keeper or Keeper.start(self.store.directory)
            if self._keeper is not None and self._keeper.is_ready():
                return self._keeper.memory
            self._refresh = None
        return None

    def _pace(self) -> dict[str, Any]:
        interval = self._refresh.interval if self._refresh else None
        return self._timer.notes(interval) if isinstance(self._timer, AutoTimer) else {}

    def _start_trigger(self) -> None:
        trigger = self._make_trigger()
        self._timer = trigger if isinstance(trigger, Timer) else None
        self._trigger = trigger if self._timer is None else self._timer.is_due
        if self._timer is not None:
            self._timer.begin()
        if isinstance(trigger, AutoTimer) and self.engine.ranks.rank == 0:
            self._refresh = None if scratch.is_in_use() else RefreshTimer(trigger)

    def _warn_of_fresh_start(self) -> None:
        with contextlib.suppress(OSError):
            for path, record, _ in self.store.newest_first():
                if record is None or record.kind == self.engine.loop.kind:
                    self.engine.warn(
                        "Starting afresh, although there is a snapshot, %s, which this run may "
                        "replace. To go on from it, call %s.",
                        *(path, self.resume_call),
                    )
                    return


def mirror_at(url: str | os.PathLike[str] | None) -> RemoteFolder | None:
    """Return the mirror. ``chainer-ext check`` must neither resume from it nor write to it."""
    return None if url is None or scratch.is_in_use() else RemoteFolder(url)


def every(engine: Engine, period: float, unit: str) -> Callable[[], bool]:
    """Return a trigger for each multiple of ``period`` iterations or epochs after this point."""
    progress, at = engine.loop.progress, 0 if unit == "iteration" else 2
    passed = progress()[at] // period

    def has_passed_a_multiple() -> bool:
        nonlocal passed
        before, passed = passed, progress()[at] // period
        return bool(passed > before)

    return has_passed_a_multiple


def after_each_update(engine: Engine, trigger: Callable[[], object]) -> Callable[[], bool]:
    """Return ``trigger``, but not asked until the next update has been made."""
    first = engine.loop.progress().iteration
    return lambda: engine.loop.progress().iteration != first and bool(trigger())
