"""Hashes all that a snapshot would hold, each value under its own name."""

from __future__ import annotations

import copyreg
import types
from typing import Any, Iterator, Mapping

import numpy
import xxhash

from chainer_ext._engine.loop import Loop
from chainer_ext._npz.arrays import digest, is_array
from chainer_ext._state import change_writer, codec
from chainer_ext._store import tree

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def of_loop(loop: Loop) -> tuple[dict[str, dict[str, str]], list[str]]:
    """Return the hashes by group and name, and the changed values that no snapshot can hold."""
    arrays: tree.Arrays = {}
    setattr(change_writer, "StateEncoder", _HashingEncoder)  # noqa: B010
    try:
        document = {path: part.capture(arrays) for path, part in loop.state.parts().items()}
    finally:
        setattr(change_writer, "StateEncoder", codec.StateEncoder)  # noqa: B010
    del document["arguments"]
    unstored = document.pop("tracked/values", {}).get("unstored", [])
    outline = (
        tree.from_member(arrays.pop(change_writer.OUTLINE))
        if change_writer.OUTLINE in arrays
        else {}
    )
    metrics = document.pop("observation") if "observation" in document else loop.metrics()
    is_weight = loop.state.weight_keys(arrays)
    return {
        "weights": {key: of(array) for key, array in arrays.items() if is_weight(key)},
        "metrics": {str(name): of(value) for name, value in metrics.items()},
        "arrays": {key: of(array) for key, array in arrays.items() if not is_weight(key)},
        "values": dict(_values(outline)),
        "document": dict(_leaves("", document)),
    }, unstored


def of(value: Any, outer: tuple[int, ...] = ()) -> str:
    """Return a hash that is the same for equal values in any process, which a pickle is not.

    Args:
        outer: The ids of the values that this one is inside, to end cycles.
    """
    inner = (*outer, id(value))
    if isinstance(value, _PLAIN) and not isinstance(value, numpy.generic):
        text = ascii(value)
    elif id(value) in outer:
        text = f"cycle {outer.index(id(value))}"
    elif is_array(value) or isinstance(value, numpy.generic):
        array = value if is_array(value) else numpy.asarray(value)
        text = of(array.tolist(), inner) if array.dtype.hasobject else digest(array).hex()
    elif isinstance(value, (set, frozenset)):
        text = " ".join(sorted(of(item, inner) for item in value))
    elif type(value) in (dict, list, tuple):
        items = value.items() if isinstance(value, dict) else value
        text = " ".join(of(item, inner) for item in items)
    elif isinstance(value, _CODE):
        text = value.__name__
    else:
        text = of(_reduced(value), inner)
    return xxhash.xxh3_64_hexdigest(text.encode())


def _reduced(value: Any) -> list[Any]:
    """Return what a pickle would make the value from. What it cannot store counts by its type."""
    try:
        reduce: Any = copyreg.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(2)
    except Exception:
        return [type(value)]
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


class _HashingEncoder(codec.StateEncoder):
    """Puts a hash into the outline for each array and pickle, so that they share no member."""

    def add(self, array: Any, key: str) -> Any:
        if key in self.names:  # It takes the place of a tracked array, and may be a weight.
            super().add(array, key)
        return of(array)

    def encode_other(self, value: Any, key: str) -> Any:
        outline = super().encode_other(value, key)
        return of(value) if isinstance(outline, dict) and "pickle" in outline else outline

    def finish(self) -> None:
        pass


def _values(outline: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each attribute and item by itself, so that a timer hides none of its neighbours."""
    for path, (_, _, content) in outline.items():
        if not isinstance(content, dict):
            continue
        for name, value in content.get("attributes", {}).items():
            yield from _items(f"{path}.{name}", value)
        yield from ((f"{path}.{name}", "removed") for name in content.get("removed", ()))
        for part in ("items", "value"):
            if part in content:
                yield from _items(path, content[part])


def _items(path: str, outline: Any) -> Iterator[tuple[str, str]]:
    pairs = outline.get("dict") if isinstance(outline, dict) else None
    if not (pairs and isinstance(pairs, list)):
        yield path, of(outline)
        return
    for name, value in pairs:
        yield from _items(tree.join(path, name), value)


def _leaves(path: str, value: Any) -> Iterator[tuple[str, str]]:
    is_generator = path.split("/")[-2:-1] in (["global"], ["generators"])
    if isinstance(value, dict) and not is_generator:
        for key, item in value.items():
            yield from _leaves(f"{path}/{key}" if path else str(key), item)
    else:
        yield path, of(value)
