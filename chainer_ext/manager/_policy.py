"""The Manager's policy: when it saves, and what it says when the run starts and ends."""

from __future__ import annotations

import contextlib
import os
import pickle
from typing import Any, Callable

from chainer_ext._chainer import layout, stop_triggers
from chainer_ext._chainer.adapter import TrainerAdapter
from chainer_ext._chainer.slow_extensions import SlowExtensionGuard
from chainer_ext._chainer.trigger_proxy import overhear
from chainer_ext._engine import launcher_events
from chainer_ext._engine.checkpointer import Checkpointer
from chainer_ext._engine.clocks import Deadline, Timer
from chainer_ext._engine.engine import FINISHED, INTERRUPTED, PlannedSave
from chainer_ext._engine.history import RunFolder
from chainer_ext._engine.interrupter import Interrupter
from chainer_ext._engine.signals import SignalWatch, hide_traceback
from chainer_ext._fs import atomic
from chainer_ext._log import logger
from chainer_ext.manager._folder import NEWEST, ManagedFolder
from chainer_ext.manager._result import INTERIM_RESULT
from chainer_ext.manager._schedule import Trigger

# A snapshot holds the weights and, typically, two moments of each.
_SNAPSHOT_BYTES_PER_WEIGHT_BYTE = 3


class ManagerPolicy:
    """Sets up the engine's checkpointer and interrupter for one Manager.

    Attributes:
        interruption: The error that ended the run, if one did.
    """

    def __init__(
        self,
        adapter: TrainerAdapter,
        watch: SignalWatch,
        trigger: Trigger | Timer | None,
        deadline: Deadline | None,
        saves: bool,
        folder: ManagedFolder,
        result: dict[str, Any],
    ) -> None:
        self.interruption: InterruptedError | None = None
        self._adapter = adapter
        self._engine = adapter.engine
        self._watch = watch
        self._interrupter = Interrupter(adapter.engine, watch)
        self._checkpointer: Checkpointer | None = None
        self._trigger = trigger
        self._deadline = deadline
        self._saves = saves
        self._folder = folder
        self._result = result
        self._guard: SlowExtensionGuard | None = None
        self._saved_at: int | None = None

    def attach(self) -> None:
        """Take part in the next ``trainer.run()``."""
        self._engine.join(self._interrupter)
        self._engine.on_begin.append(self._begin)
        self._engine.on_end.append(self._end)
        self._adapter.interrupted_error = self._interrupted

    def detach(self) -> None:
        """Undo `attach`, and take our patches off the trainer."""
        self._engine.leave(self._interrupter)
        if self._begin in self._engine.on_begin:
            self._engine.on_begin.remove(self._begin)
        self._engine.on_end.remove(self._end)
        if self._checkpointer is not None:
            self._checkpointer.detach()
            self._checkpointer = None
        if self._guard is not None:
            self._engine.leave(self._guard)
            self._engine.last_saves.remove(self._guard.cancel)
            self._guard = None
        self._folder.finish_uploads(self._engine)
        self._adapter.interrupted_error = None
        if self._adapter.has_run:
            self._adapter.uninstall()

    def take_late_signal(self) -> InterruptedError | None:
        """Honour a signal that came after the last safe point, so no next training starts."""
        return self._interrupted(late=True) if self._interrupter.take_signal() else None

    def _begin(self) -> None:
        engine, trainer = self._engine, self._adapter.trainer
        # Scripts pass is_snapshot=(rank == 0), but a save takes every rank.
        self._saves = self._watch.will_save = engine.ranks.broadcast(bool(self._saves))
        weight_bytes = 0
        if self._saves:
            self._checkpointer = Checkpointer(
                engine,
                self._adapter.state,
                self._start_trigger(),
                self._plan,
                resumed_from=engine.restored.record if engine.restored else None,
            )
            self._checkpointer.attach()
            self._saved_at = engine.restored.record.iteration if engine.restored else None
            self._guard = SlowExtensionGuard(engine, trainer, self._save_before_slow_extension)
            engine.join(self._guard)
            engine.last_saves.insert(0, self._guard.cancel)
            self._folder.start_uploads(engine)
            directory = self._folder.store.directory
            engine.folders.insert(
                0, RunFolder(directory, "trainer", "manager.resume({!r})", is_main=True)
            )
        if self._saves and engine.ranks.rank == 0:
            weights = (param.array for param in layout.parameters(trainer))
            weight_bytes = sum(array.nbytes for array in weights if array is not None)
        self._interrupter.add_deadline(
            self._deadline, weight_bytes * _SNAPSHOT_BYTES_PER_WEIGHT_BYTE
        )
        if engine.ranks.rank > 0 or engine.lineage is not None:  # It was resumed, or has run.
            return
        if trainer.updater.iteration == 0:
            self._warn_of_fresh_start()
        else:
            logger.warning(
                "The trainer was loaded without its random state, so this resume is not exact. "
                "Load its snapshot with manager.resume(path) instead."
            )

    def _start_trigger(self) -> Callable[[], bool] | None:
        trigger, trainer = self._trigger, self._adapter.trainer
        if trigger is None or isinstance(trigger, Timer):
            return trigger
        if trigger is self._adapter.stop_condition.trigger:
            return None  # It fires at the end, which is saved in any case.
        if answer := overhear(trainer, trigger):
            return answer
        first = 0

        def restart() -> None:
            nonlocal first
            stop_triggers.start_from_now(trigger, trainer)
            first = trainer.updater.iteration

        restart()
        self._engine.on_rollback.append(restart)
        # Like an extension's, the trigger is asked after each update and not before the first.
        return lambda: trainer.updater.iteration != first and trigger(trainer)

    def _save_before_slow_extension(self, only_if: Callable[[], bool] | None) -> None:
        if self._saved_at != self._adapter.trainer.updater.iteration:
            plan = self._plan("before evaluation")
            options = plan.options._replace(in_background=True, only_if=only_if)
            self._engine.save(self._adapter.state, plan._replace(options=options))

    def _plan(self, reason: str) -> PlannedSave:
        self._saved_at = self._adapter.trainer.updater.iteration
        return self._folder.plan(reason)

    def _end(self, outcome: str) -> None:
        # The other ranks wait, as a launcher may kill the job once one of them has exited.
        self._engine.ranks.run_on_all(lambda: self._folder.finish_uploads(self._engine))
        restored, iteration = self._engine.restored, self._adapter.trainer.updater.iteration
        if outcome == FINISHED and restored is not None and restored.record.iteration == iteration:
            self._engine.say(
                "%s is already at its end, so nothing was trained. To train further, lengthen the "
                "stop trigger. To start over, give the trainer another `out` folder.",
                self._adapter.state.tag,
            )
        saved = self._checkpointer is not None and self._checkpointer.last_path is not None
        if saved and outcome != INTERRUPTED and self._engine.ranks.rank == 0:
            tag = self._adapter.state.tag
            logger.info("%s %s %s. %s", tag, outcome, self._moment(), self._saved())
            with contextlib.suppress(OSError):
                os.remove(self._folder.store.path(INTERIM_RESULT))

    def _interrupted(self, late: bool = False) -> InterruptedError:
        ranks, tag, cause = self._engine.ranks, self._adapter.state.tag, self._interrupter.cause
        if ranks.rank == 0:
            saved = "" if late else " " + self._saved()
            logger.info("%s was interrupted by %s %s.%s", tag, cause, self._moment(), saved)
            if self._saves and not late:
                self._write_interim_result()
            if self._saves:  # A requeued run with nothing saved would start afresh for ever.
                launcher_events.emit("interrupted")
        self.interruption = InterruptedError(f"Chainer training loop is interrupted by {cause}")
        hide_traceback(self.interruption, ranks)
        return self.interruption

    def _write_interim_result(self) -> None:
        # Only HDNNP's own tools read this; a resume takes the result from the snapshot.
        path = self._folder.store.path(INTERIM_RESULT)
        try:
            atomic.write_bytes(path, pickle.dumps(self._result))
        except Exception as error:
            logger.warning("%s was not written (%s).", path, error)

    def _warn_of_fresh_start(self) -> None:
        with contextlib.suppress(OSError):
            for file in self._folder.store.newest_first():
                if file.record is None or file.record.kind == "trainer":
                    logger.warning(
                        "Starting afresh, although there is a snapshot, %s, which this run may "
                        "replace. To go on from it, call manager.resume() before trainer.run().",
                        file.path,
                    )
                    return

    def _moment(self) -> str:
        updater = self._adapter.trainer.updater
        epoch = f"epoch {updater.epoch}, " if hasattr(updater, "epoch") else ""
        return f"at {epoch}iteration {updater.iteration}"

    def _saved(self) -> str:
        path = self._folder.store.path(NEWEST)
        return f"Saved {path}." if self._saves else "Snapshots are turned off."
