"""The context manager around ``trainer.run()``."""

from __future__ import annotations

import contextlib
import datetime
import os
import pickle
import sys
from signal import SIGINT, SIGTERM, SIGUSR1
from types import TracebackType
from typing import TYPE_CHECKING, Any, Iterable, NoReturn

from chainer_ext._compat import require_chainer
from chainer_ext._engine.clocks import find_deadline
from chainer_ext._engine.signals import SignalWatch
from chainer_ext._log import logger
from chainer_ext._mpi import snapshots
from chainer_ext._mpi.ranks import CommArgument, mark_collective
from chainer_ext._npz import background
from chainer_ext._state.stateful import Value
from chainer_ext._store.record import Record
from chainer_ext.manager import _result
from chainer_ext.manager._folder import ManagedFolder
from chainer_ext.manager._schedule import make_trigger
from chainer_ext.manager._series import series_of

if TYPE_CHECKING:
    from chainer.training import Trainer

_RUN_TWICE = "cannot run training loop multiple times"  # Chainer's message.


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
            time and write at most 2 MB a second.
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
        from chainer_ext._chainer.state.trainer import TrainerState
        from chainer_ext.manager._policy import ManagerPolicy

        if not isinstance(trainer, chainer.training.Trainer):
            raise TypeError(f"Manager takes a tag and then a Chainer Trainer, not {trainer!r}.")
        if exit_code is not None and exit_code not in range(256):
            raise ValueError(f"exit_code must be from 0 to 255, or None; not {exit_code!r}.")
        self._folder = ManagedFolder(lambda: trainer.out, "trainer", keep, mirror)
        periodic, deadline = make_trigger(trigger), find_deadline(time_limit)
        self._tag = tag
        self._trainer = trainer
        self._given_result = result
        self._result = _result.completed(result)
        self._exit_code = exit_code
        self._watch = SignalWatch([signals] if isinstance(signals, int) else signals)
        adapter = self._adapter = TrainerAdapter.of(trainer, comm)
        assert isinstance(adapter.state, TrainerState)
        adapter.state.tag = str(tag)
        # `resume` merges the saved result, as that depends on how the saved run had ended.
        adapter.state.more_parts["run/result"] = Value(lambda: self._result, lambda saved: None)
        adapter.engine.on_begin.append(self._warn_if_not_entered)
        self._policy = ManagerPolicy(
            adapter, self._watch, periodic, deadline, is_snapshot, self._folder, self._result
        )
        self._allow_to_run = True
        self._recorded = has_finished(trainer)
        self._entered: contextlib.ExitStack | None = None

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
    ) -> bool:
        """Restore the newest undamaged snapshot in ``trainer.out``, or the file at ``path``.

        Args:
            path: One of our snapshots, one of stock Chainer's, or a folder of them.
            allow_pickle: Needed only if a ``serialize`` method of yours stores a Python object, or
                if a save has said that a tracked value is pickled.
            reshard: Go on even if the snapshot is of another number of ranks. The result is then
                no longer the unbroken run's.
            fallback: Resume from this instead, but only if ``trainer.out`` has no snapshot. A
                script that branches from another run's file can then be requeued.

        Returns:
            Whether there was a snapshot.

        Raises:
            SnapshotError: If every snapshot is damaged, or the newest does not fit the trainer,
                which is then unchanged. Also if the mirror cannot be reached.
            FileNotFoundError: If there is nothing at ``path``.
        """
        folder, ranks = self._folder, self._adapter.ranks
        snapshot = self._adapter.resume(
            lambda: folder.resume_candidates(path, fallback),
            allow_pickle=allow_pickle,
            reshard=reshard,
        )
        if snapshot is None:
            return False
        folder.note_resume(snapshot)
        if snapshot.record.tag not in (None, str(self._tag)) and ranks.rank == 0:
            logger.warning(
                "%s was saved under the tag %r, not %r. Give each training a folder of its own.",
                snapshot.path,
                snapshot.record.tag,
                str(self._tag),
            )
        if snapshot.record.reason == "stock":
            saved = ranks.on_root(lambda: _hdnnp_result(snapshot.path, allow_pickle))
        else:
            saved = snapshot.document.get("run", {}).get("result")
        if saved is not None:
            if snapshot.record.reason in ("finished", "stopped"):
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
        self._folder.fetch_from_mirror()
        records = (file.record for file in self._folder.store.newest_first())
        return next((record for record in records if record and record.kind == "trainer"), None)

    def _warn_if_not_entered(self) -> None:
        if self._adapter.interrupted_error is None and self._adapter.ranks.rank == 0:
            logger.warning(
                "The Manager takes no signal and saves nothing, as trainer.run() was called "
                "outside its `with` block."
            )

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
        if self._entered is not None:
            raise RuntimeError("This Manager has been entered already.")
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._watch)  # First, as starting MPI takes a while.
            ranks = self._adapter.ranks
            with self._adapter.taking_folder():
                stack.enter_context(snapshots.holding(ranks, self._trainer.out))
            stack.callback(background.release)
            self._watch.ready(ranks)
            self._adapter.install()
            self._policy.attach()
            stack.callback(self._policy.detach)
            self._entered = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        from chainer_ext._chainer.adapter import BUILD_A_NEW_TRAINER
        from chainer_ext._chainer.layout import has_finished

        stack, self._entered = self._entered or contextlib.ExitStack(), None
        trainer, policy, late = self._trainer, self._policy, None
        with stack:
            if kind is RuntimeError and str(error) == _RUN_TWICE and has_finished(trainer):
                raise RuntimeError(f"{error}. {BUILD_A_NEW_TRAINER}") from None
            if has_finished(trainer) and not self._recorded:
                self._recorded = True
                _result.record(self._result, self._tag, trainer.elapsed_time, trainer.observation)
            if error is not None:
                self._adapter.ranks.fail(error)
            elif policy.interruption is None:
                late = policy.take_late_signal()
        interrupted = policy.interruption is not None and error in (None, policy.interruption)
        if interrupted and self._exit_code is not None:
            raise SystemExit(self._exit_code) from None
        if late is not None:
            raise mark_collective(late)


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
