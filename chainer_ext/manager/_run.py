"""The context manager around a training loop of the script's own."""

from __future__ import annotations

import datetime
import os
from signal import SIGINT, SIGTERM, SIGUSR1
from types import TracebackType
from typing import Any, Iterable, Sequence

from chainer_ext._engine import checkpointer, resuming
from chainer_ext._engine.checkpointer import Trigger
from chainer_ext._engine.clocks import count_and_unit, find_deadline, timer_for
from chainer_ext._engine.resuming import Request
from chainer_ext._fs import scratch
from chainer_ext._fs.files import local_path
from chainer_ext._mpi.ranks import CommArgument
from chainer_ext._steering import receivers
from chainer_ext._steering.executor import Steering, read_on_nan
from chainer_ext._store.record import FINISHED, INTERRUPTED
from chainer_ext.manager._latest import LatestSnapshots, checked_arguments
from chainer_ext.manager._plain_loop import PlainLoop


class Run:
    """Makes a plain training loop safe to signal, kill and steer. It needs no Chainer.

    Inside the ``with`` block, call ``track``, then ``resume``, and then ``step`` at the end of
    each iteration. A block that ends normally leaves a final snapshot. Under MPI, every rank makes
    the same calls.

    Args:
        out: The folder for the snapshots, the ``commands`` file and the ``log``.
        is_snapshot: ``False`` stops on a signal as well, but never saves.
        comm: An mpi4py or ChainerMN communicator. The default is the world under ``mpiexec``.
            ``False`` means this process alone.
        signals: The signals that interrupt the run.
        trigger: When to save in the background: a period such as ``(100, "iteration")``,
            ``(1, "epoch")`` or ``(30, "second")``, a function of the run, or ``None`` for never.
            ``"auto"`` is as for :class:`Manager`.
        exit_code: End an interrupted block in ``SystemExit`` with this status.
        time_limit: As for :class:`Manager`.
        keep: As for :class:`Manager`.
        mirror: As for :class:`Manager`.
        on_nan: As for :class:`CommandsExtension`.
    """

    def __init__(
        self,
        out: str | os.PathLike[str] = "result",
        *,
        is_snapshot: bool = True,
        comm: CommArgument = None,
        signals: Iterable[int] = (SIGINT, SIGTERM, SIGUSR1),
        trigger: Any = "auto",
        exit_code: int | None = None,
        time_limit: float | datetime.timedelta | None = None,
        keep: int | None = None,
        mirror: str | os.PathLike[str] | None = None,
        on_nan: Sequence[str] | str | None = None,
    ) -> None:
        self._watch = checked_arguments(trigger, exit_code, signals, "a function of the run")
        self._trigger, self._exit_code = trigger, exit_code
        self._deadline = find_deadline(time_limit)
        self._directory = directory = scratch.redirect(local_path(out))
        self._loop = PlainLoop(self, directory, comm)
        self._engine = engine = self._loop.engine
        self._opening = self._loop.opening
        self._snapshots = LatestSnapshots(
            engine, lambda: directory, self._make_trigger, keep, mirror
        )
        self._snapshots.is_on, self._snapshots.way_back = is_snapshot, "run.resume({!r})"
        self._snapshots.resume_call = "run.resume() before the loop"
        built_in = receivers.built_in(lambda run: engine)
        self._steering = Steering(
            engine, self._loop.commands, directory, built_in, read_on_nan(on_nan, built_in)
        )
        self._interruption: InterruptedError | None = None
        self._was_entered = False

    @property
    def iteration(self) -> int:
        """How often ``step`` has been called, in this launch and those before it."""
        if self._opening.is_setting_up:
            self._opening.on_reading_a_count()
        return self._loop.iteration

    @property
    def stopped(self) -> bool:
        """Whether a ``stop`` or ``until`` command has ended the run. The loop must test it."""
        if self._opening.is_setting_up:
            self._opening.on_reading_a_count()
        return self._loop.stopped_at is not None

    def track(self, **objects: object) -> None:
        """Add objects to each snapshot, as :meth:`Manager.track` does. Call it before ``resume``.

        The ``set`` command changes the tracked optimizers: Chainer's, and any object with a dict
        named ``hyperparam``. Epochs are those of the first tracked object that has an ``epoch``.
        """
        if self._engine.is_running or self._engine.request:
            raise RuntimeError("Call track() before resume() and before the first step().")
        self._loop.track(objects)

    def resume(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        fallback: str | os.PathLike[str] | None = None,
        allow_pickle: bool = False,
        reshard: bool = False,
        accept_changes: bool = False,
    ) -> bool:
        """Restore the newest undamaged snapshot, as :meth:`Manager.resume` does.

        Call it just before the loop. It is also the first safe point, where waiting commands run.

        Returns:
            Whether there was a snapshot. One that was taken before the loop began does not count.
        """
        self._require_block("resume")
        if self._engine.is_running:
            raise RuntimeError("Call resume() once, and before the first step().")
        self._loop.state.forget_script()
        request = Request(allow_pickle, reshard, accept_changes, bool(path), fallback)
        restored = self._engine.resume(
            lambda: self._snapshots.candidates(path, fallback), request, self._snapshots
        )
        self._begin()
        self._pass_safe_point()
        self._opening.after_resume()
        return restored is not None and self._opening.has_entered

    def step(self, **metrics: object) -> None:
        """End an iteration. This is the safe point, so make it the loop's last statement.

        It advances ``iteration``, runs the commands that are due, and may save.

        Args:
            metrics: Numbers for ``chainer-ext status`` and ``plot``. A ``Variable`` or an array
                of one element counts as a number, and any other value is left out.

        Raises:
            InterruptedError: After a signal or near the time limit, once all is saved.
        """
        self._require_block("step")
        if self._interruption is not None:
            raise self._interruption
        if not self._engine.is_running:
            self._begin()
        if not (self._opening.has_stepped or self._opening.first_step()):
            return
        if self._loop.stopped_at == self._loop.iteration:
            self._engine.warn("The run was told to stop, but its loop does not test run.stopped.")
        self._loop.advance(metrics)
        self._pass_safe_point()

    def __enter__(self) -> Run:
        if self._was_entered:
            raise RuntimeError("This Run has been entered already. Make a new one.")
        self._was_entered = True
        self._engine.open(self._watch, self._directory)
        self._loop.variables.note_frames()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        is_over = self._interruption is not None or self._loop.stopped_at == self._loop.iteration
        try:
            if error is None and self._engine.is_running and not is_over:
                self._opening.has_entered = True
                self._engine.ranks.run_on_all(self._refuse_old_result)
                self._engine.end(FINISHED)
        except BaseException as failure:
            self._engine.close(failure)
            raise
        finally:
            self._loop.variables.forget_frames()
        self._engine.close(error, self._exit_code)

    def _require_block(self, method: str) -> None:
        if not self._engine.is_open:
            raise RuntimeError(f"Call {method}() inside the block `with Run(out) as run:`.")

    def _begin(self) -> None:
        for member in (self._loop, self._snapshots, self._steering):
            self._engine.join(member)
        self._engine.begin([self._deadline])

    def _make_trigger(self) -> Trigger:
        trigger = self._trigger
        if trigger is None:
            return None
        if callable(trigger):
            return checkpointer.after_each_update(self._engine, lambda: trigger(self))
        period, unit = count_and_unit(trigger)
        if unit == "epoch" and not self._loop.has_epochs():
            raise ValueError("A trigger in epochs needs an iterator: pass one to track().")
        return timer_for(trigger) or checkpointer.every(self._engine, period, unit)

    def _pass_safe_point(self) -> None:
        engine = self._engine
        # A loop that goes on after a stop must go on being saved.
        engine.stopping, engine.outcome = False, None
        self._steering.listen()
        outcome = engine.step()
        if outcome == INTERRUPTED:
            self._interruption = engine.interrupted()
            raise self._interruption
        if outcome is not None:
            self._loop.stopped_at = self._loop.iteration
        engine.reseed()

    def _refuse_old_result(self) -> None:
        """Only the script knows its loop's length, so only now is it clear that none was left."""
        restored = self._engine.restored
        if restored is not None and restored.changes:
            record = restored.record
            if record.reason == FINISHED and record.iteration == self._loop.iteration:
                raise resuming.refusal([resuming.nothing_to_train(restored.path, restored.changes)])
