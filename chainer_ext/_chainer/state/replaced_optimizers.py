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
        return [name for name, it in self._scripted.items() if now.get(name, it) is not it][:1]

    def _read(self) -> dict[str, Any]:
        found = {}
        for name, optimizer in self._optimizers().items():
            found[f"the optimizer {name!r}"] = optimizer
            found[f"the link of the optimizer {name!r}"] = optimizer.target
            for at, _, rule in (
                layout.update_rules(optimizer) if optimizer.target is not None else ()
            ):
                found[f"the update rule of {name}/{at[:-1]}"] = type(rule)
        return found
