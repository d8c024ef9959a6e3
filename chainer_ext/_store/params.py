"""Any Python value as the members of one npz file, pickled only where there is no other way.

All that must be pickled goes into one pickle, so objects that refer to each other still do.
"""

from __future__ import annotations

import dataclasses
import pickle
from typing import Any, Callable, Mapping

import numpy

from chainer_ext._npz.errors import SnapshotError
from chainer_ext._npz.reader import Archive
from chainer_ext._store import tree
from chainer_ext._store.formats import parsing
from chainer_ext._store.record import PREFIX, RECORD_KEY

_OUTLINE = PREFIX + "params"
_PICKLE = PREFIX + "pickle"


@dataclasses.dataclass(frozen=True)
class State:
    """The arrays of a link, optimizer or trainer, whose keys are kept as they are.

    Attributes:
        at_root: Store them with no prefix, wherever in the value they stand.
    """

    arrays: Mapping[str, Any]
    at_root: bool = False


@dataclasses.dataclass(frozen=True)
class Pickled:
    """Stands for the object in a pickle that the caller has made."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


def pack(value: Any, state_of: Callable[[Any], State | None]) -> tree.Arrays:
    """Return the members that hold ``value``. Its arrays are live, not copies."""
    try:
        return _Packer(state_of).pack(value)
    except tree.NestedTooDeepError:
        return _Packer(state_of).pack(Pickled(_dumps(value)))


def prefixes(archive: Archive) -> dict[str, str]:
    """Return the member prefix of each state in the file, by its place in the value."""
    return dict(_document(archive)["states"])


def unpack(
    archive: Archive,
    *,
    allow_pickle: bool = False,
    advice: str = "pass allow_pickle=True",
    restored: Mapping[str, Any] | None = None,
    state_type: type = dict,
) -> Any:
    """Return the value in the file, in which a state is a dict of arrays.

    Args:
        advice: How the user allows pickles, for the error.
        restored: Objects to give in place of the states with these prefixes.
        state_type: The kind of dict that a state is given as.
    """
    document = _document(archive)
    objects = []
    if document["pickled"]:
        places = ", ".join(repr(key) if key else "its root" for key in document["pickled"][:5])
        if not allow_pickle:
            raise SnapshotError(
                f"{archive.name} holds a pickled object at {places}, and unpickling can run any "
                f"code. If you trust the file, {advice}."
            )
        data = archive.read(_PICKLE)
        try:
            objects = pickle.loads(data.data)
        except Exception as error:  # A pickle can raise anything.
            raise SnapshotError(
                f"{archive.name}: cannot unpickle the object at {places} ({error!r}). The modules "
                "that define it must be importable."
            ) from error

    def other(kind: str, content: Any) -> Any:
        if kind == "pickle":
            return objects[content]
        prefix, keys = content
        if restored and prefix in restored:
            return restored[prefix]
        return state_type(read_state(archive, prefix, keys, allow_pickle))

    with parsing(archive.name, "outline"):
        return tree.unpack(document["value"], archive.read, other)


def read_state(
    archive: Archive, prefix: str, keys: list[str], allow_pickle: bool
) -> dict[str, numpy.ndarray | None]:
    """Return the arrays under ``prefix``. A parameter with no shape yet is ``None``."""
    return {
        key: None
        if archive.members[prefix + key].is_none
        else archive.read(prefix + key, allow_pickle=allow_pickle)
        for key in keys
    }


class _Packer(tree.Encoder):
    def __init__(self, state_of: Callable[[Any], State | None]) -> None:
        self._state_of = state_of
        self._fixed: tree.Arrays = dict.fromkeys([RECORD_KEY, _OUTLINE, _PICKLE])
        self._states: dict[tuple[int, str], Any] = {}
        self._prefixes: dict[str, str] = {}

    def pack(self, value: Any) -> tree.Arrays:
        outline = self._walk(value)
        if self._states:  # Their keys are known now, and every other array has to give way.
            outline = self._walk(value)
        arrays = self.arrays
        del arrays[RECORD_KEY], arrays[_PICKLE]
        if self._objects:
            arrays[_PICKLE] = numpy.frombuffer(self._pickle(), numpy.uint8)
        pickled = [key for key, _ in self._objects]
        document = {"value": outline, "states": self._prefixes, "pickled": pickled}
        arrays[_OUTLINE] = tree.to_member(document)
        return arrays

    def _walk(self, value: Any) -> Any:
        super().__init__(dict(self._fixed))
        self._objects: list[tuple[str, Any]] = []
        return self.encode(value, "")

    def encode_other(self, value: Any, key: str) -> Any:
        place = id(value), key
        if place not in self._states:
            state = value if isinstance(value, State) else self._state_of(value)
            if state is None:
                self._objects.append((key, value))
                return {"pickle": len(self._objects) - 1}
            self._states[place] = {"state": [self._fix(state, key), list(state.arrays)]}
        return self._states[place]

    def _fix(self, state: State, key: str) -> str:
        prefix = f"{key}/" if key and not state.at_root else ""
        while prefix in self._prefixes.values() or any(
            prefix + name in self._fixed for name in state.arrays
        ):
            prefix = f"{prefix[:-1]}~/"
        self._fixed.update((prefix + name, array) for name, array in state.arrays.items())
        self._prefixes[prefix[:-1] if key in self._prefixes else key] = prefix
        return prefix

    def _pickle(self) -> bytes:
        try:
            return _dumps([value for _, value in self._objects])
        except (RecursionError, MemoryError):
            raise
        except Exception:  # A pickle can raise anything.
            for key, value in self._objects:
                try:
                    _dumps(value)
                except Exception as error:
                    raise TypeError(
                        f"The {type(value).__name__} at {key!r} cannot be saved ({error}). "
                        "Leave it out, or save the values that it is made from."
                    ) from error
            raise


def _dumps(value: Any) -> bytes:
    from chainer_ext._store.pickling import Pickler  # Most saves never need it.

    return Pickler().dumps(value)


def _document(archive: Archive) -> dict[str, Any]:
    with parsing(archive.name, "outline"):
        document = tree.from_member(archive.read(_OUTLINE))
        return {
            "value": document["value"],
            "states": {place: str(prefix) for place, prefix in document["states"].items()},
            "pickled": list(document["pickled"]),
        }
