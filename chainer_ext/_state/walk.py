"""Walks all that an object can reach: its attributes and items, and what its code refers to."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import itertools
import logging
import operator
import sys
import sysconfig
import threading
import types
from typing import Any, Callable, Iterator, Mapping

import numpy

from chainer_ext._state import pytorch

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, *numpy.sctypeDict.values()}
)
_SEQUENCES = (list, tuple, collections.deque)
# These lead to the whole process, and no batch depends on them.
OPAQUE = (types.ModuleType, logging.Logger, threading.Thread)
# These hold no state themselves, but lead to code and its variables.
CALLABLES = (
    *(types.MethodType, types.BuiltinMethodType, functools.partial),
    *(staticmethod, classmethod, property, types.GeneratorType),
)
_KNOWN_PACKAGES = ("builtins", "chainer", "chainermn", "chainer_ext", "cupy", "numpy", "torch")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_DATA_DEPTH = 8
_LONG = 100


def find(
    root: object, path: str, is_wanted: Callable[[Any], bool], seen: dict[int, object]
) -> Iterator[tuple[str, Any]]:
    """Yield the wanted objects below ``root``, each with a path such as ``main.dataset.rng``.

    Args:
        seen: By id, the objects to pass over. All that the search looks into is added.
    """
    # Classes wait until the end, so that a path through attributes is preferred.
    starts, classes = collections.deque([(path, root)]), set()
    while starts:
        # A path for each object would take quadratic memory in a linked graph, so keep the keys.
        keys: list[object] = []
        stack = [iter([starts.popleft()])]
        while stack:
            for key, obj in stack[-1]:
                kind = type(obj)
                if kind in ATOMS or id(obj) in seen or issubclass(kind, OPAQUE):
                    continue
                if obj is not root and is_wanted(obj):
                    yield ".".join(map(str, [*keys, key])), obj
                    continue
                seen[id(obj)] = obj
                if id(kind) not in classes and not is_known(kind.__module__):
                    classes.add(id(kind))
                    starts.append((".".join(map(str, [*keys, key, "__class__"])), kind))
                if not is_long_data(obj):
                    keys.append(key)
                    stack.append(iter(children(obj).items()))
                    break
            else:
                stack.pop()
                del keys[-1:]


def follow(roots: Mapping[str, object], path: str) -> tuple[Any, Any]:
    """Return the object that holds the end of ``path``, and its key there.

    The last key need not exist. If an earlier one does not, the object is ``None``.
    """
    holder: Any = roots
    while True:
        held = {**children(holder), "__class__": type(holder)}
        names = {str(key): key for key in held}
        if path in names:
            return holder, names[path]
        cuts = [at for at, letter in enumerate(path) if letter in "./"]
        known = [at for at in cuts if type(held.get(names.get(path[:at]))) not in ATOMS]
        if not known:
            return (None if cuts else holder), path
        holder, path = held[names[path[: known[-1]]]], path[known[-1] + 1 :]


def is_long_data(obj: Any, longer_than: int = _LONG, leaves: tuple[type, ...] = ()) -> bool:
    """Say whether a container is long, and holds only numbers, text, arrays and ``leaves``.

    It goes through a level at a time, with no Python code for each item.
    """
    if type(obj) not in (*_SEQUENCES, dict, collections.OrderedDict, collections.Counter):
        return False
    if len(obj) <= longer_than:
        return False
    level = list(obj.values()) if isinstance(obj, dict) else obj
    for _ in range(_DATA_DEPTH):
        kinds = set(map(type, level))
        below: list[Any] = []
        for kind in kinds.difference(ATOMS, leaves):
            same = level if len(kinds) == 1 else of_type(level, kind)
            if kind is numpy.ndarray:
                if any(dtype.hasobject for dtype in set(map(operator.attrgetter("dtype"), same))):
                    return False
            elif kind in _SEQUENCES or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
                below.extend(itertools.chain.from_iterable(same))
            elif kind is dict:
                below.extend(itertools.chain.from_iterable(map(dict.values, same)))
            elif is_record(kind):
                below.extend(itertools.chain.from_iterable(vars(it).values() for it in same))
            else:
                return False
        if not below:
            return True
        if len(below) > 10_000 * len(obj):  # It may hold itself.
            break
        level = below
    return False


def of_type(values: Any, kind: type) -> list[Any]:
    """Return the values that are of exactly this type."""
    is_it = map(operator.is_, map(type, values), itertools.repeat(kind))
    return list(itertools.compress(values, is_it))


def is_record(kind: Any) -> bool:
    """Say whether a class is the script's own, and keeps all its state in ``__dict__``."""
    return (
        kind.__new__ is object.__new__
        and not slots(kind)
        and bool(kind.__dictoffset__)
        and all(is_own(base.__module__) for base in kind.__mro__[:-1])
    )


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
        variables = obj.gi_frame.f_locals.items() if obj.gi_frame else ()
        return {name: it for name, it in variables if name.isidentifier()}
    if package_of(kind) == "chainer_ext" and not hasattr(kind, "__next__"):
        return {}
    held = attributes(obj)
    held.pop("_chainer_ext_loader", None)
    if issubclass(kind, functools.partial):
        held.update(func=obj.func, args=obj.args, keywords=obj.keywords)
    elif issubclass(kind, dict):
        for number, (key, value) in enumerate(list(dict.items(obj))):
            # The text of any other key may hold an address, which differs in the next launch.
            held[key if type(key) in ATOMS else f"#{number}"] = value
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
    if kind.__dictoffset__:
        with contextlib.suppress(AttributeError):
            held.update(object.__getattribute__(obj, "__dict__"))
    for slot in slots(kind):
        with contextlib.suppress(AttributeError):  # It has no value yet.
            held[slot.__name__] = slot.__get__(obj)
    return pytorch.attributes(obj, held) if "torch" in sys.modules else held


@functools.lru_cache(maxsize=1024)
def slots(kind: type) -> list[Any]:
    """Return the descriptors of the slots that a class and its bases declare."""
    return [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]


def modules_of(function: types.FunctionType) -> dict[str, types.ModuleType]:
    """Return the modules that a function names, apart from the known ones, by paths as ``a.b``."""
    names = dict.fromkeys(names_in(function.__code__))
    found: dict[str, types.ModuleType] = {}
    queue = list(_variables(function).items())
    for path, value in queue:
        is_module = type(value) is types.ModuleType and not is_known(value.__name__)
        if is_module and value not in found.values():
            found[path] = value
            queue += [(f"{path}.{name}", vars(value).get(name)) for name in names]
    return found


def _variables(function: types.FunctionType) -> dict[Any, Any]:
    held: dict[Any, Any] = {}
    if not is_known(function.__globals__.get("__name__")):
        names = names_in(function.__code__)
        held = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # It has no value yet.
            held[name] = cell.cell_contents
    return held


def _referred_to(function: types.FunctionType) -> dict[Any, Any]:
    held = _variables(function)
    # Of a module, only the names that the function uses count, as `rng` does in `noise.rng`.
    for path, module in modules_of(function).items():
        for name in names_in(function.__code__):
            if type(value := vars(module).get(name)) not in (types.ModuleType, type(None)):
                held[f"{path}.{name}"] = value
    held.update(enumerate(function.__defaults__ or ()))
    return {**held, **(function.__kwdefaults__ or {}), **vars(function)}


def names_in(code: types.CodeType) -> Iterator[str]:
    """Yield the attributes and globals that some code names."""
    for part in with_inner(code):
        yield from part.co_names


@functools.lru_cache(maxsize=4096)
def assigned_in(code: types.CodeType, *operations: str) -> frozenset[str]:
    """Return the names that some code assigns with operations such as ``STORE_GLOBAL``."""
    return frozenset(
        instruction.argval
        for part in with_inner(code)
        if any(dis.opmap[operation] in part.co_code[::2] for operation in operations)  # For speed.
        for instruction in dis.get_instructions(part)
        if instruction.opname in operations
    )


def with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield some code, and that of the functions and classes which it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_inner(constant)


def lookup(module: str, name: str) -> Any:
    """Find a name in a module that is imported already, which runs no code."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def package_of(kind: Any) -> str:
    """Return the top-level package of a class or a function."""
    return str(kind.__module__).partition(".")[0]


def is_a(obj: object, package: str, *names: str) -> bool:
    """Test for a package's classes, or for any of them, without importing the package."""
    kind: Any = type(obj)
    return _inherits(kind, package, names)


@functools.lru_cache(maxsize=4096)
def _inherits(kind: type, package: str, names: tuple[str, ...]) -> bool:
    return any(
        package_of(base) == package and (not names or base.__name__ in names)
        for base in kind.__mro__
    )


def is_dataset(obj: object) -> bool:
    kind = type(obj)
    is_chainers = str(kind.__module__).startswith("chainer.datasets")
    return is_chainers or hasattr(kind, "get_example") or is_a(obj, "torch", "Dataset")


def is_own(module: object) -> bool:
    """Say whether a module is the script's own code, and not an installed library."""
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return module == "__main__" or not (is_known(module) or "-packages" in file)


def is_known(module: object) -> bool:
    """Say whether a module's code is known to draw from the global generators only."""
    return isinstance(module, str) and _is_known_package(module.partition(".")[0])


@functools.lru_cache(maxsize=None)
def _is_known_package(name: str) -> bool:
    if name in _KNOWN_PACKAGES or name in sys.builtin_module_names:
        return True
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name != "__main__" and file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
