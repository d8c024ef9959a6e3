"""Snapshots of a hooked loop, from which it resumes bit for bit."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import re
from typing import TYPE_CHECKING, Any

from chainer_ext._compat import require_chainer
from chainer_ext._engine import checkpointer
from chainer_ext._engine.checkpointer import Checkpointer, Save, Trigger
from chainer_ext._engine.clocks import find_deadline, timer_for
from chainer_ext._engine.resuming import Request
from chainer_ext._fs import scratch
from chainer_ext._fs.files import local_path
from chainer_ext._store.record import COMMAND, Record
from chainer_ext._store.retention import require_count
from chainer_ext._store.snapshot_store import SaveOptions
from chainer_ext.hooked._driver import SafePointHook
from chainer_ext.hooked._nesting import walk
from chainer_ext.hooked._state import HookedState

if TYPE_CHECKING:
    from chainer_ext.hooked._iterator import PyHookedModelIterator

_NAME = re.compile(r"snapshot_step_\d+\.npz")


class SnapshotHook(SafePointHook):
    """Saves a loop between its steps, as ``snapshot_step_<n>.npz``, and resumes it bit for bit.

    Append it to ``iterator.hooks``, on every rank. It saves at each interval, on a signal, before
    a time limit and at the end, whatever ``hook_freq`` is. It never saves a step that an exception
    has cut short, or in test mode.

    Args:
        iterator: The loop. Its counters, its place in the data and the generators are saved too.
        directory: The folder for the snapshots.
        objects: A dict, which may be nested, of anything that :meth:`Manager.track` takes. They
            are restored in place.
        interval: Save in the background every so many steps, or every so often: a ``timedelta``,
            or a pair such as ``(30, "second")``. ``"auto"`` is as for the Manager; give ``keep``
            with it. The default is after each epoch.
        keep: Delete all but this many of the newest snapshots. Those that a command asked for
            stay. The default keeps all.
        time_limit: Stop as on a signal before this many seconds, or this ``timedelta``, have
            passed since the hook was made. The default follows ``SLURM_JOB_END_TIME``;
            ``math.inf`` sets no limit.
        mirror: As for :class:`Manager`.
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
        mirror: str | os.PathLike[str] | None = None,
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
        self._directory = scratch.redirect(local_path(directory))
        self._mirror = checkpointer.mirror_at(mirror)
        if not isinstance(objects, dict):
            raise TypeError(
                "objects must be a dict such as {'model': model, 'optimizer': optimizer}, and is "
                f"of type {type(objects).__name__}."
            )
        walk(objects, lambda obj: require_chainer() if hasattr(obj, "serialize") else None)
        self._state = HookedState(iterator, objects)

    def resume(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        fallback: str | os.PathLike[str] | None = None,
        allow_pickle: bool = False,
        reshard: bool = False,
        accept_changes: bool = False,
    ) -> bool:
        """Restore the newest undamaged snapshot in the folder, or the file at ``path``.

        Call it before ``iterate``.

        Args:
            path: A snapshot of a hooked loop, or a folder of them.
            fallback: Resume from this instead, but only if the folder has no snapshot.
            allow_pickle: As for :meth:`Manager.resume`, like ``reshard`` and ``accept_changes``.

        Returns:
            Whether there was a snapshot.

        Raises:
            SnapshotError: If every snapshot is damaged, or the newest does not fit the objects,
                which are then unchanged.
            FileNotFoundError: If there is nothing at ``path``.
        """
        driver, earlier = self._driver, self._driver.main_state
        request = Request(allow_pickle, reshard, accept_changes, bool(path), fallback)
        snapshots = self._checkpointer()
        snapshots.is_on = not self._iterator.config.get("test_mode")
        find = functools.partial(snapshots.candidates, path, fallback)
        is_restored = driver.engine.resume(find, request, snapshots) is not None
        driver.main_state = self._state if is_restored else earlier
        return is_restored

    def _attach(self) -> None:
        driver, engine = self._driver, self._driver.engine
        driver.main_state = driver.main_state or self._state
        driver.deadlines.append(self._deadline)
        self._state.attach(driver.epochs)
        engine.hold(self, self._directory)
        snapshots = self._checkpointer()
        snapshots.is_main = engine.restored is None or driver.main_state is self._state
        engine.join(snapshots)

    def _checkpointer(self) -> _StepSnapshots:
        snapshots = _StepSnapshots(
            self._driver.engine, self._state, lambda: self._directory, self._trigger, self._mirror
        )
        snapshots.keep = self._keep
        return snapshots

    def _trigger(self) -> Trigger:
        """Return a trigger for the interval, or for the start of each later epoch."""
        epochs, is_first = self._driver.epochs, True
        get_step, steps = self._iterator.get_global_step, self._steps
        last_step = get_step()

        def at_interval() -> bool:
            nonlocal last_step
            before, last_step = last_step, get_step()
            return last_step != before and last_step % (steps or 1) == 0

        def at_new_epoch() -> bool:
            nonlocal is_first
            was_first, is_first = is_first, False
            return not (was_first or epochs.position.begun) and epochs.position.split is None

        return self._timer or (at_new_epoch if steps is None else at_interval)


class _StepSnapshots(Checkpointer):
    """Names each snapshot by its step, and keeps the newest ``keep`` and those of commands."""

    way_back = "the hook's resume({!r})"
    resume_call = "the SnapshotHook's resume() before iterate()"
    keep: int | None = None
    _commanded_step: int | None = None

    def names_for(self, record: Record) -> tuple[str, str | None]:
        return f"snapshot_step_{record.iteration}.npz", None

    def plan(self, reason: str) -> Save | None:
        step, restored = self.engine.loop.progress().iteration, self.engine.restored
        is_restored = restored is not None and restored.record.iteration == step
        if reason == COMMAND or (
            restored and is_restored and restored.record.notes.get("commanded")
        ):
            self._commanded_step = step
        prune = None if self.keep is None else self._prune
        options = SaveOptions(f"snapshot_step_{step}.npz", on_saved=prune)
        return Save(self.store, options, reason, {"commanded": step == self._commanded_step})

    def after_rollback(self) -> None:
        super().after_rollback()
        self._commanded_step = None

    def _prune(self) -> None:
        with contextlib.suppress(OSError):  # The next save tries again.
            files = [
                (os.path.basename(path), record)
                for path, record, _ in self.store.newest_first()
                if record is not None and record.kind == self.engine.loop.kind
                if _NAME.fullmatch(os.path.basename(path))
            ]
            for name, record in files[self.keep :]:
                if not record.notes.get("commanded"):
                    self.store.prune(name)
