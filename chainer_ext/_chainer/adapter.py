"""A trainer's safe point: after an iteration's last extension, before its stop trigger is asked.

One gate wraps ``trainer.stop_trigger`` and serves every front end, in whatever order they were
attached. The loop also passes it once before the first update.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from typing import Any, Callable

import chainer

from chainer_ext._chainer import data_state, layout, saving
from chainer_ext._chainer.cuda_random import CudaRandom
from chainer_ext._chainer.stop_condition import StopCondition
from chainer_ext._chainer.trainer_state import TrainerState
from chainer_ext._chainer.trigger_proxy import TriggerProxy
from chainer_ext._log import logger
from chainer_ext._npz import background
from chainer_ext._npz.writer import write_npz
from chainer_ext._run import snapshots
from chainer_ext._run.generators import CudaSeeds
from chainer_ext._run.ranks import Ranks, find_ranks, mark_collective
from chainer_ext._run.safe_point import Participant, SafePoint, require_same
from chainer_ext._store import catalog
from chainer_ext._store.record import Record


class _Escape(BaseException):
    """Carries an error out of Chainer's loop, which prints a traceback for any ``Exception``."""


class TrainerAdapter:
    """Runs the safe point of one trainer. Get it with ``TrainerAdapter.of``.

    Attributes:
        on_begin: Called on every rank before the first crossing.
        on_end: Called on every rank with ``"finished"`` or ``"stopped"`` when the loop ends
            normally. The state is still whole, and ``save`` still works.
        outcome: ``"finished"``, ``"stopped"``, ``"interrupted"``, or ``None`` before or on a crash.
        restored: The record of the snapshot that was restored, if any.
        resume_asked: Whether a resume was asked for, even if there was nothing to restore.
        tag: The Manager's, written into every snapshot like its ``result``.
        is_managed: Whether a Manager's block is open.
        longest_save: Seconds, on rank 0.
    """

    @classmethod
    def of(cls, trainer: Any, comm: Any = None) -> TrainerAdapter:
        """Return the trainer's gate, installing it if need be. This is local to the rank."""
        gate: TrainerAdapter = vars(trainer).get("_chainer_ext_gate") or cls(trainer)
        gate._wrap_stop_trigger()
        if comm is not None:
            if "point" in vars(gate) and find_ranks(comm) is not gate.ranks:
                raise ValueError(
                    "This trainer already uses another communicator. Pass the same comm to the "
                    "Manager and to each of chainer_ext's extensions."
                )
            gate._comm = comm
        return gate

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.on_begin: list[Callable[[], object]] = []
        self.on_end: list[Callable[[str], object]] = []
        self.outcome: str | None = None
        self.restored: Record | None = None
        self.resume_asked = False
        self.tag: str | None = None
        self.result: Any = None
        self.is_managed = False
        self.longest_save = 0.0
        self._comm: Any = None
        self._proxy: TriggerProxy | None = None
        self._ending = StopCondition(trainer)
        self._state = (
            TrainerState(trainer) if isinstance(trainer, chainer.training.Trainer) else None
        )
        self._seeds = CudaSeeds()
        self._cuda: CudaRandom | None = None
        self._begun = self._stopping = self._closed = self._run_is_ours = False
        self._folders: dict[str, contextlib.ExitStack] = {}
        trainer._chainer_ext_gate = self
        if self._state is not None:
            trainer.run = functools.partial(self._run, self._state, trainer.run)

    @functools.cached_property
    def point(self) -> SafePoint:
        """The safe point. All ranks reach for it together the first time."""
        comm = self._comm
        for entry in layout.extension_entries(self.trainer).values():
            if comm is None and _is_ours(entry.extension):
                comm = getattr(entry.extension, "_comm", None)
        return SafePoint(find_ranks(layout.communicator(self.trainer) if comm is None else comm))

    @property
    def ranks(self) -> Ranks:
        return self.point.ranks

    @property
    def length(self) -> tuple[float, str] | None:
        """The period and unit given to ``set_length``, if it was called."""
        return self._ending.length

    @property
    def in_loop(self) -> bool:
        """Whether ``trainer.run()`` is under way, so that the safe point will be crossed."""
        return layout.is_running(self.trainer) and not self._closed

    def join(self, participant: Participant, folder: str | os.PathLike[str] | None = None) -> None:
        """Add a participant, and hold ``folder`` (by default ``trainer.out``) until ``close``."""
        self.point.join(participant)
        self.hold(self.trainer.out if folder is None else folder)

    def hold(self, folder: str | os.PathLike[str]) -> None:
        """Keep other jobs out of a folder until ``close``."""
        path = os.path.abspath(folder)
        if path not in self._folders:
            stack = contextlib.ExitStack()
            stack.enter_context(snapshots.holding(self.ranks, folder))
            self._folders[path] = stack

    def close(self) -> None:
        """Finish the write in flight, and let go. If this rank alone is failing, abort the job."""
        error = sys.exc_info()[1]
        if error is not None and self.outcome is None and self.in_loop:
            self.ranks.fail(error)
        self._closed = True
        background.wait()
        if self._cuda is not None:
            self._cuda.close()
        while self._folders:
            self._folders.popitem()[1].close()

    def stop(self) -> None:
        """End the loop normally at this safe point, or at the next. Call it on every rank."""
        self._stopping = True

    def interrupt(self, error: BaseException) -> None:
        """Raise ``error`` out of ``trainer.run()``, with no traceback from Chainer."""
        self.outcome = "interrupted"
        mark_collective(error)
        raise _Escape(error) if self._run_is_ours else error

    def set_length(self, length: float, unit: str) -> str | None:
        """End the run at this epoch or iteration. Returns a caveat for the user, or ``None``."""
        return self._ending.set_length(length, unit)

    def save(
        self,
        path: str | os.PathLike[str],
        reason: str,
        *,
        notes: dict[str, Any] | None = None,
        on_saved: Callable[[], object] | None = None,
        **options: Any,
    ) -> None:
        """Save a snapshot that resumes exactly, with the options of ``snapshots.save``."""
        state, updater, started = self._state, self.trainer.updater, time.monotonic()
        if state is None:
            self.ranks.on_root(
                lambda: write_npz(path, saving.as_arrays(saving.collect(self.trainer)))
            )
            return

        def saved() -> None:
            self.longest_save = max(self.longest_save, time.monotonic() - started)
            if on_saved is not None:
                on_saved()

        run = {
            "result": self.result,
            "length": self._ending.capture_length(),
            "cuda_seed": self._seeds.base,
        }
        epoch = getattr(updater, "epoch", None)
        record = Record(
            "trainer",
            int(updater.iteration),
            None if epoch is None else int(epoch),
            reason,
            self.tag,
            notes={"elapsed_time": layout.elapsed_time(self.trainer), **(notes or {})},
        )
        snapshots.save(
            self.ranks,
            path,
            lambda: state.capture(self._ending.trigger_state(), run),
            record,
            on_saved=saved,
            **options,
        )

    def resume(
        self,
        find: Callable[[], str | os.PathLike[str] | list[catalog.Entry]],
        *,
        allow_pickle: bool = False,
    ) -> tuple[snapshots.Snapshot, Any] | None:
        """Restore what ``find`` gives, as in ``snapshots.opened``.

        Returns:
            The snapshot, now closed, and the ``result`` in it; or ``None`` if there was none.
        """
        if self._state is None or self._begun:
            raise RuntimeError("Resume a Trainer before its run(), not during or after it.")
        self.resume_asked = True
        self._wrap_stop_trigger()
        require_same(self.ranks, ["a resume"])
        with snapshots.opened(self.ranks, "trainer", find, allow_pickle=allow_pickle) as snapshot:
            if snapshot is None:
                return None
            run = self._state.restore(self.ranks, snapshot, self._ending.trigger, allow_pickle)
        self.restored = snapshot.record
        self._say("Resumed from %s, at iteration %d.", snapshot.path, snapshot.record.iteration)
        if run is None:
            self._say("It is stock Chainer's, without random state, so this resume is not exact.")
            return snapshot, None
        self._seeds.base = run["cuda_seed"]
        if line := self._ending.restore_length(run["length"]):
            self._say("%s", line)
        return snapshot, run["result"]

    def _say(self, message: str, *args: object) -> None:
        if self.ranks.rank == 0:
            logger.info(message, *args)

    def _wrap_stop_trigger(self) -> None:
        if self._proxy is None or self.trainer.stop_trigger is not self._proxy:
            if self._proxy is not None:  # The user replaced it, perhaps with a wrapper around it.
                TriggerProxy.retire(self._proxy)
            self._ending.trigger = self.trainer.stop_trigger
            self._proxy = self.trainer.stop_trigger = TriggerProxy(self._ending.trigger, self._pass)

    def _run(
        self, state: TrainerState, run: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        self._wrap_stop_trigger()
        entries = layout.extension_entries(self.trainer).values()
        names = sorted(type(e.extension).__name__ for e in entries if _is_ours(e.extension))
        self._closed, self._run_is_ours = False, True
        try:
            require_same(self.ranks, names)
            self.ranks.run_on_all(state.before_run)
            return run(*args, **kwargs)
        except _Escape as escape:
            error = escape.args[0]
        finally:
            self.close()
        raise error

    def _begin(self) -> None:
        self._begun = True
        if self._state is None:
            return
        self._state.begin()
        cuda = CudaRandom(layout.parameters(self.trainer), self._seeds)
        self._cuda = cuda if cuda.devices else None
        if self.ranks.rank == 0:
            data_state.warn_of_prefetching(layout.iterators(self.trainer))
        for callback in self.on_begin:
            callback()

    def _pass(self, trainer: Any) -> bool:
        just_resumed = False
        if not self._begun:
            just_resumed = self.restored is not None
            self._begin()
        point, ending = self.point, self._ending
        # While the end is out of reach and nothing is wished, one reduction is enough.
        eventful = point.cross(point.ranks.size > 1 and ending.may_be_reached())
        if self._stopping or ending.is_reached(point.ranks, just_resumed, eventful):
            if self.outcome is None:
                outcome = "stopped" if self._stopping else "finished"
                for callback in self.on_end:
                    callback(outcome)
                self.outcome = outcome
            return True
        if self._cuda is not None:
            self._cuda.reseed(trainer.updater.iteration)
        return False


def _is_ours(extension: Any) -> bool:
    return any(kind.__module__.startswith("chainer_ext.") for kind in type(extension).__mro__)
