"""Turns arrays, variables and any other value into plain Python data. It needs no NumPy."""

from __future__ import annotations

import math
from typing import Any, Mapping


class TooDeepError(ValueError):
    """The value is nested deeper than is allowed, or contains itself."""


def without_arrays(value: object) -> object:
    """Return an array, a NumPy scalar or a ``chainer.Variable`` as lists and Python numbers.

    A tuple is converted item by item, as Chainer reports a value and its weight so. Anything else
    is returned as it is.
    """
    if isinstance(value, tuple):
        return tuple(map(without_arrays, value))
    array: Any = value if hasattr(type(value), "tolist") else getattr(value, "array", None)
    return array.tolist() if hasattr(type(array), "tolist") else value


def to_json(value: object, depth: int = 200, *, allow_nan: bool = False) -> Any:
    """Return the nearest thing that JSON has. An object of any other type becomes its text.

    Args:
        depth: How many containers may be nested.
        allow_nan: Keep NaN and infinities as floats. By default they become text, because one of
            them would keep a browser from reading the whole file.
    """
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-8", "replace").decode()
    if isinstance(value, int):
        return int(value) if value.bit_length() <= 1024 else hex(value)
    if isinstance(value, float):
        return float(value) if allow_nan or math.isfinite(value) else str(float(value))
    if isinstance(value, (Mapping, list, tuple, set, frozenset)):
        if depth <= 0:
            raise TooDeepError("The value is nested too deep, or contains itself.")
        if isinstance(value, Mapping):
            return {
                str(to_json(key, 1)): to_json(item, depth - 1, allow_nan=allow_nan)
                for key, item in value.items()
            }
        return [to_json(item, depth - 1, allow_nan=allow_nan) for item in value]
    converted = without_arrays(value)
    # A long double has no Python type, and gives itself.
    is_converted = type(converted) is not type(value)
    return to_json(converted if is_converted else str(value), depth, allow_nan=allow_nan)
