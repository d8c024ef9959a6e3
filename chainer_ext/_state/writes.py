"""Reads from the source what a dataset's loading code writes to, and what the run's own code does.

Things are told apart by their names alone, as attributes or as variables that are not local.
"""

from __future__ import annotations

import ast
import functools
import types
from typing import Any, Container, Iterable, Iterator, NamedTuple, Sequence

from chainer_ext._state import flows, source, walk
from chainer_ext._state.holders import Holder, Kind, Role

_ENTRIES = ("get_example", "__getitem__", "__call__", "__len__", "__getattr__")
_FILLING = ("setdefault", "append", "appendleft", "add", "update", "extend", "insert", "put")
_OF_A_VARIABLE = ("data", "array", "grad")


def loading_code(data: Sequence[Holder]) -> list[Any]:
    """Return the methods that load an example, the transforms, and all that those call."""
    members = _members(data)
    starts: list[Any] = []
    for holder in _objects(data):
        items = holder.items.values() if holder.kind is Kind.MAPPING else holder.items or ()
        starts += filter(callable, [*holder.attributes.values(), *items])
    starts += (member for name in _ENTRIES for member in members.pop(name, ()))
    return list(_called_by(starts, members))


def of_loading(code: Iterable[Any]) -> tuple[set[str], set[str]]:
    """Return what it may add items to, and what it may assign, on some loads but not on all."""
    filled: set[str] = set()
    assigned: set[str] = set()
    for function in code:
        if type(function) is not types.FunctionType:  # It is a cached property.
            assigned.add(function.func.__name__)
            continue
        for definition in source.definitions(function):
            nodes, each_time = list(ast.walk(definition)), list(_assigned_each_time(definition))
            names = _Names(nodes, _locals_of(function.__code__))
            updated = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
            for node in nodes:
                is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
                if isinstance(node, ast.Attribute) and node.attr in _FILLING:
                    filled.add(names.of(node.value))
                elif is_stored and isinstance(node, ast.Subscript):
                    filled.add("" if node in updated else names.of(node))
                elif is_stored and node not in each_time and not names.is_alias(node):
                    assigned.add(names.of(node))
    return filled - {""}, assigned - {""}


def of_the_run(holders: Sequence[Holder], loading: Container[Any]) -> set[str]:
    """Return what any other code that runs after the resume may put single items in.

    Emptying or replacing all of something does not count. Any look at it shows that.
    """
    members = _members([it for it in holders if it.role is Role.DATA])
    methods = {id(it) for same_name in members.values() for it in same_name}
    starts = [it.obj for it in holders if it.kind is Kind.FUNCTION and it.role is not Role.DATA]
    starts = [it for it in starts if it.__name__ != "__init__"]
    members.pop("__init__", None)
    found: set[str] = set()
    for frame in source.own_frames():  # A plain loop is in one of these, or in what they call.
        ahead = _ahead(source.place_of(frame.f_code.co_filename, frame.f_lineno)[0], frame.f_lineno)
        starts += map(source.variables_of(frame).get, ahead.variables)
        starts += (it for name in ahead.attributes for it in members.pop(name, ()))
        found |= ahead.changed
    for function in _called_by(starts, members):
        if type(function) is types.FunctionType and function not in loading:
            for tree in source.definitions(function):
                found |= _changed_by(tree, _locals_of(function.__code__), id(function) in methods)
    return found - {""}


def works_in_place(function: Any) -> bool:
    """Say whether it has a line such as ``image -= mean``, for one of its own variables."""
    trees = source.definitions(function) if type(function) is types.FunctionType else ()
    updated = (it for tree in trees for it in ast.walk(tree) if isinstance(it, ast.AugAssign))
    return any(isinstance(_container_of(it.target), ast.Name) for it in updated)


def seeks_to_examples(holders: Iterable[Holder]) -> bool:
    """Say whether the script moves about in a file, and does not only read on or rewind."""
    functions = (it.obj for it in holders if it.kind is Kind.FUNCTION)
    trees = [source.definitions(it) for it in functions if "seek" in it.__code__.co_names]
    calls: Any = (it for found in trees for tree in found for it in ast.walk(tree))
    return any(any(map(flows.names, it.args)) for it in calls if source.name_of_call(it) == "seek")


class _Names:
    """Gives the name that an expression writes to, or ``""`` for a local variable."""

    def __init__(self, nodes: list[Any], local: Container[str]) -> None:
        self._local = local
        self._aliases = {
            node.targets[0].id: node.value.attr
            for node in nodes
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Attribute)
            if isinstance(node.targets[0], ast.Name)
        }

    def of(self, node: Any) -> str:
        node = _container_of(node)
        if isinstance(node, ast.Name):
            return self._aliases.get(node.id, "") if node.id in self._local else node.id
        return node.attr if isinstance(node, ast.Attribute) else ""

    def is_alias(self, node: Any) -> bool:
        return getattr(node, "id", None) in self._aliases


class _Ahead(NamedTuple):
    """What the rest of a running function names, and what it changes."""

    variables: set[str]
    attributes: set[str]
    changed: set[str]


@functools.lru_cache(maxsize=256)
def _ahead(scope: ast.AST, line: int) -> _Ahead:
    nodes = [it for it in _without_functions(scope) if getattr(it, "lineno", 0) > line]
    variables = {it.id for it in nodes if isinstance(it, ast.Name)}
    attributes = {it.attr for it in nodes if isinstance(it, ast.Attribute)}
    return _Ahead(variables, attributes, set(_changed_in(nodes, (), False)))


@functools.lru_cache(maxsize=4096)
def _changed_by(function: ast.AST, local: tuple[str, ...], is_datasets: bool) -> set[str]:
    return set(_changed_in(list(ast.walk(function)), local, is_datasets))


def _changed_in(nodes: list[Any], local: Container[str], is_datasets: bool) -> Iterator[str]:
    """``is_datasets`` says whether ``self`` is a dataset, or a part of one."""
    names = _Names(nodes, local)
    for node in nodes:
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
        is_attribute = isinstance(node, ast.Attribute)
        if is_attribute and (node.attr in _FILLING or (is_stored and _is_item(node.value))):
            node = node.value
        elif not (is_stored and _is_item(node)):
            continue
        name, owner = names.of(node), getattr(_container_of(node), "value", None)
        if getattr(owner, "id", None) == "self":
            yield name if is_datasets else ""
        elif name not in _OF_A_VARIABLE or owner is None or "dataset" in ast.dump(owner):
            yield name


def _is_item(node: Any) -> bool:
    """Say whether it picks from a container, and not all, as ``x[:]`` does."""
    if not isinstance(node, ast.Subscript):
        return False
    is_all = isinstance(node.slice, ast.Slice) and not any(ast.iter_child_nodes(node.slice))
    return not is_all or _is_item(node.value)


def _container_of(node: Any) -> Any:
    while isinstance(node, ast.Subscript):
        node = node.value
    return node


def _locals_of(code: types.CodeType) -> tuple[str, ...]:
    return (*code.co_varnames, *code.co_cellvars)


def _objects(holders: Iterable[Holder]) -> list[Holder]:
    return [it for it in holders if it.kind not in (Kind.FUNCTION, Kind.CLASS) and not it.is_bulk]


def _members(holders: Iterable[Holder]) -> dict[str, list[Any]]:
    """Return, by name, the members of their classes."""
    members: dict[str, list[Any]] = {}
    for base in {base for it in _objects(holders) for base in type(it.obj).__mro__}:
        for name, member in vars(base).items() if not walk.is_known(base.__module__) else ():
            members.setdefault(name, []).append(member)
    return members


def _called_by(found: list[Any], members: dict[str, list[Any]]) -> Iterator[Any]:
    """Yield the functions among these, and those that they name. It uses up ``members``."""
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


def _without_functions(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, source.SCOPES):
            yield child
            yield from _without_functions(child)


def _assigned_each_time(function: Any) -> Iterator[Any]:
    """Yield the targets that are assigned whether or not the example is in the cache."""
    for statement in function.body if getattr(function, "name", None) in _ENTRIES else ():
        if any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return
        if isinstance(statement, (ast.Assign, ast.AugAssign)):
            yield from ast.walk(statement)
