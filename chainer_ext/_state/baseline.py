"""All that a loop can reach, as the script has made it, noted just before the resume.

The next launch makes the same objects again, so they are restored in place. A snapshot holds only
how they differ from this baseline: see ``changes.py``.
"""

from __future__ import annotations

import collections
import io
import re
import sys
import threading
import types
import weakref
from typing import Any, Iterable, Iterator, Mapping, NamedTuple

import numpy

from chainer_ext._npz.arrays import is_array
from chainer_ext._state import codec, fingerprint, generators, pytorch, walk
from chainer_ext._state.holders import CONTAINERS, LIBRARIES, Holder, Kind, Role
from chainer_ext._store.record import PREFIX

_FEW = 100
_BULK = 1000  # The items of a longer container of plain data are not noted one by one.
_HELPER_PARTS = 1000  # A library's object with more is not entered.
_LONGEST_PATH = 400  # Else the paths into a linked list would take quadratic space.
_SAVE_NOTHING = ("Extension.serialize", "Iterator.serialize")  # Those of Chainer's base classes.
_CONNECTIONS = (io.IOBase, type(threading.Lock()), type(threading.RLock()), weakref.ref)
_BOUNDARIES = ("Trainer", "Device", "Reporter", "Hyperparameter", "UpdateRule")
_PARTS_OF_A_LOOP = ("Link", "Optimizer", "Iterator", "Extension", "Updater")


class _Found(NamedTuple):
    """An object that waits to be noted. ``place`` is its holder and its key there."""

    path: str
    obj: Any
    place: tuple[Holder, Any] | None = None


class Baseline:
    """The holders of state, by path: ``agent/memory`` if tracked, else like ``updater.steps``.

    Attributes:
        roots: Where the paths start.
        holders: By path.
        by_id: The same, by the id of their objects.
        loaded_here: The datasets that an iterator loads in this process.
    """

    def __init__(self) -> None:
        self.roots: dict[str, Any] = {}
        self.holders: dict[str, Holder] = {}
        self.by_id: dict[int, Holder] = {}
        self.loaded_here: list[Any] = []
        self._queues: dict[Role, collections.deque[_Found]] = {r: collections.deque() for r in Role}
        self._constants: dict[int, object] = {}
        self._parameters: dict[int, object] = {}  # Of tracked links, with their arrays.
        self._data: dict[int, object] = {}
        self._also_data: set[str] = set()  # How the paths begin that a dataset leads to as well.
        self._orders: dict[int, object] = {}  # Of random splits. Another part restores them.
        self._packages: set[str] = set()  # Libraries whose classes are parts of the loop.

    def add(self, roots: Mapping[Role, Mapping[str, Any]], constants: Iterable[Any] = ()) -> None:
        """Note the roots and all that they lead to, each under the shortest path to it.

        Args:
            constants: Objects that other parts of the snapshot save, and that are left out.
        """
        self._constants.update((id(obj), obj) for obj in constants)
        for role, named in roots.items():
            self.roots.update(named)
            self._queues[role].extend(_Found(*root) for root in named.items())
        for dataset in roots.get(Role.DATA, {}).values():
            self._mark_as_data(dataset)
        searched: dict[int, object] = {}
        while any(self._queues.values()):
            role = next(r for r in Role if self._queues[r])
            self._note(self._queues[role].popleft(), role, searched)

    def resolve(self, path: str) -> Any:
        """Return the object that was noted at a path, or else the one that is there now.

        Raises:
            LookupError: If there is none.
        """
        if path in self.holders:
            return self.holders[path].obj
        # A hooked loop's tracked objects are the items of a root with no name.
        holder, key = walk.follow({**self.roots.get("", {}), **self.roots}, path.rstrip("~"))
        found = walk.children(holder).get(key)
        if type(found) in walk.ATOMS:
            raise LookupError(path)
        return found

    def find(self, path: str) -> Any:
        """Return what `resolve` does, or ``None``."""
        try:
            return self.resolve(path)
        except LookupError:
            return None

    def of_kind(self, kind: Kind, *roles: Role) -> dict[str, Any]:
        """Return the objects of a kind that have one of these roles, by path."""
        holders = self.holders.items()
        return {path: it.obj for path, it in holders if it.kind is kind and it.role in roles}

    def is_in_data(self, holder: Holder) -> bool:
        """Say whether a dataset leads to a holder, even if the loop has another way there."""
        return holder.role is Role.DATA or f"{holder.path}.".startswith(tuple(self._also_data))

    def _note(self, found: _Found, role: Role, searched: dict[int, object]) -> None:
        path, obj, place = found
        if type(obj) in walk.ATOMS:
            return
        if id(obj) in self.by_id:
            self.by_id[id(obj)].place = None
            if role is Role.DATA and not _is_part_of_a_loop(obj):
                self._also_data.add(self.by_id[id(obj)].path + ".")
            return
        if role is Role.TRACKED and obj is self.roots.get("trainer") and is_connection(obj):
            return  # It is noted as one of the loop's own roots.
        if id(obj) in self._constants or (role is not Role.TRACKED and id(obj) in self._parameters):
            if role is Role.OWN and walk.is_a(obj, "chainer", "Parameter"):
                self._add(Holder(obj, self._free(path), Kind.EXTRAS, role, True), searched)
            return
        if role is Role.OWN and (id(obj) in self._data or walk.is_dataset(obj)):
            self._queues[Role.DATA].append(found)
            return
        if isinstance(obj, (tuple, frozenset)) and not hasattr(obj, "__dict__"):
            if role is not Role.DATA or not walk.is_long_data(obj):
                self._queue(path, walk.children(obj), role, place and place[0], in_place=False)
            return
        if role is Role.TRACKED:
            pytorch.require_trackable(path, obj)
        kind = self._kind_of(obj, role, is_root=place is None)
        if kind is None and role is Role.TRACKED and place is not None:
            place[0].always.add(place[1] if place[1] in place[0].attributes else None)
            return  # It cannot be changed in place, so it is stored as a value.
        is_library = kind is Kind.SERIALIZABLE or place is None or _is_part_of_a_loop(obj)
        is_library = is_library and not (role is Role.DATA and place is None)
        holder = Holder(obj, self._free(path), kind or Kind.CONSTANT, role, is_library)
        holder.place, holder.is_foreign = place, kind is None
        if role is not Role.TRACKED and place is not None and not _is_worth_noting(obj):
            is_helper = kind is Kind.INSTANCE and not self._is_entered(obj)
            holder.helper = place[0].helper or (holder.path if is_helper else None)
        if role is Role.TRACKED and _is_always_saved(holder):
            holder.always.update([None, *holder.attributes])
        self._add(holder, searched)

    def _add(self, holder: Holder, searched: dict[int, object]) -> None:
        """Note a new holder, and queue what it leads to."""
        obj, path, role = holder.obj, holder.path, holder.role
        self.holders[path] = self.by_id[id(obj)] = holder
        if holder.kind is Kind.EXTRAS:
            self._queue(path, holder.attributes, role, holder)
            return
        if holder.kind in (Kind.SERIALIZABLE, Kind.FUNCTION, Kind.CLASS, Kind.CONSTANT):
            role = max(role, Role.OWN)
        if isinstance(obj, walk.CALLABLES):
            self._queue(path, walk.children(obj), role, holder, in_place=False)
        elif holder.is_foreign or pytorch.is_loader(obj):
            self._search(obj, path, role, holder, searched)
        if not holder.has_attributes:
            return
        if role is Role.DATA and holder.items is not None and len(holder.items) > _FEW:
            holder.is_bulk = True
            self._search(obj, path, role, holder, searched)
            return
        if walk.is_long_data(obj, _BULK, generators.KINDS):
            holder.is_bulk = True
            return
        if holder.role is Role.TRACKED and walk.is_a(obj, "chainer", "Link", "Optimizer"):
            link = obj.target if walk.is_a(obj, "chainer", "Optimizer") else obj
            for param in () if link is None else link.params():
                self._parameters.update({id(param): param, id(param.raw_array): param.raw_array})
        if walk.is_a(obj, "chainer", "SubDataset") and obj._order is not None:
            self._orders[id(obj._order)] = obj._order
        if walk.is_a(obj, "chainer", "Iterator"):
            held = walk.attributes(obj)
            self._mark_as_data(held.get("dataset"))
            if not held.get("n_processes"):
                self.loaded_here.append(held.get("dataset"))
        if walk.package_of(type(obj)) not in LIBRARIES and _is_part_of_a_loop(obj):
            self._packages.add(walk.package_of(type(obj)))
        children = holder.attributes if holder.kind is Kind.VARIABLE else walk.children(obj)
        # What a library looks after is only searched, for the script's own objects and code.
        managed = walk.attributes(obj).keys() - holder.attributes.keys()
        if holder.kind not in (Kind.SERIALIZABLE, Kind.INSTANCE):
            managed = set()
        queue, waiting = self._queues[role], len(self._queues[role])
        self._queue(path, {k: v for k, v in children.items() if k not in managed}, role, holder)
        if pytorch.is_a(obj, "nn.Module"):
            queue.rotate(len(queue) - waiting)  # The model names its weights, not the optimizer.
        if names := sorted(managed.intersection(children)):
            self._search({name: children[name] for name in names}, path, role, holder, searched)
        if not walk.is_known(type(obj).__module__):
            self._queue(path, {"__class__": type(obj)}, max(role, Role.OWN), holder)

    def _queue(
        self,
        path: str,
        children: Mapping[Any, Any],
        role: Role,
        holder: Holder | None,
        in_place: bool = True,
    ) -> None:
        for key, child in children.items():
            if type(child) not in walk.ATOMS:
                if role is Role.TRACKED:
                    at = f"{path}/{_printable(key)}" if path else str(key)
                else:
                    at = f"{path}.{key}"
                place = None if holder is None else (holder, key if in_place else None)
                self._queues[role].append(_Found(at, child, place))

    def _search(
        self, obj: Any, path: str, role: Role, holder: Holder, searched: dict[int, object]
    ) -> None:
        """Look through a library's helper, or a dataset's examples, and note nothing of them."""
        is_examples = role is Role.DATA and type(obj) is not dict
        is_wanted = is_random if is_examples else _is_worth_noting
        for at, found in walk.find(obj, path, is_wanted, searched):
            self._queues[role].append(_Found(at, found, (holder, None)))

    def _kind_of(self, obj: Any, role: Role, is_root: bool) -> Kind | None:
        """Return ``None`` for an object whose insides are not ours to change."""
        if is_root and walk.is_a(obj, "chainer", "Trainer"):
            return Kind.EXTRAS
        kind = kind_of(obj)
        if role is Role.TRACKED or kind in (None, Kind.CONSTANT, Kind.GENERATOR):
            return kind
        if kind is Kind.ARRAY:
            is_read_only = isinstance(obj, numpy.ndarray) and not obj.flags.writeable
            is_file = isinstance(obj, numpy.memmap) and obj.mode != "c"
            is_constant = is_read_only or is_file or id(obj) in self._orders
            return Kind.CONSTANT if is_constant else kind
        if role is Role.DATA:
            is_long = kind in CONTAINERS and len(obj) > _FEW
            # A subclass's own methods may load the examples.
            is_plain = type(obj) is list or (kind is Kind.MAPPING and _is_standard(obj))
            if (is_long and not is_plain) or kind in (Kind.STATE_DICT, Kind.VARIABLE, Kind.BUFFER):
                return None
        if kind in (Kind.INSTANCE, Kind.SERIALIZABLE) and not (is_root or _is_part_of_a_loop(obj)):
            # Nobody calls its `serialize`, so its attributes are its state.
            return Kind.INSTANCE if self._is_entered(obj) or is_self_contained(obj) else None
        return kind

    def _is_entered(self, obj: Any) -> bool:
        """Say whether an object belongs to the training, and is not a library's helper."""
        return (
            walk.package_of(type(obj)) in (*self._packages, "chainer", "argparse", "types")
            or pytorch.is_entered(obj)
            or walk.is_own(type(obj).__module__)
            or walk.is_dataset(obj)
        )

    def _mark_as_data(self, dataset: Any) -> None:
        for obj in (dataset, *fingerprint.columns(dataset).values()):
            self._data[id(obj)] = obj

    def _free(self, path: str) -> str:
        if len(path) > _LONGEST_PATH:
            path = f"{path[: _LONGEST_PATH // 2]}#{len(self.holders)}"
        while path in self.holders or path + "/" == PREFIX:
            path += "~"
        return path


def kind_of(obj: Any) -> Kind | None:
    """Return how ``obj`` can be restored in place, or ``None`` if it can only be replaced."""
    kind: Any = type(obj)
    if kind in walk.ATOMS or isinstance(obj, (tuple, str, bytes, int, float)):
        return None
    if codec.is_buffer(obj):
        return Kind.BUFFER
    if is_connection(obj) or isinstance(obj, (*walk.CALLABLES, *codec.CONSTANTS)):
        return Kind.CONSTANT
    if kind is types.FunctionType or isinstance(obj, type):
        if walk.is_own(obj.__module__):
            return Kind.CLASS if isinstance(obj, type) else Kind.FUNCTION
        return Kind.CONSTANT
    if is_array(obj):
        return Kind.ARRAY if not obj.dtype.hasobject and not hasattr(obj, "mask") else None
    if generators.is_generator(obj):
        return Kind.GENERATOR if generators.has_own_state(obj) else Kind.CONSTANT
    if pytorch.is_a(obj, "Tensor"):
        return Kind.ARRAY if pytorch.is_tensor(obj) else None
    if pytorch.is_entered(obj):
        return Kind.INSTANCE
    # ChainerMN's optimizers and iterators pass on to the real one what they do not have.
    method = getattr(obj if walk.is_a(obj, "chainermn") else kind, "serialize", None)
    if method is not None and getattr(method, "__qualname__", None) not in _SAVE_NOTHING:
        return Kind.SERIALIZABLE
    if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
        return Kind.STATE_DICT
    if walk.package_of(kind) in ("chainer_ext", "chainermn") or pytorch.is_loader(obj):
        return Kind.CONSTANT
    if walk.is_a(obj, "chainer", "Variable"):
        return Kind.VARIABLE
    if isinstance(obj, dict):
        return Kind.MAPPING
    if isinstance(obj, (list, collections.deque, bytearray)):
        return Kind.SEQUENCE
    if isinstance(obj, set):
        return Kind.SET
    if codec.is_plain_class(kind) or all(walk.is_own(it.__module__) for it in kind.__mro__[:-1]):
        return Kind.INSTANCE if kind is not object else Kind.CONSTANT
    return Kind.CONSTANT if walk.package_of(kind) == "torch" else None  # Such as a device.


def is_connection(obj: Any) -> bool:
    """Say whether an object leads out of the training, as a file or a logger does."""
    return (
        isinstance(obj, (*walk.OPAQUE, *_CONNECTIONS))
        or walk.is_a(obj, "chainer", *_BOUNDARIES)
        or walk.is_a(obj, "chainermn", "CommunicatorBase")
        or walk.is_a(obj, "mpi4py")
        or walk.is_a(obj, "tqdm")
        or walk.is_a(obj, "logging")
        or walk.is_a(obj, "tempfile")
        or type(obj).__name__ == "SummaryWriter"  # TensorBoard's, under any package's name.
        or type(obj).__module__ == "_csv"
    )


def is_self_contained(helper: Any) -> bool:
    """Say whether a library's object holds only plain data, as a scaler or a scheduler does.

    One that holds a file, a thread or an object written in C has state that a snapshot cannot see.
    """
    objects, seen = [helper], {id(helper)}
    for obj in objects:
        kind = kind_of(obj)
        if is_connection(obj) or len(objects) > _HELPER_PARTS:
            return False
        if kind is None and not isinstance(obj, (tuple, frozenset, str, bytes, int, float)):
            return False
        is_leaf = kind in (Kind.CONSTANT, Kind.ARRAY) or _is_worth_noting(obj)
        for child in () if is_leaf or walk.is_long_data(obj) else walk.children(obj).values():
            if type(child) not in walk.ATOMS and id(child) not in seen:
                seen.add(id(child))
                objects.append(child)
    return True


def script_generators() -> Iterator[tuple[str, Any]]:
    """Yield the generators that are globals of the script, with their paths."""
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if generators.is_generator(value):
            yield f"__main__.{name}", value


def _is_always_saved(holder: Holder) -> bool:
    """Say whether a tracked holder is a list or in one. The script may draw such data at random.

    A few numbers, names or functions are taken for a setting, as are PyTorch's hyperparameters.
    """
    is_record = holder.kind is Kind.INSTANCE and walk.is_record(type(holder.obj))
    if "/param_groups" in holder.path or not (is_record or holder.items is not None):
        return False
    if holder.place is not None and None in holder.place[0].always:
        return True
    return holder.kind is Kind.SEQUENCE and (
        len(holder.items) > _FEW
        or not all(type(item) in walk.ATOMS or callable(item) for item in holder.items)
    )


def _is_standard(obj: Any) -> bool:
    return type(obj).__module__ in ("builtins", "collections")


def _is_part_of_a_loop(obj: Any) -> bool:
    return walk.is_a(obj, "chainer", *_PARTS_OF_A_LOOP) or any(
        walk.is_a(obj, package) for package in ("chainermn", "chainer_ext")
    )


def is_random(obj: Any) -> bool:
    return generators.is_generator(obj) or type(obj).__name__ == "SubDataset"


def _is_worth_noting(obj: Any) -> bool:
    if type(obj) in (dict, list, tuple, set, numpy.ndarray, *codec.BUFFERS):
        return False
    code = obj if isinstance(obj, (type, types.FunctionType)) else type(obj)
    return (
        generators.is_generator(obj)
        or walk.is_own(code.__module__)
        or walk.is_dataset(obj)
        or _is_part_of_a_loop(obj)
        or is_connection(obj)
        or walk.is_a(obj, "chainer", "Variable")
        or pytorch.is_entered(obj)
    )


def _printable(key: object) -> str:
    return re.sub(r"[^\w.:#-]", "_", str(key))[:100]
