"""Walks all that an object can reach: its attributes and items, and what its code refers to."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import logging
import sys
import sysconfig
import threading
import types
from typing import Any, Iterator, Mapping

import numpy

_ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, *numpy.sctypeDict.values()}
)
_SEQUENCES = (list, tuple, collections.deque)
_CODE = (type, types.FunctionType)
# These lead to the whole process, and no batch depends on them.
OPAQUE = (types.ModuleType, logging.Logger, threading.Thread)
_KNOWN_PACKAGES = ("builtins", "chainer", "chainermn", "chainer_ext", "cupy", "numpy")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_FEW, _MANY = 10, 1000


class Search:
    """Finds objects of some types, at any depth and in containers of any length.

    It can be run again and again at little cost. A container or a piece of code that led to a
    thousand objects and to no match, such as a list of examples, is walked only the first time.
    So is a long container with only a few matches, for as long as they stay in their places.

    Args:
        wanted: The types to find.
        opaque: Types whose instances are not looked into.
    """

    def __init__(self, wanted: tuple[type, ...], opaque: tuple[type, ...] = ()) -> None:
        self._wanted = wanted
        self._opaque = (*OPAQUE, *opaque)
        self._walked: dict[int, tuple[object, dict[str, Any]]] = {}  # With the matches below.

    def find(self, roots: Mapping[str, object]) -> dict[str, Any]:
        """Return each match once, under the first path to it, such as ``main.dataset.rng``."""
        found: dict[str, Any] = {}
        seen: dict[int, object] = {}  # It keeps the objects alive, so that no id is used twice.
        walked, self._walked = self._walked, {}
        # Classes wait until the end, so that a path through attributes is preferred.
        starts, classes = collections.deque(roots.items()), set()
        while starts:
            stack = [_Visit("", None, dict([starts.popleft()]), len(found))]
            while stack:
                visit = stack[-1]
                for key, obj in visit.remaining:
                    if id(obj) in seen or _is_plain_data(obj):
                        continue
                    seen[id(obj)] = obj
                    if id(obj) in walked and _are_in_place(*walked[id(obj)]):
                        self._walked[id(obj)] = walked[id(obj)]
                        for below, match in walked[id(obj)][1].items():
                            if id(match) not in seen:
                                seen[id(match)] = found[_path(stack, key) + below] = match
                        continue
                    if issubclass(type(obj), self._wanted):
                        found[_path(stack, key)] = obj
                    if not issubclass(type(obj), self._opaque):
                        if id(type(obj)) not in classes and not is_known(type(obj).__module__):
                            classes.add(id(type(obj)))
                            starts.append((f"{_path(stack, key)}.__class__", type(obj)))
                        stack.append(_Visit(key, obj, children(obj), len(found)))
                        break
                else:
                    stack.pop()
                    skippable = issubclass(type(visit.obj), (*_SEQUENCES, *_CODE, dict))
                    count = len(found) - visit.found_before
                    is_long = count <= _FEW and visit.length > _MANY
                    if skippable and (is_long or (visit.size > _MANY and not count)):
                        start = len(_path(stack, visit.key)) if count else 0
                        paths = list(itertools.islice(reversed(found), count))[::-1]
                        below_it = {path[start:]: found[path] for path in paths}
                        self._walked[id(visit.obj)] = visit.obj, below_it
                    elif stack:
                        stack[-1].size += visit.size
        return found


class _Visit:
    """An object whose children are being walked. ``size`` counts what was passed below it."""

    def __init__(self, key: object, obj: object, held: dict[Any, Any], found_before: int) -> None:
        self.key = key
        self.obj = obj
        self.remaining = iter(held.items())
        self.length = self.size = len(held)
        self.found_before = found_before


def _path(stack: list[_Visit], key: object) -> str:
    # Only on demand: a path for each object would take quadratic memory in a linked graph.
    return ".".join(map(str, [*(visit.key for visit in stack[1:]), key]))


def _are_in_place(container: object, matches: Mapping[str, Any]) -> bool:
    places = (follow({"top": container}, "top" + path) for path in matches)
    return all(
        children(holder).get(key) is match for (holder, key), match in zip(places, matches.values())
    )


def follow(roots: Mapping[str, object], path: str) -> tuple[Any, Any]:
    """Return the object that holds the end of ``path``, and its key there.

    The last key need not exist. If an earlier one does not, the object is ``None``.
    """
    holder: Any = roots
    while True:
        held = {**children(holder), "__class__": type(holder)}
        for key, child in held.items():
            if path == str(key):
                return holder, key
            if path.startswith(f"{key}.") and not _is_plain_data(child):
                holder, path = child, path[len(str(key)) + 1 :]
                break
        else:
            return (None if "." in path else holder), path


def children(obj: Any) -> dict[Any, Any]:
    """Return what an object holds, by name or index; for code, what it refers to."""
    kind = type(obj)
    if issubclass(kind, type):
        return {} if is_known(obj.__module__) else {**vars(obj), "__bases__": obj.__bases__}
    if kind is types.FunctionType:
        return _referred_to(obj)
    if kind is types.MethodType:
        return {"self": obj.__self__, "func": obj.__func__}
    if kind is types.BuiltinMethodType:
        return {"self": obj.__self__}
    if kind in (staticmethod, classmethod):
        return {"func": obj.__func__}
    if kind is property:
        return {"func": obj.fget}
    if kind is types.GeneratorType:
        return dict(obj.gi_frame.f_locals) if obj.gi_frame else {}
    if str(kind.__module__).startswith("chainer_ext."):
        return {}
    held = attributes(obj)
    if issubclass(kind, functools.partial):
        held.update(func=obj.func, args=obj.args, keywords=obj.keywords)
    elif issubclass(kind, dict):
        for number, (key, value) in enumerate(list(dict.items(obj))):
            # The text of any other key may hold an address, which differs in the next launch.
            held[key if type(key) in _ATOMS else f"#{number}"] = value
    elif issubclass(kind, numpy.ndarray) and obj.dtype == object:
        held.update(enumerate(obj.flat))
    else:
        for base in _SEQUENCES:
            if issubclass(kind, base):  # A subclass's own __iter__ may load data, or draw numbers.
                held.update(enumerate(base.__iter__(obj)))
    return held


def attributes(obj: Any) -> dict[Any, Any]:
    """Return the attributes of an instance, those in slots too, without running its code."""
    held = {}
    kind: Any = type(obj)
    with contextlib.suppress(AttributeError):
        held.update(object.__getattribute__(obj, "__dict__"))
    for slot in _slots(kind):
        with contextlib.suppress(AttributeError):  # It has no value yet.
            held[slot.__name__] = slot.__get__(obj)
    return held


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[Any]:
    return [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _referred_to(function: types.FunctionType) -> dict[Any, Any]:
    held: dict[Any, Any] = {}
    names = dict.fromkeys(_names(function.__code__))
    if not is_known(function.__globals__.get("__name__")):
        held = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # It has no value yet.
            held[name] = cell.cell_contents
    # Of a module, only the names that the function uses count, as `rng` does in `noise.rng`.
    modules = [item for item in held.items() if type(item[1]) is types.ModuleType]
    for path, module in modules:
        if not is_known(module.__name__):
            for name in names:
                value = vars(module).get(name)
                if type(value) is not types.ModuleType:
                    if value is not None:
                        held[f"{path}.{name}"] = value
                elif all(value is not other for _, other in modules):
                    modules.append((f"{path}.{name}", value))
    held.update(enumerate(function.__defaults__ or ()))
    return {**held, **(function.__kwdefaults__ or {}), **vars(function)}


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_plain_data(obj: Any) -> bool:
    kind = type(obj)
    if kind is tuple:
        return _ATOMS.issuperset(map(type, obj))
    if kind is dict and len(obj) <= _MANY:  # Such as each row of a long log.
        return _ATOMS.issuperset(map(type, obj.values()))
    return kind in _ATOMS or (kind is numpy.ndarray and not obj.dtype.hasobject)


def is_known(module: object) -> bool:
    """Say whether a module's code is known to draw from the global generators only."""
    return isinstance(module, str) and _is_known_package(module.partition(".")[0])


@functools.lru_cache(maxsize=None)
def _is_known_package(name: str) -> bool:
    if name in _KNOWN_PACKAGES or name in sys.builtin_module_names:
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name != "__main__" and file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
