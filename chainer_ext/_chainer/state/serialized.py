"""Objects with a ``serialize`` method, stored under Chainer's own keys."""

from __future__ import annotations

from typing import Any, Mapping

import chainer

from chainer_ext._chainer import layout, saving
from chainer_ext._chainer.loading import Loader, scalar_types
from chainer_ext._chainer.undo import Undo
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree


class Serialized(Stateful):
    """Saves and loads the objects. Its entry in the document is the types of their scalars.

    Args:
        objects: By the prefix of their keys, such as ``"model/"``.
        may_fail_later: Whether a later part can still refuse the file. The objects' arrays are
            then copied first, to be put back.
    """

    def __init__(self, objects: Mapping[str, Any], *, may_fail_later: bool = False) -> None:
        # A link gives its parameters their shapes, which its optimizer's state then needs.
        links = {at: obj for at, obj in objects.items() if isinstance(obj, chainer.Link)}
        self._objects = {**links, **objects}
        self.may_fail_later = may_fail_later
        self._loaders: list[Loader] = []
        self._undos: list[Undo] = []

    def capture(self, arrays: tree.Arrays) -> dict[str, str]:
        values = self._collect()
        arrays.update(saving.as_arrays(values))
        return scalar_types(values)

    def check(self, saved: Mapping[str, str] | None, loading: Loading) -> None:
        self._loaders = [
            Loader(loading.source, at, allow_pickle=loading.allow_pickle, scalar_types=saved)
            for at in self._objects
        ]
        self._undos = []
        loading.undo.callback(self._undos.clear)
        for loader in self._loaders:
            if loading.live:
                _uninitialize(self._objects[loader.path], loader.path, loading)
            undo = loading.undo.enter_context(loader.checked(self._objects[loader.path]))
            if self.may_fail_later or loader is not self._loaders[-1]:
                undo.keep_arrays(needed=True)
            self._undos.append(undo)
            loading.may_fail |= loader.may_fail

    def restore(self, saved: Mapping[str, str] | None, loading: Loading) -> None:
        loaders, self._loaders = self._loaders, []
        if loading.may_fail:
            for undo in self._undos:
                undo.keep_arrays(needed=True)
        for loader in loaders:
            loader.apply(self._objects[loader.path])

    def _collect(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for prefix, obj in self._objects.items():
            values.update(saving.collect(obj, prefix))
        return values


def _uninitialize(obj: Any, path: str, loading: Loading) -> None:
    """Empty the parameters and update rules that were empty in the snapshot, which a load skips."""
    members, emptied = loading.source.members, []
    for key, param in layout.stored_parameters(obj):
        if path + key in members and members[path + key].is_none and param.raw_array is not None:
            emptied.append((param, "array", param.array))
            param.cleargrad()
    for prefix, _, rule in layout.update_rules(obj):
        keys = [path + prefix + name for name in rule.state or ()]
        if keys and all(key not in members or members[key].is_none for key in keys):
            emptied.append((rule, "_state", rule.state))

    def put_back(kind: object, *_: object) -> None:
        if kind is not None:
            for owner, name, value in emptied:
                setattr(owner, name, value)

    loading.undo.push(put_back)
    for owner, name, _ in emptied:
        setattr(owner, name, None)
