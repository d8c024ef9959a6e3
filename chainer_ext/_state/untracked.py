"""Tells whether an object that no snapshot holds has state, and whether that has changed."""

from __future__ import annotations

import ast
import collections
import inspect
import io
import types
from typing import Any, Container

from chainer_ext._npz.arrays import is_array
from chainer_ext._state import fingerprint, generators, helpers, pytorch, source, walk
from chainer_ext._state.baseline import is_connection, script_generators
from chainer_ext._state.scope import CODE, is_model, is_trained

_FEW, _DEPTH = 64, 4


def moves(value: Any, loop: source.Loop, is_in_header: bool, saved: Container[int]) -> bool:
    """Say whether each use in a loop leaves state in an object.

    Args:
        saved: The ids of the objects and the weights that a snapshot holds.
    """
    if id(value) in saved:
        return False
    if is_connection(value):
        is_read = isinstance(value, io.IOBase) and not (value.closed or value.writable())
        return is_read and not source.calls(loop, "seek")
    if generators.is_generator(value):
        return _is_unsaved_generator(value, saved)
    if hasattr(type(value), "__next__"):
        return (is_in_header or getattr(value, "repeat", True)) and helpers.has_position(value)
    if walk.is_a(value, "chainer", "Optimizer") and value.target is not None:
        params = list(value.target.params())
        return any(
            id(it.array) not in saved or it.update_rule.state for it in params if it.update_rule
        )
    if pytorch.is_a(value, "optim.Optimizer"):
        return any(it is not None for state in value.state.values() for it in state.values())
    is_scheduler = pytorch.is_entered(value) and not pytorch.is_a(value, "nn.Module")
    return is_scheduler or has_own_generator(value, saved)


def state_of(value: Any, saved: Container[int], depth: int = _DEPTH) -> Any:
    """Look into a model, a container or a helper, but not into a dataset or a model's wrapper."""
    if is_model(value):
        is_link = hasattr(value, "namedparams")
        arrays = [it.array for it in value.params()] if is_link else value.parameters()
        return [state_of(it, saved) for it in arrays if id(it) not in saved]
    value = value.array if walk.is_a(value, "chainer", "Variable") else value
    if type(value) in walk.ATOMS:
        return None if helpers.is_a_time(value) else repr(value)
    if pytorch.is_tensor(value) or (is_array(value) and not value.dtype.hasobject):
        return fingerprint.of_array(value)
    is_container = isinstance(value, (list, tuple, dict, set, collections.deque))
    if is_container and (len(value) > _FEW or isinstance(value, set)):
        return len(value), fingerprint.of_example(value)
    is_dataset = not is_container and hasattr(type(value), "__getitem__")
    is_iterator = hasattr(type(value), "__next__")  # `moves` has judged that.
    if not depth or is_dataset or is_iterator or is_connection(value) or isinstance(value, CODE):
        return None
    held = walk.children(value).values()
    if any(
        walk.is_a(it, "chainer_ext", "Run") or (id(it) in saved and is_trained(it)) for it in held
    ):
        return None
    return [state_of(it, saved, depth - 1) for it in held if id(it) not in saved]


def has_own_generator(value: Any, saved: Container[int], depth: int = 2 * _DEPTH) -> bool:
    """Say whether an environment, or one that it wraps, has a generator that no snapshot holds."""
    if generators.is_generator(value):
        return _is_unsaved_generator(value, saved)
    held = walk.attributes(value).values() if depth and hasattr(type(value), "reset") else ()
    return any(has_own_generator(it, saved, depth - 1) for it in held)


def is_gone_through(value: Any) -> bool:
    """Say whether a ``for`` loop over it, or over its result, has an order that it keeps to."""
    if type(value) is types.FunctionType and inspect.isgeneratorfunction(value):
        nodes = (it for tree in source.definitions(value) for it in ast.walk(tree))
        return any(isinstance(it, (ast.For, ast.YieldFrom)) for it in nodes)
    value = value.iterable if walk.is_a(value, "tqdm", "tqdm") else value
    is_data = type(value) in (list, tuple, range) or is_array(value) or walk.is_dataset(value)
    return is_data or pytorch.is_loader(value)


def _is_unsaved_generator(generator: Any, saved: Container[int]) -> bool:
    is_saved = id(generator) in saved or any(generator is it for _, it in script_generators())
    return generators.has_own_state(generator) and not is_saved
