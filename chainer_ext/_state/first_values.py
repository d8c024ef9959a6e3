"""Hashes of the baseline's contents, which show what the run changes in place or a script edits."""

from __future__ import annotations

import array
import functools
import json
import queue
import time
import zlib
from typing import Any, Callable, Mapping, NamedTuple

import numpy
import xxhash

from chainer_ext._npz.arrays import digest, to_host
from chainer_ext._state import generators, walk
from chainer_ext._state.baseline import Baseline
from chainer_ext._state.codec import StateEncoder
from chainer_ext._state.holders import Holder, Kind, Role
from chainer_ext._store import tree

_COPIED_BYTES = 256 << 20  # Untracked data is copied for a rollback up to this much in all.
_HASHED_ITEMS = 1 << 16  # Of an array that cannot be saved.
_IMPORTED_AT = time.monotonic()


class Frozen(NamedTuple):
    """An untracked array or long container, as it was in the baseline.

    Attributes:
        arrays: Those of the outline, or ``None`` if they were too large to copy.
    """

    digest: str
    outline: Any
    arrays: tree.Arrays | None


class FirstValues:
    """Notes what the holders' own copies of their items and attributes cannot show.

    Args:
        parameters: Returns, by name, the parameters that other parts save.

    Attributes:
        frozen: By path, the untracked arrays and long containers.
        settings: By path, short hashes of the script's own numbers and arrays.
        of_data: The same for what the script may have computed from its data.
    """

    def __init__(self, baseline: Baseline, parameters: Callable[[], Mapping[str, Any]]) -> None:
        self.baseline, self.parameters = baseline, parameters
        self.frozen: dict[str, Frozen] = {}
        self.settings: dict[str, int] = {}
        self.of_data: dict[str, int] = {}
        self._helpers: dict[str, list[Any]] = {}
        self._noted = self._copied_bytes = 0

    def note_new_holders(self) -> None:
        """Call this after the baseline has grown."""
        holders, paths = list(self.baseline.holders.values()), functools.lru_cache(self.paths)
        for holder in holders[self._noted :]:
            if holder.role is not Role.TRACKED and holder.is_data:
                self.frozen[holder.path] = frozen = self._freeze(holder, paths, keep=True)
                short = int(frozen.digest[:4], 16)
                if holder.role is Role.OWN:
                    self.settings[holder.path] = short
                if holder.role is Role.DATA or _may_weigh_the_loss(holder):
                    self.of_data[holder.path] = short
            elif holder.role is Role.OWN and holder.is_foreign:
                self._helpers[holder.path] = _digests_of_helper(holder.obj)
            elif holder.role is not Role.DATA and not holder.is_bulk:
                self.settings.update(_settings_of(holder))
            elif holder.role is Role.DATA and (statistics := _statistics_in(holder)):
                self.of_data[holder.path] = _short_hash(statistics)
        self._noted = len(holders)

    def has_changed(self, holder: Holder) -> bool:
        """Say whether an untracked array, long container or library's helper has other contents."""
        if holder.path in self._helpers:
            return _digests_of_helper(holder.obj) != self._helpers[holder.path]
        if holder.path not in self.frozen:
            return False
        now = self._freeze(holder, self.paths)
        return now.digest != self.frozen[holder.path].digest

    def paths(self) -> dict[int, str]:
        """Return, by id, a path for each holder, each parameter and each parameter's array."""
        paths = {key: it.path for key, it in self.baseline.by_id.items()}
        for name, param in self.parameters().items():
            holder = self.baseline.by_id.get(id(param))
            if holder is None or holder.kind is Kind.EXTRAS:
                paths[id(param)] = _path_of_parameter(name)
            if (values := param.array) is not None and id(values) not in self.baseline.by_id:
                paths[id(values)] = _path_of_parameter(name, values.shape)
        return paths

    def _freeze(
        self, holder: Holder, paths: Callable[[], Mapping[int, str]], keep: bool = False
    ) -> Frozen:
        encoder = StateEncoder({}, paths if holder.is_bulk else dict, lambda value, key: key)
        outline = encode_data(holder, encoder)
        encoder.finish()
        hashed = xxhash.xxh3_64(json.dumps(outline).encode())
        for member in encoder.arrays.values():
            hashed.update(digest(member))
        size, arrays = sum(member.nbytes for member in encoder.arrays.values()), None
        if keep and self._copied_bytes + size <= _COPIED_BYTES:
            self._copied_bytes += size
            arrays = {key: numpy.array(to_host(it)) for key, it in encoder.arrays.items()}
        return Frozen(hashed.hexdigest(), outline, arrays)


@functools.lru_cache(maxsize=1 << 16)
def _path_of_parameter(*name_and_shape: object) -> str:
    return json.dumps(name_and_shape)


def encode_data(holder: Holder, encoder: StateEncoder) -> Any:
    """Return the outline of an array's or a long container's contents, and not a reference."""
    if holder.kind is Kind.ARRAY:
        return encoder.encode_array(holder.array(), holder.path)
    return encoder.encode(holder.read()[0], holder.path)


def _digests_of_helper(obj: Any) -> list[Any]:
    """Hash an odd kind of array, or the public arrays and numbers of a library's object.

    A queue is named and not saved, as a thread may be waiting on it.
    """
    if isinstance(obj, (queue.Queue, queue.SimpleQueue)):
        items = list(getattr(obj, "queue", ()))
        return [obj.qsize(), *(repr(it) if type(it) in walk.ATOMS else id(it) for it in items)]
    if type(obj).__name__ == "_lru_cache_wrapper":
        return [obj.cache_info().misses] if generators.may_draw(obj.__wrapped__) else []
    public = [it for name, it in walk.attributes(obj).items() if not str(name).startswith("_")]
    digests: list[Any] = [repr(it) for it in public if _is_number(it) and not _is_a_time(it)]
    for value in (obj, *public):
        if isinstance(value, (numpy.ndarray, array.array)):
            flat = numpy.asarray(value).flat
            sample = flat[:: len(flat) // _HASHED_ITEMS + 1]
            if sample.dtype.hasobject:
                digests.append([repr(it) if type(it) in walk.ATOMS else id(it) for it in sample])
            else:
                digests.append(digest(sample))
    return digests


def _settings_of(holder: Holder) -> dict[str, int]:
    if walk.package_of(type(holder.obj)) in ("chainer", "argparse"):
        return {}
    is_numbers = holder.kind is Kind.SEQUENCE and set(map(type, holder.items)) <= {int, float}
    if is_numbers and holder.items and not any(map(_is_a_time, holder.items)):
        return {holder.path: _short_hash(holder.items)}
    values = {**(holder.items if holder.kind is Kind.MAPPING else {}), **holder.attributes}
    return {
        holder.path_of(name): _short_hash(value)
        for name, value in values.items()
        if _is_number(value) and isinstance(name, str) and not _is_a_time(value)
    }


def _may_weigh_the_loss(holder: Holder) -> bool:
    """A variable's array is a leftover of a forward pass, and an extension only looks on."""
    return not holder.path.startswith(("extension:", "trigger:")) and not holder.path.endswith(
        ".array"
    )


def _statistics_in(holder: Holder) -> list[Any]:
    """Return what a script may have computed from its data: fractions, or an array's hash."""
    obj = holder.obj
    if type(obj) is numpy.ndarray:
        return _digests_of_helper(obj) if obj.dtype.kind == "f" else []
    if holder.kind not in (Kind.FUNCTION, Kind.INSTANCE, Kind.MAPPING):
        return []
    held = walk.children(obj).values()
    return [it for it in held if isinstance(it, (float, numpy.floating)) and not _is_a_time(it)]


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, numpy.integer, numpy.floating))


def _short_hash(value: Any) -> int:
    return zlib.crc32(repr(value).encode()) & 0xFFFF


def _is_a_time(value: Any) -> bool:
    """Say whether the script has just read this number from a clock, so that it is no setting."""
    age = time.monotonic() - _IMPORTED_AT + 60
    clocks = (time.time(), time.monotonic()) if isinstance(value, float) else (time.time(),)
    return type(value) in (int, float) and any(max(now - age, 1) < value <= now for now in clocks)
