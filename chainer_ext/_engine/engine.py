"""The life of a run, in any loop. It knows no framework.

A loop calls these in order, on every rank:

1. `Engine.open` takes the signals, finds the ranks and locks the folder.
2. `Engine.resume` restores a snapshot, if the script asks for it.
3. `Engine.begin` is called at the first safe point.
4. `Engine.step` passes each safe point: before the first step, and after each.
5. `Engine.end` takes the last snapshot. `step` calls it when the run is over. A crash skips it.
6. `Engine.leave` is called when the loop is left, in any way.
7. `Engine.close` undoes `open`.

A trainer that has extensions of ours but no Manager skips `open` and `close`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from typing import Any, Callable, Iterable, Sequence

from chainer_ext._engine import history, launcher_events, progress, resuming, script_end
from chainer_ext._engine.checkpointer import Checkpointer, Save
from chainer_ext._engine.clocks import Deadline
from chainer_ext._engine.interrupter import Interrupter
from chainer_ext._engine.loop import Loop, LoopState, Restored
from chainer_ext._engine.member import Member
from chainer_ext._engine.result_files import FilesBesideScript, SavedFiles, SavedPaths
from chainer_ext._engine.resuming import Request
from chainer_ext._engine.signals import SignalWatch, hide_traceback
from chainer_ext._engine.uploads import Uploads
from chainer_ext._fs import lock
from chainer_ext._log import logger
from chainer_ext._mpi import snapshots
from chainer_ext._mpi.ranks import Ranks, mark_collective
from chainer_ext._state import origin, stateful
from chainer_ext._state.stateful import Notes
from chainer_ext._store import earlier_runs, results, snapshot_store
from chainer_ext._store.catalog import OLDER, SnapshotFile
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import (
    ABANDONED,
    CRASH,
    FINISHED,
    INTERRUPTED,
    PERIODIC,
    ROLLBACK,
    START,
    STOPPED,
    Record,
)
from chainer_ext._store.results import ResultFiles
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore

# A snapshot holds the weights and, typically, two moments of each.
_SNAPSHOT_BYTES_PER_WEIGHT_BYTE = 3
# In the last place of the ranks' agreement. It outranks 1, which says that the loop may finish.
_HAS_GRAPH = 2


class Engine:
    """One run, on one rank. All ranks make the same calls.

    Args:
        find_ranks: Called once, when the ranks are first needed, as it may have to start MPI.

    Attributes:
        request: What the script asked `resume` for, even if there was nothing to restore.
        restored: The snapshot that the state last came from.
        lineage: The history that new snapshots belong to.
        began_at: The iteration at `begin`. A plain loop may pass its first safe point later.
        rolled_back: Whether the run went back during the last `step`.
        has_graph: Whether a graph spans this safe point on any rank, so that members wait.
        seeds_cuda: Whether `reseed` has anything to do.
        stopping: Set it on every rank to end the loop normally at this safe point.
        interruption: What all ranks have agreed to be interrupted by, such as ``SIGTERM``.
        outcome: ``FINISHED``, ``STOPPED`` or ``INTERRUPTED``. ``None`` until then, or on a crash.
        longest_save: The seconds that the slowest save took, on rank 0.
    """

    def __init__(self, loop: Loop, find_ranks: Callable[[], Ranks]) -> None:
        self.loop = loop
        self.request: Request | None = None
        self.restored: Restored | None = None
        self.lineage: Lineage | None = None
        self.rolled_back = self.stopping = self.is_running = self.has_graph = False
        self.seeds_cuda = False
        self.interruption: str | None = None
        self.outcome: str | None = None
        self.longest_save, self.began_at = 0.0, 0
        self.uploads = Uploads()
        self._find_ranks = find_ranks
        self._members: list[Member] = []
        self._polled: list[Member] = []
        self._postponed: list[int] = []
        self._states: list[LoopState] = []
        self._interrupter: Interrupter | None = None
        self._error: InterruptedError | None = None
        self._opened: contextlib.ExitStack | None = None
        self._running = contextlib.ExitStack()
        self._locks: dict[int, contextlib.ExitStack] = {}
        self._order_at_launch = -1
        self._has_begun = self._has_stepped = self._went_back = self._saves_last = False
        self._has_others = self._is_rolled_back = False
        self._result_ids: dict[str, object] = {}

    @functools.cached_property
    def ranks(self) -> Ranks:
        """The processes of the run. All of them must ask together the first time."""
        return self._find_ranks()

    @property
    def has_ranks(self) -> bool:
        """Whether `ranks` is settled, so that it is too late for another communicator."""
        return "ranks" in vars(self)

    @property
    def is_open(self) -> bool:
        return self._opened is not None

    @property
    def checkpointers(self) -> list[Checkpointer]:
        """The members that save, with the one that a resume would use first."""
        saving = [it for it in self._members if isinstance(it, Checkpointer) and it.is_on]
        return sorted(saving, key=lambda checkpointer: not checkpointer.is_main)

    def join(self, member: Member) -> None:
        """Add a member, until the loop is left."""
        if member not in self._members:
            self._members = sorted([*self._members, member], key=lambda it: it.order)
            self._polled = [it for it in self._members if type(it).poll is not Member.poll]

    def hold(self, owner: object, directory: str | os.PathLike[str]) -> None:
        """Keep other jobs out of a folder, until `release` or until the loop is left."""
        locks = self._locks.setdefault(id(owner), contextlib.ExitStack())
        locks.enter_context(snapshots.holding(self.ranks, directory))

    def release(self, owner: object) -> None:
        """End the holds of one owner. This is local to the rank."""
        self._locks.pop(id(owner), contextlib.ExitStack()).close()

    # The phases, in their order.

    def open(self, watch: SignalWatch, directory: str | None = None) -> None:
        """Take the signals, find the ranks, and lock the run's folder."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(watch)  # First, as starting MPI takes a while.
            if directory is not None:
                stack.enter_context(snapshots.holding(self.ranks, directory))
            stack.callback(snapshot_store.release_buffer)
            watch.ready(self.ranks)
            self._interrupter, self._error = Interrupter(self, watch), None
            self._opened = stack.pop_all()

    def resume(
        self, find: snapshots.Find, request: Request, checkpointer: Checkpointer
    ) -> Restored | None:
        """Restore the snapshot that ``find`` leads to. Returns ``None`` if there is none.

        Args:
            checkpointer: The one whose folder the run is to go on in.
        """
        self.request, state = request, checkpointer.state
        self.ranks.require_same(["a resume"])
        self.ranks.run_on_all(lambda: state.note_script(request.allow_pickle))
        state.set_up.note_script()
        restored = self._restore(find, request, state)
        state.set_up.start()
        if restored is None:
            return None
        if request.names(restored.path):
            path, record, _ = self.ranks.on_root(lambda: self._make_newest(restored, checkpointer))
            assert record is not None
            self.restored = restored._replace(path=path, record=record)
            self.lineage = Lineage.of(record)
        assert self.restored is not None
        self._order_at_launch = self.restored.record.order
        return restored

    def begin(
        self, deadlines: Iterable[Deadline | None], when_restored: Callable[[], None] | None = None
    ) -> None:
        """Start the run, with the loop's state as it will be in the first step.

        Args:
            when_restored: Called once the second phase of a resume is over.
        """
        ranks, loop = self.ranks, self.loop
        self.interruption = self.outcome = None
        self.is_running, self._has_stepped = True, False
        self.began_at = loop.progress().iteration
        if self._interrupter is not None:
            self.join(self._interrupter)
        if (folder := loop.result_folder()) is not None:
            owners = SavedFiles(self, folder), FilesBesideScript(self, folder)
            for files in (*owners, SavedPaths(self, owners)):
                self.join(files)
        ranks.require_same([type(member).__name__ for member in self._members])
        saving = [member.state for member in self._members if isinstance(member, Checkpointer)]
        self._states = list(dict.fromkeys([loop.state, *saving]))
        for state in self._states:
            self._running.callback(state.close)
            is_resumed = self.restored and state is loop.state and not self._has_begun
            document = self.restored.document if self.restored and is_resumed else {}
            notes = Notes()
            ranks.run_on_all(functools.partial(state.begin, document, notes))
            self.report(notes)
        if not loop.state.is_plain_loop:
            has_trained = self.began_at > 0
            ranks.run_on_all(lambda: resuming.end_set_up(loop.state, self.request, has_trained))
        if self.restored and self.request and any(ranks.allgather(bool(loop.state.gaps.inherited))):
            self.join(resuming.GapCheck(self, self.restored, self.request.method))
        self.seeds_cuda = any(state.seeds_cuda for state in self._states)
        if when_restored is not None:
            when_restored()
        for member in self._members:
            member.begin()
        if self._interrupter is not None:
            self._interrupter.watch.will_save = any(it.saves_last for it in self.checkpointers)
            size = sum(it.state.weight_bytes() for it in self.checkpointers)
            self._interrupter.limit(deadlines, size * _SNAPSHOT_BYTES_PER_WEIGHT_BYTE)
        if ranks.rank == 0:
            self._running.enter_context(launcher_events.loop_running())
        self._running.enter_context(progress.reporting(ranks))
        self._choose_history()
        ranks.run_on_all(self._start_uploads)

    def step(self) -> str | None:
        """Pass the safe point. If the run ends here, end it and return the outcome."""
        has_graph = False
        if self._has_stepped:
            for state in self._states:
                has_graph |= state.observe()
        self._has_stepped, self.rolled_back = True, False
        is_eventful = self._serve_members(has_graph)
        while self._went_back:  # Pass the safe point again, as after a resume.
            self.rolled_back = True
            is_eventful = self._serve_members(False)
        if self.interruption is not None:
            return self.end(INTERRUPTED)
        if self.stopping:
            return self.end(STOPPED)
        if self.loop.is_finished(is_eventful):
            return self.end(FINISHED)
        return None

    @progress.saving()
    def end(self, outcome: str) -> str:
        """Take the last snapshots, tell the members, and wait for the last upload."""
        if outcome == self.outcome:
            return outcome
        reason = self.interruption if outcome == INTERRUPTED else outcome
        for member in self._members:
            member.before_end()
        paths = [checkpointer.save_last(reason or outcome) for checkpointer in self.checkpointers]
        for member in self._members:
            member.end(outcome)
        # The other ranks wait, as a launcher may kill the job once one of them has exited.
        self.ranks.run_on_all(lambda: self.uploads.finish(outcome))
        self.outcome = outcome
        if self.request is not None and outcome != INTERRUPTED:
            files = self._results() if self.ranks.rank == 0 else []
            paths_of_files = [os.path.join(it.directory, n) for it in files for n in it.names]
            self.loop.state.note_result(paths_of_files)
            self._note_continuation()
        script_end.note_interruption(False)
        if self.is_open:
            self._announce(outcome, [path for path in paths if path is not None])
        return outcome

    def leave(self, error: BaseException | None = None) -> None:
        """Wait for the write in flight, and release what the loop held. Local to the rank."""
        members, self._members, self.is_running = self._members, [], False
        with self._running:
            for owner in self._locks:
                self._running.callback(self._locks[owner].close)
            self._locks = {}
            self._running.callback(self.uploads.finish, None)
            for member in members:
                self._running.callback(member.leave, error)

    def close(
        self,
        error: BaseException | None,
        exit_code: int | None = None,
        takes_late_signal: bool = True,
    ) -> None:
        """Leave the loop, give the signals back and unlock the folder.

        Raises:
            InterruptedError: If a signal came after the last safe point, so that the script does
                not start its next training.
            SystemExit: With ``exit_code``, in place of any interruption.
        """
        opened, self._opened, late = self._opened or contextlib.ExitStack(), None, None
        with opened:
            opened.push(lambda _, raised, __: self.leave(raised or error or self._error))
            if error is not None:
                self.ranks.fail(error)
            elif takes_late_signal and self._error is None and self.take_signal():
                self._announce(INTERRUPTED, [], is_late=True)
                late = self.interrupted()
        self._interrupter = None
        if self._error is not None and error in (None, self._error) and exit_code is not None:
            raise SystemExit(exit_code) from None
        if late is not None:
            raise late

    # What loops and members call in between.

    def is_ending(self) -> bool:
        """Say, while members act, whether `end` is known to follow at this safe point."""
        return self.stopping or self.interruption is not None or self.loop.is_known_to_end()

    def take_signal(self) -> bool:
        """Outside the safe point, agree on whether any rank has had a signal, and note it."""
        return self._interrupter is not None and self._interrupter.take_signal()

    def interrupted(self, has_saved: bool = False) -> InterruptedError:
        """Return the error that ends an interrupted run, and tell the launcher."""
        script_end.note_interruption(True)
        # With nothing saved, a requeued job would start afresh for ever.
        if self.ranks.rank == 0 and (has_saved or self._saves_last):
            launcher_events.emit("interrupted")
        what = "Chainer training loop" if self.loop.kind == "trainer" else "The training loop"
        self._error = InterruptedError(f"{what} is interrupted by {self._cause()}")
        hide_traceback(mark_collective(self._error), self.ranks)
        return self._error

    def reseed(self) -> None:
        """Seed the CUDA devices for the step that follows."""
        for state in self._states:
            state.reseed(self.loop.progress)

    def record(self, reason: str) -> Record:
        """Return the metadata for a snapshot that is taken now."""
        loop, now = self.loop, self.loop.progress()
        notes = {"elapsed_time": now.elapsed_time, **(self.lineage.notes() if self.lineage else {})}
        for member in self._members:
            notes.update(member.notes())
        epoch = now.epoch if loop.has_epochs() else None
        return Record(loop.kind, now.iteration, epoch, reason, loop.tag, notes=notes)

    @progress.saving()
    def save(self, save: Save, state: LoopState | None = None) -> str:
        """Take one snapshot of all ranks, at a safe point or outside the loop. Returns its path."""
        started, state = time.monotonic(), state or self.loop.state
        path = save.store.path(save.options.name)
        record, taken = save.taken or (self.record(save.reason), None)
        absolute = os.path.abspath(path)
        if self.is_running:
            self._start_uploads()
        folder = earlier_runs.run_folder_of(absolute)
        for member in self._members:
            member.before_save()
        kept = self._keep_results(folder) if self.ranks.rank == 0 else {}

        def on_saved() -> None:
            if self._has_others and save.reason not in (START, ABANDONED, ROLLBACK):
                self._remove_other_histories()
            launcher_events.emit(f"saved {record.iteration} {absolute}")
            self.longest_save = max(self.longest_save, time.monotonic() - started)
            if save.options.on_saved is not None:
                save.options.on_saved()
            self.uploads.offer(absolute)
            if self._result_ids.get(folder, {}) != kept:
                self._result_ids[folder] = kept
                with contextlib.suppress(OSError):
                    results.delete_unnamed(folder)

        arrays = taken or self.ranks.run_on_all(lambda: stateful.capture(state.parts()))
        snapshots.save(
            self.ranks,
            save.store,
            arrays,
            record._replace(notes={**record.notes, results.NOTE: kept, **save.notes}),
            save.options._replace(on_saved=on_saved, is_weight=state.weight_keys(set(arrays))),
        )
        return path

    def save_start(self, taken: tuple[Record, dict[str, Any]] | None = None) -> None:
        """Give rollbacks a snapshot to go back to, in ``older``, where a resume does not look."""
        for checkpointer in self.checkpointers[:1] if self.lineage else []:
            assert self.lineage is not None
            unit = "step" if self.loop.unit == "step" else "iter"
            name = (
                f"snapshot_{unit}_{self.loop.progress().iteration}.start-{self.lineage.branch}.npz"
            )
            store = SnapshotStore(checkpointer.store.path(OLDER))
            options = SaveOptions(name, in_background=True)
            self.save(Save(store, options, START, taken=taken), checkpointer.state)

    def result_names(self, owner: str) -> set[str]:
        """Return an owner's files in the restored snapshot, and in the history that it has left."""
        notes = self.restored.record.notes if self.restored else {}
        return {
            name
            for key in (results.NOTE, "left_results")
            for name in notes.get(key, {}).get(owner, ())
        }

    def put_back(
        self, files: ResultFiles, spare: Callable[[str], bool] = lambda path: False
    ) -> None:
        """Make an owner's result files those of the snapshot that has just been restored.

        Args:
            spare: Says of a path that it is to be left alone.
        """
        restored = self.restored
        if self.ranks.rank > 0 or restored is None or results.NOTE not in restored.record.notes:
            return
        if restored.record.iteration == self.loop.progress().iteration:
            notes = restored.record.notes
            saved = notes[results.NOTE].get(files.owner, {})
            saved = {
                n: id for n, id in saved.items() if not spare(os.path.join(files.directory, n))
            }
            is_back = self._is_rolled_back or bool(notes.get("left_results"))
            is_last = restored.record.reason not in (PERIODIC, CRASH)
            results.put_back(restored.path, saved, files, is_back, is_last)

    def _keep_results(self, folder: str) -> dict[str, dict[str, str]]:
        snapshot_store.wait_for_writer()  # It may be deleting the links that no snapshot names.
        return {it.owner: ids for it in self._results() if (ids := results.keep(folder, it))}

    def _results(self) -> list[ResultFiles]:
        return list(filter(None, (member.results() for member in self._members)))

    def restore_live(self, candidates: list[SnapshotFile]) -> None:
        """In a running loop, restore the first undamaged one of rank 0's candidates."""
        request = (self.request or Request())._replace(is_named=False, fallback=None, reshard=False)
        self._restore(lambda: candidates, request, self.loop.state, is_live=True)

    def after_rollback(self) -> None:
        """Tell the members that the run has gone back, and have the safe point passed again."""
        self.stopping, self.outcome = False, None
        self._went_back = self._is_rolled_back = True
        for member in self._members:
            member.after_rollback()

    def report(self, notes: Notes) -> None:
        """Show a restore's messages, and each warning of any rank once."""
        for message in notes.messages:
            self.say("%s", message)
        everyone = self.ranks.allgather(notes.warnings)
        for warning in dict.fromkeys(line for lines in everyone for line in lines):
            self.warn("%s", warning)

    def say(self, message: str, *args: object) -> None:
        """Log a line for the user, on rank 0 only."""
        if self.ranks.rank == 0:
            logger.info(message, *args)

    def warn(self, message: str, *args: object) -> None:
        if self.ranks.rank == 0:
            logger.warning(message, *args)

    def _serve_members(self, has_graph: bool) -> bool:
        """Agree on all ranks' requests in one reduction, and handle them. Says if there was one."""
        progress.steps += 1
        if lock.lost:
            raise lock.lost[0]
        members, ranks, self._went_back = self._polled, self.ranks, False
        requests = []
        for member in members:  # Before Python 3.12, a comprehension costs a call.
            requests.append(member.poll())
        if ranks.size == 1:
            requests.append(has_graph and _HAS_GRAPH)
            agreed: Sequence[int] = requests
        else:
            requests.append(_HAS_GRAPH if has_graph else self.loop.may_finish())
            agreed = ranks.allreduce_max(requests)
        self.has_graph = agreed[-1] == _HAS_GRAPH
        if not (self._postponed or any(agreed)):
            return False
        waiting, self._postponed = self._postponed or [0] * len(members), []
        for at, member in enumerate(members):
            request = max(agreed[at], waiting[at])
            if request and self.has_graph and member.waits_for_cut:
                self._postponed = self._postponed or [0] * len(members)
                self._postponed[at] = request
            elif request and not self._went_back:
                member.handle(request)
        return True

    @progress.excused()
    def _restore(
        self, find: snapshots.Find, request: Request, state: LoopState, is_live: bool = False
    ) -> Restored | None:
        for checkpointer in self.checkpointers:
            checkpointer.forget_memory()
        launch = self._order_at_launch if is_live else None
        found = resuming.restore(self.ranks, self.loop, state, find, request, launch)
        if found is None:
            return None
        restored, notes = found
        self.restored, self.lineage = restored, Lineage.of(restored.record)
        if is_live and self.ranks.rank == 0:
            launcher_events.emit("went_back")
        verb = "Went back to" if is_live else "Resumed from"
        self.say("%s %s, at %s %d.", verb, restored.path, self.loop.unit, restored.record.iteration)
        self.report(notes)
        self.loop.after_restore(restored, is_live)
        return restored

    def _make_newest(self, restored: Restored, checkpointer: Checkpointer) -> SnapshotFile:
        file = SnapshotFile(restored.path, restored.record)
        if not checkpointer.is_on:
            return file
        newest = history.make_newest(
            checkpointer.folder(), file, self.ranks.size, checkpointer.names_for
        )
        if newest is not file:
            self.uploads.upload_now([checkpointer], newest.path)
        return newest

    def _remove_other_histories(self) -> None:
        if self.lineage is not None:
            folders = [checkpointer.folder() for checkpointer in self.checkpointers]
            history.remove_others(folders, self.lineage, self.restored and self.restored.path)
        self._has_others = False

    def _choose_history(self) -> None:
        folders = [checkpointer.folder() for checkpointer in self.checkpointers]
        restored, iteration = self.restored, self.loop.progress().iteration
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
        self._saves_last = any(it.saves_last for it in self.checkpointers)
        # A fresh start leaves the old run in place until it has saved. So does a run whose own
        # snapshot is in another folder than the one that a resume looks in.
        main = os.path.abspath(folders[0].directory) if folders else None
        is_at_home = (
            restored is not None and os.path.dirname(os.path.abspath(restored.path)) == main
        )
        self._has_others = True
        goes_on = is_at_home and restored and self.lineage == Lineage.of(restored.record)
        self.ranks.on_root(lambda: self._remove_other_histories() if goes_on else None)

    def _start_uploads(self) -> None:
        if self.ranks.rank == 0:
            self.uploads.start(self.checkpointers, self.restored.path if self.restored else None)

    def _note_continuation(self) -> None:
        """Warn of an old result that may be made from a training which has gone on since."""
        if self.restored is None or self.restored.record.reason not in (FINISHED, STOPPED):
            return
        folder = os.path.dirname(os.path.abspath(self.restored.path))
        if self.loop.progress().iteration > self.restored.record.iteration:
            origin.continued.add(folder)
        elif others := origin.continued - {folder}:
            self.warn(
                "The training in %s has gone on since the one in %s ended. If the second is made "
                "from the first one's result, give it another folder.",
                *(min(others), folder),
            )
            origin.continued.clear()

    def _cause(self) -> str:
        return "the time limit" if self.interruption == "time limit" else str(self.interruption)

    def _announce(self, outcome: str, paths: list[str], is_late: bool = False) -> None:
        loop, now, restored = self.loop, self.loop.progress(), self.restored
        name = "The run" if loop.tag is None else loop.tag
        if outcome == FINISHED and restored and restored.record.iteration == now.iteration:
            self.say(
                "%s is already at its end, so nothing was trained. To train further, make it "
                "longer. To start over, give it another folder.",
                name,
            )
        if outcome != INTERRUPTED and not paths:
            return
        how = f"was interrupted by {self._cause()}" if outcome == INTERRUPTED else outcome
        epoch = f"epoch {now.epoch}, " if loop.kind == "trainer" and loop.has_epochs() else ""
        saved = f" Saved {', '.join(paths)}." if paths else " Snapshots are turned off."
        self.say(
            "%s %s at %s%s %d.%s", name, how, epoch, loop.unit, now[0], "" if is_late else saved
        )
