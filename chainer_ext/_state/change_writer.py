"""Writes into a snapshot how each holder differs from the baseline."""

from __future__ import annotations

import types
from typing import Any, Container

import numpy

from chainer_ext._npz.arrays import is_array
from chainer_ext._state import caches, copies, helpers, own_methods, pytorch, walk
from chainer_ext._state.baseline import Baseline, is_connection
from chainer_ext._state.codec import VALUES, StateEncoder, unknown_in
from chainer_ext._state.first_values import FirstValues, encode_data
from chainer_ext._state.gaps import BY_FIRST_STEP, BY_START, NEVER
from chainer_ext._state.holders import NO_CHANGE, Change, Holder, Kind, Role
from chainer_ext._store import tree

FORMAT = 2
OUTLINE = VALUES + "outline"
ELSEWHERE = "elsewhere"  # The entry of an array that another part has saved.


class ChangeWriter:
    """One save.

    Args:
        prefix: The start of the keys of tracked arrays.
        elsewhere: The paths of the tracked objects whose ``serialize`` another part calls.
        by_first_use: As in `Gaps`.

    Attributes:
        unstored: Where the changes are that cannot be saved.
        gaps: Those of them that the training depends on, each with its deadline.
        made_by_run: By path, the objects that could only be referred to.
        copies: For those that are copies of a link, what `copies.original_of` gives.
        written: The paths of the holders and the attributes that are saved.
    """

    def __init__(
        self,
        first: FirstValues,
        arrays: tree.Arrays,
        prefix: str,
        elsewhere: Container[str],
        by_first_use: int,
    ) -> None:
        self.unstored: list[str] = []
        self.gaps: dict[str, int] = {}
        self.made_by_run: dict[str, Any] = {}
        self.copies: dict[str, list[str]] = {}
        self.written: set[str] = set()
        self.encoder = StateEncoder(arrays, first.paths, self._refer_to_unknown)
        self._first, self._baseline = first, first.baseline
        self._prefix, self._elsewhere, self._by_first_use = prefix, elsewhere, by_first_use
        small = caches.if_small(first.baseline.holders.values())
        is_cheap = small is not None and not (small and unknown_in(small, first.paths))
        self._saves_caches = first.caches_are_state or is_cheap
        self._holder: Holder  # The one that is being written.

    def write(self) -> None:
        """Add the outline and its arrays."""
        encoder, outline = self.encoder, {}
        taken = set(map(id, encoder.arrays.values()))
        holders = self._baseline.holders
        replaced = {path: holder for path, holder in holders.items() if _is_replaced(holder)}
        for path, holder in replaced.items():
            assert holder.place is not None
            encoder.names[holder.place[0].path_of(holder.place[1])] = self._prefix + path
        left_out = self._unsavable_helpers()
        for path, holder in holders.items():
            self._holder = holder
            if holder.helper in left_out or (holder.is_cache and not self._saves_caches):
                continue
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

    @property
    def _is_tracked(self) -> bool:
        return self._holder.role is Role.TRACKED

    def _content(self, holder: Holder) -> dict[str, Any]:
        encoder, path, content = self.encoder, holder.path, {}
        if holder.kind is Kind.ARRAY and self._is_tracked:
            encoder.arrays[self._prefix + path] = holder.array()
        elif holder.is_data:
            if self._is_tracked or self._first.has_changed(holder):
                content.update(self._encode_data(holder))
        elif self._is_read_by_its_methods(holder):
            content["value"] = encoder.encode(own_methods.read(holder), path)
        elif self._first.has_changed(holder):
            owner = self._baseline.holders.get(path.rpartition(".")[0])
            self._name(
                path, holder.obj, _deadline_in(owner) if is_needed(holder, self._baseline) else None
            )
        if holder.kind is Kind.INSTANCE and self._is_tracked and None in holder.always:
            content["class"] = encoder.class_name(type(holder.obj))
        if change := self._change_of(holder):
            content.update(self._encode_change(holder, change))
        if content.keys() & {"value", "items"}:
            self.written.add(path)
        return content

    def _change_of(self, holder: Holder) -> Change:
        if not holder.has_attributes or holder.is_bulk:
            return NO_CHANGE
        change = holder.change()
        return change if self._saves_caches or not change else caches.leave_out(holder, change)

    def _unsavable_helpers(self) -> set[str]:
        """A library's object is saved whole or not at all, as its parts depend on each other."""
        found: dict[str, list[Any]] = {}
        for holder in self._baseline.holders.values():
            if holder.helper is None or holder.is_cache or not (change := self._change_of(holder)):
                continue
            if unknown := unknown_in([change.items, change.attributes], self._first.paths):
                found.setdefault(holder.helper, []).extend(unknown)
        for path, unknown in found.items():
            if not any(map(is_connection, unknown)):
                helper = self._baseline.holders[path]
                is_used = helpers.is_estimator(helper.obj) and is_needed(helper, self._baseline)
                self._name(path, helper.obj, NEVER if is_used else None)
        return set(found)

    def _encode_data(self, holder: Holder) -> dict[str, Any]:
        kept = _kept(holder)
        if kept is None or holder.role is not Role.DATA or self._first.has_other_contents(holder):
            value = encode_data(holder, self.encoder)
        else:  # The script's own examples are stored by their positions alone.
            items = holder.read()[0]
            keys = list(items) if holder.kind is Kind.MAPPING else range(len(items))
            for at in numpy.flatnonzero(kept >= 0).tolist():
                items[keys[at]] = None
            value = self.encoder.encode(items, holder.path)
        return {"value": value, "kept": self.encoder.encode(kept, holder.path)}

    def _encode_change(self, holder: Holder, change: Change) -> dict[str, Any]:
        content: dict[str, Any] = {}
        if change.items is not None:
            content["items"] = self.encoder.encode(change.items, holder.path)
            content["partial"] = change.is_partial
            self.written.update(map(holder.path_of, change.items if change.is_partial else ()))
        if change.removed:
            content["removed"] = change.removed
        for name, value in change.attributes.items():
            outline = self.encoder.encode(value, holder.path_of(name))
            self.written.add(holder.path_of(name))
            unknown = holder.path_of(name) + "~"
            if outline == {"original": unknown} and unknown not in self.copies:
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

    def _refer_to_unknown(self, value: Any, key: str) -> str | None:
        original = copies.original_of(value, self._baseline)
        if self._is_tracked and original is None and _may_be_pickled(value):
            return None
        self.made_by_run[key + "~"] = value
        there = self._baseline.holders.get(key)
        is_loadable = there and type(there.obj) is type(value) and hasattr(value, "serialize")
        if is_connection(value) or (is_loadable and not self._is_tracked):
            return key + "~"
        if original is not None:
            self.copies[key + "~"] = original
        else:
            self._name(key, value, self._deadline_for(value, there))
        return key + "~"

    def _deadline_for(self, value: Any, replaced: Holder | None) -> int | None:
        """Say by when the next launch must have made a value again, if the training depends on it.

        Any other may well be a figure, a table of results, or something that is made on first use.
        """
        if hasattr(type(value), "__next__"):
            is_used = getattr(value, "repeat", True) and helpers.has_position(value)
            return _deadline_in(self._holder) if is_used else None
        if walk.is_a(value, "chainer", "Optimizer"):
            return _deadline_in(self._holder)
        if walk.is_a(value, "chainer", "FunctionNode", "Function"):
            return None  # Each forward pass makes its own.
        is_own_code = type(value) is types.FunctionType and walk.is_own(value.__module__)
        is_in_data = self._baseline.is_in_data(replaced or self._holder)
        if is_own_code or (replaced is not None and (callable(value) or is_in_data)):
            return self._by_first_use
        return BY_FIRST_STEP if is_in_data else None

    def _name(self, path: str, value: Any, deadline: int | None) -> None:
        self.unstored.append(name_of(path, value))
        if deadline is not None:
            self.gaps[name_of(path, value)] = deadline


def name_of(path: str, value: Any) -> str:
    return f"{path.rstrip('~')} ({type(value).__name__})"


def is_needed(holder: Holder, baseline: Baseline) -> bool:
    """Say whether the training depends on an object that cannot be saved, if that has changed."""
    # An extension may fit an estimator only to report its score.
    is_used = helpers.is_estimator(holder.obj) and not holder.path.startswith(("extension", "hook"))
    return is_used or baseline.is_in_data(holder) or helpers.is_position(holder.obj)


def _may_be_pickled(value: Any) -> bool:
    is_inner = type(value) is types.FunctionType and "<" in value.__qualname__
    return not (is_inner or type(value) is types.GeneratorType or is_connection(value))


def _deadline_in(owner: Holder | None) -> int:
    """Only a ``serialize`` method can give a new iterator or optimizer the old one's state."""
    method = getattr(type(owner.obj), "serialize", None) if owner else None
    return BY_START if method and walk.is_own(method.__module__) else NEVER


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
