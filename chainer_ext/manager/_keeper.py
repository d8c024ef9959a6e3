"""The Manager's part at the safe point: periodic snapshots, the interruption and the final one."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
from typing import Any, Callable

from chainer_ext._chainer import layout, stop_triggers
from chainer_ext._chainer.adapter import TrainerAdapter
from chainer_ext._fs import atomic
from chainer_ext._log import logger
from chainer_ext._run import launcher_events, safe_point
from chainer_ext._run.clocks import Deadline, Timer
from chainer_ext._run.signals import SignalWatch, spare_traceback
from chainer_ext._store import catalog

NEWEST = "trainer_snapshot.npz"
PREVIOUS = "trainer_snapshot.previous.npz"
INTERIM_RESULT = "interim_result.pickle"

# Wishes, weakest first. A signal's is its number above _SIGNAL.
_PERIODIC, _TIME_LIMIT, _SIGNAL = 1, 2, 100
# Until a save has been timed: weights and two moments, on a slow network disk.
_GUESSED_SECONDS_PER_WEIGHT_BYTE = 3 / 100e6


class Keeper:
    """Saves when it is time to, and interrupts the run on a signal or near the deadline.

    Attributes:
        newest_is_damaged: Keeps a damaged file from pushing out the whole one before it.
        interruption: The error that ended the run, if one did.
    """

    order = safe_point.INTERRUPTION

    def __init__(
        self,
        gate: TrainerAdapter,
        watch: SignalWatch,
        trigger: Callable[[Any], bool] | None,
        deadline: Deadline | None,
        saves: bool,
    ) -> None:
        self.newest_is_damaged = False
        self.interruption: InterruptedError | None = None
        self._gate = gate
        self._watch = watch
        self._trigger = trigger
        self._deadline = deadline
        self._saves = saves
        self._first_iteration = -1
        self._guessed_save = 0.0

    def begin(self) -> None:
        gate, updater = self._gate, self._gate.trainer.updater
        self._first_iteration = updater.iteration
        # Scripts pass is_snapshot=(rank == 0), but a save takes every rank.
        self._saves = gate.ranks.broadcast(bool(self._saves))
        if not self._saves:
            self._trigger = None
        stop_triggers.start_from_now(self._trigger, gate.trainer)
        if isinstance(self._trigger, Timer):
            self._trigger.start()
        if gate.ranks.rank > 0:
            return
        if self._saves:
            weights = [p.array for p in layout.parameters(gate.trainer) if p.array is not None]
            self._guessed_save = sum(w.nbytes for w in weights) * _GUESSED_SECONDS_PER_WEIGHT_BYTE
        if gate.restored is None and updater.iteration == 0:
            self._warn_of_fresh_start()
        elif gate.restored is None:
            logger.warning(
                "The trainer was loaded without its random state, so this resume is not exact. "
                "Load its snapshot with manager.resume(path) instead."
            )

    def poll(self) -> int:
        if self._watch.received:
            request = _SIGNAL + self._watch.received
        elif self._deadline is not None and self._deadline.is_near(
            self._gate.longest_save or self._guessed_save
        ):
            request = _TIME_LIMIT
        else:
            request = 0
        trainer = self._gate.trainer
        # Like an extension's, the trigger is asked after each update and not before the first.
        if self._trigger is None or trainer.updater.iteration == self._first_iteration:
            return request
        return (request or _PERIODIC) if self._trigger(trainer) else request

    def handle(self, request: int) -> None:
        if request == _PERIODIC:
            timer = self._trigger if isinstance(self._trigger, Timer) else None
            if timer is not None:
                timer.start()
            self._save("periodic", in_background=True, on_failure=timer and timer.retry)
            return
        cause = (
            "the time limit" if request == _TIME_LIMIT else signal.Signals(request - _SIGNAL).name
        )
        if self._saves:
            self._save("time limit" if request == _TIME_LIMIT else cause)
        self._gate.interrupt(self._interrupted(cause))

    def end(self, outcome: str) -> None:
        """Leave the final snapshot, unless it is the one that this run was resumed from."""
        gate = self._gate
        restored = gate.restored
        again = restored is not None and restored.reason == outcome == "finished"
        if not self._saves or (again and gate.trainer.updater.iteration == self._first_iteration):
            return
        self._save(outcome)
        if gate.ranks.rank == 0:
            logger.info("%s %s %s. %s", gate.tag, outcome, self._moment(), self._saved())
            with contextlib.suppress(OSError):
                os.remove(self._path(INTERIM_RESULT))

    def take_late_signal(self) -> InterruptedError | None:
        """Honour a signal that came after the last safe point, so no next training starts."""
        (number,) = self._gate.ranks.allreduce_max([self._watch.received])
        if number and self.interruption is None:
            return self._interrupted(signal.Signals(number).name, late=True)
        return None

    def _interrupted(self, cause: str, late: bool = False) -> InterruptedError:
        gate = self._gate
        if gate.ranks.rank == 0:
            saved = "" if late else " " + self._saved()
            logger.info("%s was interrupted by %s %s.%s", gate.tag, cause, self._moment(), saved)
            if self._saves and not late:
                self._write_interim_result()
            if self._saves:  # A requeued run with nothing saved would start afresh for ever.
                launcher_events.emit("interrupted")
        self.interruption = InterruptedError(f"Chainer training loop is interrupted by {cause}")
        spare_traceback(self.interruption, gate.ranks)
        return self.interruption

    def _save(self, reason: str, **options: Any) -> None:
        previous = None if self.newest_is_damaged else os.path.abspath(self._path(PREVIOUS))
        self._gate.save(
            self._path(NEWEST),
            reason,
            keep_previous=previous,
            on_saved=lambda: setattr(self, "newest_is_damaged", False),
            **options,
        )

    def _write_interim_result(self) -> None:
        # Only HDNNP's own tools read this; a resume takes the result from the snapshot.
        try:
            atomic.write_bytes(self._path(INTERIM_RESULT), pickle.dumps(self._gate.result))
        except Exception as error:
            logger.warning("%s was not written (%s).", self._path(INTERIM_RESULT), error)

    def _warn_of_fresh_start(self) -> None:
        with contextlib.suppress(OSError):
            entries = catalog.scan(self._gate.trainer.out)
            for entry in entries:
                if entry.record is None or entry.record.kind == "trainer":
                    logger.warning(
                        "Starting afresh, although there is a snapshot, %s, which this run may "
                        "replace. To go on from it, call manager.resume() before trainer.run().",
                        entry.path,
                    )
                    return

    def _path(self, name: str) -> str:
        return os.path.join(self._gate.trainer.out, name)

    def _moment(self) -> str:
        updater = self._gate.trainer.updater
        epoch = f"epoch {updater.epoch}, " if hasattr(updater, "epoch") else ""
        return f"at {epoch}iteration {updater.iteration}"

    def _saved(self) -> str:
        return f"Saved {self._path(NEWEST)}." if self._saves else "Snapshots are turned off."
