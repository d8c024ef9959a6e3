"""Runs a course under our signal handlers, and acts at its safe points.

At each one the ranks agree on signals and commands, and then save, stop or go on as one.
"""

from __future__ import annotations

import contextlib
import contextvars
import signal
import time
from typing import TYPE_CHECKING, Any, Callable, Iterator

from chainer_ext._log import logger
from chainer_ext._run import launcher_events, safe_point
from chainer_ext._run.ranks import Ranks, find_ranks, mark_collective
from chainer_ext._run.signals import STOP_SIGNALS, SignalWatch
from chainer_ext.hooked._course import Course
from chainer_ext.hooked._hook import Hook, ShutdownRequest, tell
from chainer_ext.hooked._interval_hooks import IntervalHook, with_children

if TYPE_CHECKING:
    from chainer_ext.hooked._iterator import PyHookedModelIterator
    from chainer_ext.hooked._snapshot_hook import Keeper

_within_a_loop = contextvars.ContextVar("within_a_loop", default=False)


class SafePointHook(Hook):
    """A hook of ours that acts between steps, whatever ``hook_freq`` is."""

    def __init__(self, iterator: PyHookedModelIterator) -> None:
        if not hasattr(iterator, "_chainer_ext_comm"):
            raise TypeError(
                f"{type(self).__name__} takes a PyHookedModelIterator first, whose __init__ has "
                f"been called; not {iterator!r}."
            )
        self._iterator = iterator
        iterator._chainer_ext_hook_kinds.add(type(self))

    def _attend(self, session: Session, stack: contextlib.ExitStack) -> None:
        """Join a run that trains, until ``stack`` is closed. Called on every rank."""
        raise NotImplementedError


class _Shutdown(BaseException):
    """Leaves the course from a safe point."""


class Session:
    """What the hooks of one run share. It is the safe point's participant for signals.

    Attributes:
        keepers: One for each ``SnapshotHook``.
        resumption: What ``resume()`` restored, if this run goes on from there.
        extras: By name, what else to put in each snapshot.
        on_begin: Called before the first crossing, when a resume is complete.
        stopping: Set it on every rank, at the safe point, to end the run normally.
    """

    order = safe_point.INTERRUPTION

    def __init__(
        self, iterator: PyHookedModelIterator, batches: Any, ranks: Ranks, watch: SignalWatch
    ) -> None:
        self.resumption, iterator._chainer_ext_resumption = iterator._chainer_ext_resumption, None
        self.iterator = iterator
        self.ranks = ranks
        self.point = safe_point.SafePoint(ranks)
        self.course = Course(iterator, batches, ranks, self._cross)
        self.hooks = with_children([*iterator.hooks, *iterator.epoch_hooks])
        self.keepers: list[Keeper] = []
        self.extras: dict[str, Callable[[], Any]] = {}
        self.on_begin: list[Callable[[], object]] = []
        self.stopping = False
        self.signal = ""
        self._watch = watch
        self._has_company = True
        self._started = time.monotonic()
        # The course goes on past its last snapshot only to end the epoch, which a resume redoes.
        self._is_saved_for_good = False

    @property
    def elapsed_time(self) -> float:
        before = self.resumption.elapsed_time if self.resumption else 0.0
        return before + time.monotonic() - self._started

    def run(self, stack: contextlib.ExitStack) -> None:
        """Follow the course to its end, or raise ``_Shutdown`` once all is saved."""
        course = self.course
        stack.callback(course.bars.close)
        self.point.join(self)
        ours = [] if course.test_mode else [h for h in self.hooks if isinstance(h, SafePointHook)]
        safe_point.require_same(self.ranks, [type(hook).__name__ for hook in ours])
        for kind in self.iterator._chainer_ext_hook_kinds.difference(map(type, ours)):
            if self.ranks.rank == 0 and not course.test_mode:
                logger.warning(
                    "A %s was made but does nothing, as it is not in the iterator's hooks.",
                    kind.__name__,
                )
        if self.resumption is not None and not self.resumption.applies(self):
            self.resumption = None
        for hook in ours:
            hook._attend(self, stack)
        self._has_company = self.ranks.size > 1 or len(ours) > len(self.keepers)
        if self.resumption is not None:
            self.resumption.complete(self)
        for callback in self.on_begin:
            callback()
        course.follow()
        self.heed_signals()  # One may have come during the last save.

    def heed_signals(self) -> None:
        """Shut down without saving, if any rank has had a signal."""
        (number,) = self.ranks.allreduce_max([self.poll()])
        if number:
            self.handle(number)
            raise _Shutdown

    def say(self, message: str, *args: object) -> None:
        if self.ranks.rank == 0:
            logger.info(message, *args)

    def poll(self) -> int:
        return self._watch.received

    def handle(self, request: int) -> None:
        self.signal = signal.Signals(request).name

    def _cross(self) -> None:
        course, place = self.course, self.course.place
        if self._is_saved_for_good:
            self.heed_signals()
            return
        # Alone and with no commands, there is nothing to agree on until a signal comes.
        if self._has_company or self._watch.received:
            self.point.cross()
        reason = self.signal
        if self.stopping:
            reason = "stopped"
        elif place.split is None and place.batch < course.per_epoch and course.is_at_limit():
            reason = "finished"
        if not reason:
            for keeper in self.keepers:
                keeper.pass_by()
            return
        self._is_saved_for_good = course.cut_short = True
        for keeper in self.keepers:
            keeper.save_last(reason)
        if self.signal:
            raise _Shutdown


def iterate(iterator: PyHookedModelIterator, batches: Any) -> None:
    """Run the loop. No rank is left waiting, and each hook hears once of an early end."""
    with _signals() as watch:  # First, as starting MPI takes a while.
        ranks = find_ranks(iterator._chainer_ext_comm)
        watch.ready(ranks)
        session = None
        try:
            ranks.run_on_all(lambda: _check(iterator))
            with contextlib.ExitStack() as stack:
                try:
                    status = ranks.run_on_all(lambda: _exit_code(iterator.config))
                    session = Session(iterator, batches, ranks, watch)
                    session.run(stack)
                except _Shutdown:
                    assert session is not None
                    _shut_down(session)
                except Exception as error:
                    # Where the save failed, the other hooks are still owed their request.
                    asked = session and session.signal and ShutdownRequest(session.signal)
                    tell([*iterator.hooks, *iterator.epoch_hooks], asked or error)
                    raise
                else:
                    return
                raise mark_collective(SystemExit(status))
        except BaseException as error:
            ranks.fail(error)
            raise


def _shut_down(session: Session) -> None:
    iterator, ranks = session.iterator, session.ranks
    session.course.bars.close()
    tell([*iterator.hooks, *iterator.epoch_hooks], ShutdownRequest(session.signal))
    # A launcher may kill every rank once one has exited, so wait for the slowest hook.
    ranks.allreduce_max([0])
    session.say("Interrupted by %s at step %d.", session.signal, iterator.get_global_step())
    # A run that has no way to save must not be started again and again.
    deaf = Hook.at_exception, IntervalHook.at_exception
    may_save = any(getattr(type(hook), "at_exception", None) not in deaf for hook in session.hooks)
    if ranks.rank == 0 and (session.keepers or may_save):
        launcher_events.emit("interrupted")


def _check(iterator: PyHookedModelIterator) -> None:
    if not hasattr(iterator.config, "get"):
        raise TypeError(f"config must be a dict, which may be empty; not {iterator.config!r:.60}.")
    for hook in with_children([*iterator.hooks, *iterator.epoch_hooks]):
        if isinstance(hook, type) or not hasattr(hook, "after_step"):
            raise TypeError(
                f"{hook!r:.80} is among the hooks, and is not one. Derive a class from Hook, and "
                "pass an instance of it."
            )


def _exit_code(config: Any) -> int:
    status = config.get("exit_code")
    if status is not None and status not in range(256):
        raise ValueError(f"config['exit_code'] must be from 0 to 255, not {status!r}.")
    return int(status or 0)


@contextlib.contextmanager
def _signals() -> Iterator[SignalWatch]:
    # A loop that runs within another's step is part of that step, and has to finish with it.
    with SignalWatch(() if _within_a_loop.get() else STOP_SIGNALS) as watch:
        token = _within_a_loop.set(True)
        try:
            yield watch
        finally:
            _within_a_loop.reset(token)
