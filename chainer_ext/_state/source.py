"""Reads the script's source: a function's definition, and the loops that a frame is in."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sys
import traceback
import types
import warnings
from typing import Any, Iterator, Union

from chainer_ext._state import walk

Loop = Union[ast.For, ast.While]
SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef)
_RANGES = ("range", "trange", "xrange")
_ONE = ast.parse("1", mode="eval").body


def own_frames() -> list[types.FrameType]:
    """Return the running frames of the script's own code, the innermost first."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    frames = [frame for frame in frames if walk.is_own(frame.f_globals.get("__name__"))]
    for code in (frame.f_code for frame in frames if frame.f_code.co_name == "<module>"):
        _read_anew(code, id(code))
    return frames


def variables_of(frame: types.FrameType) -> dict[str, Any]:
    """Return a frame's global and local variables."""
    own = frame.f_locals
    variables = {**frame.f_globals, **own}
    if type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        own.clear()  # Before Python 3.13 it is a copy, which would keep a step's graph alive.
    return variables


def definitions(function: types.FunctionType) -> list[Any]:
    """Return a function's definition. Several lambdas may share its line."""
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    return _definitions_by_line(source).get(code.co_firstlineno, [])


@functools.lru_cache(maxsize=256)
def place_of(file: str, line: int) -> tuple[Any, list[Loop]]:
    """Return the function or module that a line is in, and its loops there, the outermost first."""
    scope: Any = _parse("".join(linecache.getlines(file)))
    loops: list[Loop] = []
    for node in ast.walk(scope):
        if isinstance(node, ast.FunctionDef) and _has_line(node, line):
            scope, loops = node, []
        elif isinstance(node, (ast.For, ast.While)) and _has_line(node, line):
            loops.append(node)
    return scope, loops


@functools.lru_cache(maxsize=256)
def loops_in(scope: ast.AST) -> list[Loop]:
    return [it for it in ast.walk(scope) if isinstance(it, (ast.For, ast.While))]


def header(loop: Loop) -> ast.expr:
    """Return what a loop tests, or what it goes through."""
    return loop.test if isinstance(loop, ast.While) else loop.iter


def quote(file: str, line: int) -> str:
    """Return a line for a message."""
    return f"`{linecache.getline(file, line).partition('#')[0].strip().rstrip(':')}`"


def range_of(loop: Loop) -> tuple[str, ast.expr, ast.expr] | None:
    """Return the variable, end and stride of a loop over a range, if they are harmless to read."""
    call = header(loop)
    while name_of_call(call) == "tqdm" and isinstance(call, ast.Call) and call.args:
        call = call.args[0]
    variable = getattr(getattr(loop, "target", None), "id", None)
    if not (
        variable and isinstance(call, ast.Call) and call.args and name_of_call(call) in _RANGES
    ):
        return None
    end, stride = call.args[:2][-1], [*call.args[2:], _ONE][0]
    return (variable, end, stride) if is_harmless(end) and is_harmless(stride) else None


def is_harmless(expression: ast.expr) -> bool:
    """Say whether it calls nothing that could have an effect."""
    calls = {name_of_call(node) for node in ast.walk(expression)}
    return calls <= {None, "len", "int", "min", "max"}


def evaluate(expression: ast.expr, names: dict[str, Any]) -> Any:
    return eval(compile(ast.Expression(expression), "<loop>", "eval"), names)


def ends_by_count(loop: Loop) -> bool:
    """Say whether it has a test such as ``if run.iteration >= 100: break``."""
    return any(
        any(isinstance(statement, (ast.Break, ast.Return)) for statement in node.body)
        and any(getattr(part, "attr", "") in ("iteration", "epoch") for part in ast.walk(node.test))
        for node in ast.walk(loop)
        if isinstance(node, ast.If)
    )


def tests_for_the_end(loop: Loop, line: int) -> Iterator[ast.expr]:
    """Yield the comparisons after a line that each make a loop end, if they are harmless."""
    for node in (it for it in loop.body if isinstance(it, ast.If) and it.lineno > line):
        if isinstance(node.body[-1], (ast.Break, ast.Return)):
            test = node.test
            is_any = isinstance(getattr(test, "op", None), ast.Or)
            tests = test.values if isinstance(test, ast.BoolOp) and is_any else [test]
            yield from (it for it in tests if isinstance(it, ast.Compare) and is_harmless(it))


@functools.lru_cache(maxsize=256)
def calls(node: ast.AST, name: str) -> bool:
    """Say whether some code calls a function or a method of this name."""
    return name in map(name_of_call, ast.walk(node))


def name_of_call(node: ast.AST) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    return str(getattr(node.func, "id", None) or getattr(node.func, "attr", ""))


@functools.lru_cache(maxsize=64)
def _definitions_by_line(source: str) -> dict[int, list[Any]]:
    found: dict[int, list[Any]] = {}
    for node in ast.walk(_parse(source)):
        if isinstance(node, (ast.FunctionDef, ast.Lambda)):
            first = next(iter(getattr(node, "decorator_list", ())), node)
            found.setdefault(first.lineno, []).append(node)
    return found


@functools.lru_cache(maxsize=64)
def _parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except SyntaxError:  # The file has been edited since it was imported.
        return ast.parse("")


@functools.lru_cache(maxsize=64)
def _read_anew(module: types.CodeType, identity: int) -> None:
    """Forget a file's text once for each run of it, as a notebook may edit it and run it again."""
    linecache.checkcache(module.co_filename)
    place_of.cache_clear()


def _has_line(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)
