"""Tells a dataset's cache from what the run changes in the dataset.

A cache is what the code that loads an example fills in. That code is read, and not run. It may as
well be building state, such as a vocabulary. So only a large cache is left out of the snapshots.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import types
import warnings
from typing import Any, Iterable, Iterator, Sequence

from chainer_ext._npz.arrays import is_array
from chainer_ext._state import generators, walk
from chainer_ext._state.holders import Change, Holder, Kind

COPIED_BYTES = 8 << 20  # No copy is made of a larger array in a dataset.
SAVED_BYTES = 8 << 20  # Caches are saved up to this size in all.
_BYTES_PER_ITEM = 100
_ENTRIES = ("get_example", "__getitem__", "__call__", "__len__", "__getattr__")
_FILLING = ("setdefault", "append", "appendleft", "add", "update", "extend", "insert")
_Function = (ast.FunctionDef, ast.Lambda)


def mark(holders: Sequence[Holder]) -> None:
    """Set ``is_cache`` and ``cache_attributes`` in the holders of some datasets."""
    filled: set[str] = set()
    assigned: set[str] = set()
    for function in _loading_code(holders):
        if type(function) is not types.FunctionType:  # It is a cached property.
            assigned.add(function.func.__name__)
            continue
        for node in _definitions(function):
            for name, is_item in _writes(node, function.__code__):
                (filled if is_item else assigned).update(filter(None, [name]))
    if not (filled or assigned):
        return
    by_id = {id(holder.obj): holder for holder in holders}
    for holder in holders:
        held = walk.children(holder.obj) if holder.kind is Kind.FUNCTION else holder.attributes
        # What had contents before the loading code replaced it, such as an order, is no cache.
        lazy = {name for name in assigned if _is_empty(held.get(name))}
        holder.cache_attributes = filled | lazy
        for name in filled.intersection(held):
            _mark_all_of(held[name], by_id)


def if_small(holders: Iterable[Holder]) -> list[Any] | None:
    """Return the contents of all caches, or ``None`` if they are too large to save."""
    contents: list[Any] = []
    for holder in holders:
        if holder.is_cache:
            contents.append(holder.obj if holder.kind is Kind.ARRAY else holder.read())
        elif holder.cache_attributes and holder.has_attributes and not holder.is_bulk:
            changed = holder.change().attributes.items()
            contents += (value for name, value in changed if name in holder.cache_attributes)
    objects, seen, size = list(contents), set(), 0
    for obj in objects:
        if is_array(obj) or type(obj) in (str, bytes):
            size += obj.nbytes if is_array(obj) else len(obj)
        elif type(obj) not in walk.ATOMS and id(obj) not in seen and not callable(obj):
            seen.add(id(obj))
            size += _BYTES_PER_ITEM * (len(obj) if isinstance(obj, (dict, list, tuple)) else 1)
            objects += walk.children(obj).values() if size <= SAVED_BYTES else ()
        if size > SAVED_BYTES:
            return None
    return contents


def leave_out(holder: Holder, change: Change) -> Change:
    """Return a holder's change without its cache."""
    if not holder.cache_attributes:
        return change
    held = walk.children(holder.obj) if holder.kind is Kind.FUNCTION else holder.read()[1]
    cached = {name: it for name, it in held.items() if name in holder.cache_attributes}
    cached = {name: it for name, it in cached.items() if not generators.is_generator(it)}
    # Numbers alone are state. But a flag or a count must not come back without what was loaded.
    if walk.ATOMS.issuperset(map(type, cached.values())):
        return change
    attributes = {name: it for name, it in change.attributes.items() if name not in cached}
    return change._replace(attributes=attributes)


def are_random(datasets: Iterable[Any], holders: Sequence[Holder]) -> bool:
    """Say whether a dataset keeps random results in its cache, which then has to be saved.

    If one may, an example is loaded twice, and what that does to the holders is taken back.
    """
    has_cache = any(it.is_cache or it.attributes.keys() & it.cache_attributes for it in holders)
    # Reading from a stream, such as an open file, could not be taken back.
    if not has_cache or any(hasattr(type(it.obj), "__next__") for it in holders):
        return False
    with contextlib.ExitStack() as undo:
        for it in holders if (datasets := list(filter(generators.may_draw, datasets))) else ():
            if it.has_attributes and (it.is_cache or not it.is_bulk):
                undo.callback(it.revert, to=it.read())
            elif it.kind is Kind.ARRAY and it.is_cache and it.obj.nbytes <= COPIED_BYTES:
                undo.callback(it.fill, it.array().copy())
        with contextlib.suppress(Exception):  # The training will meet that error itself.
            return any(map(_draws_to_fill, datasets))
    return False


def _draws_to_fill(dataset: Any) -> bool:
    for index in (0, len(dataset) - 1):
        own, ends = generators.held_by(dataset), set()
        for _ in range(2):
            with generators.kept(own) as read:
                dataset[index]
                ends.add(read())
        if len(generators.held_by(dataset)) == len(own):  # Else it drew a new generator's seed.
            break
    return len(ends) > 1


def _loading_code(holders: Iterable[Holder]) -> Iterator[Any]:
    """Yield the methods that load an example, the transforms, and all that those call."""
    members: dict[str, list[Any]] = {}
    found: list[Any] = []
    objects = [
        it for it in holders if it.kind not in (Kind.FUNCTION, Kind.CLASS) and not it.is_bulk
    ]
    for base in {base for it in objects for base in type(it.obj).__mro__}:
        for name, member in vars(base).items() if not walk.is_known(base.__module__) else ():
            members.setdefault(name, []).append(member)
    for holder in objects:
        items = holder.items.values() if holder.kind is Kind.MAPPING else holder.items or ()
        found += filter(callable, [*holder.attributes.values(), *items])
    found += (member for name in _ENTRIES for member in members.pop(name, ()))
    seen: dict[int, object] = {}
    for obj in found:
        if id(obj) in seen:
            continue
        seen[id(obj)] = obj
        if type(obj) is types.FunctionType and not walk.is_known(obj.__globals__.get("__name__")):
            yield obj
            found += (it for name in walk.names_in(obj.__code__) for it in members.pop(name, ()))
        elif type(obj).__name__ == "cached_property" and hasattr(obj, "func"):
            yield obj
        elif not isinstance(obj, walk.CALLABLES):
            continue
        found += walk.children(obj).values()


def _definitions(function: types.FunctionType) -> list[Any]:
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _definitions_by_line(source).get(code.co_firstlineno, [])


@functools.lru_cache(maxsize=64)
def _definitions_by_line(source: str) -> dict[int, list[Any]]:
    found: dict[int, list[Any]] = {}
    # The file may have been edited since it was imported.
    with contextlib.suppress(SyntaxError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, _Function):
                first = next(iter(getattr(node, "decorator_list", ())), node)
                found.setdefault(first.lineno, []).append(node)
    return found


def _writes(function: Any, code: types.CodeType) -> Iterator[tuple[str | None, bool]]:
    """Yield the attributes and variables that a function may fill, and whether it adds an item."""
    nodes = list(ast.walk(function))
    aliases = {
        node.targets[0].id: node.value.attr
        for node in nodes
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Attribute)
        if isinstance(node.targets[0], ast.Name)
    }

    def name_of(node: Any) -> str | None:
        while isinstance(node, ast.Subscript):
            node = node.value
        if isinstance(node, ast.Name):
            is_local = node.id in (*code.co_varnames, *code.co_cellvars)
            return aliases.get(node.id) if is_local else node.id
        return node.attr if isinstance(node, ast.Attribute) else None

    updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    each_time = list(_assigned_each_time(function))
    for node in nodes:
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
        if isinstance(node, ast.Attribute) and node.attr in _FILLING:
            yield name_of(node.value), True
        elif is_stored and isinstance(node, ast.Subscript):
            yield None if node in updated else name_of(node), True
        elif is_stored and node not in each_time and getattr(node, "id", None) not in aliases:
            yield name_of(node), False


def _assigned_each_time(function: Any) -> Iterator[Any]:
    """Yield the targets that are assigned whether or not the example is in the cache."""
    for statement in function.body if getattr(function, "name", None) in _ENTRIES else ():
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return
        if isinstance(statement, (ast.Assign, ast.AugAssign)):
            yield from ast.walk(statement)


def _is_empty(value: Any) -> bool:
    return type(value) in walk.ATOMS or (isinstance(value, (list, dict, set)) and not value)


def _mark_all_of(cache: Any, by_id: dict[int, Holder]) -> None:
    objects = [cache]
    for obj in objects:
        holder = by_id.get(id(obj))
        if holder is None or holder.is_cache or walk.is_dataset(obj) or callable(obj):
            continue
        holder.is_cache = True
        if holder.has_attributes and not holder.is_bulk:
            objects += walk.children(obj).values()
