"""Puts an object back as it was before a load that failed half-way.

Large arrays are copied only when the load may yet fail: the file looks as if it may not fit, or
the object has a ``serialize`` method of the user's own. Any other load takes no memory for this.
"""

from __future__ import annotations

import contextlib
import copy
import warnings
from typing import Any, Callable, Mapping

import chainer
import numpy

from chainer_ext._chainer import layout
from chainer_ext._chainer.patches import safe_to_serialize
from chainer_ext._chainer.saving import Collector
from chainer_ext._npz.arrays import copy_into, is_array, to_host

_ALWAYS_KEPT_BYTES = 4 << 20
_KNOWN_PACKAGES = ("chainer", "chainermn", "chainer_ext")


class Provider(chainer.Deserializer):
    """Answers a ``serialize`` method with ``fetch(key, present_value)``."""

    def __init__(self, fetch: Callable[[str, Any], Any], path: str) -> None:
        self.fetch = fetch
        self.path = path

    def __getitem__(self, key: str) -> Provider:
        return Provider(self.fetch, f"{self.path}{key.strip('/')}/")

    def __call__(self, key: str, value: Any) -> Any:
        return self.fetch(self.path + key.lstrip("/"), value)

    def verbatim(self, key: str, value: Any) -> Any:
        """Like a call, for a key that keeps its leading slash."""
        return self.fetch(self.path + key, value)


def providing(values: Mapping[str, Any]) -> Provider:
    """Return a deserializer that loads what ``saving.collect`` gave, and leaves the rest alone."""

    def fetch(key: str, value: Any) -> Any:
        if key not in values:
            return value
        if is_array(value) and is_array(values[key]):
            copy_into(value, to_host(values[key]))
            return value
        return copy.deepcopy(values[key])  # The values may be needed again.

    return Provider(fetch, "")


class Undo:
    """The state of ``obj`` now.

    Attributes:
        values: What it serializes, by key.
        is_predictable: Whether a load will ask for these values, and do nothing else with them.
    """

    def __init__(self, obj: Any, path: str) -> None:
        self._obj = obj
        self._path = path
        self._copies: dict[str, numpy.ndarray] = {}
        self.values: dict[str, Any] = {}
        self.is_predictable = False
        # An object that was never filled may be unable to save itself, and can still load.
        with contextlib.suppress(Exception), safe_to_serialize(obj):
            obj.serialize(Collector(self.values, path))
            self.is_predictable = has_only_known_methods(obj)
        self._generator = numpy.random.get_state()  # Initialising a parameter draws numbers.
        self._empty = [param for param in layout.parameters(obj) if param.raw_array is None]
        self._unused = [rule for _, _, rule in layout.update_rules(obj) if rule.state is None]

    def keep_arrays(self, needed: bool) -> None:
        """Copy the arrays, if that is ``needed`` or costs next to nothing."""
        if self._copies:
            return
        arrays = {key: value for key, value in self.values.items() if is_array(value)}
        cheap = len(arrays) <= 256 and sum(a.nbytes for a in arrays.values()) <= _ALWAYS_KEPT_BYTES
        if needed or cheap or not self.is_predictable:
            self._copies = {key: numpy.array(to_host(array)) for key, array in arrays.items()}

    def restore(self) -> None:
        for param in self._empty:
            param.cleargrad()
            param.array = None
        for rule in self._unused:
            rule._state = None  # Chainer has no way to make a rule forget.
        for key, kept in self._copies.items():
            if isinstance(self.values[key], numpy.ndarray) and not self.values[key].flags.writeable:
                continue
            copy_into(self.values[key], kept)
        # Whatever goes wrong here must not hide why the load failed.
        with contextlib.suppress(Exception), warnings.catch_warnings(), safe_to_serialize(
            self._obj
        ):
            warnings.simplefilter("ignore")
            self._obj.serialize(Provider(self.values.get, self._path))
        numpy.random.set_state(self._generator)


def has_only_known_methods(obj: Any) -> bool:
    """Say whether each ``serialize`` method inside ``obj`` is Chainer's, ChainerMN's or ours."""
    parts = [obj, *layout.iterators(obj).values()]
    if isinstance(obj, chainer.Link):
        parts += obj.links()
    if layout.is_real(obj):
        parts += [obj.updater, obj.stop_trigger]
        for entry in layout.extension_entries(obj).values():
            parts += [entry.extension, entry.trigger]
    for optimizer in layout.optimizers(obj).values():
        parts += [layout.unwrap(optimizer), *optimizer.target.links()]
    parts += (rule for _, _, rule in layout.update_rules(obj))
    # Check the classes too: a patch of ours on an instance may call its class's method.
    methods = (getattr(home, "serialize", None) for home in [*parts, *set(map(type, parts))])
    modules = {getattr(method, "__module__", None) or "" for method in methods if method}
    return all(module.partition(".")[0] in _KNOWN_PACKAGES for module in modules)
