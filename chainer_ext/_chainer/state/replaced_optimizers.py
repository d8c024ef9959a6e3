"""Notices that the run has replaced an optimizer or an update rule, which cannot be restored."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import chainer

from chainer_ext._chainer import layout
from chainer_ext._state.baseline import Baseline
from chainer_ext._state.gaps import NEVER, Gaps
from chainer_ext._state.holders import Kind, Role
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_ADVICE = "Set up both optimizers before the resume, and have the updater choose between them."


def optimizers_in(baseline: Baseline) -> dict[str, Any]:
    """Return each of Chainer's optimizers once, by path and without ChainerMN's wrapper."""
    objects = baseline.of_kind(Kind.SERIALIZABLE, Role.TRACKED, Role.OWN).items()
    unwrapped = {id(layout.unwrap(it)): (path, layout.unwrap(it)) for path, it in objects}
    return {path: it for path, it in unwrapped.values() if isinstance(it, chainer.Optimizer)}


class ReplacedOptimizers(Stateful):
    """It only names gaps. Make it before a restore or a step.

    Args:
        optimizers: Returns them as they are now, by name.
    """

    def __init__(self, optimizers: Callable[[], Mapping[str, Any]], gaps: Gaps) -> None:
        self._optimizers, self._gaps = optimizers, gaps
        self._scripted = self._read()

    def capture(self, arrays: tree.Arrays) -> None:
        for name in self._replaced():
            self._gaps.add(name, _ADVICE, NEVER)

    def check(self, saved: None, loading: Loading) -> None:
        if loading.live:
            loading.gaps.update(dict.fromkeys(self._replaced(), NEVER))

    def restore(self, saved: None, loading: Loading) -> None:
        pass

    def _replaced(self) -> list[str]:
        """Return the first only, as a new optimizer brings new rules."""
        now = self._read()
        return [name for name, it in self._scripted.items() if not _is_kept(it, now.get(name, it))][
            :1
        ]

    def _read(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, optimizer in self._optimizers().items():
            is_new = all(optimizer is not it for it in found.values())
            found[f"the optimizer {name!r}"] = optimizer
            if is_new:
                params = () if optimizer.target is None else optimizer.target.params()
                found[f"the link of the optimizer {name!r}"] = optimizer.target
                rules = {type(it.update_rule).__name__ for it in params if it.update_rule}
                found[f"an update rule of {name!r}"] = rules
        return found


def _is_kept(scripted: Any, now: Any) -> bool:
    """A model that had no parameters at first has gained its rules, and replaced none."""
    return now is scripted or (isinstance(scripted, set) and (now <= scripted or not scripted))
