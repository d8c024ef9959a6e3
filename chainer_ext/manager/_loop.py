"""The context manager around a training loop of the script's own."""

from __future__ import annotations

import contextlib
import datetime
import os
from signal import SIGINT, SIGTERM, SIGUSR1
from types import TracebackType
from typing import Any, Callable, Iterable

from chainer_ext._engine import launcher_events, probe
from chainer_ext._engine.checkpointer import Checkpointer
from chainer_ext._engine.clocks import Timer, count_and_unit, find_deadline, timer_for
from chainer_ext._engine.engine import FINISHED, INTERRUPTED, STOPPED, Engine
from chainer_ext._engine.history import RunFolder
from chainer_ext._engine.interrupter import Interrupter
from chainer_ext._engine.signals import SignalWatch, hide_traceback
from chainer_ext._fs import scratch
from chainer_ext._fs.files import local_path
from chainer_ext._log import logger
from chainer_ext._mpi.ranks import CommArgument, find_ranks, mark_collective
from chainer_ext._npz import background
from chainer_ext.manager._folder import NEWEST, ManagedFolder
from chainer_ext.manager._loop_commands import LoopCommands
from chainer_ext.manager._loop_state import PlainLoopState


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
    ) -> None:
        if exit_code is not None and exit_code not in range(256):
            raise ValueError(f"exit_code must be from 0 to 255, or None; not {exit_code!r}.")
        is_counted = count_and_unit(trigger)[1] in ("iteration", "epoch")
        if not (trigger is None or callable(trigger) or is_counted or timer_for(trigger)):
            raise ValueError(
                "trigger must be 'auto', a function of the run, None, or a positive period with "
                f"the unit 'iteration', 'epoch', 'second', 'minute' or 'hour'; "
                f"not {trigger!r}."
            )
        directory = scratch.redirect(local_path(out))
        self._folder = ManagedFolder(lambda: directory, PlainLoopState.kind, keep, mirror)
        self._store = self._folder.store
        self._saves, self._trigger, self._exit_code = is_snapshot, trigger, exit_code
        self._deadline = find_deadline(time_limit)
        self._watch = SignalWatch([signals] if isinstance(signals, int) else signals)
        self._engine = Engine(lambda: find_ranks(comm))
        self._interrupter = Interrupter(self._engine, self._watch)
        self._state = PlainLoopState(self._store.path("log"))
        self._commands = LoopCommands(self, self._engine, self._state, self._store)
        self._stack: contextlib.ExitStack | None = None
        self._interruption: InterruptedError | None = None
        self._was_entered = self._has_begun = False
        self._stopped_at: int | None = None

    @property
    def iteration(self) -> int:
        """How often ``step`` has been called, in this launch and those before it."""
        return self._state.iteration

    @property
    def stopped(self) -> bool:
        """Whether a ``stop`` or ``until`` command has ended the run. The loop must test it."""
        return self._stopped_at is not None

    def track(self, **objects: object) -> None:
        """Add objects to each snapshot, as :meth:`Manager.track` does. Call it before ``resume``.

        The ``set`` command changes the tracked optimizers: Chainer's, and any object with a dict
        named ``hyperparam``. Epochs are those of the first tracked object that has an ``epoch``.
        """
        if self._has_begun:
            raise RuntimeError("Call track() before resume() and before the first step().")
        self._state.track(objects)

    def resume(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        fallback: str | os.PathLike[str] | None = None,
        allow_pickle: bool = False,
    ) -> bool:
        """Restore the newest undamaged snapshot, as :meth:`Manager.resume` does.

        Call it just before the loop. It is also the first safe point, where waiting commands run.

        Returns:
            Whether there was a snapshot.
        """
        self._require_block("resume")
        if self._has_begun:
            raise RuntimeError("Call resume() once, and before the first step().")
        self._state.tracker.values.pickle_is_allowed = allow_pickle
        restored = self._engine.resume(
            self._state, lambda: self._folder.resume_candidates(path, fallback), allow_pickle
        )
        if restored is not None:
            self._folder.note_resume(restored)
        self._begin()
        self._sync()
        return restored is not None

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
        if not self._has_begun:
            self._begin()
        if self._stopped_at == self.iteration and self._engine.ranks.rank == 0:
            logger.warning("The run was told to stop, but its loop does not test run.stopped.")
        self._state.advance(metrics, self._engine.ranks.rank == 0)
        self._sync()

    def __enter__(self) -> Run:
        if self._was_entered:
            raise RuntimeError("This Run has been entered already. Make a new one.")
        self._was_entered, engine = True, self._engine
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._watch)  # First, as starting MPI takes a while.
            stack.callback(background.release)
            stack.callback(engine.close)
            stack.callback(self._folder.finish_uploads, engine)
            stack.callback(self._state.close)
            engine.hold(self, self._store.directory)
            self._watch.ready(engine.ranks)
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        stack, self._stack, late = self._stack or contextlib.ExitStack(), None, None
        with stack:
            stack.push(
                lambda _, raised, __: self._commands.close(raised or error or self._interruption)
            )
            if error is not None:
                self._engine.ranks.fail(error)
            elif self._interruption is None:
                if self._has_begun and self._stopped_at != self.iteration:
                    self._end(FINISHED)
                self._wait_for_uploads()
                if self._interrupter.take_signal():  # So that the script starts no next training.
                    late = self._interrupted()
        is_interrupted = self._interruption is not None and error in (None, self._interruption)
        if is_interrupted and self._exit_code is not None:
            raise SystemExit(self._exit_code) from None
        if late is not None:
            raise late

    def _require_block(self, method: str) -> None:
        if self._stack is None:
            raise RuntimeError(f"Call {method}() inside the block `with Run(out) as run:`.")

    def _begin(self) -> None:
        engine, state, self._has_begun = self._engine, self._state, True
        self._saves = self._watch.will_save = engine.ranks.broadcast(bool(self._saves))
        engine.report(engine.ranks.run_on_all(lambda: state.begin(engine.restored)))
        if engine.ranks.rank == 0:
            state.warn_of_prefetching()
        engine.join(self._interrupter)
        if self._saves:
            start = engine.restored.record if engine.restored else None
            Checkpointer(
                engine, state, self._start_trigger(), self._folder.plan, resumed_from=start
            ).attach()
            folder = RunFolder(self._store.directory, state.kind, "run.resume({!r})", is_main=True)
            engine.folders.append(folder)
            self._folder.start_uploads(engine)
        size = engine.ranks.run_on_all(state.size) if self._deadline and self._saves else 0
        self._interrupter.add_deadline(self._deadline, size)
        self._commands.attach()
        engine.on_rollback.append(self._after_rollback)
        engine.begin(state.iteration)
        probe.attach(engine, state, engine.resume_asked)

    def _after_rollback(self) -> None:
        self._stopped_at = None
        if self._engine.ranks.rank == 0:
            self._state.log.write()
            logger.info(
                "The script's loop must count by run.iteration or a tracked iterator. A variable "
                "of its own, as in `for i in range(...)`, does not go back."
            )

    def _start_trigger(self) -> Callable[[], bool] | None:
        trigger, state = self._trigger, self._state
        timer: Timer | None = timer_for(trigger)
        if trigger is None or timer is not None:
            return timer
        if callable(trigger):
            return self._after_each_update(lambda: bool(trigger(self)))
        period, unit = count_and_unit(trigger)
        if unit == "epoch" and state.epoch is None:
            raise ValueError("A trigger in epochs needs an iterator: pass one to track().")
        passed = state.count(unit) // period

        def has_passed_a_multiple() -> bool:
            nonlocal passed
            before, passed = passed, state.count(unit) // period
            return passed > before

        # After a rollback the count has fallen, so this only takes note of it.
        self._engine.on_rollback.append(has_passed_a_multiple)
        return has_passed_a_multiple

    def _after_each_update(self, trigger: Callable[[], bool]) -> Callable[[], bool]:
        """Return ``trigger``, but not asked at the iteration that was restored."""

        def ask() -> bool:
            restored = self._engine.restored
            return self.iteration != (restored.record.iteration if restored else 0) and trigger()

        return ask

    def _sync(self) -> None:
        engine = self._engine
        self._commands.listen()
        engine.sync()
        while engine.rolled_back:
            engine.sync()
        if engine.interruption is not None:
            self._end(INTERRUPTED)
            self._wait_for_uploads()
            raise self._interrupted()
        if not self.stopped and (engine.stopping or self._commands.is_at_length()):
            self._stopped_at = self.iteration
            self._end(STOPPED if engine.stopping else FINISHED)
            engine.stopping = False  # A loop that goes on regardless must go on being saved.
        self._state.reseed()

    def _end(self, outcome: str) -> None:
        engine = self._engine
        engine.end(outcome)
        if engine.ranks.rank == 0:
            self._state.log.write()
        how = f"was interrupted by {self._interrupter.cause}" if outcome == INTERRUPTED else outcome
        saved = f"Saved {self._store.path(NEWEST)}." if self._saves else "Snapshots are turned off."
        engine.say("The run %s at iteration %d. %s", how, self.iteration, saved)

    def _wait_for_uploads(self) -> None:
        # The other ranks wait, as a launcher may kill the job once one of them has exited.
        self._engine.ranks.run_on_all(lambda: self._folder.finish_uploads(self._engine))

    def _interrupted(self) -> InterruptedError:
        ranks = self._engine.ranks
        if self._saves and ranks.rank == 0:  # With nothing saved, a requeue would never end.
            launcher_events.emit("interrupted")
        error = InterruptedError(f"The training loop is interrupted by {self._interrupter.cause}")
        hide_traceback(mark_collective(error), ranks)
        self._interruption = error
        return error
