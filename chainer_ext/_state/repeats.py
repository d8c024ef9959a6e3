"""Finds the lines on the way to a plain loop's step that a resumed run must not run again.

A resume goes on from the top. So it passes the lines between two stages, and those at the top of an
epoch, although the snapshot has their effect already.
"""

from __future__ import annotations

import ast
import types
from typing import Iterator

from chainer_ext._state import flows, generators, source
from chainer_ext._state.scope import Scope, is_model, is_trained

_RESETS = ("reset", "reset_state", "shuffle", "setup", "apply", *flows.COPIES)
_DRAWS = ("permutation", "shuffle", "choice", "sample", "randperm", "randint", "rand", "randn")
_MODULES = ("numpy", "random", "torch")


def find(scope: Scope, begin: int, end: int) -> Iterator[int]:
    """Yield the numbers of such lines, from ``begin`` to before ``end``."""
    known = scope.worked_out(end, from_models=True)
    passed = [it for it in scope.flows_before(end) if it.line >= begin]
    is_seeded = any("seed" in it.called for it in passed)
    for flow in (it for it in passed if not it.conditions & known):
        if _changes_saved_state(scope, flow) or (_draws(scope, flow) and not is_seeded):
            yield flow.line


def _changes_saved_state(scope: Scope, flow: flows.Flow) -> bool:
    """Setting a value does no harm a second time. Scaling it or starting it afresh does."""
    if isinstance(flow.node, ast.AugAssign):
        return bool(flow.targets & scope.tracked)
    if isinstance(flow.node, ast.Assign):
        is_item = any(isinstance(it, ast.Subscript) for it in flow.node.targets)
        return is_item and any(is_model(scope.values[it]) for it in flow.targets & scope.tracked)
    names = flow.arguments if flow.called == "load_npz" else flow.targets
    used = flows.names(scope.loops[-1]) if scope.loops else names
    # A meter is reset too, and so is the iterator of an evaluation.
    return flow.called in _RESETS and any(
        is_trained(scope.values[name]) or (name in used and _goes_on(scope.values[name]))
        for name in names & scope.tracked
    )


def _draws(scope: Scope, flow: flows.Flow) -> bool:
    """Say whether it draws from a saved generator, and not from one that is made for the epoch."""
    if flow.called not in _DRAWS or not isinstance(flow.node, ast.Call):
        return False
    if any(map(source.name_of_call, ast.walk(flow.node.func))) or _has_own_generator(flow.node):
        return False
    values = {name: scope.values.get(name) for name in flows.names(flow.node.func)}
    return any(
        generators.is_generator(value) if name in scope.tracked else _is_random_module(value)
        for name, value in values.items()
    )


def _has_own_generator(call: ast.Call) -> bool:
    return any(keyword.arg == "generator" for keyword in call.keywords)


def _is_random_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and value.__name__.startswith(_MODULES)


def _goes_on(value: object) -> bool:
    """Say whether it is an iterator, an environment or an order."""
    return any(hasattr(type(value), name) for name in ("__next__", "step", "sort"))
