"""Reads a snapshot's changes, and matches them with this run's holders. It changes none of them."""

from __future__ import annotations

import copy
import functools
import json
from typing import Any, Mapping, NamedTuple, Sequence

import numpy

from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state import generators, pytorch
from chainer_ext._state.change_writer import ELSEWHERE, FORMAT, OUTLINE
from chainer_ext._state.codec import StateDecoder
from chainer_ext._state.first_values import FirstValues
from chainer_ext._state.holders import CONTAINERS, NO_CHANGE, Change, Holder, Kind, Role
from chainer_ext._state.stateful import Loading, missing_object
from chainer_ext._store import tree
from chainer_ext._store.formats import UPGRADE_TO_LOAD, require_known_format


class Entry(NamedTuple):
    """What a snapshot has for one holder.

    Attributes:
        value: An array, a state for the holder's own methods, or a long container's items.
        kept: For each of those items, its position in the baseline, or -1.
        left: The attributes that could not be saved, and so stay as they are.
        refers: Whether the entry refers to other holders.
    """

    holder: Holder
    change: Change = NO_CHANGE
    value: Any = None
    kept: Any = None
    left: Sequence[str] = ()
    refers: bool = False


class ChangeReader:
    """One restore. It raises ``SnapshotError`` if the file does not fit the tracked objects.

    Args:
        roots: The names of this run's tracked objects.
        prefix: The start of the keys of tracked arrays.

    Attributes:
        copies: By path, the links that it has made in the place of the run's copies.
    """

    def __init__(
        self,
        first: FirstValues,
        saved: Mapping[str, Any],
        loading: Loading,
        roots: list[str],
        prefix: str,
    ) -> None:
        self._first, self._baseline, self._prefix = first, first.baseline, prefix
        self._source = source = loading.source
        self._undo = loading.undo
        self._version = saved["format"]
        subject = f"{source.name} has tracked values format"
        require_known_format(subject, self._version, FORMAT, UPGRADE_TO_LOAD)
        if saved["pickled"] and not loading.allow_pickle and roots:
            raise SnapshotError(
                f"{source.name} holds a pickled object in {saved['pickled']}, and unpickling can "
                "run any code. If you trust the file, call resume(allow_pickle=True)."
            )
        self._unpickles = bool(saved["pickled"]) and loading.allow_pickle
        self._read = functools.lru_cache(maxsize=None)(source.read)
        self.outline: dict[str, Any] = (
            saved["outline"] if "outline" in saved else tree.from_member(source.read(OUTLINE))
        )
        self._roots = {*roots, ""}
        self._stand_ins: dict[str, Holder] = {}
        self._originals: Mapping[str, list[str]] = saved.get("copies", {})
        self.copies: dict[str, Any] = {}

    def read(self) -> tuple[list[Entry], list[str]]:
        """Return what the file has for this run's holders, and the paths that this run lacks."""
        try:
            for path, (kind, name, content) in self.outline.items():
                if path.partition("/")[0] in self._roots and content != ELSEWHERE:
                    self._fit(path, Kind(kind), name, content or {})
            return self.decode()
        except SnapshotError:
            raise
        except Exception as error:  # A pickle can raise anything.
            raise SnapshotError(
                f"{self._source.name} does not fit: a saved value cannot be rebuilt ({error!r}). "
                "Resume with the objects and classes that it was saved with."
            ) from error

    def decode(self) -> tuple[list[Entry], list[str]]:
        """Do the last part of `read` again, once the baseline has grown. The file may be closed."""
        decoder, entries = self._decoder(self._read), []
        if self._unpickles:
            decoder.unpickle()
        for path, (kind, name, content) in self.outline.items():
            if content == ELSEWHERE:
                continue
            holder, references = (
                self._stand_ins.get(path) or self._holder_at(path),
                decoder.references,
            )
            if self._version == 1:
                fields = _fields_of_format_1(Kind(kind), decoder.decode(content))
            else:
                fields = _fields(path, content, decoder)
            if holder is not None and _fits(holder, Kind(kind), name, fields.get("value")):
                entries.append(Entry(holder, **fields, refers=decoder.references > references))
            elif content and holder is None and ":" in path and "." not in path:
                decoder.missing.append(path + "~")  # A hook or an extension may yet be added.
            elif "." in path and content:
                decoder.missing.append(path)
        return entries, decoder.missing

    def first_contents(self) -> list[Entry]:
        """For a rollback, return the baseline's data that has changed only after the snapshot."""
        entries = []
        for path, frozen in self._first.frozen.items():
            holder = self._baseline.holders[path]
            content = self.outline[path][2] if path in self.outline else {}
            if content == ELSEWHERE or "value" in content or not self._first.has_changed(holder):
                continue
            is_list = holder.is_bulk and holder.role is Role.DATA
            if is_list and (holder.is_cache or not self._first.has_other_contents(holder)):
                entries.append(Entry(holder, value=copy.copy(holder.items), kept=numpy.arange(0)))
            elif frozen.arrays is not None:
                value = self._decoder(frozen.arrays.__getitem__).decode(frozen.outline)
                kept = numpy.arange(len(holder.items or ()))
                entries.append(Entry(holder, value=value, kept=kept))
            elif not holder.is_cache:
                raise SnapshotError(
                    f"{path} has changed since {self._source.name}, which does not hold it, and it "
                    "was too large to keep a copy of. Stop the run and send the rollback before "
                    "the next launch, or pass it to track()."
                )
        return entries

    def _decoder(self, read: Any) -> StateDecoder:
        resolve = functools.partial(self._resolve, self._first.parameters())
        return StateDecoder(read, resolve, self._classes)

    @functools.cached_property
    def _classes(self) -> set[type]:
        return {type(holder.obj) for holder in self._baseline.holders.values()}

    def _holder_at(self, path: str) -> Holder | None:
        return self._baseline.holders.get(path) or self._baseline.by_id.get(
            id(self._baseline.find(path))
        )

    def _resolve(self, parameters: Mapping[str, Any], path: str) -> Any:
        if path in self._stand_ins:
            return self._stand_ins[path].obj
        if path in self._originals:
            return self._copy_at(path)
        if not path.startswith("["):
            return self._baseline.resolve(path)
        name, *shape = json.loads(path)
        param = parameters[name]
        if shape and param.array is None:  # Its own part is about to fill it.
            self._undo.push(lambda error, *_: setattr(param, "array", None) if error else None)
            param.initialize(tuple(shape[0]))
        return param.array if shape else param

    def _copy_at(self, path: str) -> Any:
        """Return a link for another part to fill. A running loop may still have the saved one."""
        if path not in self.copies:
            origin, mode = self._originals[path]
            original, link = self._baseline.resolve(origin), self._baseline.find(path)
            is_usable = type(link) is type(original) and id(link) not in self._baseline.by_id
            if mode == "share" or not is_usable:
                link = original.copy(mode)
            self.copies[path] = link
        return self.copies[path]

    def _fit(self, path: str, kind: Kind, saved: str, content: Any) -> None:
        """Refuse a tracked object of another type or shape. Make a stand-in if it is absent."""
        file, holder = self._source.name, self._holder_at(path)
        own = "missing" if holder is None else type(holder.obj).__name__
        if "." in path and (holder is None or holder.role is not Role.TRACKED):
            return  # It was only found by way of a tracked object.
        if holder is not None and holder.kind is kind:
            if kind is Kind.ARRAY and "value" not in content:
                member = self._source.members.get(self._prefix + path)
                if member is None:
                    raise missing_object(file, path, "array ")
                own, saved = (f"{it.dtype} of shape {it.shape}" for it in (holder.array(), member))
            if own == saved:
                return
        elif holder and own == saved and kind is Kind.STATE_DICT and pytorch.is_entered(holder.obj):
            # Release 0828f19 saved PyTorch's objects through their methods.
            self._stand_ins[path] = Holder(holder.obj, path, kind, Role.TRACKED, False)
            return
        # What the script fills in before it calls track() may differ between launches.
        if "/" in path and (holder is None or kind in CONTAINERS):
            is_plain = kind in CONTAINERS and CONTAINERS[kind].__name__ == saved
            has_items = content.keys() & {"items", "value", "tuple"} and not content.get("partial")
            if is_plain and not has_items:
                return
            if (made := self._stand_in(path, kind, saved, content)) is not None:
                self._stand_ins[path] = Holder(made, path, kind, Role.TRACKED, False)
                return
        raise SnapshotError(
            f"{file} does not fit: the tracked {path} is {saved} in the file and {own} here. "
            "Resume with the objects that it was saved with."
        )

    def _stand_in(self, path: str, kind: Kind, saved: str, content: Any) -> Any:
        """Return a new object that the file can fill, or ``None``."""
        if kind is Kind.ARRAY and "value" not in content:
            array = self._source.read(self._prefix + path)
            return pytorch.from_array(array) if saved == "Tensor" else array
        if kind in CONTAINERS and CONTAINERS[kind].__name__ == saved:
            return CONTAINERS[kind]()
        if kind is Kind.INSTANCE and content.get("class"):
            made = self._decoder(self._read).find_class(content["class"])
            return made.__new__(made)
        if kind is Kind.GENERATOR and "value" in content:
            return generators.make(saved, self._decoder(self._read).decode(content["value"]))
        return None


def _fits(holder: Holder, kind: Kind, name: str, value: Any) -> bool:
    if holder.kind is kind is Kind.ARRAY and value is not None:
        array = holder.array()
        return bool((array.shape, array.dtype) == (value.shape, value.dtype))
    return (holder.kind, type(holder.obj).__name__) == (kind, name)


def _fields(path: str, content: Mapping[str, Any], decoder: StateDecoder) -> dict[str, Any]:
    """Decode a holder's entry, less the values that refer to something which this run lacks."""

    def decode(outline: Any) -> tuple[Any, list[str]]:
        count = len(decoder.missing)
        return decoder.decode(outline), decoder.missing[count:]

    def whole(at: str, value: Any, lost: list[str]) -> bool:
        if _are_unsaved(lost):  # An open file, say, takes with it all in the same container.
            decoder.missing.append(at)
        return not lost

    fields = {name: decode(content[name]) for name in ("value", "kept") if name in content}
    fields = {name: it[0] for name, it in fields.items() if whole(path, *it)}
    (items, lost), is_partial = decode(content.get("items")), bool(content.get("partial"))
    if isinstance(items, dict) and _are_unsaved(lost):
        items, is_partial = _salvage(path, items, lost, decoder.missing), True
    elif not whole(path, items, lost):
        items, is_partial = None, False
    held = {name: decode(outline) for name, outline in content.get("attributes", {}).items()}
    attributes = {name: it[0] for name, it in held.items() if whole(f"{path}.{name}", *it)}
    change = Change(items, attributes, content.get("removed", []), is_partial)
    return {**fields, "change": change, "left": content.get("left", ())}


def _are_unsaved(lost: list[str]) -> bool:
    """Say whether there are missing paths, and all are of values that the save could not store."""
    return bool(lost) and all(path.endswith("~") for path in lost)


def _salvage(
    path: str, items: dict[Any, Any], lost: list[str], missing: list[str]
) -> dict[Any, Any]:
    """Return a dict's items less the missing ones, and less any flag, which may stand for one."""
    kept = {}
    for key, value in items.items():
        at = tree.join(path, key)
        if type(value) is bool or any(it.startswith((at + "~", at + "/")) for it in lost):
            missing.append(at)
        else:
            kept[key] = value
    return kept


def _fields_of_format_1(kind: Kind, content: Any) -> dict[str, Any]:
    """Such a file has all the items and attributes of each tracked object."""
    if kind is Kind.VARIABLE:
        return {"change": Change(None, {"array": content}, [])}
    if kind in CONTAINERS or kind is Kind.INSTANCE:
        return {"change": Change(content[0], content[1], [])}
    return {"value": content}
