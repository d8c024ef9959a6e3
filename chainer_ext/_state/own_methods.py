"""Reads and writes an object's state through its ``state_dict`` or ``serialize`` method."""

from __future__ import annotations

import copy
import functools
from typing import Any, Callable, Mapping

from chainer_ext._npz.arrays import copy_into, is_array
from chainer_ext._state import generators, walk
from chainer_ext._state.holders import Holder, Kind


def read(holder: Holder) -> Any:
    """Return the state of a generator, or of an object with methods for it, in a new container."""
    obj = holder.obj
    if holder.kind is Kind.GENERATOR:
        return generators.get_state(obj)
    if holder.kind is Kind.STATE_DICT:
        state = obj.state_dict()
        return copy.copy(state) if isinstance(state, dict) else state
    values: dict[str, Any] = {}
    obj.serialize(_Serializer(values.setdefault))
    return values


def read_copy(holder: Holder) -> Any:
    """Return a state that later changes leave alone. Our own objects hand out nothing else."""
    state = read(holder)
    return state if walk.package_of(type(holder.obj)) == "chainer_ext" else copy.deepcopy(state)


def write(holder: Holder, state: Any) -> None:
    """Give an object with such methods what `read` returned."""
    if holder.kind is Kind.STATE_DICT:
        holder.obj.load_state_dict(state)
    else:
        holder.obj.serialize(_Serializer(functools.partial(_fetch, state)))


def undo(holder: Holder, before: Any, error_type: object, *_: object) -> None:
    """Write ``before`` back if there is an error. It is for ``ExitStack.push``."""
    if error_type is not None:
        write(holder, before)


def _fetch(saved: Mapping[str, Any], key: str, value: Any) -> Any:
    if is_array(value) and is_array(saved[key]):
        copy_into(value, saved[key])
        return value
    return saved[key]


class _Serializer:
    """Drives a ``serialize`` method in a script that has not imported Chainer."""

    def __init__(self, visit: Callable[[str, Any], Any], path: str = "") -> None:
        self._visit = visit
        self._path = path

    def __getitem__(self, key: str) -> _Serializer:
        return _Serializer(self._visit, f"{self._path}{key}/")

    def __call__(self, key: str, value: Any) -> Any:
        return self._visit(self._path + key, value)
