"""Loads a file into an object, all or nothing, straight into the object's own arrays."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import re
from typing import Any, Callable, Iterator, Mapping

import chainer
import numpy

from chainer_ext._chainer import layout
from chainer_ext._chainer.patches import safe_to_serialize
from chainer_ext._chainer.undo import Provider, Undo, has_only_known_methods
from chainer_ext._mpi.shards import ArraySource, Shard
from chainer_ext._npz.arrays import is_array
from chainer_ext._npz.errors import MissingKeyError, SnapshotError

_DTYPE_KINDS = {bool: "b", int: "iub", float: "fiub", str: "U"}
# `LogReport` and `DictSummary` ask for these with a blank, and cannot take that for an answer.
_ASKED_BLANK = re.compile(r"(.*/)?(_log|_names|_summaries/\d+/_(x|x2|n))")


@dataclasses.dataclass
class Loader:
    """One load from ``source``.

    Attributes:
        scalar_types: Given for an exact resume, as made by ``scalar_types``. Scalars then come
            back as the types that were saved, and arrays are never cast.
        for_load_npz: Whether an error may advise the arguments ``path`` and ``strict``.
        used: The keys that were read.
        present: What the object serialized before the load, by key, once `checked` has begun.
        may_fail: Whether `checked` has left it open if the file fits.
    """

    source: ArraySource
    path: str = ""
    strict: bool = True
    ignore: Callable[[str], bool] | None = None
    allow_pickle: bool = False
    scalar_types: Mapping[str, str] | None = None
    for_load_npz: bool = False
    used: set[str] = dataclasses.field(default_factory=set)
    _stateless: set[str] = dataclasses.field(default_factory=set)
    _at_once: dict[str, Any] = dataclasses.field(default_factory=dict)
    present: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    may_fail: bool = False
    _is_predictable: bool = False

    def load(self, obj: Any) -> None:
        """Load into ``obj``, which is unchanged if this raises."""
        with self.checked(obj):
            self.apply(obj)

    @contextlib.contextmanager
    def checked(self, obj: Any) -> Iterator[Undo]:
        """Check the file against ``obj``, and put ``obj`` back if the block raises."""
        keys = [key for key in self.source.members if key.startswith(self.path)]
        self.source.verify(keys)
        if isinstance(self.source, Shard) and not has_only_known_methods(obj):
            self.source.fetch_all()  # The user's `serialize` may talk to other ranks.
        self._check_update_rules(obj)
        undo = Undo(obj, self.path)
        # A misfit here is not yet an error: a `serialize` method may well expect and handle it.
        fits = all(itertools.starmap(self._fits, undo.values.items()))
        undo.keep_arrays(needed=not fits)
        self.present = undo.values
        self._is_predictable = undo.is_predictable
        self.may_fail = not (fits and undo.is_predictable)
        if not self.may_fail:
            self._at_once = self._to_overwrite(undo.values)
        try:
            yield undo
        except BaseException:
            undo.restore()
            raise

    def apply(self, obj: Any) -> None:
        if self._is_predictable:
            self._initialize(obj)
        # Threads pay only over many arrays. Of two keys for one array, the later wins.
        last = {id(out): key for key, out in self._at_once.items()}
        self.source.read_many({key: self._at_once[key] for key in last.values()})
        with safe_to_serialize(obj):
            obj.serialize(Provider(self.fetch, self.path))

    def fetch(self, key: str, value: Any) -> Any:
        """Return what the file has for ``key``, loaded into ``value`` if that is an array."""
        if value is not None and self._at_once.get(key) is value:
            self.used.add(key)
            return value
        if self._ignores(key):
            return self._left_alone(key, value)
        member = self.source.members.get(key)
        if member is None:
            if not self.strict or key in self._stateless:
                return self._left_alone(key, value)
            raise MissingKeyError(self._missing(key))
        self.used.add(key)
        if member.is_none:
            return None
        if isinstance(value, chainer.get_array_types()):
            self._fill(key, member, value)
            return value
        saved = self.source.read(key, allow_pickle=self.allow_pickle)
        if self.scalar_types is not None and saved.shape == ():
            kind = self.scalar_types.get(key)
            if kind is None:
                return saved.item()
            return saved if kind == "array" and value is None else saved[()]
        return saved if value is None else self._convert(key, saved, value)

    def _initialize(self, obj: Any) -> None:
        """Shape the uninitialised parameters, which may refuse, before any array is overwritten."""
        empty = [pair for pair in layout.stored_parameters(obj) if pair[1].raw_array is None]
        for name, param in empty:
            key = self.path + name
            member = self.source.members.get(key)
            if member is None or member.is_none or self._ignores(key):
                continue
            try:
                if param.raw_array is None:  # Two keys may share it.
                    param.initialize(member.shape)
            except (ValueError, TypeError, IndexError, AssertionError) as error:
                raise SnapshotError(
                    f"{self.source.name} does not fit: {key} has shape {member.shape} in the "
                    f"file, which its initializer refuses ({error})."
                ) from error
            differs = member.dtype.kind == "f" and member.dtype != param.dtype
            is_named = getattr(param.initializer, "dtype", None) is not None
            if differs and not is_named and self.scalar_types is not None:
                # The run's first forward pass chose another dtype than the default.
                param.cleargrad()
                param.array = param.array.astype(member.dtype.type)
            self._require_fit(key, member, param)

    def _ignores(self, key: str) -> bool:
        return self.ignore is not None and self.ignore(key)

    def _left_alone(self, key: str, value: Any) -> Any:
        return self.present.get(key, value) if _ASKED_BLANK.fullmatch(key) else value

    def _to_overwrite(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arrays among ``values`` that the file will overwrite."""
        members = self.source.members
        return {
            key: value
            for key, value in values.items()
            if is_array(value)
            and value.ndim  # A summary drops its scalars, which a log may still hold.
            and key in members
            and not members[key].is_none
            and not self._ignores(key)
        }

    def _require_fit(self, key: str, member: Any, out: Any) -> None:
        misfit = self._misfit(key, member, out)
        if misfit:
            raise SnapshotError(f"{self.source.name} does not fit: {key} has {misfit}.")

    def _fill(self, key: str, member: Any, out: Any) -> None:
        self._require_fit(key, member, out)
        if is_array(out) and not member.dtype.hasobject:
            self.source.read_many({key: out})
            return
        saved = self.source.read(key, allow_pickle=self.allow_pickle)
        if isinstance(out, chainer.backends.intel64.mdarray):
            chainer.backends.intel64.ideep.basic_copyto(out, saved)
        else:
            out[...] = chainer.backend.get_device_from_array(out).send(saved)

    def _misfit(self, key: str, member: Any, out: Any) -> str | None:
        if member.shape != out.shape:
            return f"shape {member.shape} in the file and {out.shape} here"
        if member.dtype != out.dtype and not self._can_cast(member.dtype, out.dtype):
            return f"dtype {member.dtype} in the file and {out.dtype} here"
        is_narrowed = out.dtype.kind in "iufc" and not numpy.can_cast(member.dtype, out.dtype)
        if is_narrowed and _overflows(self.source.read(key), out.dtype):
            return (
                f"numbers in the file that are too large for {out.dtype}. Use {member.dtype} here"
            )
        return None

    def _can_cast(self, saved: numpy.dtype, own: numpy.dtype) -> bool:
        if own.kind == "T" and saved.kind == "O":  # NumPy stores `StringDType` as objects.
            return True
        if self.scalar_types is not None:
            return bool(numpy.can_cast(saved, own, "equiv"))
        # NumPy would cut text short, and pair fields by position.
        casting: Any = "safe" if own.kind in "SUV" else "same_kind"
        return saved.names == own.names and bool(numpy.can_cast(saved, own, casting))

    def _convert(self, key: str, saved: numpy.ndarray, value: Any) -> Any:
        kind = type(value)
        with contextlib.suppress(TypeError, ValueError):
            if saved.dtype.hasobject and saved.shape == ():
                return saved.item()
            if kind in (list, tuple):
                if saved.ndim:
                    return kind(saved if self._holds_numpy(key, saved, value) else saved.tolist())
            elif _converts(saved, kind):
                return kind(saved[()] if saved.shape == () else saved)
        raise SnapshotError(
            f"{self.source.name} does not fit: {key} is {saved.dtype} with shape {saved.shape} "
            f"in the file, and {kind.__name__} here."
        )

    def _holds_numpy(self, key: str, saved: numpy.ndarray, items: Any) -> bool:
        """Say whether a list's items were NumPy's arrays or scalars, and not Python's own."""
        if self.scalar_types is not None:
            return key in self.scalar_types
        if saved.ndim > 1:
            return not (items and isinstance(items[0], (list, tuple)))
        return saved.dtype.kind not in "SUO" and saved.dtype not in (bool, int, float, complex)

    def _fits(self, key: str, value: Any) -> bool:
        if self._ignores(key):
            return True
        member = self.source.members.get(key)
        if member is None:
            return not self.strict
        if member.is_none:
            return True
        if member.dtype.hasobject:
            return False
        if isinstance(value, chainer.get_array_types()):
            read_only = isinstance(value, numpy.ndarray) and not value.flags.writeable
            return not read_only and self._misfit(key, member, value) is None
        if value is None:
            return member.dtype.kind in "biufc"  # It may be a parameter.
        if self.scalar_types is not None:
            return True
        if isinstance(value, numpy.generic):
            return bool(member.shape == () and member.dtype == value.dtype)
        return member.shape == () and member.dtype.kind in _DTYPE_KINDS.get(type(value), "")

    def _check_update_rules(self, obj: Any) -> None:
        """Check optimizer state that is not there yet, which Chainer would take on trust."""
        members = self.source.members
        names: dict[tuple[type, int, int], list[str]] = {}
        for prefix, param, rule in layout.update_rules(obj):
            at = self.path + prefix
            if rule.state is not None or at + "t" not in members:
                continue
            sort = type(rule), id(rule.hyperparam.parent), len(vars(rule.hyperparam))
            if sort not in names:
                names[sort] = _state_names(rule)
            keys = [at + name for name in names[sort] if not self._ignores(at + name)]
            absent = [key for key in keys if key not in members]
            if absent == keys and (
                self.scalar_types is not None
                or not rule.enabled
                or param.array is None
                or self.source.read(at + "t") == 0
            ):
                self._stateless.update(keys)  # It was frozen, or had not been updated yet.
            elif absent and self.strict:
                raise MissingKeyError(self._missing(absent[0]))
            elif param.array is not None and type(rule).__module__.startswith("chainer."):
                for key in set(keys) - set(absent):
                    if members[key].shape != param.shape and not members[key].is_none:
                        raise SnapshotError(
                            f"{self.source.name} does not fit: {key} has shape "
                            f"{members[key].shape} in the file and {param.shape} here."
                        )

    def other_path(self, key: str) -> str | None:
        """Return a ``path`` under which the file has what the object asks for as ``key``."""
        tail = "/" + key[len(self.path) :]
        elsewhere = [name for name in self.source.members if ("/" + name).endswith(tail)]
        return elsewhere[-1][: 1 - len(tail)] if elsewhere else None

    def _missing(self, key: str) -> str:
        message = f"{self.source.name} does not fit: it has no {key}."
        if self.scalar_types is not None:
            return f"{message} Resume with the model and extensions that it was saved with."
        if not self.for_load_npz:
            return f"{message} Use the model and extensions that it was saved with."
        other, own = self.other_path(key), key[len(self.path) :]
        if other is not None:
            return f"{message} It has {other}{own}: pass path={other!r}."
        if own.startswith("updater/") and not any("updater/" in n for n in self.source.members):
            return (
                f"{message} It is not a trainer's snapshot, but the file of a model or another "
                "single object. Load it into that, as in load_npz(file, model)."
            )
        return f"{message} To load only the keys that it has, pass strict=False."


def scalar_types(values: Mapping[str, Any]) -> dict[str, str]:
    """Note the scalars and list items that are not Python's: float32 and float add differently."""
    kinds = {}
    for key, value in values.items():
        if getattr(value, "shape", None) == ():
            kinds[key] = "numpy" if isinstance(value, numpy.generic) else "array"
        elif isinstance(value, (list, tuple)) and value and hasattr(value[0], "dtype"):
            kinds[key] = "numpy"
    return kinds


def _overflows(saved: numpy.ndarray, dtype: numpy.dtype) -> bool:
    """Say whether a cast would wrap an integer around, or make a finite number infinite."""
    if dtype.kind in "iu":
        limits = numpy.iinfo(dtype)
        return int(saved.min(initial=0)) < limits.min or int(saved.max(initial=0)) > limits.max
    with numpy.errstate(over="ignore"):
        return bool((numpy.isinf(saved.astype(dtype)) & numpy.isfinite(saved)).any())


def _converts(saved: numpy.ndarray, kind: type) -> bool:
    """Say whether ``kind(saved)`` keeps the value. ``bool`` and ``str`` would take anything."""
    if kind in (bool, str):
        return saved.shape == () and saved.dtype.kind in _DTYPE_KINDS[kind]
    whole = kind is int and saved.dtype.kind in "iu"
    return whole or saved.dtype.kind not in "iufc" or bool(numpy.can_cast(saved.dtype, kind))


def _state_names(rule: Any) -> list[str]:
    # A rule names its state only by making it, so make it on a copy, as Chainer does.
    twin = copy.copy(rule)
    twin._state = {}
    one = numpy.empty(1, numpy.float32)
    twin.init_state(chainer.Variable(one, grad=one))
    return list(twin._state)
