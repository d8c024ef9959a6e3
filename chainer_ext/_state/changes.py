"""What the run changed comes back. What it did not change is the script's.

This part stores how each holder differs from the baseline, and a restore applies that. A rollback
first goes back to the baseline, and so forgets all that came later. Tracked arrays, generators and
lists of data are stored whether or not they have changed, as weights are.
"""

from __future__ import annotations

import functools
import io
import json
from typing import Any, Callable, Container, Mapping

import numpy

from chainer_ext._log import logger
from chainer_ext._state import generators, helpers, own_methods, pytorch
from chainer_ext._state.baseline import Baseline
from chainer_ext._state.change_reader import ChangeReader, Entry
from chainer_ext._state.change_writer import FORMAT, ChangeWriter, is_needed, name_of
from chainer_ext._state.codec import StateEncoder, is_buffer, summary
from chainer_ext._state.first_values import FirstValues
from chainer_ext._state.gaps import NEVER, Gaps
from chainer_ext._state.holders import CONTAINERS, Change, Holder, Kind, Role, is_same, refill
from chainer_ext._state.stateful import Loading, Notes, Stateful, missing_object
from chainer_ext._store import tree

_GAP_ADVICE = (
    "Keep a number in its place, and make it from that. Or give the object that holds it a "
    "state_dict and a load_state_dict method."
)
_BY_METHODS = (Kind.STATE_DICT, Kind.SERIALIZABLE)


class Changes(Stateful):
    """The part for a baseline's holders.

    Args:
        prefix: The start of the keys of tracked arrays.
        parameters: Returns, by name, the parameters that other parts save. A value that is one of
            them, or its array, is stored as a reference.
        needs_all: Refuse a snapshot that lacks one of the tracked objects.
        gaps: The part for the changes that cannot be saved, and that the training depends on.

    Attributes:
        elsewhere: The paths of the tracked objects whose ``serialize`` another part calls.
        made_by_run: By path, the objects that the last save could only refer to.
        written: The paths of the holders and the attributes that it saved.
    """

    def __init__(
        self,
        baseline: Baseline,
        prefix: str,
        parameters: Callable[[], Mapping[str, Any]],
        needs_all: bool,
        gaps: Gaps,
    ) -> None:
        self.elsewhere: Container[str] = ()
        self.made_by_run: dict[str, Any] = {}
        self.written: Container[str] = ()
        self.gaps = gaps
        self.pickle_is_allowed = False
        self.first_values = FirstValues(baseline, parameters)
        self._baseline, self._prefix, self._needs_all = baseline, prefix, needs_all
        self._named: set[str] = set()
        self._has_named_pickles = False
        self._entries: list[Entry] = []
        self._unfinished: ChangeReader | None = None  # It has met paths that the run may yet make.
        self._copies: Mapping[str, Any] = {}
        self._before: dict[Holder, tuple[Any, dict[str, Any]]] = {}
        self._as_restored: dict[Holder, tuple[Any, dict[str, Any]]] = {}

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        writer = ChangeWriter(
            self.first_values, arrays, self._prefix, self.elsewhere, self.gaps.by_first_use
        )
        writer.write()
        self.made_by_run, self.written = writer.made_by_run, writer.written
        for gap, deadline in writer.gaps.items():
            self.gaps.add(gap, _GAP_ADVICE, deadline)
        self.gaps.note_present(writer.unstored)
        self._named.update(writer.gaps)
        self._warn_once(writer.unstored, writer.encoder.pickled)
        return {
            "format": FORMAT,
            "pickled": summary(writer.encoder.pickled),
            "unstored": list(dict.fromkeys(writer.unstored)),
            "copies": writer.copies,
            "has_caches": self.first_values.caches_are_state,
            "tracked": self._tracked_roots(),
            "roots": list(self._baseline.roots),
            "settings": json.dumps(self.first_values.settings),
        }

    def check(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        self._entries, self._unfinished = [], None
        if saved is None:
            return
        roots = self._tracked_roots()
        reader = ChangeReader(self.first_values, saved, loading, roots, self._prefix)
        self._compare_roots(
            saved.get("tracked", [p for p in reader.outline if "/" not in p]), loading
        )
        self._entries, missing = reader.read()
        self._copies = reader.copies
        if loading.live:
            if _covers_untracked(saved, loading):
                self._entries += reader.first_contents()
                loading.gaps.update(dict.fromkeys(self._beyond_recall(), NEVER))
            loading.warnings.extend(_not_restored(missing))
        elif missing:
            self._unfinished = reader
        self._compare_settings(saved, loading)

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        entries, self._entries = self._entries, []
        if saved is None:
            return
        self.first_values.caches_are_state |= saved.get("has_caches", False)
        # The user's own methods may still refuse, so they come first and can be undone.
        by_methods = [it for it in entries if it.holder.kind in _BY_METHODS and it.value]
        for it in by_methods:
            before = own_methods.read_copy(it.holder)
            loading.undo.push(functools.partial(own_methods.undo, it.holder, before))
            own_methods.write(it.holder, it.value)
        if loading.live:
            left = {it.holder: it.left for it in entries}
            for holder in self._baseline.holders.values():
                if holder.role is Role.TRACKED or _covers_untracked(saved, loading):
                    self._revert(holder, left.get(holder, ()))
        members = {}
        for it in entries:
            holder, key = it.holder, self._prefix + it.holder.path
            if holder.kind is Kind.ARRAY and holder.role is Role.TRACKED and it.value is None:
                if pytorch.is_tensor(holder.obj):
                    holder.fill(loading.source.read(key))
                elif holder.is_writable:
                    members[key] = holder.obj
            self._apply(it, loading)
        loading.source.read_many(members)
        for it in by_methods:
            if it.refers:  # A method may have copied from a holder that was not yet restored.
                own_methods.write(it.holder, it.value)
        if not loading.live:
            self._entries = [it for it in entries if it.holder.role is not Role.TRACKED]
        self._as_restored = {it.holder: it.holder.read() for it in self._entries}
        if unstored := [it for it in saved.get("unstored", ()) if it not in loading.gaps]:
            loading.warnings.append(f"The snapshot does not hold {summary(unstored)}.")
        if self._tracked_roots() and loading.predates_launch:
            loading.messages.append(
                "That snapshot is of an earlier launch. If the script has changed a tracked object "
                "after resume(), the rollback undoes that too."
            )

    def before_initializers(self) -> None:
        """Note the present state, to tell what the initializers do from what the script did."""
        self._before = {
            holder: holder.read()
            for holder in self._baseline.holders.values()
            if holder.role is Role.OWN and holder.has_attributes and not holder.is_bulk
        }

    def after_initializers(self) -> None:
        """Have each snapshot store what they have set. Their new objects join the baseline."""
        made: dict[str, Any] = {}

        def unknown(value: Any, key: str) -> str:
            if key + "~" not in self._copies:  # That one is the run's.
                made[key] = value
            return key

        encoder = StateEncoder({}, self.first_values.paths, unknown)
        for holder, before in self._before.items():
            change = holder.change(since=before)
            holder.always.update(change.attributes, [] if change.items is None else [None])
            change = holder.change()
            encoder.encode(change.items, holder.path)
            for name, value in change.attributes.items():
                encoder.encode(value, holder.path_of(name))
        if made:
            self.gaps.note_present(name_of(*pair) for pair in made.items())
            self._baseline.add({Role.OWN: made})
            self.first_values.note_new_holders()

    def restore_again(self, saved: Mapping[str, Any] | None, notes: Notes) -> None:
        entries, self._entries = self._entries, []
        if self._unfinished is not None:
            (entries, missing), self._unfinished = self._unfinished.decode(), None
            notes.warnings.extend(_not_restored(missing))
        for entry in entries:
            holder, was_restored = entry.holder, entry.holder in self._as_restored
            if holder.role is Role.TRACKED or (holder.role is Role.DATA and was_restored):
                continue
            if was_restored and holder in self._before:
                entry = entry._replace(change=self._with_late_edits(holder, entry.change))
            if holder.kind in _BY_METHODS and entry.value:
                own_methods.write(holder, entry.value)
            self._apply(entry, Notes() if was_restored else notes)
        self._as_restored, self._before = {}, {}

    def _with_late_edits(self, holder: Holder, change: Change) -> Change:
        """Return the change, but with the values that the script has set since the resume."""
        (items, restored), (now_items, now) = self._as_restored[holder], self._before[holder]
        attributes = {
            name: value if is_same(restored.get(name), now.get(name)) else now.get(name)
            for name, value in change.attributes.items()
        }
        if change.items is not None and not is_same(_as_tuple(items), _as_tuple(now_items)):
            change = change._replace(items=now_items, is_partial=False)
        return change._replace(attributes=attributes)

    def _beyond_recall(self) -> list[str]:
        """Name what has changed in place, and cannot be taken back."""
        constants = (it for it in self._baseline.holders.values() if it.kind is Kind.CONSTANT)
        changed = (it for it in constants if not it.is_cache and self.first_values.has_changed(it))
        return [name_of(it.path, it.obj) for it in changed if is_needed(it, self._baseline)]

    def _revert(self, holder: Holder, left: Any) -> None:
        if helpers.is_lru_cache(holder.obj):
            holder.obj.cache_clear()
        elif holder.has_attributes and not holder.is_bulk:
            # If the run has opened another file, it has closed the first.
            files = [name for name, it in holder.attributes.items() if isinstance(it, io.IOBase)]
            files = [name for name in files if not is_buffer(holder.attributes[name])]
            holder.revert(leave=[*left, *files])

    def _apply(self, entry: Entry, notes: Notes) -> None:
        holder, change = entry.holder, _without_flags(entry, notes)
        if holder.kind is Kind.GENERATOR:
            generators.set_state(holder.obj, entry.value)
        elif holder.kind is Kind.ARRAY and entry.value is not None:
            holder.fill(entry.value)
        elif holder.kind in CONTAINERS and entry.value is not None:
            change = change._replace(items=self._in_place(holder, entry.value, entry.kept))
        holder.apply(change)

    def _in_place(self, holder: Holder, items: Any, kept: Any) -> Any:
        """Put the baseline's objects among a long container's items, as others may hold them."""
        is_dict = holder.kind is Kind.MAPPING
        old = list(holder.items.values() if is_dict else holder.items)
        keys = list(items) if is_dict else range(len(items))
        done = dict.fromkeys(self._baseline.by_id)
        for at in numpy.flatnonzero((kept >= 0) & (kept < len(old))).tolist():
            first, saved = old[kept[at]], items[keys[at]]
            items[keys[at]] = first if saved is None else refill(first, saved, done)
        return items

    def _tracked_roots(self) -> list[str]:
        return [
            path
            for path, holder in self._baseline.holders.items()
            if holder.role is Role.TRACKED and path and "/" not in path and holder.has_state
        ]

    def _compare_roots(self, saved: list[str], loading: Loading) -> None:
        own = self._tracked_roots()
        for path in own:
            if path not in saved and path not in self.elsewhere:
                if self._needs_all and self._baseline.holders[path].kind is Kind.ARRAY:
                    raise missing_object(loading.source.name, path, "array ")
                loading.messages.append(starts_fresh(path))
        loading.untracked.update(path for path in saved if path not in own)

    def _compare_settings(self, saved: Mapping[str, Any], loading: Loading) -> None:
        """Name the values that the run never changed, and that the script now sets differently."""
        restored: set[str] = set()
        for holder, change, value, *_ in self._entries:
            names = list(change.attributes)
            if holder.kind is Kind.MAPPING and change.items is not None:
                names += change.items
            restored.update(map(holder.path_of, names))
            if value is not None or change.items is not None:
                restored.add(holder.path)
        edited = [
            path
            for path, was in json.loads(saved.get("settings", "{}")).items()
            if self.first_values.settings.get(path, was) != was and path not in restored
        ]
        loading.edited += edited
        loading.hyperparams += [path for path in edited if "/param_groups/" in path]
        if edited:
            loading.messages.append(
                f"The script now gives another value to {summary(edited)}, which is used."
            )

    def _warn_once(self, unstored: list[str], pickled: list[str]) -> None:
        if new := [place for place in unstored if place not in self._named]:
            self._named.update(new)
            logger.warning(
                "The run changes %s, which cannot be saved, so a resume may not be exact. Pass the "
                "object that holds it to track(), or give that a state_dict and a load_state_dict "
                "method.",
                summary(new),
            )
        if pickled and not (self.pickle_is_allowed or self._has_named_pickles):
            self._has_named_pickles = True
            logger.warning(
                "A tracked value in %s is saved as a pickle. To get it back, the next launch has "
                "to call resume(allow_pickle=True).",
                summary(pickled),
            )


def starts_fresh(path: str) -> str:
    return f"{path} is tracked but not in the snapshot, and starts fresh."


def _covers_untracked(saved: Mapping[str, Any], loading: Loading) -> bool:
    """Say whether a live restore is to take back later changes to untracked objects too."""
    return saved["format"] > 1 and not loading.is_undo


def _without_flags(entry: Entry, notes: Notes) -> Change:
    """A flag such as ``is_open`` must not come back without the file that the run had opened."""
    holder, change = entry.holder, entry.change
    now = holder.read()[1] if entry.left else {}
    absent = [holder.path_of(name) for name in entry.left if now.get(name) is None]
    flags = [name for name, value in change.attributes.items() if isinstance(value, bool)]
    if not (absent and flags):
        return change
    notes.warnings.append(
        f"{summary(map(holder.path_of, flags))} is not restored, as it may say that "
        f"{summary(absent)} has been made, which a snapshot cannot hold."
    )
    return change._replace(
        attributes={n: v for n, v in change.attributes.items() if n not in flags}
    )


def _not_restored(paths: list[str]) -> list[str]:
    lost = [path for path in paths if not path.endswith("~")]  # Those were named by the save.
    if not lost:
        return []
    return [f"{summary(lost)} is not restored, as this run has nothing of its kind there."]


def _as_tuple(items: Any) -> tuple[Any, ...]:
    return tuple(items.items() if isinstance(items, dict) else items)
