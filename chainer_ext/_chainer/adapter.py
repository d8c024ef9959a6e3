"""Connects a Chainer trainer to the engine.

A trainer's safe point is after an iteration's last extension, just before Chainer asks the stop
trigger. So the adapter puts a proxy in ``trainer.stop_trigger``, which Chainer also asks once
before the first update. One adapter serves all front ends, in whatever order they were attached.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from typing import Any, Callable, ContextManager, Mapping

from chainer.training import Trainer

from chainer_ext._chainer import layout, reports, stop_triggers
from chainer_ext._chainer.saved_files import SnapshotExtensions
from chainer_ext._chainer.shifts import ShiftScales
from chainer_ext._chainer.state.from_start import FromStart
from chainer_ext._chainer.state.replaced_iterators import ReplacedIterators
from chainer_ext._chainer.state.run_state import RunState
from chainer_ext._chainer.state.trainer import StandInState, TrainerState
from chainer_ext._chainer.stop_condition import StopCondition
from chainer_ext._chainer.trigger_proxy import TriggerProxy
from chainer_ext._engine.checkpointer import Checkpointer, Save
from chainer_ext._engine.clocks import Deadline
from chainer_ext._engine.engine import Engine
from chainer_ext._engine.loop import Loop, Progress, Restored
from chainer_ext._engine.member import Member
from chainer_ext._engine.resuming import Request, nothing_to_train, refusal
from chainer_ext._fs import scratch
from chainer_ext._mpi import snapshots
from chainer_ext._mpi.ranks import CommArgument, Ranks, aborting_if_other_groups_wait, find_ranks
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state.stateful import Notes
from chainer_ext._store.record import FINISHED, INTERRUPTED, Record
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore, wait_for_writer

BUILD_A_NEW_TRAINER = (
    "A trainer runs only once. Build a new one, and resume that. In a notebook, put the code that "
    "builds the trainer in the same cell."
)


class _Escape(BaseException):
    """Carries an error out of Chainer's loop, which prints a traceback for any ``Exception``."""


class TrainerAdapter(Loop, Member):
    """Drives the engine from ``trainer.run()``. Get it with `of`.

    Attributes:
        engine: The engine that the front ends join.
        stop_condition: Decides when the training is finished.
        has_run: Whether ``trainer.run()`` has ever reached a safe point.
        prepare: Set by a Manager inside its block. It joins the engine, and returns its deadline.
    """

    kind = "trainer"

    @classmethod
    def of(cls, trainer: Trainer, comm: CommArgument = None) -> TrainerAdapter:
        """Return the trainer's adapter, installing it if need be. This is local to the rank."""
        adapter: TrainerAdapter = vars(trainer).get("_chainer_ext_adapter") or cls(trainer)
        adapter.install()
        if comm is not None:
            if adapter.engine.has_ranks and find_ranks(comm) is not adapter.ranks:
                raise ValueError(
                    "This trainer already uses another communicator. Pass the same comm to the "
                    "Manager and to each of chainer_ext's extensions."
                )
            adapter._comm = comm
        return adapter

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = self.subject = trainer
        self.engine = Engine(self, self._find_ranks)
        self.stop_condition = StopCondition(trainer)
        self.prepare: Callable[[], Deadline | None] | None = None
        self._is_real = layout.is_real(trainer)
        self._state: RunState = (
            TrainerState(trainer, self.stop_condition) if self._is_real else StandInState(trainer)
        )
        self._shift_scales = self._state.more_parts["run/shift_scales"] = ShiftScales(trainer)
        self._from_start: list[FromStart | ReplacedIterators] = []
        if isinstance(state := self._state, TrainerState):
            later: dict[str, FromStart | ReplacedIterators] = {
                "run/iterators": ReplacedIterators(
                    trainer.updater, state.changes, state.scripted_iterators
                ),
                "run/own_length": self.stop_condition.own_length,
            }
            state.more_parts.update(later)
            self._from_start = list(later.values())
        self._comm: CommArgument = None
        self._proxy: TriggerProxy | None = None
        self._run_wrapper: Callable[..., None] | None = None
        self._earlier_run: Callable[..., None] | None = None
        self._extensions: set[int] = set()
        self.has_run = self._is_finalizing = self._is_in_our_run = False
        trainer._chainer_ext_adapter = self

    @property
    def state(self) -> RunState:
        return self._state

    @property
    def ranks(self) -> Ranks:
        return self.engine.ranks

    @property
    def in_loop(self) -> bool:
        """Whether ``trainer.run()`` is under way, so that a safe point will come."""
        return layout.is_running(self.trainer) and not self._is_finalizing

    def attach(self, extension: object, folder: str | os.PathLike[str] | None = None) -> None:
        """Note an extension that takes part, and hold its folder until it calls `detach`."""
        self._extensions.add(id(extension))
        if folder is not None:
            with self.taking_folder():
                self.engine.hold(extension, folder)

    def taking_folder(self) -> ContextManager[None]:
        """Abort the MPI job if the block finds that another group of ranks has the folder."""
        comm = layout.communicator(self.trainer)
        if comm is None or self._given_comm() is not None:
            return contextlib.nullcontext()
        return aborting_if_other_groups_wait(comm)

    def detach(self, extension: object) -> None:
        """Call this from an extension's ``finalize``. If only this rank is failing, it aborts."""
        self._leave_loop()
        self._extensions.discard(id(extension))
        self.engine.release(extension)
        if not self._extensions and not self._is_in_our_run:
            self._close()

    def resume(
        self, find: snapshots.Find, request: Request, checkpointer: Checkpointer
    ) -> Restored | None:
        """Restore the snapshot that ``find`` leads to. Returns ``None`` if there is none."""
        if not self._is_real or self.has_run:
            raise RuntimeError(
                f"Resume a Trainer before its run(), not during or after it. {BUILD_A_NEW_TRAINER}"
            )
        self.install()
        return self.engine.resume(find, request, checkpointer)

    def track(self, objects: Mapping[str, object]) -> None:
        """Add the script's own objects to the state."""
        if not self._is_real or self.has_run or self.engine.request:
            raise RuntimeError("Call track() before resume() and before trainer.run().")
        self.state.track(objects)

    def progress(self) -> Progress:
        trainer, updater = self.trainer, self.trainer.updater
        # An updater of the user's own need not count epochs.
        epoch = int(getattr(updater, "epoch", None) or 0)
        detail = float(getattr(updater, "epoch_detail", None) or epoch)
        elapsed = layout.elapsed_time(trainer) if self._is_real else trainer.elapsed_time
        return Progress(int(updater.iteration), epoch, detail, float(elapsed))

    def has_epochs(self) -> bool:
        return getattr(self.trainer.updater, "epoch", None) is not None

    def ends_epoch(self) -> bool:
        updater = self.trainer.updater
        return updater.iteration == 0 or bool(getattr(updater, "is_new_epoch", False))

    def may_finish(self) -> bool:
        return self.stop_condition.may_be_reached()

    def is_finished(self, is_eventful: bool) -> bool:
        return self.stop_condition.is_reached(self.engine.ranks, is_eventful)

    def ends_at(self, record: Record) -> bool:
        length, unit = self.stop_condition.length_after_restore() or (math.inf, "")
        return length <= ((record.epoch or 0) if unit == "epoch" else record.iteration)

    def length(self) -> tuple[float, str] | None:
        return stop_triggers.length_of(self.trainer.stop_trigger) or self.stop_condition.length

    def set_length(self, length: int, unit: str) -> str | None:
        return self.stop_condition.set_length(length, unit)

    def optimizers(self) -> Mapping[str, Any]:
        updater = self.trainer.updater
        found = getattr(updater, "get_all_optimizers", lambda: None)()
        if not isinstance(found, Mapping):
            found = {"main": updater.get_optimizer("main")}
        return {name: layout.unwrap(optimizer) for name, optimizer in found.items()}

    def note_set(self, optimizer: Any, key: str, old: Any, new: Any) -> str | None:
        return self._shift_scales.note_set(optimizer, key, old, new)

    def metrics(self) -> Mapping[str, Any]:
        return getattr(self.trainer, "observation", {})

    def directories(self) -> list[str]:
        return [self.trainer.out]

    def result_folder(self) -> str | None:
        # Under `--attach`, a trainer's extensions may write to a folder above its own.
        return str(getattr(self.trainer, "_chainer_ext_extensions_out", self.trainer.out))

    def snapshot(self, reason: str) -> str:
        options = SaveOptions(f"snapshot_iter_{self.progress().iteration}")
        return self.engine.save(Save(SnapshotStore(self.trainer.out), options, reason))

    def obstacle_to_rollback(self) -> str | None:
        return None if self.in_loop else "a rollback works only inside trainer.run()"

    def after_restore(self, restored: Restored, is_live: bool) -> None:
        self.stop_condition.just_resumed = True
        if is_live and isinstance(self._state, TrainerState):
            layout.set_clock(self.trainer, restored.record.notes["elapsed_time"])
            self.ranks.run_on_all(
                functools.partial(self._state.initialize_new_extensions, restored.document)
            )

    def begin(self) -> None:
        if self.engine.restored is not None and self.ranks.rank == 0:
            reports.rewrite_logs(self.trainer)

    def after_rollback(self) -> None:
        reports.rewind_printers(self.trainer)
        self.begin()

    def install(self) -> None:
        """Wrap the trainer's ``stop_trigger`` and ``run``, unless it is past running."""
        trainer, is_real = self.trainer, self._is_real
        if is_real and layout.has_finished(trainer):
            return
        if is_real and scratch.is_in_use():
            trainer.out = scratch.redirect(trainer.out)
        if self._proxy is None or trainer.stop_trigger is not self._proxy:
            if self._proxy is not None:  # The user replaced it, perhaps with a wrapper around it.
                TriggerProxy.retire(self._proxy)
            self.stop_condition.trigger = trainer.stop_trigger
            self._proxy = trainer.stop_trigger = TriggerProxy(trainer.stop_trigger, self._sync)
        if is_real and self._run_wrapper is None:
            self._earlier_run = vars(trainer).get("run")
            self._run_wrapper = trainer.run = functools.partial(self._run, trainer.run)

    def uninstall(self) -> None:
        """Put the trainer's own ``stop_trigger`` and ``run`` back, where ours are in place."""
        trainer = self.trainer
        if self._proxy is not None and trainer.stop_trigger is self._proxy:
            trainer.stop_trigger, self._proxy = self.stop_condition.trigger, None
        if self._run_wrapper is not None and vars(trainer).get("run") is self._run_wrapper:
            del trainer.run
            self._run_wrapper = None
            if self._earlier_run is not None:
                trainer.run = self._earlier_run

    def _given_comm(self) -> CommArgument:
        comm = self._comm
        for extension in self._our_extensions():
            comm = getattr(extension, "_comm", None) if comm is None else comm
        return comm

    def _find_ranks(self) -> Ranks:
        comm = self._given_comm()
        return find_ranks(layout.communicator(self.trainer) if comm is None else comm)

    def _our_extensions(self) -> list[object]:
        entries = layout.extension_entries(self.trainer).values()
        return [entry.extension for entry in entries if layout.is_ours(entry.extension)]

    def _run(self, run: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Stand in for ``trainer.run``."""
        state = self.state
        assert isinstance(state, TrainerState)
        self.install()
        self._is_finalizing, self._is_in_our_run = False, True
        try:
            self.ranks.require_same(sorted(type(e).__name__ for e in self._our_extensions()))
            document = self.engine.restored.document if self.engine.restored else {}
            notes = Notes()
            self.ranks.run_on_all(lambda: state.before_initializers(document, notes))
            self.engine.report(notes)
            self._note_start()
            return run(*args, **kwargs)
        except _Escape as escape:
            error = escape.args[0]
        finally:
            self._is_in_our_run = False
            self._leave_loop()
            self._close()
        raise error

    def _sync(self, trainer: Trainer) -> bool:
        """Stand in for the stop trigger: pass the safe point, and say whether the loop is over."""
        engine = self.engine
        if not engine.is_running:
            self.has_run = True
            self._note_start()
            engine.join(self)
            engine.join(SnapshotExtensions(trainer))
            engine.begin([self.prepare() if self.prepare else None])
        try:
            outcome = engine.step()
            if outcome is None:
                if engine.seeds_cuda:
                    engine.reseed()
                return False
            if outcome == INTERRUPTED:
                raise engine.interrupted()
            if outcome == FINISHED and engine.restored is not None:
                self.ranks.run_on_all(self._refuse_old_result)
        except (InterruptedError, SnapshotError) as error:
            if self._is_in_our_run:
                raise _Escape(error) from None
            raise
        return True

    def _refuse_old_result(self) -> None:
        """Only now is it known that a trigger such as early stopping leaves nothing to train."""
        restored = self.engine.restored
        if restored is None or restored.record.reason != FINISHED:
            return
        if restored.changes and restored.record.iteration == self.progress().iteration:
            raise refusal([nothing_to_train(restored.path, restored.changes)])

    def _note_start(self) -> None:
        for part in self._from_start:
            part.start()

    def _leave_loop(self) -> None:
        error = sys.exc_info()[1]
        if error is not None and self.engine.outcome is None and self.in_loop:
            self.ranks.fail(error)
        self._is_finalizing = True
        wait_for_writer()

    def _close(self) -> None:
        self._extensions.clear()
        self.engine.leave(self.ending_error())
        if not self.engine.is_open:  # Otherwise a Manager's block is still open.
            self.uninstall()

    def ending_error(self) -> BaseException | None:
        """Return what is ending the loop, if it is not ending normally."""
        if self.engine.outcome == INTERRUPTED:
            return InterruptedError()
        # A run inside an `except` block sees that block's exception here.
        return None if self.engine.outcome is not None or not self._is_real else sys.exc_info()[1]
