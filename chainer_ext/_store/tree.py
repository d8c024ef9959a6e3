"""Nested Python values as a JSON outline plus npz members, with their types and no pickle.

This is the package's one encoder. Params and a run's state each add a few kinds of value to it.
"""

from __future__ import annotations

import collections
import json
from typing import Any, Callable, Dict, Iterable

import numpy

from chainer_ext._npz.arrays import is_array

Arrays = Dict[str, Any]

_DEEPEST = 100  # Decoding is recursive, and must not fail on what was saved.
MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)
}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset)}


class NestedTooDeepError(ValueError):
    """A value has more levels of containers than can be stored."""


class Encoder:
    """Gives the outlines of values, and adds their arrays to ``arrays``.

    Lists, dicts and other mutable values are numbered in the order in which they are met. One that
    is met again is stored as its number, so shared values stay shared and cycles end.
    """

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.count = 0
        self.numbers: dict[int, int] = {}  # By id.
        self._alive: list[object] = []  # So that no id is used twice.
        self._depth = 0

    def encode(self, value: Any, key: str) -> Any:
        """Return the outline of a value. ``key`` is its path, which names its arrays."""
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
            return {"bytes": self.add(numpy.frombuffer(value, numpy.uint8), key)}
        if isinstance(value, numpy.generic) and not value.dtype.hasobject:
            return {"scalar": self.add(numpy.asarray(value), key)}
        if self._depth == _DEEPEST:
            raise NestedTooDeepError(f"{key[:100]} is nested more than {_DEEPEST} deep")
        self._depth += 1
        try:
            return self.encode_object(value, key)
        finally:
            self._depth -= 1

    def encode_object(self, value: Any, key: str) -> Any:
        """Return the outline of anything but a number or a text."""
        kind = type(value)
        if (number := self.number_of(value)) is not None:
            return {"again": number}
        if _COLLECTIONS.get(kind.__name__) is kind:
            return {kind.__name__: self.encode_all(items_of(value), key)}
        if kind is bytearray:
            return {"bytearray": self.encode(bytes(value), key)}
        if kind is list:
            return {"list": self.encode_all(self.numbered(value), key)}
        if kind is collections.deque:
            return {"deque": [value.maxlen, self.encode_all(list(self.numbered(value)), key)]}
        if MAPPINGS.get(kind.__name__) is kind:
            return {kind.__name__: self.encode_pairs(self.numbered(value), key)}
        if is_plain_array(value):
            return self.encode_array(value, key)
        return self.encode_other(value, key)

    def encode_array(self, array: Any, key: str) -> Any:
        self.count += 1  # It is stored under each of its names, for those who read by name.
        return {"array": self.add(array, key)}

    def number_of(self, value: object) -> int | None:
        return self.numbers.get(id(value))

    def encode_other(self, value: Any, key: str) -> Any:
        """Store a subclass as its base type, and an object of an unknown type as its text."""
        kind: Any
        for kind in (dict, list, tuple, float, int):
            if isinstance(value, kind):
                return self.encode(kind(value), key)
        return str(value)

    def encode_all(self, values: list[Any], key: str) -> Any:
        return [self.encode(value, join(key, number)) for number, value in enumerate(values)]

    def encode_pairs(self, mapping: Any, key: str) -> Any:
        return [
            [self.encode(name, key), self.encode(value, join(key, name))]
            for name, value in list(mapping.items())
        ]

    def numbered(self, value: Any) -> Any:
        """Give a mutable value its number, and return it."""
        self.numbers[id(value)] = self.count
        self.count += 1
        self._alive.append(value)
        return value

    def add(self, array: Any, key: str) -> Any:
        """Make an array a member, and return what the outline calls it."""
        if not key or key in self.arrays:
            key = f"{key}~{len(self.arrays)}"
        while key in self.arrays:
            key += "~"
        self.arrays[key] = array
        return key


class Decoder:
    """Decodes outlines, in the order in which they were encoded.

    Args:
        read: Returns the member with a key.
        other: Makes the value of a kind that `Encoder` does not write, from its content.

    Attributes:
        seen: The mutable values so far, by number.
    """

    def __init__(
        self, read: Callable[[str], Any], other: Callable[[str, Any], Any] | None = None
    ) -> None:
        self.read = read
        self.seen: list[Any] = []
        self._other = other

    def decode(self, outline: Any) -> Any:
        if not isinstance(outline, dict):
            return outline
        ((kind, content),) = outline.items()
        if kind == "int":
            return int(content, 16)
        if kind == "float":
            return float.fromhex(content)
        if kind == "complex":
            return complex(*map(float.fromhex, content))
        if kind == "bytes":
            return self.member(content).tobytes()
        if kind == "scalar":
            return self.member(content)[()]
        if kind == "array":
            return self.numbered(self.member(content))
        if kind == "again":
            return self.seen[content]
        if kind == "bytearray":
            return bytearray(self.decode(content))
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](self.decode_all(content))
        # A container is numbered before its items are decoded, as they may refer to it.
        if kind in MAPPINGS:
            return self.fill(self.numbered(MAPPINGS[kind]()), content)
        if kind not in ("list", "deque"):
            return self.decode_other(kind, content)
        items = self.numbered([] if kind == "list" else collections.deque(maxlen=content[0]))
        items.extend(self.decode_all(content if kind == "list" else content[1]))
        return items

    def decode_other(self, kind: str, content: Any) -> Any:
        if self._other is None:
            raise ValueError(f"unknown kind of value {kind!r}")
        return self._other(kind, content)

    def decode_all(self, content: Any) -> list[Any]:
        if isinstance(content, dict):  # Params of format 1 wrap a set's items in a list.
            return list(self.decode(content))
        return [self.decode(outline) for outline in content]

    def decode_pairs(self, content: Any) -> Iterable[Any]:
        if isinstance(content, dict):  # Likewise an OrderedDict's, in a dict.
            return list(self.decode(content).items())
        if content and not isinstance(content[0], list):  # Tracked values of format 1 take turns.
            content = zip(content[::2], content[1::2])
        return [(self.decode(name), self.decode(value)) for name, value in content]

    def fill(self, mapping: Any, content: Any) -> Any:
        for name, value in self.decode_pairs(content):
            mapping[name] = value
        return mapping

    def numbered(self, value: Any) -> Any:
        self.seen.append(value)
        return value

    def member(self, name: Any) -> Any:
        return self.read(name)


def unpack(
    outline: Any, read: Callable[[str], Any], other: Callable[[str, Any], Any] | None = None
) -> Any:
    """Return the value of a whole outline. The arguments are those of `Decoder`."""
    return Decoder(read, other).decode(outline)


def is_plain_array(value: Any) -> bool:
    """Say whether it is a NumPy or CuPy array of numbers or text, and of no subclass."""
    is_subclass = isinstance(value, numpy.ndarray) and type(value) is not numpy.ndarray
    return is_array(value) and not is_subclass and not value.dtype.hasobject


def items_of(collection: Any) -> list[Any]:
    """List the items. A set of text is sorted, as its own order differs in each process."""
    is_text = isinstance(collection, (set, frozenset)) and set(map(type, collection)) == {str}
    return sorted(collection) if is_text else list(collection)


def to_member(document: Any) -> numpy.ndarray:
    """Return a JSON document as an npz member."""
    return numpy.frombuffer(json.dumps(document, separators=(",", ":")).encode(), numpy.uint8)


def from_member(member: numpy.ndarray) -> Any:
    return json.loads(member.tobytes())


def join(key: str, name: object) -> str:
    """Return the path of an item. The outline holds its true name; this only has to be usable."""
    numbered = type(name) is int and abs(name) < 2**63
    text = name[:200] if isinstance(name, str) else str(name) if numbered else "item"
    if "\\" in text or not text.isprintable():
        text = "".join(c if c.isprintable() and c != "\\" else "_" for c in text)
    return f"{key}/{text}" if key else text
