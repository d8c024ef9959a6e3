"""What the run changed comes back. What it did not change is the script's.

This part stores how each holder differs from the baseline, and a restore applies that. A rollback
first goes back to the baseline, and so forgets all that came later. Tracked arrays, generators and
long containers are stored whether or not they have changed, as weights are.
"""

from __future__ import annotations

import copy
import functools
import json
import zlib
from typing import Any, Callable, Container, Mapping, NamedTuple

import numpy
import xxhash

from chainer_ext._log import logger
from chainer_ext._npz.arrays import copy_into, digest, is_array, to_host
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state import generators, walk
from chainer_ext._state.baseline import Baseline, is_connection
from chainer_ext._state.codec import VALUES, StateDecoder, StateEncoder, summary
from chainer_ext._state.holders import (
    CONTAINERS,
    Change,
    Holder,
    Kind,
    Role,
    is_same,
    refill,
)
from chainer_ext._state.stateful import Loading, Notes, Stateful, missing_object
from chainer_ext._store import tree
from chainer_ext._store.formats import UPGRADE_TO_LOAD, require_known_format

_FORMAT = 2
OUTLINE = VALUES + "outline"
_COPIED_BYTES = 256 << 20  # Untracked data is copied for a rollback up to this much in all.
_ELSEWHERE = "elsewhere"
_BY_METHODS = (Kind.STATE_DICT, Kind.SERIALIZABLE)


class _Frozen(NamedTuple):
    """An untracked array or long container, as it was in the baseline."""

    digest: str
    outline: Any
    arrays: tree.Arrays | None


class _Saved(NamedTuple):
    """What a snapshot has for one holder.

    Attributes:
        value: An array, a state for the holder's own methods, or a long container's items.
        kept: For each of those items, its position in the baseline, or -1.
        refers: Whether ``value`` refers to other holders.
    """

    holder: Holder
    change: Change
    value: Any = None
    kept: Any = None
    refers: bool = False


class Changes(Stateful):
    """The part for a baseline's holders.

    Args:
        prefix: The start of the keys of tracked arrays.
        parameters: Returns, by name, the parameters that other parts save. A value that is one of
            them, or its array, is stored as a reference.
        needs_all: Refuse a snapshot that lacks one of the tracked objects.

    Attributes:
        elsewhere: The paths of the tracked objects whose ``serialize`` another part calls.
        made_by_run: By path, the objects that the last save could only refer to.
    """

    def __init__(
        self,
        baseline: Baseline,
        prefix: str,
        parameters: Callable[[], Mapping[str, Any]],
        needs_all: bool,
    ) -> None:
        self.elsewhere: Container[str] = ()
        self.made_by_run: dict[str, Any] = {}
        self.pickle_is_allowed = False
        self._baseline, self._prefix, self._parameters = baseline, prefix, parameters
        self._needs_all = needs_all
        self._frozen: dict[str, _Frozen] = {}
        self._settings: dict[str, int] = {}
        self._noted = self._copied_bytes = 0
        self._named: set[str] = set()
        self._saved: list[_Saved] = []
        self._decode_again: Callable[[], tuple[list[_Saved], list[str]]] | None = None
        self._before: dict[Holder, tuple[Any, dict[str, Any]]] = {}
        self._as_restored: dict[Holder, tuple[Any, dict[str, Any]]] = {}

    def note_new_holders(self) -> None:
        """Call this after the baseline has grown."""
        holders = list(self._baseline.holders.values())
        for holder in holders[self._noted :]:
            if holder.role is Role.OWN and _is_data(holder):
                self._frozen[holder.path] = frozen = self._freeze(holder, keep=True)
                self._settings[holder.path] = int(frozen.digest[:4], 16)
            elif holder.role is not Role.DATA and not holder.is_bulk:
                self._settings.update(_settings_of(holder))
        self._noted = len(holders)

    # Saving

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        holders, taken = list(self._baseline.holders.values()), set(map(id, arrays.values()))
        unstored: list[str] = []
        self.made_by_run = {}

        def unknown(value: Any, key: str) -> str | None:
            if holder.role is Role.TRACKED and not is_connection(value):
                return None
            self.made_by_run[key + "~"] = value
            there = self._baseline.holders.get(key)
            is_loadable = there and type(there.obj) is type(value) and hasattr(value, "serialize")
            if not (is_connection(value) or is_loadable):
                unstored.append(f"{key} ({type(value).__name__})")
            return key + "~"

        encoder, outline = StateEncoder(arrays, self._paths(), unknown), {}
        replaced = [holder for holder in holders if _is_replaced(holder)]
        encoder.names = {_key_of(*it.place): self._prefix + it.path for it in replaced if it.place}
        for holder in [*(it for it in holders if it not in replaced), *replaced]:
            if holder in replaced and holder.path not in encoder.referred:
                continue
            if holder in replaced:
                content: Any = {"value": encoder.encode_array(holder.obj, "")}
            elif holder.role is not Role.TRACKED and id(holder.obj) in taken:
                content = _ELSEWHERE
            else:
                content = self._content(holder, encoder, unstored)
            if content or (holder.role is Role.TRACKED and _has_state(holder)):
                outline[holder.path] = [holder.kind.value, type(holder.obj).__name__, content]
        encoder.finish()
        arrays[OUTLINE] = tree.to_member(outline)
        self._warn_once(unstored, [] if self.pickle_is_allowed else encoder.pickled)
        return {
            "format": _FORMAT,
            "pickled": summary(encoder.pickled),
            "unstored": list(dict.fromkeys(unstored)),
            "tracked": self._tracked_roots(),
            "roots": list(self._baseline.roots),
            "settings": json.dumps(self._settings),
        }

    def _content(self, holder: Holder, encoder: StateEncoder, unstored: list[str]) -> Any:
        obj, path, kind = holder.obj, holder.path, holder.kind
        is_tracked, content = holder.role is Role.TRACKED, {}
        if kind is Kind.ARRAY and is_tracked:
            encoder.arrays[self._prefix + path] = obj
        elif _is_data(holder):
            if is_tracked or self._has_changed(holder):
                content["value"] = self._encode_data(holder, encoder)
                content["kept"] = encoder.encode(_kept(holder), path)
            return content
        elif kind is Kind.STATE_DICT or (is_tracked and self._has_own_methods(holder)):
            content["value"] = encoder.encode(_read(holder), path)
        elif holder.role is Role.OWN and _runs_unseen(obj):
            unstored.append(f"{path} ({type(obj).__name__})")
        if not holder.has_attributes or not (change := holder.change()):
            return content
        if holder.role is Role.DATA:
            change = self._without_cache(holder, change, unstored)
        if change.items is not None:
            content["items"] = encoder.encode(change.items, path)
            content["partial"] = change.is_partial
        if change.attributes or change.removed:
            held = change.attributes.items()
            content["attributes"] = {n: encoder.encode(v, _key_of(holder, n)) for n, v in held}
            content["removed"] = change.removed
        return content

    def _without_cache(self, holder: Holder, change: Change, unstored: list[str]) -> Change:
        """Keep a dataset's generators and settings. All else that it gains is taken for a cache."""
        is_dict = holder.kind is Kind.MAPPING
        old, new = (
            (holder.items, change.items) if is_dict else (holder.attributes, change.attributes)
        )
        new = new or {}
        settings = {
            name: value
            for name, value in new.items()
            if old.get(name) is not None
            if type(value) in walk.ATOMS or id(value) in self._baseline.by_id
        }
        kept = {name: value for name, value in new.items() if generators.is_generator(value)}
        containers = (self._baseline.by_id.get(id(value)) for value in old.values())
        has_grown = any(it and it.items is not None and it.change() for it in containers)
        if has_grown or len(kept) + len(settings) < len(new):
            # A flag that says "loaded" must not come back without what was loaded.
            unstored += [f"{_key_of(holder, name)} (beside a cache)" for name in settings]
        else:
            kept.update(settings)
        return Change(kept or None, {}, [], True) if is_dict else Change(None, kept, [])

    def _warn_once(self, unstored: list[str], pickled: list[str]) -> None:
        if new := [place for place in unstored if place not in self._named]:
            logger.warning(
                "The run changes %s, which cannot be saved, so a resume may not be exact. Pass the "
                "object that holds it to track(), or give that a state_dict and a load_state_dict "
                "method.",
                summary(new),
            )
        if pickled and "" not in self._named:
            logger.warning(
                "A tracked value in %s is saved as a pickle. To get it back, the next launch has "
                "to call resume(allow_pickle=True).",
                summary(pickled),
            )
            self._named.add("")
        self._named.update(unstored)

    def _paths(self) -> dict[int, str]:
        """Return, by id, a path for each holder, each parameter and each parameter's array."""
        paths = {}
        for name, param in self._parameters().items():
            paths[id(param)] = json.dumps([name])
            if param.array is not None:
                paths[id(param.array)] = json.dumps([name, param.shape])
        return {**paths, **{key: it.path for key, it in self._baseline.by_id.items()}}

    def _encode_data(self, holder: Holder, encoder: StateEncoder) -> Any:
        if holder.kind is Kind.ARRAY:
            return encoder.encode_array(holder.obj, holder.path)
        return encoder.encode(holder.read()[0], holder.path)

    def _freeze(self, holder: Holder, keep: bool = False) -> _Frozen:
        paths = self._paths() if holder.is_bulk else {}
        encoder = StateEncoder({}, paths, lambda value, key: key)
        outline = self._encode_data(holder, encoder)
        encoder.finish()
        hashed = xxhash.xxh3_64(json.dumps(outline).encode())
        for array in encoder.arrays.values():
            hashed.update(digest(array))
        size, arrays = sum(array.nbytes for array in encoder.arrays.values()), None
        if keep and self._copied_bytes + size <= _COPIED_BYTES:
            self._copied_bytes += size
            arrays = {key: numpy.array(to_host(array)) for key, array in encoder.arrays.items()}
        return _Frozen(hashed.hexdigest(), outline, arrays)

    def _has_changed(self, holder: Holder) -> bool:
        frozen = self._frozen.get(holder.path)
        return frozen is not None and self._freeze(holder).digest != frozen.digest

    def _has_own_methods(self, holder: Holder) -> bool:
        is_saved_here = holder.kind is Kind.SERIALIZABLE and holder.path not in self.elsewhere
        return is_saved_here or holder.kind is Kind.GENERATOR

    def _tracked_roots(self) -> list[str]:
        return [
            path
            for path, holder in self._baseline.holders.items()
            if holder.role is Role.TRACKED and path and "/" not in path and _has_state(holder)
        ]

    # Restoring

    def check(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        self._saved, self._decode_again = [], None
        if saved is None:
            return
        source, version = loading.source, saved["format"]
        subject = f"{source.name} has tracked values format"
        require_known_format(subject, version, _FORMAT, UPGRADE_TO_LOAD)
        outline = saved["outline"] if "outline" in saved else tree.from_member(source.read(OUTLINE))
        tracked = saved.get("tracked", [path for path in outline if "/" not in path])
        self._compare_roots(tracked, loading)
        if saved["pickled"] and not loading.allow_pickle and self._tracked_roots():
            raise SnapshotError(
                f"{source.name} holds a pickled object in {saved['pickled']}, and unpickling can "
                "run any code. If you trust the file, call resume(allow_pickle=True)."
            )
        made = {
            path: holder
            for path, (kind, name, _) in outline.items()
            if path.partition("/")[0] in (*self._tracked_roots(), "")
            if (holder := self._fit(path, Kind(kind), name, outline[path][2], loading))
        }
        read = functools.lru_cache(maxsize=None)(source.read)
        unpickles = bool(saved["pickled"]) and loading.allow_pickle
        decode = functools.partial(self._decode, outline, version, made, read, unpickles)
        try:
            self._saved, missing = decode()
        except Exception as error:  # A pickle can raise anything.
            raise SnapshotError(
                f"{source.name} does not fit: a saved value cannot be rebuilt ({error!r}). "
                "Resume with the objects and classes that it was saved with."
            ) from error
        if loading.live:
            self._saved += (
                self._baseline_data(outline, source.name)
                if version > 1 and not loading.is_undo
                else []
            )
            loading.warnings.extend(_not_restored(missing))
        elif missing:
            self._decode_again = decode
        self._compare_settings(saved, outline, loading)

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        # The user's own methods may still refuse, so they come first and can be undone.
        by_methods = [it for it in self._saved if it.holder.kind in _BY_METHODS and it.value]
        for holder, _, value, _, _ in by_methods:
            loading.undo.push(functools.partial(_undo, holder, copy.deepcopy(_read(holder))))
            _write(holder, value)
        if loading.live and saved is not None:
            for holder in self._baseline.holders.values():
                # A file of format 1 has nothing of what is not tracked.
                is_covered = (
                    saved["format"] > 1 and not loading.is_undo
                ) or holder.role is Role.TRACKED
                if is_covered and holder.has_attributes and not holder.is_bulk:
                    self._revert(holder)
        members = {}
        for it in self._saved:
            if it.holder.kind is Kind.ARRAY and it.value is None:
                members[self._prefix + it.holder.path] = it.holder.obj
            self._apply(it)
        loading.source.read_many({key: a for key, a in members.items() if _is_writable(a)})
        for it in by_methods:
            if it.refers:  # A method may have copied from a holder that was not yet restored.
                _write(it.holder, it.value)
        self._saved = [it for it in self._saved if it.holder.role is not Role.TRACKED]
        if loading.live:
            self._saved = []
        self._as_restored = {it.holder: it.holder.read() for it in self._saved}
        if saved is not None and (unstored := saved.get("unstored")):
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
            made[key] = value
            return key

        encoder = StateEncoder({}, self._paths() if self._before else {}, unknown)
        for holder, before in self._before.items():
            change = holder.change(since=before)
            holder.always.update(change.attributes, [] if change.items is None else [None])
            change = holder.change()
            encoder.encode(change.items, holder.path)
            for name, value in change.attributes.items():
                encoder.encode(value, _key_of(holder, name))
        if made:
            self._baseline.add({Role.OWN: made})
            self.note_new_holders()

    def restore_again(self, saved: Mapping[str, Any] | None, notes: Notes) -> None:
        entries, self._saved = self._saved, []
        if self._decode_again is not None:
            (entries, missing), self._decode_again = self._decode_again(), None
            notes.warnings.extend(_not_restored(missing))
        for entry in entries:
            holder, change = entry.holder, entry.change
            if holder.role is Role.TRACKED or (
                holder.role is Role.DATA and holder in self._as_restored
            ):
                continue
            if holder in self._as_restored and holder in self._before:
                # What the script has set since the resume stays.
                (items, restored), (now_items, now) = (
                    self._as_restored[holder],
                    self._before[holder],
                )
                attributes = {
                    name: value if is_same(restored.get(name), now.get(name)) else now.get(name)
                    for name, value in change.attributes.items()
                }
                if change.items is not None and not _are_equal(items, now_items):
                    change = change._replace(items=now_items, is_partial=False)
                entry = entry._replace(change=change._replace(attributes=attributes))
            if holder.kind in _BY_METHODS and entry.value:
                _write(holder, entry.value)
            self._apply(entry)
        self._as_restored, self._before = {}, {}

    def _revert(self, holder: Holder) -> None:
        if holder.role is not Role.DATA:
            holder.revert()
        elif change := self._without_cache(holder, holder.change(), []):
            items = {key: holder.items.get(key) for key in change.items or ()}
            attributes = {name: holder.attributes.get(name) for name in change.attributes}
            holder.apply(Change(items or None, attributes, [], True))

    def _apply(self, saved: _Saved) -> None:
        holder, change, value, kept, _ = saved
        if holder.kind is Kind.GENERATOR:
            generators.set_state(holder.obj, value)
        elif holder.kind is Kind.ARRAY and value is not None and _is_writable(holder.obj):
            copy_into(holder.obj, to_host(value))
        elif holder.kind in CONTAINERS and value is not None:
            change = change._replace(items=self._in_place(holder, value, kept))
        holder.apply(change)

    def _in_place(self, holder: Holder, items: Any, kept: Any) -> Any:
        """Put the baseline's objects among a long container's items, as others may hold them."""
        is_dict = holder.kind is Kind.MAPPING
        old = list(holder.items.values() if is_dict else holder.items)
        keys, done = (
            list(items) if is_dict else range(len(items)),
            dict.fromkeys(self._baseline.by_id),
        )
        for at in numpy.flatnonzero((kept >= 0) & (kept < len(old))).tolist():
            items[keys[at]] = refill(old[kept[at]], items[keys[at]], done)
        return items

    def _decode(
        self,
        outline: Mapping[str, Any],
        version: int,
        made: Mapping[str, Holder],
        read: Callable[[str], Any],
        unpickles: bool,
    ) -> tuple[list[_Saved], list[str]]:
        """Return what the file has for this run's holders, and the paths that this run lacks."""
        classes = (type(holder.obj) for holder in self._baseline.holders.values())
        resolve = functools.partial(self._resolve, made, self._parameters())
        decoder, entries = StateDecoder(read, resolve, classes), []
        if unpickles:
            decoder.unpickle()
        for path, (kind, name, content) in outline.items():
            holder, references = made.get(path) or self._holder_at(path), decoder.references
            if version == 1:
                entry = _of_format_1(Kind(kind), decoder.decode(content))
            else:
                entry = _decode_content({} if content == _ELSEWHERE else content, decoder)
            fits = holder and (holder.kind.value, type(holder.obj).__name__) == (kind, name)
            if holder is not None and holder.kind is Kind.ARRAY and entry[1] is not None:
                fits = (holder.obj.shape, holder.obj.dtype) == (entry[1].shape, entry[1].dtype)
            if holder is not None and fits and content != _ELSEWHERE:
                entries.append(_Saved(holder, *entry, decoder.references > references))
            elif not fits and "." in path and content and content != _ELSEWHERE:
                decoder.missing.append(path)
        return entries, decoder.missing

    def _holder_at(self, path: str) -> Holder | None:
        return self._baseline.by_id.get(id(self._baseline.find(path)))

    def _resolve(self, made: Mapping[str, Holder], parameters: Mapping[str, Any], path: str) -> Any:
        if not path.startswith("["):
            return made[path].obj if path in made else self._baseline.resolve(path)
        name, *shape = json.loads(path)
        param = parameters[name]
        if shape and param.array is None:  # Its own part is about to fill it.
            param.initialize(tuple(shape[0]))
        return param.array if shape else param

    def _fit(
        self, path: str, kind: Kind, saved: str, content: Any, loading: Loading
    ) -> Holder | None:
        """Refuse a tracked object of another type or shape. Returns a stand-in if it is absent."""
        source, holder = loading.source, self._baseline.holders.get(path) or self._holder_at(path)
        own = "missing" if holder is None else type(holder.obj).__name__
        if kind is Kind.ARRAY and holder is not None and holder.kind is kind and not content:
            if self._prefix + path not in source.members:
                raise missing_object(source.name, path, "array ")
            pair: tuple[Any, Any] = holder.obj, source.members[self._prefix + path]
            own, saved = (f"{array.dtype} of shape {array.shape}" for array in pair)
        if (holder is not None and holder.kind is kind and own == saved) or (
            "." in path and not holder
        ):
            return None
        # What the script fills in before it calls track() may differ between launches.
        if "/" in path and kind is Kind.ARRAY and holder is None and not content:
            return Holder(source.read(self._prefix + path), path, kind, Role.TRACKED, False)
        if "/" in path and kind in CONTAINERS and CONTAINERS[kind].__name__ == saved:
            if content.keys().isdisjoint(("items", "value", "tuple")) or content.get("partial"):
                return None
            return Holder(CONTAINERS[kind](), path, kind, Role.TRACKED, False)
        raise SnapshotError(
            f"{source.name} does not fit: the tracked {path} is {saved} in the file and {own} "
            "here. Resume with the objects that it was saved with."
        )

    def _baseline_data(self, outline: Mapping[str, Any], file: str) -> list[_Saved]:
        """For a rollback, return the first contents of the data that changed after the snapshot."""
        entries = []
        for path, frozen in self._frozen.items():
            holder = self._baseline.holders[path]
            if path in outline or not self._has_changed(holder):
                continue
            if frozen.arrays is None:
                raise SnapshotError(
                    f"{path} has changed since {file}, which does not hold it, and it was too "
                    "large to keep a copy of. Stop the run and send the rollback before the next "
                    "launch, or pass it to track()."
                )
            resolve = functools.partial(self._resolve, {}, self._parameters())
            decoder = StateDecoder(frozen.arrays.__getitem__, resolve, ())
            kept = numpy.arange(len(holder.items or ()))
            entries.append(
                _Saved(holder, Change(None, {}, []), decoder.decode(frozen.outline), kept)
            )
        return entries

    def _compare_roots(self, saved: list[str], loading: Loading) -> None:
        own, file = self._tracked_roots(), loading.source.name
        for path in own:
            if path not in saved and path not in self.elsewhere:
                if self._needs_all and self._baseline.holders[path].kind is Kind.ARRAY:
                    raise missing_object(file, path, "array ")
                loading.messages.append(starts_fresh(path))
        loading.untracked.update(path for path in saved if path not in own)

    def _compare_settings(self, saved: Mapping[str, Any], outline: Any, loading: Loading) -> None:
        """Name the values that the run never changed, and that the script now sets differently."""
        restored = set(outline).intersection(self._frozen)
        for it in self._saved:
            names = [*it.change.attributes, *(it.change.items if it.change.is_partial else ())]
            restored.update(_key_of(it.holder, name) for name in names)
        loading.edited += [
            path
            for path, was in json.loads(saved.get("settings", "{}")).items()
            if self._settings.get(path, was) != was and path not in restored
        ]
        if loading.edited:
            loading.messages.append(
                f"The script now gives another value to {summary(loading.edited)}, which is used."
            )


def starts_fresh(path: str) -> str:
    return f"{path} is tracked but not in the snapshot, and starts fresh."


def _not_restored(paths: list[str]) -> list[str]:
    lost = [path for path in paths if not path.endswith("~")]  # Those were named by the save.
    if not lost:
        return []
    return [f"{summary(lost)} is not restored, as this run has nothing of its kind there."]


def _decode_content(content: Mapping[str, Any], decoder: StateDecoder) -> tuple[Change, Any, Any]:
    """Decode a holder's entry, less the values that refer to something which this run lacks."""

    def decode(outline: Any) -> list[Any]:
        count = len(decoder.missing)
        value = decoder.decode(outline)
        return [value] if len(decoder.missing) == count else []

    value, kept, items = (
        next(iter(decode(content.get(name))), None) for name in ("value", "kept", "items")
    )
    outlines = content.get("attributes", {}).items()
    attributes = {name: it for name, outline in outlines for it in decode(outline)}
    is_partial = bool(content.get("partial")) and items is not None
    return Change(items, attributes, content.get("removed", []), is_partial), value, kept


def _of_format_1(kind: Kind, content: Any) -> tuple[Change, Any, Any]:
    """Such a file has all the items and attributes of each tracked object."""
    if kind is Kind.VARIABLE:
        return Change(None, {"array": content}, []), None, None
    if kind in CONTAINERS or kind is Kind.INSTANCE:
        return Change(content[0], content[1], []), None, None
    return Change(None, {}, []), content, None


def _key_of(holder: Holder, name: Any) -> str:
    is_item = holder.kind in CONTAINERS and name not in holder.attributes
    return tree.join(holder.path, name) if is_item else f"{holder.path}.{name}"


def _is_data(holder: Holder) -> bool:
    return holder.is_bulk or holder.kind is Kind.ARRAY


def _has_state(holder: Holder) -> bool:
    return holder.kind not in (Kind.CONSTANT, Kind.FUNCTION, Kind.CLASS)


def _is_replaced(holder: Holder) -> bool:
    """Say whether the run has put another array in a tracked array's only place."""
    if holder.kind is not Kind.ARRAY or holder.role is not Role.TRACKED or holder.place is None:
        return False
    now = holder.present()
    return now is not holder.obj and is_array(now)


def _runs_unseen(obj: Any) -> bool:
    """Say whether it is an iterator such as ``itertools.cycle``, whose position cannot be read."""
    return hasattr(type(obj), "__next__") and type(obj).__module__ in ("builtins", "itertools")


def _kept(holder: Holder) -> numpy.ndarray | None:
    if not holder.is_bulk:
        return None
    old, new = (
        numpy.fromiter(map(id, items.values() if holder.kind is Kind.MAPPING else items), "<i8")
        for items in (holder.items, holder.obj)
    )
    order = old.argsort()
    at = order[old.searchsorted(new, sorter=order).clip(max=len(old) - 1)]
    return numpy.where(old[at] == new, at, -1).astype("<i4")


def _settings_of(holder: Holder) -> dict[str, int]:
    """Return short hashes of the script's own numbers. No value can be read from them."""
    if walk.package_of(type(holder.obj)) in ("chainer", "argparse"):
        return {}
    values = {**(holder.items if holder.kind is Kind.MAPPING else {}), **holder.attributes}
    return {
        _key_of(holder, name): zlib.crc32(repr(value).encode()) & 0xFFFF
        for name, value in values.items()
        if isinstance(value, (int, float, numpy.number)) and isinstance(name, str)
    }


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return is_same(tuple(one.items()), tuple(other.items()))
    return is_same(tuple(one), tuple(other))


def _read(holder: Holder) -> Any:
    """Return the state of an object that has methods for it, in a new container."""
    obj = holder.obj
    if holder.kind is Kind.GENERATOR:
        return generators.get_state(obj)
    if holder.kind is Kind.STATE_DICT:
        state = obj.state_dict()
        return copy.copy(state) if isinstance(state, dict) else state
    values: dict[str, Any] = {}
    obj.serialize(_Serializer(values.setdefault))
    return values


def _write(holder: Holder, state: Any) -> None:
    if holder.kind is Kind.STATE_DICT:
        holder.obj.load_state_dict(state)
    else:
        holder.obj.serialize(_Serializer(functools.partial(_fetch, state)))


def _undo(holder: Holder, before: Any, error_type: object, *_: object) -> None:
    if error_type is not None:
        _write(holder, before)


def _is_writable(array: Any) -> bool:
    return bool(getattr(array.flags, "writeable", True))  # A read-only array cannot have changed.


def _fetch(saved: Mapping[str, Any], key: str, value: Any) -> Any:
    if is_array(value) and is_array(saved[key]):
        copy_into(value, saved[key])
        return value
    return saved[key]


class _Serializer:
    """Drives a ``serialize`` method in a script that has not imported Chainer."""

    def __init__(self, visit: Callable[[str, Any], Any], path: str = "") -> None:
        self._visit = visit
        self._path = path

    def __getitem__(self, key: str) -> _Serializer:
        return _Serializer(self._visit, f"{self._path}{key}/")

    def __call__(self, key: str, value: Any) -> Any:
        return self._visit(self._path + key, value)
