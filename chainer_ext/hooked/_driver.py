"""A hooked loop as the engine sees it, and one call of ``iterate`` under our signal handlers."""

from __future__ import annotations

import contextlib
import contextvars
import math
import os
import time
from typing import Any, Iterator, Mapping

from chainer_ext._chainer.metrics import scalars
from chainer_ext._chainer.state.run_state import RunState
from chainer_ext._engine import resuming
from chainer_ext._engine.clocks import Deadline
from chainer_ext._engine.engine import Engine
from chainer_ext._engine.loop import Loop, Progress, Restored
from chainer_ext._engine.signals import STOP_SIGNALS, SignalWatch
from chainer_ext._mpi.ranks import CommArgument, find_ranks, mark_collective
from chainer_ext._state.stateful import Notes
from chainer_ext._steering.command import CommandError
from chainer_ext._store.record import ABANDONED, FINISHED, INTERRUPTED
from chainer_ext.hooked._checkpoint_hook import LambdaCheckpointHook
from chainer_ext.hooked._epoch_loop import EpochLoop, LoopPosition
from chainer_ext.hooked._hook import Hook, ShutdownRequest, call_at_exception
from chainer_ext.hooked._interface import HookedIterator
from chainer_ext.hooked._interval_hooks import IntervalHook, with_children
from chainer_ext.hooked._nesting import walk
from chainer_ext.hooked._state import HookedState

_depth = contextvars.ContextVar("depth", default=0)


class SafePointHook(Hook):
    """A hook of ours that acts between steps, whatever ``hook_freq`` is."""

    def __init__(self, iterator: HookedIterator) -> None:
        driver = getattr(iterator, "_chainer_ext_setup", None)
        if not isinstance(driver, Driver):
            raise TypeError(
                f"{type(self).__name__} takes a PyHookedModelIterator first, whose __init__ has "
                f"been called; not {iterator!r}."
            )
        self._iterator, self._driver = iterator, driver
        driver.hook_kinds.add(type(self))

    def _attach(self) -> None:
        """Take part in a run that trains. Called on every rank."""
        raise NotImplementedError


class _Shutdown(BaseException):
    """Leaves the loop from a safe point, after an interruption."""


class _Rewound(BaseException):
    """Leaves the loop from a safe point, to enter it again where a rollback has put it."""


class _NoState(RunState):
    """The state of a loop without a ``SnapshotHook``."""

    def begin(self, document: Mapping[str, Any], notes: Notes) -> None:
        pass


class Driver(Loop):
    """Belongs to one iterator. Each call of ``iterate`` has an engine of its own.

    Attributes:
        hook_kinds: The classes of the `SafePointHook` objects that were made for the iterator.
        main_state: That of the ``SnapshotHook`` which has resumed, or else of the first.
        deadlines: The time limits of the hooks that take part.
        steered: What ``set`` changes, if the ``CommandsHook`` was told.
    """

    kind, unit = "loop", "step"

    def __init__(self, iterator: HookedIterator, comm: CommArgument) -> None:
        self.subject = iterator
        self.hook_kinds: set[type] = set()
        self._comm = comm
        self._prepare()

    def _prepare(self) -> None:
        self.engine = Engine(self, self._find_ranks)
        self.main_state: HookedState | None = None
        self.deadlines: list[Deadline | None] = []
        self.steered: Mapping[str, Any] | None = None
        self._epochs: EpochLoop | None = None
        self._no_state = _NoState()
        self._metrics: Mapping[str, Any] = {}
        self._earlier_seconds = self._started = 0.0

    def _find_ranks(self) -> Any:
        return find_ranks(self._comm)

    @property
    def state(self) -> RunState:
        return self.main_state or self._no_state

    @property
    def epochs(self) -> EpochLoop:
        """The loop of the ``iterate`` that is under way."""
        if self._epochs is None:
            raise RuntimeError("This receiver works only while a loop with a CommandsHook runs.")
        return self._epochs

    @property
    def hooks(self) -> list[Hook]:
        """All the iterator's hooks, and their children."""
        return with_children([*self.subject.hooks, *self.subject.epoch_hooks])

    def progress(self) -> Progress:
        epochs, step = self.epochs.epochs_done, int(self.subject.get_global_step())
        seconds = self._earlier_seconds + time.monotonic() - self._started
        return Progress(step, int(epochs), float(epochs), seconds)

    def ends_epoch(self) -> bool:
        return float(self.epochs.epochs_done).is_integer()

    def is_evaluating(self) -> bool:
        return self.epochs.position.split is not None

    def is_checkable(self) -> bool:
        return not (self.epochs.test_mode or _depth.get() > 1)

    def is_finished(self, is_eventful: bool = True) -> bool:
        return self.epochs.is_finished()

    def is_known_to_end(self) -> bool:
        return self.epochs.is_finished()

    def length(self) -> tuple[float, str] | None:
        epochs, steps = self.epochs.limits()
        if steps < epochs * self.epochs.per_epoch:
            return steps, "iteration"
        return None if math.isinf(epochs) else (epochs, "epoch")

    def set_length(self, length: int, unit: str) -> str | None:
        self.epochs.length = length, unit
        return None

    def optimizers(self) -> Mapping[str, Any]:
        if self.steered is not None:
            return self.steered
        return {name: it for state in self.states() for name, it in state.optimizers().items()}

    def states(self) -> list[RunState]:
        """Return the state of each ``SnapshotHook``."""
        states = (checkpointer.state for checkpointer in self.engine.checkpointers)
        return [state for state in states if isinstance(state, RunState)]

    def metrics(self) -> Mapping[str, Any]:
        leaves: dict[str, Any] = {}
        walk(self.epochs.results or {}, leaves.__setitem__, pass_key=True)
        leaves.pop("global_step", None)
        self._metrics = {**self._metrics, **scalars(leaves)}
        return self._metrics

    def directories(self) -> list[str]:
        return [checkpointer.store.directory for checkpointer in self.engine.checkpointers]

    def result_folder(self) -> str | None:
        root = getattr(self.subject, "root", None)
        return os.fspath(root) if root and isinstance(root, (str, os.PathLike)) else None

    def snapshot(self, reason: str) -> str:
        paths = [checkpointer.save(reason) for checkpointer in self.engine.checkpointers]
        for hook in self.hooks:
            if isinstance(hook, LambdaCheckpointHook) and reason != ABANDONED:
                hook.save(force_active=True)
                paths.append(str(hook.root))
        if not paths:
            raise CommandError("the loop has no SnapshotHook or LambdaCheckpointHook to save with")
        return str(paths[0])

    def obstacle_to_rollback(self) -> str | None:
        count = len(self.engine.checkpointers)
        return (
            None if count == 1 else f"a rollback needs one SnapshotHook, and the loop has {count}"
        )

    def after_restore(self, restored: Restored, is_live: bool) -> None:
        self.subject.set_global_step(restored.record.iteration)
        self._earlier_seconds = restored.record.notes["elapsed_time"]
        if is_live:
            self._started, self._metrics = time.monotonic(), {}
            self.epochs.position = LoopPosition(**restored.document["place"])
            self.epochs.results = None
            self._complete_restore(restored)

    def iterate(self, batches: Mapping[str, Any]) -> None:
        """Run the loop. No rank is left waiting, and each hook hears once of an early end."""
        engine, error = self.engine, None
        with _nesting() as is_nested:
            # A loop that runs within another's step is part of it, and has to finish with it.
            engine.open(SignalWatch(() if is_nested else STOP_SIGNALS))
            try:
                engine.ranks.run_on_all(lambda: _check(self.subject))
                self._run_and_tell_hooks(batches, is_nested)
            except BaseException as raised:
                error = raised
                raise
            finally:
                try:
                    engine.close(error, takes_late_signal=False)
                finally:
                    self._prepare()

    def _run_and_tell_hooks(self, batches: Mapping[str, Any], is_nested: bool) -> None:
        engine, iterator = self.engine, self.subject
        try:
            status = engine.ranks.run_on_all(lambda: _exit_code(iterator.config))
            self._epochs = EpochLoop(iterator, batches, engine.ranks, self._pass_safe_point)
            with contextlib.closing(self._epochs.bars):
                self._begin(is_nested)
                self._run()
        except _Shutdown:
            self._tell_hooks(ShutdownRequest(engine.interruption))
            # A launcher may kill every rank once one has exited, so wait for the slowest hook.
            engine.ranks.allreduce_max([0])
            idle = Hook.at_exception, IntervalHook.at_exception
            methods = (getattr(type(hook), "at_exception", None) for hook in self.hooks)
            engine.interrupted(has_saved=any(method not in idle for method in methods))
            raise mark_collective(SystemExit(status)) from None
        except Exception as error:
            # If it is the save that failed, the hooks must still get their request.
            self._tell_hooks(ShutdownRequest(engine.interruption) if engine.interruption else error)
            raise

    def _tell_hooks(self, exception: BaseException) -> None:
        call_at_exception([*self.subject.hooks, *self.subject.epoch_hooks], exception)

    def _begin(self, is_nested: bool) -> None:
        engine, epochs, self._started = self.engine, self.epochs, time.monotonic()
        ours = [] if epochs.test_mode else [h for h in self.hooks if isinstance(h, SafePointHook)]
        engine.ranks.require_same([type(hook).__name__ for hook in ours])
        for kind in () if epochs.test_mode else self.hook_kinds.difference(map(type, ours)):
            engine.warn(
                "A %s was made but does nothing, as it is not in the iterator's hooks.",
                kind.__name__,
            )
        # In test mode, or once the script has set another step, only the objects were wanted.
        step = self.subject.get_global_step()
        if engine.restored and (epochs.test_mode or step != engine.restored.record.iteration):
            engine.restored = engine.lineage = engine.request = self.main_state = None
            self._earlier_seconds = 0.0
        if self.main_state is not None:
            self.main_state.attach(epochs)
        if engine.restored is not None:
            epochs.position = LoopPosition(**engine.restored.document["place"])
        for hook in ours:
            hook._attach()
        engine.begin([] if is_nested else self.deadlines, self._check_and_complete_restore)

    def _check_and_complete_restore(self) -> None:
        restored, request, state = self.engine.restored, self.engine.request, self.main_state
        if restored is None or request is None or state is None:
            return

        def check() -> None:
            assert restored is not None and request is not None and state is not None
            objections = state.check_data(restored)
            if (
                restored.changes
                and restored.record.reason == FINISHED
                and self.epochs.is_at_limit()
            ):
                objections.append(resuming.nothing_to_train(restored.path, restored.changes))
            if objections and request.is_strict:
                raise resuming.refusal(objections)
            for objection in objections:
                self.engine.warn("%s", objection)

        self.engine.ranks.run_on_all(check)
        self._complete_restore(restored)

    def _complete_restore(self, restored: Restored) -> None:
        assert self.main_state is not None
        self.main_state.restore_position(restored, self.engine, self._shut_down_on_signal)

    def _run(self) -> None:
        while True:
            with contextlib.suppress(_Rewound):
                self.epochs.run()
                break
        self._shut_down_on_signal()  # One may have come during the last save.

    def _shut_down_on_signal(self) -> None:
        """Shut down without saving, if any rank has had a signal."""
        if self.engine.take_signal():
            raise _Shutdown

    def _pass_safe_point(self) -> None:
        engine, epochs = self.engine, self._epochs
        assert epochs is not None
        if engine.outcome is not None:
            # After its last snapshot the loop only ends the epoch, which a resume does again.
            self._shut_down_on_signal()
            return
        outcome = engine.step()
        epochs.cut_short = outcome is not None
        # An evaluation pass is resumed from its start, and its steps must not share one seed.
        if engine.seeds_cuda and (epochs.position.split is None or not epochs.position.begun):
            engine.reseed()
        if outcome == INTERRUPTED:
            raise _Shutdown
        if engine.rolled_back:
            raise _Rewound


def _check(iterator: HookedIterator) -> None:
    if not hasattr(iterator.config, "get"):
        raise TypeError(f"config must be a dict, which may be empty; not {iterator.config!r:.60}.")
    for hook in with_children([*iterator.hooks, *iterator.epoch_hooks]):
        if isinstance(hook, type) or not hasattr(hook, "after_step"):
            raise TypeError(
                f"{hook!r:.80} is among the hooks, and is not one. Derive a class from Hook, and "
                "pass an instance of it."
            )


def _exit_code(config: Mapping[str, Any]) -> int:
    status = config.get("exit_code")
    if status is not None and status not in range(256):
        raise ValueError(f"config['exit_code'] must be from 0 to 255, not {status!r}.")
    return int(status or 0)


@contextlib.contextmanager
def _nesting() -> Iterator[bool]:
    """Give whether this loop was started from within a step of another."""
    token = _depth.set(_depth.get() + 1)
    try:
        yield _depth.get() > 1
    finally:
        _depth.reset(token)
