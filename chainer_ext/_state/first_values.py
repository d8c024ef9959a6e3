"""Hashes of the baseline's contents, which show what the run changes in place or a script edits."""

from __future__ import annotations

import functools
import json
import zlib
from typing import Any, Callable, Mapping, NamedTuple

import numpy
import xxhash

from chainer_ext._npz.arrays import digest, to_host
from chainer_ext._state import caches, fingerprint, generators, helpers, walk
from chainer_ext._state.baseline import Baseline
from chainer_ext._state.codec import StateEncoder
from chainer_ext._state.holders import Holder, Kind, Role
from chainer_ext._store import tree

_COPIED_BYTES = 256 << 20  # Untracked data is copied for a rollback up to this much in all.
_WATCHED_BYTES = 64 << 20  # Of the datasets' arrays, so much is copied, and hashed at each save.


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
        caches_are_state: Whether the datasets' caches are saved at any size.
    """

    def __init__(self, baseline: Baseline, parameters: Callable[[], Mapping[str, Any]]) -> None:
        self.baseline, self.parameters = baseline, parameters
        self.frozen: dict[str, Frozen] = {}
        self.settings: dict[str, int] = {}
        self._helpers: dict[str, Any] = {}
        self._hashed_whole: set[str] = set()
        self._noted = self._probed = self._copied_bytes = self._watched_bytes = 0
        self.caches_are_state = False

    def note_new_holders(self) -> None:
        """Call this after the baseline has grown."""
        holders, paths = list(self.baseline.holders.values()), functools.lru_cache(self.paths)
        new, self._noted = holders[self._noted :], len(holders)
        datasets = self.baseline.loaded_here[self._probed :]
        self._probed += len(datasets)
        if (new or datasets) and (data := [it for it in holders if it.role is Role.DATA]):
            survey = caches.mark(holders)
            self._hashed_whole.update(it.path for it in new if it.path in survey.written)
            known = list(self.baseline.of_kind(Kind.GENERATOR, *Role).values())
            self.caches_are_state |= survey.caches_are_state
            suspects = (it for it in datasets if survey.works_in_place or generators.may_draw(it))
            self.caches_are_state |= caches.have_memory(suspects, data, known)
        for holder in new:
            if holder.role is Role.DATA and holder.kind is Kind.ARRAY:
                if self._watched_bytes < _WATCHED_BYTES or holder.path in self._hashed_whole:
                    self.frozen[holder.path] = self._freeze_data(holder, keep=True)
            elif holder.role is not Role.TRACKED and holder.is_data:
                self.frozen[holder.path] = frozen = self._freeze(holder, paths, keep=True)
                if holder.role is Role.OWN:
                    self.settings[holder.path] = int(frozen.digest[:4], 16)
            elif helpers.is_position(holder.obj):
                self._helpers[holder.path] = helpers.position_of(holder.obj)
            elif holder.is_foreign:
                self._helpers[holder.path] = helpers.digests_of(holder.obj)
            elif holder.role is not Role.DATA and not holder.is_bulk:
                self.settings.update(_settings_of(holder))

    def has_changed(self, holder: Holder) -> bool:
        """Say whether an untracked array or long container, or what cannot be saved, differs."""
        obj = holder.obj
        if holder.path in self._helpers:
            read = helpers.position_of if helpers.is_position(obj) else helpers.digests_of
            return bool(read(obj) != self._helpers[holder.path])
        if holder.role is Role.DATA and holder.is_bulk and not _are_equal(holder.items, obj):
            return True
        return self.has_other_contents(holder)

    def has_other_contents(self, holder: Holder) -> bool:
        """The same, but of a dataset's long container it looks only inside the first items."""
        frozen = self.frozen.get(holder.path)
        return frozen is not None and self._freeze(holder, self.paths).digest != frozen.digest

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
        if holder.role is Role.DATA:
            return self._freeze_data(holder, keep)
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

    def _freeze_data(self, holder: Holder, keep: bool) -> Frozen:
        """Of a large array or list, hash only a sample, unless the run's code writes to it."""
        is_whole = holder.path in self._hashed_whole
        if holder.is_bulk:
            return Frozen(fingerprint.of_items(holder.items, is_whole).hex(), None, None)
        size, arrays = holder.obj.nbytes, None
        if keep and size <= caches.COPIED_BYTES:
            self._watched_bytes += size
            arrays = {"first": numpy.array(to_host(holder.array()))}
        hashed = digest(holder.array()) if is_whole else fingerprint.of_array(holder.obj)
        return Frozen(hashed.hex(), {"array": "first"}, arrays)


@functools.lru_cache(maxsize=1 << 16)
def _path_of_parameter(*name_and_shape: object) -> str:
    return json.dumps(name_and_shape)


def encode_data(holder: Holder, encoder: StateEncoder) -> Any:
    """Return the outline of an array's or a long container's contents, and not a reference."""
    if holder.kind is Kind.ARRAY:
        return encoder.encode_array(holder.array(), holder.path)
    return encoder.encode(holder.read()[0], holder.path)


def _are_equal(first: Any, container: Any) -> bool:
    """Python compares items by identity first, so this is quick for one that is unchanged."""
    try:
        return bool(first == container)
    except Exception:  # Two different arrays.
        return False


def _settings_of(holder: Holder) -> dict[str, int]:
    if walk.package_of(type(holder.obj)) in ("chainer", "argparse"):
        return {}
    is_numbers = holder.kind is Kind.SEQUENCE and set(map(type, holder.items)) <= {int, float}
    if is_numbers and holder.items and not any(map(helpers.is_a_time, holder.items)):
        return {holder.path: short_hash(holder.items)}
    values = {**(holder.items if holder.kind is Kind.MAPPING else {}), **holder.attributes}
    return {
        holder.path_of(name): short_hash(value)
        for name, value in values.items()
        if helpers.is_number(value) and isinstance(name, str) and not helpers.is_a_time(value)
    }


def short_hash(value: Any) -> int:
    return zlib.crc32(repr(value).encode()) & 0xFFFF
