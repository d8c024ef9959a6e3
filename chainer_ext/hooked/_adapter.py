"""Connects a hooked loop to the engine, and runs it under our signal handlers."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import time
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping

from chainer_ext._chainer.tracked import TrackedObjects
from chainer_ext._engine import launcher_events, probe, safe_point
from chainer_ext._engine.checkpointer import Checkpointer
from chainer_ext._engine.engine import FINISHED, INTERRUPTED, STOPPED, Engine
from chainer_ext._engine.interrupter import Interrupter
from chainer_ext._engine.signals import STOP_SIGNALS, SignalWatch
from chainer_ext._log import logger
from chainer_ext._mpi.ranks import CommArgument, Ranks, find_ranks, mark_collective
from chainer_ext._state import stateful
from chainer_ext.hooked._data_position import DataPosition
from chainer_ext.hooked._epoch_loop import EpochLoop
from chainer_ext.hooked._hook import Hook, ShutdownRequest, call_at_exception
from chainer_ext.hooked._interface import HookedIterator
from chainer_ext.hooked._interval_hooks import IntervalHook, with_children
from chainer_ext.hooked._resumption import Resumption

if TYPE_CHECKING:
    from chainer_ext._chainer.cuda_random import CudaRandom
    from chainer_ext._chainer.state.gradients import Gradients

_depth = contextvars.ContextVar("depth", default=0)


@dataclasses.dataclass
class LoopSetup:
    """What an iterator and our hooks have prepared for the next ``iterate``.

    Attributes:
        hook_kinds: The classes of the `SafePointHook` objects that were made for the iterator.
    """

    comm: CommArgument
    resume_asked: bool = False
    resumption: Resumption | None = None
    hook_kinds: set[type] = dataclasses.field(default_factory=set)


class SafePointHook(Hook):
    """A hook of ours that acts between steps, whatever ``hook_freq`` is."""

    def __init__(self, iterator: HookedIterator) -> None:
        setup = getattr(iterator, "_chainer_ext_setup", None)
        if not isinstance(setup, LoopSetup):
            raise TypeError(
                f"{type(self).__name__} takes a PyHookedModelIterator first, whose __init__ has "
                f"been called; not {iterator!r}."
            )
        self._iterator = iterator
        self._setup = setup
        setup.hook_kinds.add(type(self))

    def _attach(self, adapter: HookedAdapter, stack: contextlib.ExitStack) -> None:
        """Take part in a run that trains, until ``stack`` is closed. Called on every rank."""
        raise NotImplementedError


class _Shutdown(BaseException):
    """Leaves the loop from a safe point, after an interruption."""


class _Rewound(BaseException):
    """Leaves the loop from a safe point, to enter it again where a rollback has put it."""


class HookedAdapter:
    """Drives the engine during one call of ``iterate``.

    Attributes:
        hooks: All the iterator's hooks, and their children.
        resumption: What ``resume()`` restored, if this run goes on from there.
        checkpointers: One for each ``SnapshotHook``.
        cuda: Each is reseeded before every step.
        gradients: Each is told of every step.
        extras: By name, functions that return more state for each snapshot.
    """

    def __init__(
        self,
        iterator: HookedIterator,
        setup: LoopSetup,
        batches: Mapping[str, Any],
        ranks: Ranks,
        watch: SignalWatch,
    ) -> None:
        self.iterator = iterator
        self.ranks = ranks
        self.engine = Engine(lambda: ranks)
        self.interrupter = Interrupter(self.engine, watch)
        self.engine.on_begin.append(
            lambda: setattr(watch, "will_save", bool(self.engine.last_saves))
        )
        self.loop = EpochLoop(iterator, batches, ranks, self._sync)
        self.hooks = with_children([*iterator.hooks, *iterator.epoch_hooks])
        self.resumption, setup.resumption = setup.resumption, None
        self.checkpointers: list[Checkpointer] = []
        self.cuda: list[CudaRandom] = []
        self.gradients: list[Gradients] = []
        self.extras: dict[str, Callable[[], object]] = {}
        self.engine.is_finished = self.loop.is_finished
        self._hook_kinds = setup.hook_kinds
        self._resume_asked = setup.resume_asked
        self._data_positions: dict[int, DataPosition] = {}
        self._started = time.monotonic()

    @property
    def elapsed_time(self) -> float:
        """The seconds trained, in this launch and those before it."""
        before = self.resumption.snapshot.record.notes["elapsed_time"] if self.resumption else 0.0
        return float(before) + time.monotonic() - self._started

    def data_position(self, objects: TrackedObjects) -> DataPosition:
        """Return what follows the splits and generators for the snapshots of these objects."""
        if id(objects) not in self._data_positions:
            data = DataPosition(self.iterator, self.hooks, objects, self.loop.splits)
            self.loop.before_reset.append(data.note_reset)
            self.loop.before_training.append(data.note_training)
            self._data_positions[id(objects)] = data
        return self._data_positions[id(objects)]

    def run(self, stack: contextlib.ExitStack) -> None:
        """Run the loop to its end, or raise ``_Shutdown`` once all is saved."""
        engine, loop = self.engine, self.loop
        stack.callback(engine.close)
        stack.callback(loop.bars.close)
        engine.join(self.interrupter)
        ours = [] if loop.test_mode else [h for h in self.hooks if isinstance(h, SafePointHook)]
        safe_point.require_same(self.ranks, [type(hook).__name__ for hook in ours])
        for kind in self._hook_kinds.difference(map(type, ours)):
            if self.ranks.rank == 0 and not loop.test_mode:
                logger.warning(
                    "A %s was made but does nothing, as it is not in the iterator's hooks.",
                    kind.__name__,
                )
        # In test mode, or once the script has set another step, only the objects were wanted.
        if self.resumption is not None and (
            loop.test_mode
            or self.iterator.get_global_step() != self.resumption.snapshot.record.iteration
        ):
            self.resumption = None
        for hook in ours:
            hook._attach(self, stack)
        if self.resumption is not None:
            engine.restored = self.resumption.snapshot
            self._complete(self.resumption)
        for watch in self.gradients:
            watch.start()
        engine.begin(self.iterator.get_global_step())
        if not (loop.test_mode or is_nested()):
            state = self.checkpointers[0].state if self.checkpointers else None
            probe.attach(engine, state, self._resume_asked, lambda: loop.position.split is not None)
        while True:
            try:
                loop.run()
                break
            except _Rewound:
                assert self.resumption is not None
                loop.results, self._started = None, time.monotonic()
                self._complete(self.resumption)
        self._shut_down_on_signal()  # One may have come during the last save.

    def _complete(self, resumption: Resumption) -> None:
        data = self.data_position(resumption.objects)
        resumption.complete(self.ranks, self.loop, data, self._reseed, self._shut_down_on_signal)
        for name in resumption.snapshot.document["extras"].keys() - self.extras.keys():
            stateful.warn_of_unclaimed(self.ranks, resumption.snapshot.path, name)

    def _shut_down_on_signal(self) -> None:
        """Shut down without saving, if any rank has had a signal."""
        if self.interrupter.take_signal():
            raise _Shutdown

    def _sync(self) -> None:
        engine, loop = self.engine, self.loop
        if engine.outcome is not None:
            # After its last snapshot the loop only ends the epoch, which a resume does again.
            self._shut_down_on_signal()
            return
        for watch in self.gradients:
            watch.observe()
        for cuda in self.cuda:
            cuda.observe()
        engine.sync()
        if engine.rolled_back:
            raise _Rewound
        if engine.stopping:
            self._end(STOPPED)
        elif loop.is_finished():
            self._end(FINISHED)
        elif engine.interruption is not None:
            self._end(INTERRUPTED)
        # An evaluation pass is resumed from its start, and its steps must not share one seed.
        elif self.cuda and (loop.position.split is None or not loop.position.begun):
            self._reseed()

    def _end(self, outcome: str) -> None:
        self.loop.cut_short = True
        self.engine.end(outcome)
        for checkpointer in self.checkpointers:
            if checkpointer.last_path is not None:
                self.engine.say("Saved %s.", checkpointer.last_path)
        self._reseed()
        if self.engine.interruption is not None:
            raise _Shutdown

    def _reseed(self) -> None:
        for cuda in self.cuda:
            cuda.observe()
            cuda.reseed(self.iterator.get_global_step())


def iterate(iterator: HookedIterator, setup: LoopSetup, batches: Mapping[str, Any]) -> None:
    """Run the loop. No rank is left waiting, and each hook hears once of an early end."""
    with _signals() as watch:  # First, as starting MPI takes a while.
        ranks = find_ranks(setup.comm)
        watch.ready(ranks)
        adapter = None
        try:
            ranks.run_on_all(lambda: _check(iterator))
            with contextlib.ExitStack() as stack:
                try:
                    status = ranks.run_on_all(lambda: _exit_code(iterator.config))
                    adapter = HookedAdapter(iterator, setup, batches, ranks, watch)
                    adapter.run(stack)
                except _Shutdown:
                    assert adapter is not None
                    _shut_down(adapter)
                except Exception as error:
                    # If it is the save that failed, the hooks must still get their request.
                    cause = adapter.engine.interruption if adapter else None
                    hooks = [*iterator.hooks, *iterator.epoch_hooks]
                    call_at_exception(hooks, ShutdownRequest(cause) if cause else error)
                    raise
                else:
                    return
                raise mark_collective(SystemExit(status))
        except BaseException as error:
            ranks.fail(error)
            raise


def is_nested() -> bool:
    """Say whether the running loop was started from within a step of another."""
    return _depth.get() > 1


def _shut_down(adapter: HookedAdapter) -> None:
    iterator, ranks, engine = adapter.iterator, adapter.ranks, adapter.engine
    adapter.loop.bars.close()
    call_at_exception(
        [*iterator.hooks, *iterator.epoch_hooks], ShutdownRequest(engine.interruption)
    )
    # A launcher may kill every rank once one has exited, so wait for the slowest hook.
    ranks.allreduce_max([0])
    engine.say(
        "Interrupted by %s at step %d.", adapter.interrupter.cause, iterator.get_global_step()
    )
    # A run that has no way to save must not be started again and again.
    idle = Hook.at_exception, IntervalHook.at_exception
    may_save = any(getattr(type(hook), "at_exception", None) not in idle for hook in adapter.hooks)
    if ranks.rank == 0 and (adapter.checkpointers or may_save):
        launcher_events.emit("interrupted")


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
def _signals() -> Iterator[SignalWatch]:
    # A loop that runs within another's step is part of that step, and has to finish with it.
    with SignalWatch(() if _depth.get() else STOP_SIGNALS) as watch:
        token = _depth.set(_depth.get() + 1)
        try:
            yield watch
        finally:
            _depth.reset(token)
