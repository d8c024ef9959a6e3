"""Gradients that live across iterations, as when a loop accumulates them over several batches.

Saving them always would add a copy of the model to each snapshot. So one gradient of each model is
watched from one safe point to the next. A step that clears it, before anything reads it, drops the
array outside a backward pass. Any other fate means that the step may have used it.
"""

from __future__ import annotations

import sys
import traceback
import weakref
from typing import Any, Mapping

import chainer
from chainer import _backprop
from chainer.training import updaters

from chainer_ext._chainer import layout
from chainer_ext._run.stateful import Loading, Stateful
from chainer_ext._store import tree

_CLEARING_UPDATES = [
    kind.update_core
    for kind in (
        updaters.StandardUpdater,
        updaters.ParallelUpdater,
        updaters.MultiprocessParallelUpdater,
    )
]


class Gradients(Stateful):
    """The gradients of one optimizer's model. Call `observe` at each safe point."""

    def __init__(self, optimizer: chainer.Optimizer) -> None:
        self._optimizer = optimizer
        self._are_carried = False  # A step has started from the gradients of the one before.
        self._are_pending = False  # No update has followed the last backward pass.
        self._watched: weakref.ref[Any] | None = None
        self._param: Any = None
        self._was_cleared = False
        self._updates = optimizer.t

    def observe(self) -> None:
        """Note what the last step did with the gradients."""
        has_updated, self._updates = self._optimizer.t != self._updates, self._optimizer.t
        old = self._watched and self._watched()
        if old is not None and old is self._param._grad:
            self._are_carried = self._are_carried or has_updated  # They were changed in place.
            return
        if self._watched is not None and not self._was_cleared:
            self._are_carried = True
        is_first = self._watched is None and self._updates <= 1  # Nothing is known yet.
        self._watch()
        self._are_pending = self._watched is not None and (is_first or not has_updated)

    def start(self) -> None:
        """Begin to watch, at the first safe point."""
        self._updates = self._optimizer.t
        # A new model's gradients are NaN, and moving it to a device replaces them.
        if self._are_pending or self._updates:
            self._watch()
        else:
            self._watched = None

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        # The public `grad` raises for a parameter that has not had a gradient yet.
        params = dict(self._optimizer.target.namedparams())
        state: dict[str, Any] = {"carried": self._are_carried, "pending": self._are_pending}
        state["cleared"] = [path for path, param in params.items() if param._grad is None]
        state["arrays"] = {}
        if self._are_carried or self._are_pending:
            state["arrays"] = {
                path: (param._grad, param._loss_scale)
                for path, param in params.items()
                if param._grad is not None
            }
        return state

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is not None:
            self.apply(saved)

    def apply(self, saved: Mapping[str, Any]) -> None:
        """Give the model the gradients that `capture` returned."""
        cleared = set(saved["cleared"])
        for path, param in self._optimizer.target.namedparams():
            if path in cleared:
                param.cleargrad()
            elif path in saved["arrays"] and param.array is not None:
                gradient, param._loss_scale = saved["arrays"][path]
                param.grad = param.device.send(gradient.copy())
        self._are_carried, self._are_pending = saved["carried"], saved["pending"]
        self.start()

    def _watch(self) -> None:
        param = self._param
        if param is None or param._grad is None:
            params = self._optimizer.target.params()
            param = self._param = next((p for p in params if p._grad is not None), None)
        self._was_cleared = False
        self._watched = None if param is None else weakref.ref(param._grad, self._note_drop)

    def _note_drop(self, reference: object) -> None:
        # A backward pass also takes the array off the parameter, in order to add to it.
        callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        is_added_to = _backprop._backprop_to_all.__code__ in callers
        self._was_cleared = self._param._grad is None and not is_added_to


def always_clears(updater: Any, optimizer: Any) -> bool:
    """Say whether Chainer's own code makes each update, so that no watch is needed."""
    update = type(layout.unwrap(optimizer)).update
    is_stock = getattr(type(updater), "update_core", None) in _CLEARING_UPDATES
    return is_stock and update is chainer.optimizer.GradientMethod.update
