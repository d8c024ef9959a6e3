"""Lambdas and inner functions that a run makes.

Their code is in the script, so a snapshot holds only its name and the variables that it uses.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import traceback
import types
import zlib
from typing import Any, Container, Iterator

from chainer_ext._state import walk

_HASHED = {*walk.ATOMS, tuple}  # The text of other constants differs in each process.


def name_of(function: Any, known: Container[int]) -> list[Any] | None:
    """Return what `make` needs, or ``None`` if a new function could not take this one's place.

    Args:
        known: The ids of the objects that a snapshot can refer to.
    """
    if type(function) is not types.FunctionType or not walk.is_own(function.__module__):
        return None
    values, (unshared,) = variables_of(function), _holders((types.CellType(),))
    for variable, holders in zip(
        function.__code__.co_freevars, _holders(function.__closure__ or ())
    ):
        # Whoever shares a variable may assign to it, and the new function would not see that.
        if variable not in values or (holders > unshared and id(values[variable]) not in known):
            return None
    name: list[Any] = [
        function.__globals__.get("__name__"),
        function.__qualname__,
        _hash(function.__code__),
    ]
    return name if _find(*name) is not None else None


def make(module: str, qualified: str, hashed: int) -> Any:
    """Return a function whose variables have no values yet, or ``None`` if the code is gone."""
    code = _find(module, qualified, hashed)
    if code is None:
        return None
    cells = tuple(types.CellType() for _ in code.co_freevars)
    function = types.FunctionType(code, vars(sys.modules[module]), None, None, cells)
    function.__qualname__ = qualified
    return function


def variables_of(obj: Any) -> dict[str, Any]:
    """Return an object's attributes and, for a function, the variables that it closes over."""
    values = dict(getattr(obj, "__dict__", {}))
    for name, cell in _cells(obj).items():
        with contextlib.suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    return values


def assign(obj: Any, values: dict[str, Any]) -> None:
    """Set some of what `variables_of` returns."""
    cells = _cells(obj)
    for name, value in values.items():
        if name in cells:
            cells[name].cell_contents = value
        else:
            vars(obj)[name] = value


def _cells(obj: Any) -> dict[str, Any]:
    is_function = type(obj) is types.FunctionType
    return dict(zip(obj.__code__.co_freevars, obj.__closure__ or ())) if is_function else {}


def _holders(cells: tuple[Any, ...]) -> list[int]:
    return list(map(sys.getrefcount, cells))


def _find(module: str, qualified: str, hashed: int) -> types.CodeType | None:
    if module not in sys.modules or not walk.is_own(module):
        return None
    inner = (code for outer in _outer_code(module, qualified) for code in walk.with_inner(outer))
    name = qualified.rpartition(".")[2]
    return next((it for it in inner if it.co_name == name and _hash(it) == hashed), None)


def _outer_code(module: str, qualified: str) -> Iterator[types.CodeType]:
    """Yield the function that makes this one, and the module's code that is now running."""
    maker = inspect.unwrap(walk.lookup(module, qualified.partition(".<locals>")[0]))
    if isinstance(maker := getattr(maker, "__func__", maker), types.FunctionType):
        yield maker.__code__
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == module:
            yield frame.f_code


def _hash(code: types.CodeType) -> int:
    """It stays the same if lines are added elsewhere in the file."""
    parts = [
        (it.co_code, it.co_names, it.co_freevars, [c for c in it.co_consts if type(c) in _HASHED])
        for it in walk.with_inner(code)
    ]
    return zlib.crc32(ascii(parts).encode())
