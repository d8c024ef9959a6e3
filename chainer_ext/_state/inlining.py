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


def inlined(loop: source.Loop, values: Mapping[str, Any], file: str) -> source.Loop:
    """Return a loop with the functions that it calls, as far as they are in its own file."""
    methods = type(values.get("self")).__mro__[::-1]
    known = {**{f"self.{k}": it for kind in methods for k, it in vars(kind).items()}, **values}
    found: dict[str, Any] = {}
    nodes: list[ast.AST] = [loop]
    for _ in range(_DEPTH):
        for name in {name for it in nodes for flow in flows.of(it) for name in flow.targets}:
            function = known.get(name)
            if type(function) is types.FunctionType and function.__code__.co_filename == file:
                definitions = (it for it in source.definitions(function) if hasattr(it, "name"))
                found.update((name, it) for it in definitions)
        nodes = list(found.values())
    return _with(loop, tuple(sorted(found.items()))) if found else loop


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
                    if isinstance(call, ast.Call) and flows.variable(call.func) in functions:
                        statements += _body(call, functions, depth)
            statements.append(statement)
        if statements:
            setattr(node, field, statements)


def _body(call: ast.Call, functions: Mapping[str, Any], depth: int) -> list[ast.stmt]:
    """Return a function's statements, with its parameters replaced and its locals renamed."""
    name = str(flows.variable(call.func))
    function = copy.deepcopy(functions[name])
    nodes = list(ast.walk(function))
    shared = {n for it in nodes if isinstance(it, (ast.Global, ast.Nonlocal)) for n in it.names}
    parameters = [it.arg for it in function.args.args][name.startswith("self.") :]
    stored = {it.id for it in nodes if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)}
    own = (stored | {it.arg for it in nodes if isinstance(it, ast.arg)}) - shared
    renamed = {it: f"{name} {it}" for it in own - ({"self"} if "." in name else set())}
    given = {**dict(zip(parameters, call.args)), **{it.arg: it.value for it in call.keywords}}
    for parameter, value in ((k, it) for k, it in given.items() if k in renamed):
        if parameter not in stored and (variable := flows.variable(value)):
            renamed[str(parameter)] = variable
        else:
            target = ast.Name(renamed[str(parameter)], ast.Store())
            function.body.insert(0, ast.Assign([target], copy.deepcopy(value)))
    for node in nodes:
        if isinstance(node, ast.Name):
            node.id = renamed.get(node.id, node.id)
        elif isinstance(node, ast.Return):  # It does not end the loop.
            node.__class__ = ast.Expr  # type: ignore[assignment]
    for node in ast.walk(function):
        ast.copy_location(node, call)
    if depth > 1:
        _expand(function, functions, depth - 1)
    return list(function.body)
