"""Puts the script's own functions and methods into the source of a loop that calls them.

The result is only read. It shows what a step does with the attributes of ``self``, and with the
variables that it shares with the loop.
"""

from __future__ import annotations

import ast
import copy
import functools
import types
from typing import Any, Mapping, Tuple

from chainer_ext._state import flows, source

_DEPTH = 2
_Functions = Tuple[Tuple[str, Any], ...]  # Definitions, by names such as "self.train".


def inlined(
    loop: source.Loop, values: Mapping[str, Any], owners: list[str], file: str
) -> source.Loop:
    """Return a loop with the functions that it calls, as far as they are in its own file.

    Args:
        owners: The variables whose methods count. Their attributes get names such as ``job.rate``.
    """
    known = dict(values)
    for owner in owners:
        for kind in type(values[owner]).__mro__[::-1]:
            known.update((f"{owner}.{name}", it) for name, it in vars(kind).items())
    found: dict[str, Any] = {}
    nodes: dict[str, Any] = {"self.": loop}
    for _ in range(_DEPTH):
        for name in {it for caller, node in nodes.items() for it in _callees(node, caller)}:
            function = known.get(name)
            if type(function) is types.FunctionType and function.__code__.co_filename == file:
                definitions = (it for it in source.definitions(function) if hasattr(it, "name"))
                found.update((name, it) for it in definitions)
        nodes = dict(found)
    return _with(loop, tuple(sorted(found.items()))) if found else loop


@functools.lru_cache(maxsize=1024)
def _callees(node: ast.AST, caller: str) -> set[str]:
    names = (_callee(it) for it in ast.walk(node) if isinstance(it, ast.Call))
    return {_for_owner(name, caller) for name in names}


def _callee(call: ast.Call) -> str:
    owner, method = getattr(call.func, "value", None), getattr(call.func, "attr", "")
    return f"{owner.id}.{method}" if isinstance(owner, ast.Name) else getattr(call.func, "id", "")


def _for_owner(name: str, method: str) -> str:
    """Return what ``self`` or one of its attributes is called outside a method, as ``job.fit``."""
    owner, dot, _ = method.partition(".")
    return owner + name[len("self") :] if dot and name.partition(".")[0] == "self" else name


@functools.lru_cache(maxsize=64)
def _with(loop: source.Loop, functions: _Functions) -> source.Loop:
    loop = copy.deepcopy(loop)
    _expand(loop, dict(functions), _DEPTH)
    return loop


def _expand(node: ast.AST, functions: Mapping[str, Any], depth: int) -> None:
    """Put each function's statements before the statement that calls it."""
    for field in ("body", "orelse"):
        statements: list[ast.stmt] = []
        for statement in getattr(node, field, ()):
            if not isinstance(statement, source.SCOPES):
                _expand(statement, functions, depth)
                parts = (it for it in ast.iter_child_nodes(statement) if isinstance(it, ast.expr))
                for call in (it for part in parts for it in ast.walk(part)):
                    if isinstance(call, ast.Call) and _callee(call) in functions:
                        statements += _body(call, functions, depth)
            statements.append(statement)
        if statements:
            setattr(node, field, statements)


def _body(call: ast.Call, functions: Mapping[str, Any], depth: int) -> list[ast.stmt]:
    """Return a function's statements, with its parameters replaced and its locals renamed."""
    name = _callee(call)
    function = copy.deepcopy(functions[name])
    nodes, is_method = list(ast.walk(function)), "." in name
    shared = {n for it in nodes if isinstance(it, (ast.Global, ast.Nonlocal)) for n in it.names}
    parameters = [it.arg for it in function.args.args][is_method:]
    stored = {it.id for it in nodes if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)}
    own = (stored | {it.arg for it in nodes if isinstance(it, ast.arg)}) - shared
    renamed = {it: f"{name} {it}" for it in own if not (is_method and it == "self")}
    given = {**dict(zip(parameters, call.args)), **{str(it.arg): it.value for it in call.keywords}}
    assignments = []
    for parameter in (it for it in given if it in renamed):
        if parameter not in stored and (variable := flows.variable(given[parameter])):
            renamed[parameter] = variable
        else:
            target = ast.Name(renamed[parameter], ast.Store())
            assignments.append(ast.Assign([target], copy.deepcopy(given[parameter])))
    function = _Renamer(renamed, name).visit(function)
    function.body[:0] = assignments
    call.args.append(ast.Name(f"{name} return", ast.Load()))  # So the result flows into the call.
    for node in ast.walk(function):
        ast.copy_location(node, call)
    if depth > 1:
        _expand(function, functions, depth - 1)
    return list(function.body)


class _Renamer(ast.NodeTransformer):
    def __init__(self, names: Mapping[str, str], function: str) -> None:
        self._names, self._function = names, function

    def visit(self, node: Any) -> Any:
        name = flows.variable(node)
        if name and (isinstance(node, ast.Name) or "." in self._function):
            return ast.Name(self._names.get(name) or _for_owner(name, self._function), node.ctx)
        node = self.generic_visit(node)
        if not isinstance(node, ast.Return):
            return node
        result = ast.Name(f"{self._function} return", ast.Store())
        return ast.Assign([result], node.value or ast.Constant(None))
