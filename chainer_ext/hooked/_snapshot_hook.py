"""Snapshots of a hooked loop, from which it resumes bit for bit."""

from __future__ import annotations

import contextlib
import datetime
import os
import re
from typing import TYPE_CHECKING, Any, Callable

from chainer_ext._chainer.tracked import TrackedObjects
from chainer_ext._engine.checkpointer import ROLLBACK, Checkpointer
from chainer_ext._engine.clocks import find_deadline, timer_for
from chainer_ext._engine.engine import Engine, PlannedSave
from chainer_ext._engine.history import RunFolder
from chainer_ext._engine.rewinder import ABANDONED, Rewinder
from chainer_ext._fs import scratch
from chainer_ext._fs.files import local_path
from chainer_ext._log import logger
from chainer_ext._mpi import snapshots
from chainer_ext._mpi.ranks import find_ranks
from chainer_ext._npz import background
from chainer_ext._state import stateful
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import Record
from chainer_ext._store.retention import require_count
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore
from chainer_ext.hooked._adapter import HookedAdapter, SafePointHook, is_nested
from chainer_ext.hooked._data_position import DataPosition
from chainer_ext.hooked._epoch_loop import LoopPosition
from chainer_ext.hooked._interval_hooks import with_children
from chainer_ext.hooked._parts import HookedState
from chainer_ext.hooked._resumption import Resumption

if TYPE_CHECKING:
    from chainer_ext.hooked._iterator import PyHookedModelIterator

_NAME = re.compile(r"snapshot_step_\d+\.npz")


class SnapshotHook(SafePointHook):
    """Saves a loop between its steps, as ``snapshot_step_<n>.npz``, and resumes it bit for bit.

    Append it to ``iterator.hooks``, on every rank. It saves at each interval, on a signal, before
    a time limit and at the end, whatever ``hook_freq`` is. It never saves after an exception, or in
    test mode.

    Args:
        iterator: The loop. Its counters, its place in the data and the generators are saved too.
        directory: The folder for the snapshots.
        objects: A dict, which may be nested, of Chainer links and optimizers, NumPy or CuPy
            arrays, and random generators. They are restored in place.
        interval: Save in the background every so many steps, or every so often: a ``timedelta``,
            or a pair such as ``(30, "second")``. ``"auto"`` is as for the Manager; give ``keep``
            with it. The default is after each epoch.
        keep: Delete all but this many of the newest snapshots. Those that a command asked for
            stay. The default keeps all.
        time_limit: Stop as on a signal before this many seconds, or this ``timedelta``, have
            passed since the hook was made. The default follows ``SLURM_JOB_END_TIME``;
            ``math.inf`` sets no limit.
    """

    def __init__(
        self,
        iterator: PyHookedModelIterator,
        directory: str | os.PathLike[str],
        objects: dict[str, Any],
        interval: int | str | tuple[float, str] | datetime.timedelta | None = None,
        *,
        keep: int | None = None,
        time_limit: float | datetime.timedelta | None = None,
    ) -> None:
        super().__init__(iterator)
        self._timer = timer_for(interval)
        self._steps: int | None = None
        if isinstance(interval, (tuple, list, datetime.timedelta)) or self._timer is not None:
            if self._timer is None:
                raise ValueError(
                    "interval must be a number of steps, or a positive time with the unit "
                    f"'second', 'minute' or 'hour', such as (10, 'minute'); not {interval!r}."
                )
        elif interval is not None:
            require_count("interval", interval, 1)
            self._steps = int(interval)
        if keep is not None:
            require_count("keep", keep, 1)
        self._keep = keep
        self._deadline = find_deadline(time_limit)
        self._store = SnapshotStore(scratch.redirect(local_path(directory)))
        self._objects = TrackedObjects(objects)
        self._resume_asked = self._found_nothing = self._allows_pickle = False
        self._commanded_step: int | None = None

    def resume(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        fallback: str | os.PathLike[str] | None = None,
        allow_pickle: bool = False,
    ) -> bool:
        """Restore the newest undamaged snapshot in the folder, or the file at ``path``.

        Call it before ``iterate``.

        Args:
            path: A snapshot of a hooked loop, or a folder of them.
            fallback: Resume from this instead, but only if the folder has no snapshot.
            allow_pickle: Needed only if a ``serialize`` method of yours stores a Python object.

        Returns:
            Whether there was a snapshot.

        Raises:
            SnapshotError: If every snapshot is damaged, or the newest does not fit the objects,
                which are then unchanged.
            FileNotFoundError: If there is nothing at ``path``.
        """
        iterator = self._iterator
        self._resume_asked = self._setup.resume_asked = True
        self._allows_pickle = allow_pickle
        snapshot = Engine(lambda: find_ranks(self._setup.comm)).resume(
            HookedState(iterator, self._objects),
            lambda: self._store.resume_candidates(path, fallback),
            allow_pickle,
        )
        self._found_nothing = snapshot is None
        if snapshot is None:
            return False
        hooks = with_children([*iterator.hooks, *iterator.epoch_hooks])
        data = DataPosition(iterator, hooks, self._objects, {})
        data.restore_rng_state(snapshot.document["position"]["chance"])
        iterator.set_global_step(snapshot.record.iteration)
        self._setup.resumption = Resumption(snapshot, self._objects)
        return True

    def _attach(self, adapter: HookedAdapter, stack: contextlib.ExitStack) -> None:
        engine, objects, resumption = adapter.engine, self._objects, adapter.resumption
        engine.ranks.run_on_all(objects.arrays)  # Fail now, rather than at the first save.
        data = adapter.data_position(objects)
        engine.hold(self, self._store.directory)
        stack.callback(background.release)
        cuda = objects.chainer_objects.cuda_random() if objects.chainer_objects else None
        if cuda is not None and cuda.is_active:
            adapter.cuda.append(cuda)
            stack.callback(cuda.close)
        if objects.chainer_objects is not None:
            adapter.gradients.extend(objects.chainer_objects.gradients.values())
        record = resumption.snapshot.record if resumption else None
        self._commanded_step = record.iteration if record and record.notes["commanded"] else None
        is_resumed = resumption is not None and resumption.objects is objects
        is_main = is_resumed or resumption is None
        engine.folders.append(
            RunFolder(self._store.directory, HookedState.kind, "the hook's resume({!r})", is_main)
        )
        checkpointer = Checkpointer(
            engine,
            HookedState(self._iterator, objects, adapter),
            self._timer or self._step_trigger(adapter),
            self._plan,
            resumed_from=record if is_resumed else None,
        )
        adapter.checkpointers.append(checkpointer)
        checkpointer.attach()
        if self._deadline is not None and not is_nested():
            adapter.interrupter.add_deadline(self._deadline, engine.ranks.run_on_all(self._size))
        if engine.ranks.rank == 0:
            data.warn_of_prefetching()
            if not (self._resume_asked or self._iterator.get_global_step()):
                self._warn_of_fresh_start()

    def _rewinder(self, adapter: HookedAdapter) -> Rewinder:
        """Return what takes the running loop back to one of this hook's snapshots."""
        state = HookedState(self._iterator, self._objects, adapter)

        def restore(find: snapshots.Find) -> None:
            snapshot = adapter.engine.resume(state, find, self._allows_pickle, live=True)
            assert snapshot is not None
            record = snapshot.record
            self._iterator.set_global_step(record.iteration)
            self._commanded_step = record.iteration if record.notes["commanded"] else None
            adapter.resumption = Resumption(snapshot, self._objects)
            adapter.loop.position = LoopPosition(**snapshot.document["place"])

        def save_present() -> None:
            adapter.engine.save(state, self._plan_file(ABANDONED))

        return Rewinder(adapter.engine, state.kind, [self._store.directory], save_present, restore)

    def _step_trigger(self, adapter: HookedAdapter) -> Callable[[], bool]:
        """Return a trigger for every ``interval`` steps, or for the start of each later epoch."""
        iterator, loop, steps = self._iterator, adapter.loop, self._steps
        last_step, is_first = iterator.get_global_step(), True

        def at_interval() -> bool:
            nonlocal last_step
            before, last_step = last_step, iterator.get_global_step()
            return last_step != before and last_step % (steps or 1) == 0

        def at_new_epoch() -> bool:
            nonlocal is_first
            was_first, is_first = is_first, False
            return not (was_first or loop.position.begun) and loop.position.split is None

        return at_new_epoch if steps is None else at_interval

    def _plan(self, reason: str) -> PlannedSave | None:
        if reason == ROLLBACK:
            return None  # The restored snapshot stays in the folder.
        return self._plan_file(reason)

    def _plan_file(self, reason: str) -> PlannedSave:
        step = int(self._iterator.get_global_step())
        if reason == "command":
            self._commanded_step = step
        prune = None if self._keep is None else self._prune
        options = SaveOptions(f"snapshot_step_{step}.npz", on_saved=prune)
        return PlannedSave(
            self._store, options, reason, {"commanded": step == self._commanded_step}
        )

    def _size(self) -> int:
        arrays = stateful.capture(self._objects.parts("objects"))
        return sum(array.nbytes for array in arrays.values())

    def _prune(self) -> None:
        with contextlib.suppress(OSError):  # The next save tries again.
            files = self._own_files()
            lineage = Lineage.of(files[0][1]) if files else Lineage.new()
            # After going back, the abandoned files go first. They have been set aside.
            files.sort(key=lambda file: not lineage.includes(file[1]))
            for path, record in files[self._keep :]:
                if not record.notes.get("commanded"):
                    self._store.prune(os.path.basename(path))

    def _warn_of_fresh_start(self) -> None:
        with contextlib.suppress(OSError):
            for path, _ in self._own_files()[:1]:
                logger.warning(
                    "Starting afresh, although there is a snapshot, %s, which this run may "
                    "replace. To go on from it, call the SnapshotHook's resume() before iterate().",
                    path,
                )

    def _own_files(self) -> list[tuple[str, Record]]:
        """List the snapshots that a hook like this one wrote, newest first."""
        return [
            (path, record)
            for path, record, _ in self._store.newest_first()
            if record is not None and record.kind == HookedState.kind
            if _NAME.fullmatch(os.path.basename(path))
        ]
