"""Takes a snapshot just before an iteration that ends in a slow extension, such as an evaluation.

There is no safe point inside an extension. Without this, a kill in the middle of a long evaluation
would cost all the iterations since the last periodic snapshot.
"""

from __future__ import annotations

import threading
import time

from chainer.training import IntervalTrigger, Trainer, extensions

from chainer_ext._chainer import layout
from chainer_ext._engine import member
from chainer_ext._engine.checkpointer import Checkpointer

_SLOW_SECONDS = 1.0
# Requests. How long an extension takes is not known before its first call in this launch.
_IF_SLOW, _ALWAYS = 1, 2


class SlowExtensionGuard(member.Member):
    """Watches the evaluators, and the user's own extensions that do not run every iteration.

    Before an extension's first call the state is only copied, and is written if the iteration has
    not ended a second later. An extension that turns out to be quick is no longer watched.
    """

    order = member.AFTER_SNAPSHOTS

    def __init__(self, checkpointer: Checkpointer, trainer: Trainer) -> None:
        self._checkpointer, self._engine, self._updater = (
            checkpointer,
            checkpointer.engine,
            trainer.updater,
        )
        self._requests = {
            entry.trigger: _IF_SLOW
            for entry in layout.extension_entries(trainer).values()
            if isinstance(entry.trigger, IntervalTrigger)
            and _may_be_slow(entry.extension, entry.trigger)
        }
        self._iterator = layout.unwrap_iterator(layout.iterators(trainer.updater).get("main"))
        self._due: list[IntervalTrigger] = []
        self._started = 0.0
        self._iteration_ended = threading.Event()

    def poll(self) -> int:
        if not (self._requests or self._due):
            return 0
        if self._due:
            # A snapshot that takes longer to write than the extension to run would gain nothing.
            slow = time.monotonic() - self._started > max(_SLOW_SECONDS, self._engine.longest_save)
            for trigger in self._due:
                if slow:
                    self._requests[trigger] = _ALWAYS
                else:
                    del self._requests[trigger]
        self.before_end()
        self._due = [trigger for trigger in self._requests if self._fires_next(trigger)]
        return max(map(self._requests.__getitem__, self._due)) if self._due else 0

    def handle(self, request: int) -> None:
        engine, checkpointer = self._engine, self._checkpointer
        is_saved = checkpointer.saved_at == self._updater.iteration
        if checkpointer.is_on and not (is_saved or engine.is_ending() or engine.has_graph):
            ended = self._iteration_ended = threading.Event()
            only_if = None if request == _ALWAYS else lambda: not ended.wait(_SLOW_SECONDS)
            checkpointer.save("before evaluation", in_background=True, only_if=only_if)
        self._started = time.monotonic()

    def before_end(self) -> None:
        """Drop the copy that waits to be written, as the iteration is over or will not come."""
        if not self._iteration_ended.is_set():
            self._iteration_ended.set()

    def _fires_next(self, trigger: IntervalTrigger) -> bool:
        if trigger.unit == "iteration":
            now, step = self._updater.iteration, 1.0
        elif hasattr(self._iterator, "batch_size") and hasattr(self._iterator, "dataset"):
            now = self._updater.epoch_detail
            step = self._iterator.batch_size / max(layout.epoch_size(self._iterator), 1)
        else:
            return False
        return bool((now + step * (1 + 1e-6)) // trigger.period > now // trigger.period)


def _may_be_slow(extension: object, trigger: IntervalTrigger) -> bool:
    package = str(getattr(extension, "__module__", "")).partition(".")[0]
    is_occasional = (trigger.period, trigger.unit) != (1, "iteration")
    return isinstance(extension, extensions.Evaluator) or (
        is_occasional and package not in ("chainer", "chainer_ext")
    )
