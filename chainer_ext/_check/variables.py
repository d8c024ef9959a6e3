"""Looks at the script's running functions: their variables, and their ``for`` loops."""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import linecache
import os
import sys
from types import FrameType
from typing import Any, Iterator

import numpy

from chainer_ext._check import digests
from chainer_ext._npz.arrays import is_array
from chainer_ext._state import walk

# The variables only give a hint at the cause, so the look at them is a short one.
_MOST_VARIABLES, _LONGEST_CONTAINER, _LARGEST_ARRAY = 5000, 64, 1 << 20
_CONTAINERS = (dict, list, tuple)
_RANGES = ("range", "trange", "xrange")


def hashes() -> Iterator[tuple[str, str]]:
    """Yield the numbers and arrays that the script reaches by its own names, nearest first."""
    queue: collections.deque[tuple[str, Any]] = collections.deque()
    for frame in _frames():
        names = {**frame.f_globals, **frame.f_locals}
        queue.extend(item for item in names.items() if not item[0].startswith("__"))
    seen: dict[int, object] = {}
    while queue and len(seen) < _MOST_VARIABLES:
        path, value = queue.popleft()
        if isinstance(value, (int, float, numpy.number)) or is_array(value):
            if getattr(value, "nbytes", 0) <= _LARGEST_ARRAY:
                yield path, digests.of(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, _CONTAINERS) and len(value) > _LONGEST_CONTAINER:
                yield path, digests.of(len(value))
            elif isinstance(value, _CONTAINERS):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                queue.extend((f"{path}[{key!r}]", item) for key, item in items)
            elif _is_scripts_own(value):
                queue.extend((f"{path}.{name}", item) for name, item in vars(value).items())


class ForLoops:
    """Follows the loops over a ``range`` that the safe point is inside.

    A loop that starts again from 0 does too many rounds. Its state shows that only at its end,
    which a check does not reach.
    """

    def __init__(self) -> None:
        self._last: dict[str, tuple[int, int]] = {}

    def rounds_left(self) -> Iterator[tuple[str, str]]:
        """Yield each loop's place and first line, and how far its variable is from the end."""
        for frame in _frames():
            file, names = frame.f_code.co_filename, {**frame.f_globals, **frame.f_locals}
            for loop, variable, end in _counting_loops(file, frame.f_lineno):
                header = linecache.getline(file, loop.lineno).strip().rstrip(":")
                place = f"`{header}` in {os.path.basename(file)}, line {loop.lineno}"
                with contextlib.suppress(Exception):  # The loop's body may have rebound a name.
                    value = int(names[variable])
                    before, bound = self._last.get(place, (value + 1, 0))
                    if value < before:  # The loop was entered anew.
                        bound = int(eval(compile(ast.Expression(end), file, "eval"), names))
                    self._last[place] = value, bound
                    yield place, str(bound - value)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if walk.is_own(frame.f_globals.get("__name__")):
            yield frame
        frame = frame.f_back


def _is_scripts_own(value: object) -> bool:
    """Say whether all its attributes are the script's, and none is a library's."""
    modules = [kind.__module__ for kind in type(value).__mro__[:-1]]
    return hasattr(value, "__dict__") and bool(modules) and all(map(walk.is_own, modules))


@functools.lru_cache(maxsize=None)
def _counting_loops(file: str, line: int) -> list[tuple[ast.For, str, ast.expr]]:
    """Return the loops around a line that only their range ends, each with its variable and end."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:
        return []
    found = []
    for loop in nodes:
        if not (isinstance(loop, ast.For) and loop.lineno <= line <= (loop.end_lineno or 0)):
            continue
        call = loop.iter
        while _name_of_call(call) == "tqdm" and isinstance(call, ast.Call) and call.args:
            call = call.args[0]
        if isinstance(call, ast.Call) and call.args and _name_of_call(call) in _RANGES:
            end = call.args[:2][-1]
            is_harmless = {*map(_name_of_call, ast.walk(end))} <= {None, "len", "int", "min", "max"}
            if isinstance(loop.target, ast.Name) and is_harmless and not _ends_by_count(loop):
                found.append((loop, loop.target.id, end))
    return found


def _ends_by_count(loop: ast.For) -> bool:
    """Say whether it has a test such as ``if run.iteration >= 100: break``."""
    return any(
        any(isinstance(statement, (ast.Break, ast.Return)) for statement in node.body)
        and any(getattr(part, "attr", "") in ("iteration", "epoch") for part in ast.walk(node.test))
        for node in ast.walk(loop)
        if isinstance(node, ast.If)
    )


def _name_of_call(node: ast.AST) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    return str(getattr(node.func, "id", None) or getattr(node.func, "attr", ""))
