"""Gradients that live across iterations, as when a loop accumulates them over several batches.

Saving them always would add a copy of the model to each snapshot. So each gradient is
watched from one safe point to the next. A step that clears it, before anything reads it, drops the
array outside a backward pass. Any other fate means that the step may have used it.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any, Mapping

import chainer
from chainer import _backprop
from chainer.training import updaters

from chainer_ext._chainer import layout
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_BACKWARD_PASS = _backprop._backprop_to_all.__code__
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
        self._watches: list[_Watch] = []
        self._ever_cleared: set[int] = set()  # The ids of parameters.
        self._updates = optimizer.t

    def observe(self) -> None:
        """Note what the last step did with the gradients."""
        if self._are_carried:
            return
        has_updated, self._updates = self._optimizer.t != self._updates, self._optimizer.t
        kept = 0
        for watch in self._watches:
            gradient = watch.gradient()
            if gradient is not None and gradient is watch.param._grad:
                kept += 1
            elif watch.was_cleared:
                self._ever_cleared.add(id(watch.param))
            else:
                self._are_carried = True
        if kept and has_updated:  # They were changed in place.
            self._are_carried = True
        if kept and kept == len(self._watches):
            return
        self._watch()
        is_unknown = any(id(watch.param) not in self._ever_cleared for watch in self._watches)
        self._are_pending = is_unknown or (bool(self._watches) and not has_updated)

    def start(self) -> None:
        """Begin to watch, at the first safe point."""
        self._updates, self._watches = self._optimizer.t, []
        # A new model's gradients are NaN, and moving it to a device replaces them.
        if self._are_pending or self._updates:
            self._watch()

    def first_carried(self) -> Any:
        """Return one of the gradients, if each step starts from those of the one before."""
        held = (it._grad for it in self._optimizer.target.params() if it._grad is not None)
        return next(held, None) if self._are_carried else None

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        # The public `grad` raises for a parameter that has not had a gradient yet.
        params = dict(self._optimizer.target.namedparams())
        state: dict[str, Any] = {
            "carried": self._are_carried,
            "pending": self._are_pending and not self._are_carried,
        }
        state["cleared"] = [path for path, param in params.items() if param._grad is None]
        seen = [path for path, param in params.items() if id(param) in self._ever_cleared]
        state["ever_cleared"] = [] if self._are_carried else seen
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
        cleared, seen = set(saved["cleared"]), set(saved.get("ever_cleared", ()))
        params = self._optimizer.target.namedparams()
        self._ever_cleared = {id(param) for path, param in params if path in seen}
        for path, param in self._optimizer.target.namedparams():
            if path in cleared:
                param.cleargrad()
            elif path in saved["arrays"] and param.array is not None:
                gradient, param._loss_scale = saved["arrays"][path]
                param.grad = param.device.send(gradient.copy())
        self._are_carried, self._are_pending = saved["carried"], saved["pending"]
        self.start()

    def _watch(self) -> None:
        params = self._optimizer.target.params()
        self._watches = [_Watch(param) for param in params if param._grad is not None]


class _Watch:
    """Sees how one parameter loses the gradient that it has now."""

    def __init__(self, param: chainer.Parameter) -> None:
        self.param = param
        self.was_cleared = False
        self.gradient = weakref.ref(param._grad, self._note_drop)

    def _note_drop(self, reference: object) -> None:
        # A backward pass also takes the array off the parameter, in order to add to it.
        frame: Any = sys._getframe()
        while frame is not None and frame.f_code is not _BACKWARD_PASS:
            frame = frame.f_back
        self.was_cleared = self.param._grad is None and frame is None


def always_clears(updater: Any, optimizer: Any) -> bool:
    """Say whether Chainer's own code makes each update, so that no watch is needed."""
    update = type(layout.unwrap(optimizer)).update
    is_stock = getattr(type(updater), "update_core", None) in _CLEARING_UPDATES
    return is_stock and update is chainer.optimizer.GradientMethod.update
