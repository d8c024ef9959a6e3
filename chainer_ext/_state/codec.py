"""Turns the values inside tracked objects into a JSON outline and npz members, and back.

It adds to ``tree`` what a replay buffer needs: more containers, values that are shared or hold
themselves, references to the originals, and one member for many small arrays.
"""

from __future__ import annotations

import collections
import io
import pickle
import sys
from typing import Any, Callable, Mapping

import numpy

from chainer_ext._npz.arrays import is_array
from chainer_ext._state import generators
from chainer_ext._store import tree

_SMALL_BYTES = 1 << 16
_DEEPEST = 100  # Decoding is recursive, and must not fail on what was saved.
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Encoder:
    """Encodes the values of one snapshot.

    Args:
        originals: By ``id``, the paths of the objects to refer to, and not to encode.
        prefix: The start of the keys of the members that it adds to ``arrays``.

    Attributes:
        pickled: Where the values are that need a pickle, with their types.
    """

    def __init__(self, originals: Mapping[int, str], arrays: tree.Arrays, prefix: str) -> None:
        self.pickled: list[str] = []
        self._originals = originals
        self._arrays = arrays
        self._prefix = prefix
        self._objects: list[object] = []
        self._depth = 0
        self._pools: dict[tuple[Any, ...], tuple[int, list[Any]]] = {}
        # By id, each mutable value so far. Holding the value keeps its id from being used again.
        self._seen: dict[int, tuple[int, object]] = {}

    def encode(self, value: Any, owner: str) -> Any:
        """Return the outline of a value that the original at the path ``owner`` holds."""
        kind = type(value)
        if value is None or kind in (bool, int, float, complex, str):
            return tree.pack(value, "", self._arrays, self.encode)
        if id(value) in self._originals:
            return {"original": self._originals[id(value)]}
        if id(value) in self._seen:
            return {"again": self._seen[id(value)][0]}
        if kind is bytes:
            return {"bytes": self._add(numpy.frombuffer(value, numpy.uint8))}
        if isinstance(value, numpy.generic) and not value.dtype.hasobject:
            return {"scalar": self._add(numpy.asarray(value))}
        if _COLLECTIONS.get(kind.__name__) is kind:
            return {kind.__name__: self.encode_all(items_of(value), owner)}
        if isinstance(value, tuple) and _named_tuple(kind.__module__, kind.__name__) is kind:
            return {"namedtuple": [kind.__module__, kind.__name__, self.encode_all(value, owner)]}
        self._seen[id(value)] = len(self._seen), value
        if kind is list:
            return {"list": self.encode_all(value, owner)}
        if kind is collections.deque:
            return {"deque": [value.maxlen, self.encode_all(value, owner)]}
        if _MAPPINGS.get(kind.__name__) is kind:
            return {kind.__name__: self.encode_items(value, owner)}
        if kind is numpy.ndarray and not value.dtype.hasobject:
            return self._encode_array(value)
        if is_array(value) and not isinstance(value, numpy.ndarray):
            return {"cuda": [value.device.id, self._add(value)]}
        if kind in generators.KINDS:
            state = generators.get_state(value)
            return {"generator": [kind.__name__, self.encode(state, owner)]}
        self._objects.append(value)
        self.pickled.append(f"{owner} ({kind.__name__})")
        return {"pickle": len(self._objects) - 1}

    def encode_all(self, values: Any, owner: str) -> list[Any]:
        if self._depth == _DEEPEST:
            raise ValueError(
                f"The tracked {owner} holds containers that are nested more than {_DEEPEST} deep. "
                "Give its holder a state_dict and a load_state_dict method that flatten them."
            )
        self._depth += 1
        outlines = [self.encode(value, owner) for value in values]
        self._depth -= 1
        return outlines

    def encode_items(self, mapping: Any, owner: str) -> list[Any]:
        """Return the outlines of the keys and the values, in turns."""
        return self.encode_all((part for item in mapping.items() for part in item), owner)

    def finish(self) -> None:
        """Add the members that many values share."""
        for number, arrays in self._pools.values():
            stacked = arrays[0][None] if len(arrays) == 1 else numpy.array(arrays, arrays[0].dtype)
            self._arrays[f"{self._prefix}{number}"] = stacked
        if self._objects:
            self._arrays[f"{self._prefix}pickle"] = numpy.frombuffer(self._pickle(), numpy.uint8)

    def _encode_array(self, array: numpy.ndarray) -> dict[str, Any]:
        base: Any = array.base
        is_view = isinstance(base, numpy.ndarray) and id(base) in self._originals and array.size
        if is_view and base.flags.c_contiguous and base.dtype == array.dtype:
            offset = array.ctypes.data - base.ctypes.data
            return {"view": [self._originals[id(base)], array.shape, offset, array.strides]}
        # The order in memory decides the order of a sum, and so its last bits.
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            return {"transposed": self._add(array.T)}
        return {"array": self._add(array)}

    def _add(self, array: Any) -> list[int]:
        is_small = isinstance(array, numpy.ndarray) and array.nbytes <= _SMALL_BYTES
        sort = (array.dtype, array.shape) if is_small else (len(self._pools),)
        number, arrays = self._pools.setdefault(sort, (len(self._pools), []))
        arrays.append(array)
        return [number, len(arrays) - 1]

    def _pickle(self) -> bytes:
        from chainer_ext._store.pickling import Pickler  # Most saves never need it.

        originals = self._originals

        class ReferringPickler(Pickler):
            def persistent_id(self, obj: object) -> str | None:
                return originals.get(id(obj))

        try:
            return ReferringPickler().dumps(self._objects)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"A tracked value cannot be saved ({error}). It is in {summary(self.pickled)}. "
                "Give its holder a state_dict and a load_state_dict method."
            ) from error


class Decoder:
    """Decodes outlines in the order in which they were encoded.

    Args:
        originals: By path, the objects that the outlines refer to.
        read: Returns the member with a key.

    Attributes:
        references: How many originals, and views of them, have been decoded so far.
    """

    def __init__(
        self, originals: Mapping[str, Any], read: Callable[[str], Any], prefix: str
    ) -> None:
        self._originals = originals
        self.references = 0
        self._read = read
        self._prefix = prefix
        self._objects: list[Any] = []
        self._pools: dict[int, Any] = {}
        self._seen: list[Any] = []

    def unpickle(self) -> None:
        """Load the pickled values, which can run any code."""
        originals = self._originals

        class ReferringUnpickler(pickle.Unpickler):
            def persistent_load(self, path: str) -> Any:
                return originals[path]

        self._objects = ReferringUnpickler(io.BytesIO(self._read(f"{self._prefix}pickle"))).load()

    def decode(self, outline: Any) -> Any:
        if not isinstance(outline, dict):
            return outline
        ((kind, content),) = outline.items()
        self.references += kind in ("original", "view")
        if kind == "original":
            return self._originals[content]
        if kind == "again":
            return self._seen[content]
        if kind == "bytes":
            return self._array(*content).tobytes()
        if kind == "scalar":
            return self._array(*content)[()]
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](self.decode_all(content))
        if kind == "namedtuple":
            named = _named_tuple(*content[:2])
            if named is None:
                raise LookupError(f"the named tuple {content[0]}.{content[1]} is not defined")
            return tuple.__new__(named, self.decode_all(content[2]))
        if kind in ("int", "float", "complex"):
            return tree.unpack(outline, self._read)
        return self._decode_mutable(kind, content)

    def decode_all(self, outlines: list[Any]) -> list[Any]:
        return [self.decode(outline) for outline in outlines]

    def decode_items(self, outlines: list[Any]) -> dict[Any, Any]:
        parts = self.decode_all(outlines)
        return dict(zip(parts[::2], parts[1::2]))

    def _decode_mutable(self, kind: str, content: Any) -> Any:
        # A container is noted before its items are decoded, as they may refer to it.
        seen, number = self._seen, len(self._seen)
        if kind == "list":
            seen.append([])
            seen[number].extend(self.decode_all(content))
        elif kind == "deque":
            seen.append(collections.deque(maxlen=content[0]))
            seen[number].extend(self.decode_all(content[1]))
        elif kind in _MAPPINGS:
            seen.append(_MAPPINGS[kind]())
            for key, item in self.decode_items(content).items():
                seen[number][key] = item
        elif kind == "generator":
            seen.append(None)
            state = self.decode(content[1])
            seen[number] = generators.make(content[0], state)
            generators.set_state(seen[number], state)
        elif kind == "view":
            base = self._originals[content[0]]
            seen.append(numpy.ndarray(content[1], base.dtype, base, *content[2:]))
        elif kind == "transposed":
            seen.append(self._array(*content).T)
        elif kind == "cuda":
            seen.append(_to_cuda(self._array(*content[1]), content[0]))
        else:
            seen.append(self._objects[content] if kind == "pickle" else self._array(*content))
        return seen[number]

    def _array(self, pool: int, index: int) -> Any:
        if pool not in self._pools:
            self._pools[pool] = self._read(f"{self._prefix}{pool}")
        return self._pools[pool][index, ...].copy()


def items_of(collection: Any) -> list[Any]:
    """List the items. A set of text is sorted, as its own order differs in each process."""
    is_text = isinstance(collection, (set, frozenset)) and set(map(type, collection)) == {str}
    return sorted(collection) if is_text else list(collection)


def summary(places: list[str]) -> str:
    """Return the first few different places, for a message."""
    return ", ".join(list(dict.fromkeys(places))[:3])


def _named_tuple(module: str, name: str) -> Any:
    """Find the class in a module that is imported already, which runs no code."""
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_named = isinstance(found, type) and issubclass(found, tuple) and hasattr(found, "_fields")
    return found if is_named else None


def _to_cuda(array: Any, device: int) -> Any:
    cupy = sys.modules.get("cupy")
    if cupy is None or not cupy.cuda.is_available():
        return array
    exists = device < cupy.cuda.runtime.getDeviceCount()
    with cupy.cuda.Device(device if exists else None):
        return cupy.asarray(array)
