"""Brings an epoch's end and each extension's firing into the few iterations of a check.

Every launch takes the same shortcuts at the same iterations, so the runs stay comparable.
"""

from __future__ import annotations

import functools
import random
from typing import Any, Callable, Iterable

import numpy

from chainer_ext._check import digests
from chainer_ext._check.plan import Plan

_EVALUATED_BATCHES = 2


class Shortcuts:
    """The shortcuts for one loop. This class serves a ``Run``, which has no extensions.

    Attributes:
        extensions: The names of all that can fire.
        fired: Those that have fired in this iteration.
        failed: The error of each that raised when it was made to fire.
        draws: For each that changed a global generator in this iteration, hashes of the
            generator before and after.
    """

    def __init__(self, loop: Any, plan: Plan, start: int) -> None:
        self.extensions: list[str] = []
        self.fired: list[str] = []
        self.failed: dict[str, str] = {}
        self.draws: dict[str, str] = {}
        self._loop, self._is_on = loop, plan.takes_shortcuts
        self._half = max(plan.iterations // 2, 2)
        self._before_epoch_end = start + self._half - 1
        # Once on each side of the first interruption, to show what an extension keeps in between.
        self._firings = (start + 2, self._before_epoch_end) if self._is_on else ()

    def after_step(self, iteration: int) -> None:
        """Halfway, have the next step end the epoch."""
        if self._is_on and iteration == self._before_epoch_end:
            self._skip_to_last_batch()

    def during_evaluation(self) -> None:
        """Called at each safe point inside an evaluation."""

    def _skip_to_last_batch(self) -> None:
        for _, iterator in self._loop.state.keyed_iterators().values():
            _skip(iterator, leaving=1, unless_within=self._half)


class TrainerShortcuts(Shortcuts):
    """Stands between a trainer and its extensions."""

    def __init__(self, loop: Any, plan: Plan, start: int) -> None:
        from chainer_ext._chainer import layout  # It imports Chainer.
        from chainer_ext._chainer.trigger_proxy import TriggerProxy

        super().__init__(loop, plan, start)
        for name, entry in layout.extension_entries(loop.subject).items():
            if not layout.is_ours(entry.extension):
                self.extensions.append(name)
                fire = functools.partial(self._fire, name, entry, entry.trigger)
                entry.trigger = TriggerProxy(entry.trigger, fire)
                if self._is_on:
                    _shorten_passes(layout.iterators(entry.extension).values())

    def _fire(self, name: str, entry: Any, trigger: Any, trainer: Any) -> bool:
        """Stand in for a trigger. It calls the extension itself, and so always says no."""
        is_due = trigger(trainer)
        is_forced = trainer.updater.iteration in self._firings
        if not (is_due or (is_forced and not getattr(trigger, "finished", False))):
            return False
        before = _global_generators()
        try:
            entry.extension(trainer)
            self.fired.append(name)
        except Exception as error:
            if is_due:
                raise
            self.failed[name] = type(error).__name__
        for generator, after in _global_generators().items():
            if after != before[generator]:
                self.draws[f"{generator} {name}"] = f"{before[generator]} {after}"
        return False


class HookedShortcuts(Shortcuts):
    """A hooked loop counts an epoch's steps itself, and its extensions are the interval hooks."""

    def __init__(self, loop: Any, plan: Plan, start: int) -> None:
        from chainer_ext.hooked._interval_hooks import IntervalHook

        super().__init__(loop, plan, start)
        names = {
            id(hook): f"{type(hook).__name__} (hook {number})"
            for number, hook in enumerate(loop.hooks)
            if isinstance(hook, IntervalHook)
        }
        self.extensions += names.values()
        run_condition = IntervalHook.run_condition

        def or_forced(hook: Any, step: int, is_before: bool = False) -> bool:
            fires = run_condition(hook, step, is_before)
            if id(hook) in names and (fires or loop.progress().iteration + 1 in self._firings):
                self.fired.append(names[id(hook)])
                return True
            return fires

        IntervalHook.run_condition = or_forced  # type: ignore[assignment]

    def during_evaluation(self) -> None:
        epochs = self._loop.epochs
        position = epochs.position
        if self._is_on and position.batch:
            position.batch = max(position.batch, epochs.splits[position.split].length - 1)

    def _skip_to_last_batch(self) -> None:
        epochs = self._loop.epochs
        if epochs.per_epoch > self._half:
            epochs.position.batch = max(epochs.position.batch, epochs.per_epoch - 1)


def for_loop(loop: Any, plan: Plan, start: int) -> Shortcuts:
    """Return the shortcuts for this kind of loop."""
    kinds = {"trainer": TrainerShortcuts, "loop": HookedShortcuts}
    return kinds.get(loop.kind, Shortcuts)(loop, plan, start)


def _skip(iterator: Any, leaving: int, unless_within: int = 0) -> None:
    """Move one of Chainer's iterators on by whole batches. Any other kind is left as it is."""
    from chainer_ext._chainer import layout, loaders  # They import Chainer.

    iterator = layout.unwrap_iterator(iterator)
    state = getattr(iterator, "_state", None)
    if state is None or not hasattr(state, "current_position"):
        return
    size, batch = layout.epoch_size(iterator), iterator.batch_size
    batches = (size - state.current_position - 1) // batch + 1 - leaving
    if batches > 0 and size > unless_within * batch:
        iterator._state = state._replace(current_position=state.current_position + batches * batch)
        loaders.restart(iterator)


def _shorten_passes(iterators: Iterable[Any]) -> None:
    """Have an evaluator see only its last batches."""
    for iterator in iterators:
        kind = type(iterator)  # An attribute of the iterator itself would count as its state.
        if hasattr(kind, "reset") and not getattr(iterator, "repeat", True):
            kind.reset = _skipping(kind.reset, iterator)


def _skipping(reset: Callable[..., None], chosen: Any) -> Callable[..., None]:
    def reset_and_skip(iterator: Any, *args: Any, **kwargs: Any) -> None:
        reset(iterator, *args, **kwargs)
        if iterator is chosen:
            _skip(iterator, _EVALUATED_BATCHES)

    return reset_and_skip


def _global_generators() -> dict[str, str]:
    return {
        "numpy.random": digests.of(numpy.random.get_state(legacy=False)),
        "random": digests.of(repr(random.getstate())),
    }
