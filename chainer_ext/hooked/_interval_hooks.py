"""Hooks that act on every so many steps."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, Iterator

from chainer_ext._engine.clocks import is_positive
from chainer_ext.hooked._hook import Hook, call_at_exception
from chainer_ext.hooked._nesting import retrieve


class ExpandHook(Hook):
    """Makes the steps run. A step of the loop runs only if some hook asks for its results.

    Args:
        paths: Such as ``["train/loss"]``: a split, and then a path into ``step_ops()``.
        interval: Retrieve them when the batch's index is a multiple of this.
        default: Anything but ``None`` lets a path be missing. An epoch hook needs that, as each
            pass has the results of one split only.
    """

    def __init__(self, paths: Iterable[str], interval: int, default: Any = None) -> None:
        require_positive("interval", interval)
        self.paths = [paths] if isinstance(paths, str) else list(paths)
        self.interval = interval
        self.default = default

    def after_step(self, step: int, last_results: Any) -> None:
        if step % self.interval == 0:
            for path in self.paths:
                retrieve(last_results, path, default=self.default)


class IntervalHook(Hook):
    """Passes step callbacks on to other hooks at growing intervals, and all other calls always.

    Args:
        hooks: The hooks to call.
        interval: It fires on the steps that are multiples of this.
        start: It fires only after this step.
        stop: It fires only up to this step.
        modify_each: Change the interval after every so many firings; by default ``interval``.
        modifier: Gives the next interval. The default doubles it.
        max_interval: The interval grows no further. Pass ``interval`` to keep it fixed.
        get_step: Gives the step, such as ``iterator.get_global_step``. The default is the index
            of the batch in its epoch.

    Attributes:
        base_interval: The present interval.
        counter: The number of steps on which the hooks have run.
    """

    def __init__(
        self,
        hooks: Iterable[Hook],
        interval: int,
        start: int | None = None,
        stop: int | None = None,
        modify_each: float | None = None,
        modifier: Callable[[int], int] = lambda interval: 2 * interval,
        max_interval: int | None = None,
        get_step: Callable[[], int] | None = None,
    ) -> None:
        self.hooks = hooks if isinstance(hooks, list) else list(hooks)
        self.base_interval = self._first_interval = interval
        self.start = -1 if start is None else start
        self.stop = math.inf if stop is None else stop
        self.modifier = modifier
        self.max_interval: Any = math.inf if max_interval is None else max_interval
        self.get_step = get_step
        self.modival = interval if modify_each is None else modify_each
        self.counter = 0
        require_positive("interval", interval)
        require_positive("modify_each", self.modival)
        require_positive("max_interval", self.max_interval)

    def before_epoch(self, epoch: int) -> None:
        for hook in self.hooks:
            hook.before_epoch(epoch)

    def run_condition(self, step: int, is_before: bool = False) -> bool:
        """Say whether the hooks run at this step. If so, ``is_before`` adds one to ``counter``."""
        if self.get_step is not None:
            step = self.get_step()
        fires = self.start < step <= self.stop and step % self.base_interval == 0
        if fires and is_before:
            self.counter += 1
        return fires

    def maybe_modify(self, step: int) -> None:
        """Change the interval if ``counter`` is a multiple of ``modify_each``."""
        if self.counter % self.modival == 0:
            self.base_interval = min(self.modifier(self.base_interval), self.max_interval)

    def before_step(self, step: int, fetches: Any, feeds: Any, batch: Any) -> None:
        # A step may run no split or several, so it is counted in `after_step` and not here.
        firings = self.counter
        fires, self.counter = self.run_condition(step, True), firings
        if fires:
            for hook in self.hooks:
                hook.before_step(step, fetches, feeds, batch)

    def after_step(self, step: int, last_results: Any) -> None:
        if self.run_condition(step, False):
            for hook in self.hooks:
                hook.after_step(step, last_results)
            self.counter += 1
            self.maybe_modify(step)

    def after_epoch(self, epoch: int) -> None:
        for hook in self.hooks:
            hook.after_epoch(epoch)

    def at_exception(self, exception: BaseException) -> None:
        call_at_exception(self.hooks, exception)

    def _capture(self) -> tuple[int, int, int]:
        return self._first_interval, self.base_interval, self.counter

    def _restore(self, state: tuple[int, int, int]) -> None:
        if state[0] == self._first_interval:  # An interval that was edited in the script wins.
            self.base_interval, self.counter = min(state[1], self.max_interval), state[2]


def with_children(hooks: Iterable[Hook]) -> list[Hook]:
    """Return the hooks and those inside their ``IntervalHook``s, each once."""

    def descend(level: Iterable[Hook]) -> Iterator[Hook]:
        for hook in level:
            yield hook
            if isinstance(hook, IntervalHook):
                yield from descend(hook.hooks)

    return list({id(hook): hook for hook in descend(hooks)}.values())


def require_positive(name: str, value: Any) -> None:
    if not is_positive(value):
        raise ValueError(f"{name} must be a positive number, not {value!r}.")
