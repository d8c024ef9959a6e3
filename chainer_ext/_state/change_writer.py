"""Writes into a snapshot how each holder differs from the baseline."""

from __future__ import annotations

from typing import Any, Container

import numpy

from chainer_ext._npz.arrays import is_array
from chainer_ext._state import generators, own_methods, pytorch, walk
from chainer_ext._state.baseline import Baseline, is_connection
from chainer_ext._state.codec import VALUES, StateEncoder
from chainer_ext._state.first_values import FirstValues, encode_data
from chainer_ext._state.holders import Change, Holder, Kind, Role
from chainer_ext._store import tree

FORMAT = 2
OUTLINE = VALUES + "outline"
_FRACTIONS = (float, numpy.floating)
ELSEWHERE = "elsewhere"  # The entry of an array that another part has saved.


class ChangeWriter:
    """One save.

    Args:
        prefix: The start of the keys of tracked arrays.
        elsewhere: The paths of the tracked objects whose ``serialize`` another part calls.

    Attributes:
        unstored: Where the changes are that cannot be saved.
        made_by_run: By path, the objects that could only be referred to.
    """

    def __init__(
        self, first: FirstValues, arrays: tree.Arrays, prefix: str, elsewhere: Container[str]
    ) -> None:
        self.unstored: list[str] = []
        self.made_by_run: dict[str, Any] = {}
        self.encoder = StateEncoder(arrays, first.paths, self._refer_to_unknown)
        self._first, self._baseline = first, first.baseline
        self._prefix, self._elsewhere = prefix, elsewhere
        self._is_tracked = False  # Whether the holder that is being written is.

    def write(self) -> None:
        """Add the outline and its arrays."""
        encoder, outline = self.encoder, {}
        taken = set(map(id, encoder.arrays.values()))
        holders = self._baseline.holders
        replaced = {path: holder for path, holder in holders.items() if _is_replaced(holder)}
        for path, holder in replaced.items():
            assert holder.place is not None
            encoder.names[holder.place[0].path_of(holder.place[1])] = self._prefix + path
        for path, holder in holders.items():
            self._is_tracked = holder.role is Role.TRACKED
            if path not in replaced and (self._is_tracked or not holder.is_untouched()):
                is_saved = not self._is_tracked and id(holder.obj) in taken
                content = ELSEWHERE if is_saved else self._content(holder)
                if content or (self._is_tracked and holder.has_state):
                    outline[path] = [holder.kind.value, type(holder.obj).__name__, content]
        for path, holder in replaced.items():
            if path in encoder.referred:
                content = {"value": encoder.encode_array(holder.array(), "")}
                outline[path] = [holder.kind.value, type(holder.obj).__name__, content]
        encoder.finish()
        encoder.arrays[OUTLINE] = tree.to_member(outline)

    def _content(self, holder: Holder) -> dict[str, Any]:
        encoder, path, content = self.encoder, holder.path, {}
        if holder.kind is Kind.ARRAY and self._is_tracked:
            encoder.arrays[self._prefix + path] = holder.array()
        elif holder.is_data:
            if self._is_tracked or self._first.has_changed(holder):
                content["value"] = encode_data(holder, encoder)
                content["kept"] = encoder.encode(_kept(holder), path)
        elif self._is_read_by_its_methods(holder):
            content["value"] = encoder.encode(own_methods.read(holder), path)
        elif holder.role is not Role.DATA and self._changes_unseen(holder):
            self.unstored.append(f"{path} ({type(holder.obj).__name__})")
        if holder.kind is Kind.INSTANCE and self._is_tracked and None in holder.always:
            content["class"] = encoder.class_name(type(holder.obj))
        if holder.has_attributes and not holder.is_bulk and (change := holder.change()):
            if holder.role is Role.DATA:
                change, unstored = without_cache(self._baseline, holder, change)
                self.unstored += unstored
            content.update(self._encode_change(holder, change))
        return content

    def _encode_change(self, holder: Holder, change: Change) -> dict[str, Any]:
        content: dict[str, Any] = {}
        if change.items is not None:
            content["items"] = self.encoder.encode(change.items, holder.path)
            content["partial"] = change.is_partial
        if change.removed:
            content["removed"] = change.removed
        for name, value in change.attributes.items():
            outline = self.encoder.encode(value, holder.path_of(name))
            if outline == {"original": holder.path_of(name) + "~"}:
                content.setdefault("left", []).append(name)
            else:
                content.setdefault("attributes", {})[name] = outline
        return content

    def _is_read_by_its_methods(self, holder: Holder) -> bool:
        if holder.kind is Kind.SERIALIZABLE:
            return self._is_tracked and holder.path not in self._elsewhere
        if holder.kind is Kind.GENERATOR:
            return self._is_tracked
        return holder.kind is Kind.STATE_DICT

    def _changes_unseen(self, holder: Holder) -> bool:
        """Say whether it is an iterator such as ``itertools.cycle``, or a helper that changed."""
        kind = type(holder.obj)
        is_opaque = kind.__module__ in ("builtins", "itertools") or pytorch.is_loader(holder.obj)
        return (is_opaque and hasattr(kind, "__next__")) or self._first.has_changed(holder)

    def _refer_to_unknown(self, value: Any, key: str) -> str | None:
        if self._is_tracked and not is_connection(value):
            return None
        self.made_by_run[key + "~"] = value
        there = self._baseline.holders.get(key)
        is_loadable = there and type(there.obj) is type(value) and hasattr(value, "serialize")
        if not (is_connection(value) or is_loadable):
            self.unstored.append(f"{key} ({type(value).__name__})")
        return key + "~"


def without_cache(baseline: Baseline, holder: Holder, change: Change) -> tuple[Change, list[str]]:
    """Keep a dataset's generators and settings. What it gains besides is taken for a cache.

    Returns:
        What to save, and the places of the other changes that do not look like a cache's.
    """
    is_dict = holder.kind is Kind.MAPPING
    old = holder.items if is_dict else holder.attributes
    new = (change.items or {}) if is_dict else change.attributes
    defaults = {} if is_dict or not new else class_defaults(holder.obj)
    kept = {name: value for name, value in new.items() if generators.is_generator(value)}
    settings = {
        name: value
        for name, value in new.items()
        if old.get(name, defaults.get(name)) is not None
        if type(value) in walk.ATOMS or id(value) in baseline.by_id
    }
    lost = [name for name in new if name not in settings and _looks_filled(old.get(name))]
    containers = (baseline.by_id.get(id(value)) for value in old.values())
    has_grown = any(it and it.items is not None and it.change() for it in containers)
    if has_grown or len(kept) + len(settings) < len(new):
        # A flag that says "loaded", or a count, must not come back without what was loaded.
        kept.update((name, it) for name, it in settings.items() if isinstance(it, _FRACTIONS))
        lost += [n for n, it in settings.items() if not isinstance(it, (bool, *_FRACTIONS))]
    else:
        kept.update(settings)
    places = [holder.path_of(name) for name in lost]
    if holder.kind is Kind.SEQUENCE and change.items is not None and _looks_filled(holder.items):
        places.append(holder.path)
    change = Change(kept or None, {}, [], True) if is_dict else Change(None, kept, [])
    return change, [f"{place} (in a dataset)" for place in places]


def class_defaults(obj: Any) -> dict[str, Any]:
    """Return the numbers and strings that an instance, or a class, inherits."""
    bases = obj.__mro__[1:] if isinstance(obj, type) else type(obj).__mro__
    inherited = {name: it for base in reversed(bases) for name, it in vars(base).items()}
    return {name: it for name, it in inherited.items() if type(it) in walk.ATOMS}


def _looks_filled(value: Any) -> bool:
    """Say whether it holds different numbers, which an empty cache does not."""
    if isinstance(value, numpy.ndarray):
        return not value.dtype.hasobject and len(numpy.unique(value.flat[:100])) > 1
    is_numbers = isinstance(value, (list, tuple)) and set(map(type, value)) <= {int, float}
    return is_numbers and len(set(value)) > 1


def _is_replaced(holder: Holder) -> bool:
    """Say whether the run has put another array in a tracked array's only place."""
    if holder.kind is not Kind.ARRAY or holder.role is not Role.TRACKED:
        return False
    now = holder.present()
    return now is not holder.obj and (is_array(now) or pytorch.is_tensor(now))


def _kept(holder: Holder) -> numpy.ndarray | None:
    """Return, for each item of a long container, its position in the baseline, or -1."""
    if not holder.is_bulk:
        return None
    old, new = (
        numpy.fromiter(map(id, items.values() if holder.kind is Kind.MAPPING else items), "<i8")
        for items in (holder.items, holder.obj)
    )
    order = old.argsort()
    at = order[old.searchsorted(new, sorter=order).clip(max=len(old) - 1)]
    return numpy.where(old[at] == new, at, -1).astype("<i4")
