"""The context manager around ``trainer.run()``."""

from __future__ import annotations

import datetime
import os
import pickle
import sys
import weakref
from signal import SIGINT, SIGTERM, SIGUSR1
from types import TracebackType
from typing import TYPE_CHECKING, Any, Iterable, NoReturn

from chainer_ext._compat import require_chainer
from chainer_ext._engine import checkpointer
from chainer_ext._engine.checkpointer import Trigger
from chainer_ext._engine.clocks import Deadline, count_and_unit, find_deadline, timer_for
from chainer_ext._engine.resuming import Request
from chainer_ext._log import logger
from chainer_ext._mpi.ranks import CommArgument, mark_collective
from chainer_ext._state.stateful import Value
from chainer_ext._store.record import FINISHED, STOPPED, Record
from chainer_ext.manager import _result
from chainer_ext.manager._latest import LatestSnapshots, checked_arguments
from chainer_ext.manager._series import series_of

if TYPE_CHECKING:
    from chainer.training import Trainer

_RUN_TWICE = "cannot run training loop multiple times"  # Chainer's message.

# A second trainer may go on with the updater of the first, which is no resume.
_used_updaters: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Manager:
    """Makes a training safe to signal or kill, and resumes it bit for bit.

    Inside the ``with`` block, a signal to any rank stops all ranks at the same iteration, saves
    ``trainer_snapshot.npz`` in ``trainer.out``, and raises ``InterruptedError`` out of
    ``trainer.run()``. A run that ends normally leaves a final snapshot and is added to ``result``.
    Under MPI, every rank makes the same calls.

    Args:
        tag: Names this training in messages, snapshots and ``result``.
        trainer: The Chainer trainer.
        result: A dict with ``training_time`` and ``observation`` that several trainings share.
        is_snapshot: ``False`` stops on a signal as well, but never saves.
        comm: An mpi4py or ChainerMN communicator. The default is the ChainerMN optimizer's, else
            the world under ``mpiexec``. ``False`` means this process alone.
        signals: The signals that interrupt the run.
        trigger: When to save in the background: any Chainer trigger, a time such as
            ``(30, "second")`` or ``(2, "hour")``, or ``None`` for never. ``"auto"`` picks the
            shortest interval, from 5 seconds to 10 minutes, at which saves take at most 1% of the
            time and write at most 2 MB a second. Between them it holds a newer state in memory,
            which is saved if the training dies.
        exit_code: End an interrupted block in ``SystemExit`` with this status.
        time_limit: Stop as on a signal before this many seconds, or this ``timedelta``, have
            passed since the Manager was made. The default follows ``SLURM_JOB_END_TIME``;
            ``math.inf`` sets no limit.
        keep: How many older snapshots to keep in ``older/``, spaced ever wider into the past. The
            default is up to 8, as far as they fit in 1 GiB.
        mirror: An fsspec URL, such as ``s3://bucket/run``, that the newest snapshots are copied to
            and that ``resume`` looks in. It needs the extra ``remote``.
    """

    def __init__(
        self,
        tag: Any,
        trainer: Trainer,
        result: dict[str, Any] | None = None,
        is_snapshot: bool = True,
        *,
        comm: CommArgument = None,
        signals: Iterable[int] = (SIGINT, SIGTERM, SIGUSR1),
        trigger: Any = "auto",
        exit_code: int | None = None,
        time_limit: float | datetime.timedelta | None = None,
        keep: int | None = None,
        mirror: str | os.PathLike[str] | None = None,
    ) -> None:
        require_chainer()
        import chainer

        from chainer_ext._chainer.adapter import TrainerAdapter
        from chainer_ext._chainer.layout import has_finished

        if not isinstance(trainer, chainer.training.Trainer):
            raise TypeError(f"Manager takes a tag and then a Chainer Trainer, not {trainer!r}.")
        self._watch = checked_arguments(trigger, exit_code, signals, "a Chainer trigger")
        self._tag, self._trainer, self._trigger, self._exit_code = tag, trainer, trigger, exit_code
        self._deadline = find_deadline(time_limit)
        self._given_result = result
        self._result = _result.completed(result)
        adapter = self._adapter = TrainerAdapter.of(trainer, comm)
        self._engine = engine = adapter.engine
        self._snapshots = LatestSnapshots(
            engine, lambda: trainer.out, self._make_trigger, keep, mirror
        )
        self._snapshots.is_on = is_snapshot
        self._snapshots.way_back = "manager.resume({!r})"
        self._snapshots.resume_call = "manager.resume() before trainer.run()"
        self._overheard: Trigger = None
        adapter.tag, adapter.prepare = str(tag), self._prepare
        # `resume` merges the saved result, as that depends on how the saved run had ended.
        adapter.state.more_parts["run/result"] = Value(lambda: self._result, lambda saved: None)
        self._allow_to_run = True
        self._recorded = has_finished(trainer)

    @property
    def result(self) -> dict[str, Any]:
        """The ``training_time`` and last ``observation`` of the trainings that have finished."""
        return self._result

    @property
    def allow_to_run(self) -> bool:
        """The answer of ``check_to_resume``, and ``True`` before it is called."""
        return self._allow_to_run

    def track(self, **objects: object) -> None:
        """Add objects to each snapshot, and have ``resume`` restore them in place.

        Call it before ``resume``. Each rank tracks its own objects.

        Args:
            objects: By name: anything with ``serialize``, or with ``state_dict`` and
                ``load_state_dict``; arrays; random generators; Python's containers; and
                instances of ordinary classes, with all that they hold.

        Raises:
            TypeError: For a number or another value that cannot be changed in place.
        """
        self._adapter.track(objects)

    def resume(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        fallback: str | os.PathLike[str] | None = None,
        allow_pickle: bool = False,
        reshard: bool = False,
        accept_changes: bool = False,
    ) -> bool:
        """Restore the newest undamaged snapshot in ``trainer.out``, or the file at ``path``.

        Args:
            path: One of our snapshots, one of stock Chainer's, or a folder of them.
            allow_pickle: Needed only if a ``serialize`` method of yours stores a Python object, or
                if a save has said that a tracked value is pickled.
            reshard: Go on even if the snapshot is of another number of ranks. The result is then
                no longer the unbroken run's.
            accept_changes: Go on even if the dataset has other examples, if the snapshot has
                another tag or lacks a value that the training needs, or if it ends a finished run
                whose settings the script has changed.
            fallback: Resume from this instead, but only if ``trainer.out`` has no snapshot. A
                script that branches from another run's file can then be requeued.

        Returns:
            Whether there was a snapshot.

        Raises:
            SnapshotError: If every snapshot is damaged, or the newest does not fit the trainer,
                which is then unchanged. Also if the mirror cannot be reached.
            FileNotFoundError: If there is nothing at ``path``.
        """
        request = Request(allow_pickle, reshard, accept_changes, bool(path), fallback)
        snapshot = self._adapter.resume(
            lambda: self._snapshots.candidates(path, fallback), request, self._snapshots
        )
        if snapshot is None:
            return False
        ranks = self._engine.ranks
        if snapshot.record.reason == "stock":
            saved = ranks.on_root(lambda: _hdnnp_result(snapshot.path, allow_pickle))
        else:
            saved = snapshot.document.get("run", {}).get("result")
        if saved is not None:
            if snapshot.record.reason in (FINISHED, STOPPED):
                seconds = snapshot.record.notes["elapsed_time"]
                _result.retract(self._result, saved, self._tag, seconds)
            _result.merge(self._result, saved)
        return True

    def check_to_resume(self, resume_tag: Any, *, allow_pickle: bool = False) -> None:
        """Decide ``allow_to_run`` in a loop of trainings that was interrupted at ``resume_tag``.

        That training is resumed. One that had finished before it is skipped. Any other may run:
        from its own snapshot if this series of trainings wrote that, and otherwise afresh.

        Raises:
            FileNotFoundError: If the tag is this one's, and there is no snapshot.
        """
        out, tag = self._trainer.out, str(self._tag)
        series = series_of(tag, str(resume_tag), self._given_result)
        if resume_tag != self._tag:
            newest = self._adapter.ranks.on_root(self._newest_record)
            self._allow_to_run = newest is None or not series.skips(tag, newest)
            if self._allow_to_run and (newest is None or series.resumes(tag, newest)):
                self.resume(allow_pickle=allow_pickle)
            return
        if not self.resume(allow_pickle=allow_pickle):
            raise mark_collective(
                FileNotFoundError(
                    f"{out} has no snapshot to resume {resume_tag!r} from. Check the folder, or "
                    "call resume(), which starts afresh when there is none."
                )
            )
        if restored := self._adapter.engine.restored:
            series.note_resumed(restored.record)
        self._allow_to_run = True

    def _newest_record(self) -> Record | None:
        self._snapshots.candidates(None, None)  # It brings the folder up to date with the mirror.
        records = (file.record for file in self._snapshots.store.newest_first())
        return next((record for record in records if record and record.kind == "trainer"), None)

    def _prepare(self) -> Deadline | None:
        """Take part in the ``trainer.run()`` that has reached its first safe point."""
        from chainer_ext._chainer.slow_extensions import SlowExtensionGuard

        engine = self._engine
        if not engine.is_open:
            engine.warn(
                "The Manager takes no signal and saves nothing, as trainer.run() was called "
                "outside its `with` block."
            )
            return None
        engine.join(self._snapshots)
        engine.join(SlowExtensionGuard(self._snapshots, self._trainer))
        engine.join(_result.InterimResult(self._snapshots, self._result))
        updater = self._trainer.updater
        is_new = id(updater) not in _used_updaters
        _used_updaters[id(updater)] = updater
        if engine.lineage is None and updater.iteration and is_new:
            engine.warn(
                "The trainer was loaded without its random state, so this resume is not exact. "
                "Load its snapshot with manager.resume(path) instead."
            )
        return self._deadline

    def _make_trigger(self) -> Trigger:
        from chainer_ext._chainer import stop_triggers
        from chainer_ext._chainer.trigger_proxy import overhear

        trigger, trainer = self._trigger, self._trainer
        if trigger is None or trigger is self._adapter.stop_condition.trigger:
            return None  # A stop trigger fires at the end, which is saved in any case.
        if not callable(trigger):
            return timer_for(trigger) or checkpointer.every(self._engine, *count_and_unit(trigger))
        self._overheard = self._overheard or overhear(trainer, trigger)
        if self._overheard is not None:
            return self._overheard
        stop_triggers.start_from_now(trigger, trainer)
        return checkpointer.after_each_update(self._engine, lambda: trigger(trainer))

    if not TYPE_CHECKING:  # A type checker would accept any attribute.

        def __getattr__(self, name: str) -> NoReturn:
            is_extending = sys._getframe(1).f_code.co_name == "extend"
            if is_extending and name in ("default_name", "priority"):
                raise TypeError(
                    "A Manager is not an extension. Instead of trainer.extend(manager), write "
                    "`with manager:` and call manager.resume() and trainer.run() inside it."
                )
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __enter__(self) -> Manager:
        if self._engine.is_open:
            raise RuntimeError("This Manager has been entered already.")
        self._adapter.install()
        with self._adapter.taking_folder():
            self._engine.open(self._watch, self._trainer.out)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        from chainer_ext._chainer.adapter import BUILD_A_NEW_TRAINER
        from chainer_ext._chainer.layout import has_finished

        trainer, adapter = self._trainer, self._adapter
        is_run_twice = kind is RuntimeError and str(error) == _RUN_TWICE and has_finished(trainer)
        if has_finished(trainer) and not self._recorded:
            self._recorded = True
            _result.record(self._result, self._tag, trainer.elapsed_time, trainer.observation)
        try:
            self._engine.close(error, self._exit_code)
        finally:
            if adapter.has_run:
                adapter.uninstall()
        if is_run_twice:
            raise RuntimeError(f"{error}. {BUILD_A_NEW_TRAINER}") from None


def _hdnnp_result(snapshot: str, allow_pickle: bool) -> Any:
    """Return the result that HDNNP's own Manager left beside its snapshot, if it may be read."""
    path = os.path.join(os.path.dirname(snapshot), _result.INTERIM_RESULT)
    if not os.path.isfile(path):
        return None
    if not allow_pickle:
        logger.warning("%s is a pickle, and is not read without allow_pickle=True.", path)
        return None
    with open(path, "rb") as file:
        return pickle.load(file)
