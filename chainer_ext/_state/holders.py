"""An object that holds state, with what it held when the baseline was noted."""

from __future__ import annotations

import collections
import enum
import functools
import operator
import types
from typing import AbstractSet, Any, Container, Iterable, Mapping, NamedTuple

import numpy

from chainer_ext._npz.arrays import copy_into, to_host
from chainer_ext._state import codec, generators, pytorch, walk
from chainer_ext._store import tree

LIBRARIES = ("chainer", "chainermn", "chainer_ext")
# What a hyperparameter, a hook's setting or a value of the configuration must be, to be saved.
SCALARS = (bool, int, float, str, numpy.generic, type(None))
# The extensions, and the iterators' settings, have parts of their own in a snapshot.
_SAVED_BY_OTHER_PARTS = frozenset({"period", "unit", "batch_size", "seed", "hyperparam"})
_ALSO_MANAGED = {
    "Trainer": (
        "updater",
        "stop_trigger",
        "out",
        "reporter",
        "observation",
        "run",
        "_chainer_ext_adapter",
    ),
    "Parameter": ("initializer", "update_rule"),
}
# A shift that is given none takes its starting value from the optimizer, again at each launch.
SHIFT_STARTS = ("_init", "_warmup_start")
_ABSENT = object()


class Role(enum.IntEnum):
    """How an object was reached. If there are several ways, the first of these counts."""

    TRACKED = 0  # From an object that was passed to `track`.
    OWN = 1  # From the loop's own objects.
    DATA = 2  # From a dataset.


class Kind(enum.Enum):
    """How an object is saved. The values are stored in snapshots."""

    CONSTANT = "constant"
    SERIALIZABLE = "serializable"
    STATE_DICT = "state_dict"
    GENERATOR = "generator"
    ARRAY = "array"
    MAPPING = "mapping"
    SEQUENCE = "sequence"
    SET = "set"
    BUFFER = "buffer"
    VARIABLE = "variable"
    INSTANCE = "instance"
    FUNCTION = "function"
    CLASS = "class"
    EXTRAS = "extras"  # A trainer or a parameter. Only what the script adds to it is saved here.


CONTAINERS = {Kind.MAPPING: dict, Kind.SEQUENCE: list, Kind.SET: set}
_WITHOUT_ATTRIBUTES = (Kind.CONSTANT, Kind.STATE_DICT, Kind.GENERATOR, Kind.ARRAY)


class Change(NamedTuple):
    """How an object differs from what it held at first.

    Attributes:
        items: A container's new items, or ``None`` if it has those that it had.
        attributes: The attributes that are new or have other values.
        removed: The names of those that are gone.
        is_partial: Whether ``items`` has only the keys of a dict that are new or changed.
    """

    items: Any
    attributes: dict[str, Any]
    removed: list[str]
    is_partial: bool = False

    def __bool__(self) -> bool:
        return self.items is not None or bool(self.attributes or self.removed)


NO_CHANGE = Change(None, {}, [])


class Holder:
    """One object of the baseline.

    Attributes:
        is_bulk: Whether it is a long container of plain data, whose items are not holders.
        is_foreign: Whether it is a library's helper, which is searched but not saved.
        helper: The path of the library's helper that it is saved with, if it is part of one.
        is_cache: Whether a dataset fills it as it loads examples, so that it is not saved.
        cache_attributes: The attributes that may likewise be a cache, or describe one.
        place: The holder that it was found in and its key there, if it was found in only one.
        always: Attributes that count as changed whatever their value. ``None`` means the items.
        items: What a container held at first, as a new dict or list.
        attributes: Likewise its attributes, apart from those that a library manages.
    """

    def __init__(self, obj: Any, path: str, kind: Kind, role: Role, is_library: bool) -> None:
        self.obj, self.path, self.kind, self.role = obj, path, kind, role
        self.is_bulk = self.is_foreign = self.is_cache = False
        self.helper: str | None = None
        self.cache_attributes: AbstractSet[str] = frozenset()
        self.place: tuple[Holder, Any] | None = None
        self.always: set[str | None] = set()
        is_library = is_library or kind in (Kind.VARIABLE, Kind.EXTRAS)
        self._managed = managed_attributes(obj.__class__) if is_library else frozenset()
        if self._managed and (settings := _private_settings(obj)):
            self._managed -= settings
        if "period" in self._managed and not path.startswith("stop_trigger"):
            self._managed -= {"period", "unit"}  # Only the run's length has a part of its own.
        self.has_attributes = kind not in _WITHOUT_ATTRIBUTES or (
            kind is Kind.ARRAY and pytorch.is_tensor(obj)
        )
        self.items, self.attributes = self.read()
        is_link = kind is Kind.SERIALIZABLE and walk.is_a(obj, "chainer", "Link")
        # Most holders are links or parameters that gain nothing, and each save asks them all.
        self._has_only_a_dict = (is_link or kind is Kind.EXTRAS) and not walk.slots(obj.__class__)
        self._first_names = list(vars(obj)) if self._has_only_a_dict else []

    @property
    def is_data(self) -> bool:
        """Whether its contents are saved as a whole."""
        return self.is_bulk or self.kind is Kind.ARRAY

    @property
    def has_state(self) -> bool:
        """Whether it is more than code or a constant."""
        return self.kind not in (Kind.CONSTANT, Kind.FUNCTION, Kind.CLASS)

    @property
    def is_writable(self) -> bool:
        """Whether it is not a read-only array, which cannot have changed."""
        return not isinstance(self.obj, numpy.ndarray) or self.obj.flags.writeable

    def path_of(self, name: Any) -> str:
        """Return the path of an item or an attribute."""
        is_item = self.kind in CONTAINERS and name not in self.attributes
        return tree.join(self.path, name) if is_item else f"{self.path}.{name}"

    def array(self) -> Any:
        """Return an array as it is, and a tensor as an array."""
        return pytorch.to_array(self.obj) if pytorch.is_tensor(self.obj) else self.obj

    def fill(self, values: Any) -> None:
        """Overwrite an array or a tensor."""
        if pytorch.is_tensor(self.obj):
            self.obj.data.copy_(pytorch.from_array(values))
        elif self.is_writable:
            copy_into(self.obj, to_host(values))

    def read(self) -> tuple[Any, dict[str, Any]]:
        """Return the present items and attributes, in new containers."""
        obj, kind = self.obj, self.kind
        if not self.has_attributes:
            return None, {}
        if kind is Kind.FUNCTION:
            return None, {**_variables_of(obj), **vars(obj)}
        if kind is Kind.CLASS:
            own = vars(obj).items()
            return None, {name: it for name, it in own if not name.startswith(("__", "_abc"))}
        if kind is Kind.BUFFER:
            return codec.read_buffer(obj), {}
        items = None
        if kind in CONTAINERS:
            items = dict(dict.items(obj)) if type(obj) is dict else self._items()
        attributes = walk.attributes(obj)
        if self._managed:
            # A link's parameters and persistent values are in Chainer's own keys.
            stored = [*attributes.get("_params", ()), *attributes.get("_persistent", ())]
            for name in [*self._managed.intersection(attributes), *stored]:
                attributes.pop(name, None)
        attributes.pop("_chainer_ext_loader", None)
        if kind is Kind.VARIABLE:
            attributes["array"] = obj.array
        return items, attributes

    def named_values(self) -> dict[Any, Any]:
        """Return the present attributes, and a dict's items."""
        items, attributes = self.read()
        attributes.pop("training", None)  # A loop switches that of PyTorch's modules to and fro.
        return {**items, **attributes} if self.kind is Kind.MAPPING else attributes

    def change(self, since: tuple[Any, dict[str, Any]] | None = None) -> Change:
        """Compare with what `read` once returned, by default for the baseline."""
        if since is None and self.is_untouched():
            return NO_CHANGE
        old_items, old = since or (self.items, self.attributes)
        always = set() if since else self.always
        items, attributes = self.read()
        changed, removed = {}, []
        if always or not _are_identical(old, attributes):
            changed = _differing(old, attributes, always)
            removed = [name for name in old if name not in attributes]
        if items is None or None in always:
            return Change(items, changed, removed)
        if self.kind is Kind.SET:
            return Change(None if set(items) == set(old_items) else items, changed, removed)
        if self.kind in (Kind.SEQUENCE, Kind.BUFFER):
            return Change(None if _are_same(old_items, items) else items, changed, removed)
        if not _are_same(old_items, list(items)[: len(old_items)]):
            return Change(items, changed, removed)
        return Change(_differing(old_items, items, ()) or None, changed, removed, True)

    def apply(self, change: Change) -> None:
        obj = self.obj
        if change.items is not None and self.kind is Kind.BUFFER:
            codec.write_buffer(obj, change.items)
        elif change.items is not None:
            if not change.is_partial:
                obj.clear()
            if self.kind is Kind.MAPPING:
                for key, value in change.items.items():
                    obj[key] = value
            else:
                (obj.update if self.kind is Kind.SET else obj.extend)(change.items)
        for name, value in change.attributes.items():
            self._set(name, value)
        for name in set(change.removed).intersection(self.read()[1] if change.removed else ()):
            self._set(name, _ABSENT)

    def revert(
        self, leave: Container[str] = (), to: tuple[Any, dict[str, Any]] | None = None
    ) -> None:
        """Go back to the baseline, but keep what initializers have made, and these attributes.

        Args:
            to: What `read` once returned, to go back to instead.
        """
        change, (first_items, first) = self.change(to), to or (self.items, self.attributes)
        names = [*change.attributes, *change.removed]
        names = [name for name in names if name not in self.always and name not in leave]
        is_initialized = None in self.always and self.role is Role.OWN
        items = None if change.items is None or is_initialized else first_items
        old = {name: first[name] for name in names if name in first}
        self.apply(Change(items, old, [name for name in names if name not in old]))

    def present(self) -> Any:
        """Return what is now in the one place where this object was found."""
        if self.place is None or self.place[1] is None:
            return self.obj
        holder, key = self.place
        if holder.kind is Kind.MAPPING and key in holder.obj:
            return holder.obj[key]
        if holder.kind is Kind.SEQUENCE and isinstance(key, int):
            return holder.obj[key] if key < len(holder.obj) else None
        return holder.read()[1].get(key)

    def is_untouched(self) -> bool:
        """Say, quickly, whether it is a link or a parameter that has all that it had at first."""
        if self.always or not self._has_only_a_dict:
            return False
        now = vars(self.obj)
        values = map(now.__getitem__, self.attributes)
        return list(now) == self._first_names and all(
            map(operator.is_, values, self.attributes.values())
        )

    def _items(self) -> Any:
        return dict(self.obj.items()) if self.kind is Kind.MAPPING else tree.items_of(self.obj)

    def _set(self, name: str, value: Any) -> None:
        obj = self.obj
        owner: Any = type if self.kind is Kind.CLASS else object
        if pytorch.is_a(obj, "nn.Module") or pytorch.is_tensor(obj):
            owner = type(obj)
        elif self.kind is Kind.FUNCTION and "." in name:
            module, _, name = name.rpartition(".")
            obj = walk.modules_of(obj)[module]
        elif self.kind is Kind.FUNCTION and name in obj.__code__.co_freevars:
            obj, name = obj.__closure__[obj.__code__.co_freevars.index(name)], "cell_contents"
        elif self.kind is Kind.FUNCTION and name in _assigned_variables(obj):
            obj.__globals__[name] = value
            if value is _ABSENT:
                del obj.__globals__[name]
            return
        if value is _ABSENT:
            owner.__delattr__(obj, name)
        else:
            owner.__setattr__(obj, name, value)


def is_same(one: Any, other: Any) -> bool:
    """Say whether two values are one object, or equal and unable to change."""
    if one is other:
        return True
    kind = type(one)
    if kind is not type(other):  # NumPy 2 multiplies float32 by float and by float64 differently.
        return False
    if issubclass(kind, tuple):
        return _are_same(one, other)
    if issubclass(kind, (float, numpy.floating)):
        return repr(one) == repr(other)  # For NaN and -0.0.
    return kind in walk.ATOMS and bool(one == other)


@functools.lru_cache(maxsize=1024)
def managed_attributes(kind: type) -> frozenset[str]:
    """Return the attributes that Chainer's classes, or ours, look after in instances of ``kind``.

    Those are the private ones, and those that a method assigns to as the run goes on. Each is
    either saved by ``serialize`` or by a part of ours, or is scratch, as ``Classifier.y`` is.
    """
    names: set[str] = set()
    for base in kind.__mro__:
        if walk.package_of(base) in LIBRARIES:
            names |= _managed_by(base)
    return frozenset(names)


@functools.lru_cache(maxsize=None)
def _managed_by(base: type) -> set[str]:
    names = {"_chainer_ext_setup", *_ALSO_MANAGED.get(base.__name__, ())}
    for name, member in vars(base).items():
        code = getattr(getattr(member, "fset", member), "__code__", None)
        if isinstance(code, types.CodeType):
            used = set(walk.names_in(code))
            # ChainerMN's wrappers set theirs by name, and a hooked loop's are its arguments.
            is_wrapper = base.__module__.startswith(("chainermn", "chainer_ext.hooked"))
            names |= {it for it in used if it.startswith("_")} | used & _SAVED_BY_OTHER_PARTS
            if is_wrapper:
                names |= used | {it for it in code.co_consts if isinstance(it, str)}
            elif name != "__init__":
                names |= walk.assigned_in(code, "STORE_ATTR")
    return names - {"_layers"} if base.__name__ == "Sequential" else names


def _private_settings(obj: Any) -> set[str]:
    """Return the private attributes in which Chainer's extension or trigger keeps its arguments."""
    names: set[str] = set()
    assigned_later = {"_optimizer"}  # The `set` command puts a proxy there.
    for base in type(obj).__mro__:
        if base.__module__.startswith(("chainer.training.extensions", "chainer.training.triggers")):
            for name, member in vars(base).items():
                if isinstance(member, types.FunctionType):
                    stored = walk.assigned_in(member.__code__, "STORE_ATTR")
                    (names if name == "__init__" else assigned_later).update(stored)
    held = walk.attributes(obj) if names else {}
    # A shift assigns its starting value only if it was given none.
    assigned_later -= {name for name in SHIFT_STARTS if held.get(name) is not None}
    return {
        name
        for name in (names - assigned_later).intersection(held)
        if name.startswith("_") and _is_plain(held[name])
    }


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return bool(value) and walk.ATOMS.issuperset(map(type, value))
    return type(value) in walk.ATOMS


def _assigned_variables(function: types.FunctionType) -> frozenset[str]:
    code = function.__code__
    cells = walk.assigned_in(code, "STORE_DEREF").intersection(code.co_freevars)
    return cells | walk.assigned_in(code, "STORE_GLOBAL")


def _variables_of(function: types.FunctionType) -> dict[str, Any]:
    """Return the ``global``, ``nonlocal`` and modules' variables that a function assigns to."""
    names = _assigned_variables(function)
    held = walk.children(function) if names else {}
    variables = {name: held[name] for name in sorted(names) if name in held}
    stored = walk.assigned_in(function.__code__, "STORE_ATTR")
    for path, module in walk.modules_of(function).items() if stored else ():
        for name in sorted(stored.intersection(vars(module))):
            if walk.is_own(module.__name__):
                variables[f"{path}.{name}"] = vars(module)[name]
    return variables


def _are_identical(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return list(old) == list(new) and all(map(operator.is_, old.values(), new.values()))


def _are_same(old: Iterable[Any], new: Any) -> bool:
    return len(list(old)) == len(new) and all(map(is_same, old, new))


def _differing(old: Mapping[Any, Any], new: Mapping[Any, Any], always: Any) -> dict[Any, Any]:
    return {k: v for k, v in new.items() if k in always or not is_same(old.get(k, _ABSENT), v)}


def refill(old: Any, new: Any, done: dict[int, Any]) -> Any:
    """Give ``old`` the contents of ``new`` if that can be done in place. Returns the one to use.

    Args:
        done: By id, the objects that must not be filled again, with what they were filled from.
    """
    kind = type(old)
    if kind is not type(new) or kind in walk.ATOMS:
        return new
    if id(old) in done:
        return old if done[id(old)] is new else new
    done[id(old)] = new
    if kind is numpy.ndarray:
        if (old.shape, old.dtype) != (new.shape, new.dtype) or not old.flags.writeable:
            return new
        old[...] = new
    elif generators.is_generator(old):
        generators.set_state(old, generators.get_state(new))
    elif kind is dict or walk.is_record(kind):
        held, wanted = (old, new) if kind is dict else (vars(old), vars(new))
        filled = {key: refill(held.get(key), value, done) for key, value in wanted.items()}
        held.clear()
        held.update(filled)
    elif issubclass(kind, (list, tuple, collections.deque)):
        items = [refill(*pair, done) for pair in zip(old, new)] + list(new)[len(old) :]
        if issubclass(kind, tuple):
            return tuple.__new__(kind, items)
        old.clear()
        old.extend(items)
    else:
        return new
    return old
