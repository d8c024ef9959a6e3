"""Notices that the run has changed a dataset's settings, which its workers would not see."""

from __future__ import annotations

import contextlib
import functools
import itertools
import types
from typing import Any

import numpy

from chainer_ext._npz.arrays import is_array
from chainer_ext._state import fingerprint, walk
from chainer_ext._state.baseline import is_self_contained, kind_of
from chainer_ext._state.holders import Kind, is_same

_FEW = 100  # A longer container holds examples.
_MOST_VALUES = 2000  # They are compared before each batch.
_MOST_DATA, _SAMPLE = 16, 1024  # Likewise large arrays and containers, and the items of those.
_SMALL_BYTES = 64 << 10
_NOT_ENTERED = ("Link", "Optimizer", "Iterator", "Updater", "Trainer", "Variable")
_ABSENT = object()


class Watch:
    """The attributes, items and variables that a dataset and its code can read."""

    def __init__(self, dataset: Any) -> None:
        self._places: list[tuple[Any, Any]] = []  # Each is a dict, list or cell, and a key.
        self._names: list[str] = []
        objects, seen = [dataset], {id(dataset)}
        for obj in objects:
            if len(self._places) > _MOST_VALUES:
                break
            places, others = _places_in(obj)
            self._places += [(owner, key) for owner, key, _ in places]
            self._names += [name for _, _, name in places]
            for value in [*(_read(owner, key) for owner, key, _ in places), *others]:
                if type(value) not in walk.ATOMS and id(value) not in seen:
                    seen.add(id(value))
                    objects.append(value)
        self._values = [_read(*place) for place in self._places]
        data = [
            it for it in objects if is_array(it) or (type(it) in (list, dict) and len(it) > _FEW)
        ]
        small = [it for it in data if is_array(it) and it.nbytes <= _SMALL_BYTES]
        large = [it for it in data if not is_array(it) or it.nbytes > _SMALL_BYTES]
        self._data = [(it, _contents(it)) for it in small + large[:_MOST_DATA]]

    def changed(self) -> list[str]:
        """Return the names of those that have other values than at first."""
        data = [
            f"a dataset's {type(it).__name__}" for it, was in self._data if _contents(it) != was
        ]
        return [*(self._names[at] for at in self._differing()), *data]

    def ignore_changed(self) -> None:
        """Stop watching what has changed so far."""
        for at in reversed(self._differing()):
            del self._places[at], self._names[at], self._values[at]
        self._data = [(it, was) for it, was in self._data if _contents(it) == was]

    def _differing(self) -> list[int]:
        return [
            at
            for at, ((owner, key), old) in enumerate(zip(self._places, self._values))
            if (now := _read(owner, key)) is not old and not is_same(old, now)
        ]


def _contents(data: Any) -> Any:
    if type(data) is dict:
        return len(data), list(map(id, itertools.islice(data.values(), _SAMPLE)))
    if type(data) is list:
        return len(data), list(map(id, data[:: len(data) // _SAMPLE + 1]))
    is_hashed = not (data.dtype.hasobject or isinstance(data, numpy.memmap))
    return fingerprint.of_array(data) if is_hashed else None


def _read(owner: Any, key: Any) -> Any:
    try:
        return owner.cell_contents if type(owner) is types.CellType else owner[key]
    except (LookupError, ValueError):
        return _ABSENT


def _places_in(obj: Any) -> tuple[list[tuple[Any, Any, str]], list[Any]]:
    """Return an object's places with their names, and the further objects that it leads to."""
    kind = type(obj)
    if kind in (dict, list, tuple):
        keys = [] if len(obj) > _FEW else list(obj) if kind is dict else list(range(len(obj)))
        if kind is tuple:
            return [], [obj[key] for key in keys]
        return [(obj, key, f"item {key!r}") for key in keys], []
    if kind in (types.MethodType, functools.partial, property, staticmethod, classmethod):
        return [], list(walk.children(obj).values())
    if kind is types.FunctionType:
        return (_variables(obj) if walk.is_own(obj.__module__) else []), []
    if issubclass(kind, type):
        if not walk.is_own(obj.__module__):
            return [], []
        held = vars(obj)
        own = [name for name in held if not name.startswith("__") or callable(held[name])]
        return [(held, name, f"{obj.__name__}.{name}") for name in own], list(obj.__bases__)
    is_entered = walk.is_own(kind.__module__) or hasattr(kind, "get_example")
    is_entered = is_entered or kind.__module__.startswith(("chainer.dataset", "argparse", "types"))
    is_entered = is_entered or (kind_of(obj) is Kind.INSTANCE and is_self_contained(obj))
    if is_entered and not walk.is_a(obj, "chainer", *_NOT_ENTERED):
        with contextlib.suppress(AttributeError):
            held = object.__getattribute__(obj, "__dict__")
            names = [it for it in {**_class_defaults(kind), **held} if not str(it).startswith("__")]
            return [(held, name, f"{kind.__name__}.{name}") for name in names], [kind]
    return [], []


def _class_defaults(kind: type) -> dict[str, Any]:
    """Return the numbers and strings that an instance inherits, and may come to hide."""
    inherited = {name: it for base in reversed(kind.__mro__) for name, it in vars(base).items()}
    return {name: it for name, it in inherited.items() if type(it) in walk.ATOMS}


def _variables(function: types.FunctionType) -> list[tuple[Any, Any, str]]:
    code = function.__code__
    cells = zip(function.__closure__ or (), code.co_freevars)
    places: list[tuple[Any, Any, str]] = [(cell, None, name) for cell, name in cells]
    read = walk.assigned_in(code, "LOAD_GLOBAL").intersection(function.__globals__)
    places += [(function.__globals__, name, name) for name in sorted(read)]
    for path, module in walk.modules_of(function).items():
        if walk.is_own(module.__name__):
            names = sorted(vars(module).keys() & set(walk.names_in(code)))
            places += [(vars(module), name, f"{path}.{name}") for name in names]
    return places
