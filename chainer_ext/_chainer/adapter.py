"""Connects a Chainer trainer to the engine.

A trainer's safe point is after an iteration's last extension, just before Chainer asks the stop
trigger. So the adapter puts a proxy in ``trainer.stop_trigger``, which Chainer also asks once
before the first update. One adapter serves all front ends, in whatever order they were attached.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any, Callable, ContextManager, Mapping

from chainer.training import Trainer

from chainer_ext._chainer import layout, reports
from chainer_ext._chainer.cuda_random import CudaRandom
from chainer_ext._chainer.resharding import TrainerResharder
from chainer_ext._chainer.state.data import warn_of_prefetching
from chainer_ext._chainer.state.trainer import StandInState, TrainerState
from chainer_ext._chainer.stop_condition import StopCondition
from chainer_ext._chainer.trigger_proxy import TriggerProxy
from chainer_ext._engine import probe
from chainer_ext._engine.engine import FINISHED, INTERRUPTED, STOPPED, Engine, Restored
from chainer_ext._engine.rewinder import Rewinder
from chainer_ext._engine.safe_point import require_same
from chainer_ext._fs import scratch
from chainer_ext._mpi import snapshots
from chainer_ext._mpi.ranks import (
    CommArgument,
    Ranks,
    aborting_if_other_groups_wait,
    find_ranks,
    mark_collective,
)
from chainer_ext._npz import background
from chainer_ext._state.stateful import Notes

BUILD_A_NEW_TRAINER = (
    "A trainer runs only once. Build a new one, and resume that. In a notebook, put the code that "
    "builds the trainer in the same cell."
)


class _Escape(BaseException):
    """Carries an error out of Chainer's loop, which prints a traceback for any ``Exception``."""


class TrainerAdapter:
    """Drives the engine from ``trainer.run()``. Get it with `of`.

    Attributes:
        engine: The engine that the front ends join.
        state: What its snapshots hold.
        stop_condition: Decides when the training is finished.
        has_run: Whether ``trainer.run()`` has ever reached a safe point.
        interrupted_error: Set by a Manager inside its block. It returns the error that
            ``trainer.run()`` raises after an interruption.
    """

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
        self.trainer = trainer
        self.engine = Engine(self._find_ranks)
        self.stop_condition = StopCondition(trainer)
        is_real = layout.is_real(trainer)
        self.state = (
            TrainerState(trainer, self.stop_condition) if is_real else StandInState(trainer)
        )
        self.interrupted_error: Callable[[], BaseException] | None = None
        self._comm: CommArgument = None
        self._proxy: TriggerProxy | None = None
        self._run_wrapper: Callable[..., None] | None = None
        self._earlier_run: Callable[..., None] | None = None
        self._cuda: CudaRandom | None = None
        self._extensions: set[int] = set()
        self.has_run = self._has_begun = self._is_finalizing = self._is_in_our_run = False
        self.engine.on_rollback.append(self._rewind_reports)
        trainer._chainer_ext_adapter = self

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
        """Guard the locking of a folder, for which several groups of ranks may compete."""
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
        self, find: snapshots.Find, *, allow_pickle: bool = False, reshard: bool = False
    ) -> Restored | None:
        """Restore the snapshot that ``find`` leads to. Returns ``None`` if there is none."""
        if not isinstance(self.state, TrainerState) or self.has_run:
            raise RuntimeError(
                f"Resume a Trainer before its run(), not during or after it. {BUILD_A_NEW_TRAINER}"
            )
        self.install()
        self.state.note_script()
        self.state.tracker.values.pickle_is_allowed = allow_pickle
        resharder = TrainerResharder(self.trainer, self.state, self.ranks) if reshard else None
        restored = self.engine.resume(self.state, find, allow_pickle, resharder)
        if restored is not None and not restored.document:
            self.engine.say(
                "It is stock Chainer's, without random state, so this resume is not exact."
            )
        return restored

    def track(self, objects: Mapping[str, object]) -> None:
        """Add the script's own objects to the state."""
        if not isinstance(self.state, TrainerState) or self.has_run or self.engine.resume_asked:
            raise RuntimeError("Call track() before resume() and before trainer.run().")
        self.state.tracker.track(objects)

    def rewinder(self, save_present: Callable[[], object]) -> Rewinder | None:
        """Return what takes the trainer back to a snapshot, or ``None`` if it is not running."""
        if not self.in_loop:
            return None

        def restore(find: snapshots.Find) -> None:
            layout.restart_clock(self.trainer)
            self.engine.resume(self.state, find, self.engine.allows_pickle, live=True)

        folders = [self.trainer.out, *(folder.directory for folder in self.engine.folders)]
        folders = list(dict.fromkeys(map(os.path.abspath, folders)))
        return Rewinder(self.engine, self.state.kind, folders, save_present, restore)

    def install(self) -> None:
        """Wrap the trainer's ``stop_trigger`` and ``run``, unless it is past running."""
        trainer, is_real = self.trainer, isinstance(self.state, TrainerState)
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
        extensions = [entry.extension for entry in layout.extension_entries(self.trainer).values()]
        return [
            extension
            for extension in extensions
            if any(kind.__module__.startswith("chainer_ext.") for kind in type(extension).__mro__)
        ]

    def _restored_document(self) -> dict[str, Any]:
        return self.engine.restored.document if self.engine.restored else {}

    def _run(self, run: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Stand in for ``trainer.run``."""
        state = self.state
        assert isinstance(state, TrainerState)
        self.install()
        self._is_finalizing, self._is_in_our_run = False, True
        try:
            require_same(self.ranks, sorted(type(e).__name__ for e in self._our_extensions()))
            document = self._restored_document()
            notes = Notes()
            self.ranks.run_on_all(lambda: state.before_initializers(document, notes))
            self.engine.report(notes)
            return run(*args, **kwargs)
        except _Escape as escape:
            error = escape.args[0]
        finally:
            self._is_in_our_run = False
            self._leave_loop()
            self._close()
        raise error

    def _begin(self) -> None:
        self.has_run = self._has_begun = True
        if isinstance(self.state, TrainerState):
            state, notes = self.state, Notes()
            self.ranks.run_on_all(lambda: state.after_initializers(self.engine.restored, notes))
            if layout.has_worker_processes(self.trainer.updater):
                notes.warnings.append(
                    "MultiprocessParallelUpdater's workers keep iterators and generators that no "
                    "snapshot can reach, so a resume will not be exact. ParallelUpdater and "
                    "ChainerMN resume exactly."
                )
            cuda = CudaRandom(state.parameters(), state.cuda_seeds)
            notes.warnings.extend(cuda.warnings())
            self._cuda = cuda if cuda.is_active else None
            self.engine.report(notes)
            if self.ranks.rank == 0:
                warn_of_prefetching(layout.iterators(self.trainer))
                if self.engine.restored is not None:
                    reports.rewrite_logs(self.trainer)
            self.engine.begin(self.trainer.updater.iteration)
            probe.attach(self.engine, state, self.engine.resume_asked)

    def _rewind_reports(self) -> None:
        reports.rewind_printers(self.trainer)
        if self.ranks.rank == 0:
            reports.rewrite_logs(self.trainer)

    def _sync(self, trainer: Trainer) -> bool:
        """Stand in for the stop trigger: pass the safe point, and say whether the loop is over."""
        engine, stop = self.engine, self.stop_condition
        just_resumed = False
        if not self._has_begun:
            just_resumed = engine.restored is not None
            self._begin()
        elif isinstance(self.state, TrainerState):
            self.state.observe_step()
        cuda = None if self._cuda is None or layout.is_yet_to_fork(trainer.updater) else self._cuda
        if cuda is not None:
            cuda.observe()
        ranks = engine.ranks
        # While the end is out of reach and nobody has a request, one reduction is enough.
        eventful = engine.sync(ranks.size > 1 and stop.may_be_reached())
        while engine.rolled_back:
            just_resumed = True
            eventful = engine.sync(ranks.size > 1 and stop.may_be_reached())
        if engine.interruption is not None and self.interrupted_error is not None:
            engine.end(INTERRUPTED)
            error = mark_collective(self.interrupted_error())
            raise _Escape(error) if self._is_in_our_run else error
        if engine.stopping or stop.is_reached(ranks, just_resumed, eventful):
            if engine.outcome is None:
                engine.end(STOPPED if engine.stopping else FINISHED)
            return True
        if cuda is not None:
            cuda.reseed(trainer.updater.iteration)
        return False

    def _leave_loop(self) -> None:
        error = sys.exc_info()[1]
        if error is not None and self.engine.outcome is None and self.in_loop:
            self.ranks.fail(error)
        self._is_finalizing = True
        background.wait()

    def _close(self) -> None:
        if self._has_begun and isinstance(self.state, TrainerState):
            self.state.after_run()
        self._has_begun = False
        self._extensions.clear()
        if self._cuda is not None:
            self._cuda.close()
        self.engine.close()
        if self.interrupted_error is None:  # Otherwise a Manager's block is still open.
            self.uninstall()
