"""Nested Python values as a JSON outline plus npz members, with their types and no pickle."""

from __future__ import annotations

import json
from typing import Any, Callable, Dict

import numpy

from chainer_ext._npz.arrays import is_array

Arrays = Dict[str, Any]

_SEQUENCES = {"list": list, "tuple": tuple}


def pack(value: Any, key: str, arrays: Arrays, other: Callable[[Any, str], Any]) -> Any:
    """Return the outline of ``value``, and add its arrays to ``arrays`` under ``key``.

    ``other(value, key)`` returns the outline of a value of any other type: either one that
    ``pack`` made, or ``{"<kind>": ...}`` with a kind that ``unpack``'s ``other`` knows.
    """
    kind = type(value)
    if value is None or kind in (bool, str) or (kind is int and abs(value) < 2**63):
        return value
    if kind is int:
        return {"int": hex(value)}
    if kind is float:
        return {"float": value.hex()}
    if kind is complex:
        return {"complex": [value.real.hex(), value.imag.hex()]}
    if kind is bytes:
        return {"bytes": _add(arrays, key, numpy.frombuffer(value, numpy.uint8))}
    if kind in (list, tuple):
        items = [pack(item, _join(key, i), arrays, other) for i, item in enumerate(value)]
        return {kind.__name__: items}
    if kind is dict:
        return {
            "dict": [
                [pack(name, key, arrays, other), pack(item, _join(key, name), arrays, other)]
                for name, item in value.items()
            ]
        }
    if isinstance(value, numpy.generic) and not value.dtype.hasobject:
        return {"scalar": _add(arrays, key, numpy.asarray(value))}
    plain = kind is numpy.ndarray or (is_array(value) and not isinstance(value, numpy.ndarray))
    if plain and not value.dtype.hasobject:
        return {"array": _add(arrays, key, value)}
    return other(value, key)


def unpack(
    outline: Any,
    read: Callable[[str], numpy.ndarray],
    other: Callable[[str, Any], Any] | None = None,
) -> Any:
    """Return the value that ``pack`` outlined. ``other(kind, content)`` makes other kinds."""
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](unpack(item, read, other) for item in content)
    if kind == "dict":
        return {unpack(name, read, other): unpack(item, read, other) for name, item in content}
    if kind == "int":
        return int(content, 16)
    if kind == "float":
        return float.fromhex(content)
    if kind == "complex":
        return complex(*map(float.fromhex, content))
    if kind == "bytes":
        return read(content).tobytes()
    if kind == "scalar":
        return read(content)[()]
    if kind == "array":
        return read(content)
    if other is None:
        raise ValueError(f"unknown kind of value {kind!r}")
    return other(kind, content)


def to_member(document: Any) -> numpy.ndarray:
    """Return a JSON document as an npz member."""
    return numpy.frombuffer(json.dumps(document, separators=(",", ":")).encode(), numpy.uint8)


def from_member(member: numpy.ndarray) -> Any:
    return json.loads(member.tobytes())


def _join(key: str, name: object) -> str:
    # The outline holds the true name; this one only has to be a usable member name.
    numbered = type(name) is int and abs(name) < 2**63
    text = name[:200] if isinstance(name, str) else str(name) if numbered else "item"
    if "\\" in text or not text.isprintable():
        text = "".join(c if c.isprintable() and c != "\\" else "_" for c in text)
    return f"{key}/{text}" if key else text


def _add(arrays: Arrays, key: str, array: Any) -> str:
    if not key or key in arrays:
        key = f"{key}~{len(arrays)}"
    while key in arrays:
        key += "~"
    arrays[key] = array
    return key
