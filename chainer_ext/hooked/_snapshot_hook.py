"""Snapshots of a hooked loop, from which it resumes bit for bit."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from typing import TYPE_CHECKING, Any

from chainer_ext._log import logger
from chainer_ext._npz import background
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._run import snapshots
from chainer_ext._run.ranks import find_ranks
from chainer_ext._store import catalog, tree
from chainer_ext._store.record import Record
from chainer_ext._store.retention import require_count
from chainer_ext.hooked._course import Place
from chainer_ext.hooked._interval_hooks import with_children
from chainer_ext.hooked._objects import Objects
from chainer_ext.hooked._position import Position
from chainer_ext.hooked._session import SafePointHook, Session

if TYPE_CHECKING:
    from chainer_ext.hooked._iterator import PyHookedModelIterator

KIND = "loop"
VERSION = 1
_NAME = re.compile(r"snapshot_step_\d+\.npz")


class SnapshotHook(SafePointHook):
    """Saves a loop between its steps, as ``snapshot_step_<n>.npz``, and resumes it bit for bit.

    Append it to ``iterator.hooks``, on every rank. It saves at each interval, on a signal and at
    the end, whatever ``hook_freq`` is. It never saves after an exception, or in test mode.

    Args:
        iterator: The loop. Its counters, its place in the data and the generators are saved too.
        directory: The folder for the snapshots.
        objects: A dict, which may be nested, of Chainer links and optimizers, NumPy or CuPy
            arrays, and random generators. They are restored in place.
        interval: Save in the background every so many steps. The default is after each epoch.
        keep: Delete all but this many of the newest snapshots. Those that a command asked for
            stay. The default keeps all.
    """

    def __init__(
        self,
        iterator: PyHookedModelIterator,
        directory: str | os.PathLike[str],
        objects: dict[str, Any],
        interval: int | None = None,
        *,
        keep: int | None = None,
    ) -> None:
        super().__init__(iterator)
        for name, count in [("interval", interval), ("keep", keep)]:
            if count is not None:
                require_count(name, count, 1)
        self._directory = os.path.abspath(directory)
        self._objects = Objects(objects)
        self._interval = interval
        self._keep = keep
        self._resume_asked = self._found_nothing = False

    def resume(self) -> bool:
        """Restore the newest whole snapshot in the folder. Call it before ``iterate``.

        Returns:
            Whether there was a snapshot.

        Raises:
            SnapshotError: If every snapshot is damaged, or the newest does not fit the objects,
                which are then unchanged.
        """
        iterator = self._iterator
        ranks = find_ranks(iterator._chainer_ext_comm)
        self._resume_asked = True
        with snapshots.opened(ranks, KIND, lambda: catalog.scan(self._directory)) as snapshot:
            self._found_nothing = snapshot is None
            if snapshot is None:
                return False
            state = ranks.run_on_all(lambda: _read_state(snapshot))
            lines = self._objects.restore(ranks, snapshot.source, state["objects"])
            unclaimed = self._objects.unclaimed(snapshot.source)
        hooks = with_children([*iterator.hooks, *iterator.epoch_hooks])
        Position(iterator, hooks, self._objects, {}).restore_chance(state["position"]["chance"])
        iterator.set_global_step(snapshot.record.iteration)
        iterator._epoch_step, iterator._batch_step, iterator._split = state["counters"]
        iterator._chainer_ext_resumption = Resumption(
            self, snapshot.path, snapshot.record, state, unclaimed
        )
        if ranks.rank == 0:
            logger.info("Resumed from %s, at step %d.", snapshot.path, snapshot.record.iteration)
            for line in lines:
                logger.info("%s", line)
        return True

    def _attend(self, session: Session, stack: contextlib.ExitStack) -> None:
        session.keepers.append(Keeper(self, session, stack))


class Keeper:
    """A ``SnapshotHook``'s part in one run."""

    def __init__(self, hook: SnapshotHook, session: Session, stack: contextlib.ExitStack) -> None:
        self.hook = hook
        self._session = session
        course = session.course
        session.ranks.run_on_all(hook._objects.arrays)  # Fail now, rather than at the first save.
        self.position = Position(session.iterator, session.hooks, hook._objects, course.splits)
        course.before_reset.append(self.position.note_reset)
        course.before_training.append(self.position.note_training)
        stack.enter_context(snapshots.holding(session.ranks, hook._directory))
        stack.callback(background.release)
        self._cuda = hook._objects.chainers and hook._objects.chainers.cuda_random()
        if self._cuda:
            stack.callback(self._cuda.close)
        self._step_seen = session.iterator.get_global_step()
        self._is_first = True
        record = session.resumption and session.resumption.record
        self._commanded = record.iteration if record and record.notes["commanded"] else None
        if session.ranks.rank == 0:
            self.position.warn_of_prefetching()
            if not (hook._resume_asked or self._step_seen):
                self._warn_of_fresh_start()

    def pass_by(self) -> None:
        """Called at each safe point from which the run goes on."""
        place, interval = self._session.course.place, self.hook._interval
        step = self._session.iterator.get_global_step()
        if interval is None:
            due = place.split is None and not place.begun and not self._is_first
        else:
            due = step != self._step_seen and step % interval == 0
        self._step_seen, self._is_first = step, False
        if due:
            self.save("periodic", in_background=True)
        # An evaluation pass is resumed from its start, and its steps must not share one seed.
        if place.split is None or not place.begun:
            self.reseed_cuda()

    def save_last(self, reason: str) -> None:
        """Leave the run's last snapshot, unless it is the one that the run was resumed from."""
        session = self._session
        resumed = session.resumption
        again = resumed and resumed.hook is self.hook and resumed.record.reason == "finished"
        if not (again and self._is_first and reason == "finished"):
            session.say("Saved %s.", self.save(reason))
        self.reseed_cuda()

    def save(self, reason: str, in_background: bool = False) -> str:
        session = self._session
        step = int(session.iterator.get_global_step())
        if reason == "command":
            self._commanded = step
        notes = {"elapsed_time": session.elapsed_time, "commanded": step == self._commanded}
        record = Record(KIND, step, int(session.course.epochs_done), reason, notes=notes)
        path = os.path.join(self.hook._directory, f"snapshot_step_{step}.npz")
        snapshots.save(
            session.ranks,
            path,
            self._capture,
            record,
            in_background=in_background,
            on_saved=None if self.hook._keep is None else self._prune,
        )
        return path

    def reseed_cuda(self) -> None:
        if self._cuda and self._cuda.devices:
            self._cuda.reseed(self._session.iterator.get_global_step())

    def _capture(self) -> tree.Arrays:
        session, iterator = self._session, self._session.iterator
        arrays, objects = self.hook._objects.capture()
        state = {
            "version": VERSION,
            "place": dataclasses.asdict(session.course.place),
            "counters": (iterator._epoch_step, iterator._batch_step, iterator._split),
            "position": self.position.capture(),
            "objects": objects,
            "extras": {name: capture() for name, capture in session.extras.items()},
        }
        snapshots.add_state(arrays, state)
        return arrays

    def _prune(self) -> None:
        with contextlib.suppress(OSError):  # The next save tries again.
            for entry in self._ours()[self.hook._keep :]:
                if entry.record is not None and not entry.record.notes.get("commanded"):
                    os.remove(entry.path)

    def _warn_of_fresh_start(self) -> None:
        with contextlib.suppress(OSError):
            for entry in self._ours()[:1]:
                logger.warning(
                    "Starting afresh, although there is a snapshot, %s, which this run may "
                    "replace. To go on from it, call the SnapshotHook's resume() before iterate().",
                    entry.path,
                )

    def _ours(self) -> list[catalog.Entry]:
        return [
            entry
            for entry in catalog.scan(self.hook._directory)
            if entry.record is not None and entry.record.kind == KIND
            if _NAME.fullmatch(os.path.basename(entry.path))
        ]


@dataclasses.dataclass(frozen=True)
class Resumption:
    """The part of a resume that has to wait for ``iterate``, which brings the data.

    Attributes:
        unclaimed: The file's keys that none of the objects took.
    """

    hook: SnapshotHook
    path: str
    record: Record
    state: dict[str, Any]
    unclaimed: list[str]

    @property
    def elapsed_time(self) -> float:
        return float(self.record.notes["elapsed_time"])

    def applies(self, session: Session) -> bool:
        """Say whether the run goes on from the snapshot, rather than only using its objects."""
        step = session.iterator.get_global_step()
        return step == self.record.iteration and not session.course.test_mode

    def complete(self, session: Session) -> None:
        """Bring the course to the snapshot's place.

        Hooks are new in each process, so they are shown the start of the pass again, and draw
        the numbers that they drew then. What that does to the saved state is then undone: in the
        unbroken run it happened only once.
        """
        course, saved, objects = session.course, self.state["position"], self.hook._objects
        place = course.place = Place(**self.state["place"])
        positions = [keeper.position for keeper in session.keepers if keeper.hook is self.hook]
        if not positions:
            positions = [Position(session.iterator, session.hooks, objects, course.splits)]
        (position,) = positions
        session.ranks.run_on_all(lambda: position.check(saved, self.path))
        if self.unclaimed and session.ranks.rank == 0:
            logger.warning(
                "%s holds %s%s, which objects lacks, so the training goes on without it. To "
                "restore what a step adds to objects, put it there before resume().",
                *(self.path, self.unclaimed[0], " and more" * (len(self.unclaimed) > 1)),
            )
        if place.split is not None and place.split not in course.splits:
            place.split, place.batch, place.begun = next(iter(course.splits)), 0, False
        position.restore_data(saved)
        with objects.undoing():
            position.restore_chance(saved["chance"])
            if place.begun:
                position.restore_start_of_pass(saved, place.split)
                for keeper in session.keepers:
                    keeper.reseed_cuda()
                course.retrace(session.heed_signals)
            position.restore(saved)
        position.restore_chance(saved["chance"])  # Chainer's rollback sets NumPy's generator.


def _read_state(snapshot: snapshots.Snapshot) -> dict[str, Any]:
    state: dict[str, Any] = snapshot.read_state()
    if state["version"] > VERSION:
        raise SnapshotError(
            f"{snapshot.path} has loop format {state['version']}, and this chainer_ext reads up "
            f"to {VERSION}. Upgrade chainer_ext to load it."
        )
    return state
