"""The part of a snapshot that holds the contents of tracked objects, and restores them in place."""

from __future__ import annotations

import copy
import functools
import json
from typing import Any, Callable, Container, Dict, Mapping

from chainer_ext._log import logger
from chainer_ext._npz.arrays import copy_into, is_array
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state import generators, search
from chainer_ext._state.codec import Decoder, Encoder, items_of, summary
from chainer_ext._state.originals import Kind, Originals
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree
from chainer_ext._store.formats import UPGRADE_TO_LOAD, require_known_format
from chainer_ext._store.record import PREFIX

_FORMAT = 1
OUTLINE, VALUES = PREFIX + "tracked/outline", PREFIX + "tracked/"
_CONTAINERS: dict[Kind, Callable[[], Any]] = {
    Kind.MAPPING: dict,
    Kind.SEQUENCE: list,
    Kind.SET: set,
}


class TrackedValues(Stateful):
    """Each original's contents. An original array is a member of its own, under its path.

    Args:
        prefix: The start of those members' keys.
        elsewhere: The paths of the originals that another part saves.
        parameters: Returns, by name, the parameters that other parts save. A value that is one of
            them, or its array, is saved as a reference.

    Attributes:
        pickle_is_allowed: Whether the script's ``resume`` allows pickles, so it needs no warning.
    """

    def __init__(
        self,
        originals: Originals,
        prefix: str,
        elsewhere: Container[str],
        parameters: Callable[[], Mapping[str, Any]],
    ) -> None:
        self.pickle_is_allowed = False
        self._originals = originals
        self._prefix = prefix
        self._elsewhere = elsewhere
        self._parameters = parameters
        self._has_warned = False
        self._contents: dict[str, tuple[Any, Kind, Any]] = {}
        self._referring: set[str] = set()  # The paths whose contents refer to other originals.

    def capture(self, arrays: tree.Arrays) -> dict[str, Any] | None:
        if not self._originals.objects:
            return None
        paths = {**_references(self._parameters()), **self._originals.paths}
        encoder, outline = Encoder(paths, arrays, VALUES), {}
        for path, (obj, kind) in self._originals.objects.items():
            if kind is Kind.CONSTANT or path in self._elsewhere:
                continue
            content = None
            if kind is Kind.ARRAY:
                arrays[self._prefix + path] = obj
            else:
                content = encoder.encode(_read(obj, kind), path)
            outline[path] = [kind.value, type(obj).__name__, content]
        encoder.finish()
        arrays[OUTLINE] = tree.to_member(outline)
        if encoder.pickled and not (self._has_warned or self.pickle_is_allowed):
            self._has_warned = True
            logger.warning(
                "A tracked value in %s is saved as a pickle. To get it back, the next launch has "
                "to call resume(allow_pickle=True).",
                summary(encoder.pickled),
            )
        return {"format": _FORMAT, "pickled": summary(encoder.pickled)}

    def check(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        self._contents, self._referring = {}, set()
        if saved is None:
            return
        source = loading.source
        require_known_format(
            f"{source.name} has tracked values format", saved["format"], _FORMAT, UPGRADE_TO_LOAD
        )
        if not self._originals.roots:  # Nothing is wanted, so nothing has to be unpickled.
            outline = tree.from_member(source.read(OUTLINE))
            self._contents = dict.fromkeys(outline, (None, Kind.CONSTANT, None))
            return
        if saved["pickled"] and not loading.allow_pickle:
            raise SnapshotError(
                f"{source.name} holds a pickled object in {saved['pickled']}, and unpickling can "
                "run any code. If you trust the file, call resume(allow_pickle=True)."
            )
        outline = tree.from_member(source.read(OUTLINE))
        targets = _Targets(self._parameters())
        targets.update((path, obj) for path, (obj, _) in self._originals.objects.items())
        for path, (kind, class_name, _) in outline.items():
            targets[path] = self._target(path, Kind(kind), class_name, loading)
        decoder = Decoder(targets, source.read, VALUES)
        try:
            if saved["pickled"]:
                decoder.unpickle()
            for path, (kind, _, content) in outline.items():
                before = decoder.references
                self._contents[path] = targets[path], Kind(kind), decoder.decode(content)
                if decoder.references > before:
                    self._referring.add(path)
        except Exception as error:  # A pickle can raise anything.
            raise SnapshotError(
                f"{source.name} does not fit: a tracked value cannot be rebuilt ({error!r}). "
                "Resume with the objects and classes that it was saved with."
            ) from error

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        contents, self._contents = self._contents, {}
        present = {path: it for path, it in contents.items() if it[0] is not None}
        # The user's own methods may still refuse, so they come first and can be undone.
        for obj, kind, content in present.values():
            if kind in (Kind.STATE_DICT, Kind.SERIALIZABLE):
                before = copy.deepcopy(_read(obj, kind))
                loading.undo.push(functools.partial(_undo, obj, kind, before))
                _write(obj, kind, content)
        arrays = {}
        for path, (obj, kind, content) in present.items():
            if kind is Kind.ARRAY:
                arrays[self._prefix + path] = obj
            elif kind not in (Kind.STATE_DICT, Kind.SERIALIZABLE):
                _write(obj, kind, content)
            if kind is Kind.INSTANCE and loading.live:
                had = {*content[1], *self._originals.attributes[path]}
                for name in search.attributes(obj).keys() - had:
                    object.__delattr__(obj, name)
        loading.source.read_many({key: a for key, a in arrays.items() if _is_writable(a)})
        for path, (obj, kind, content) in present.items():
            # A method may have copied from an original that was not yet restored.
            if kind in (Kind.STATE_DICT, Kind.SERIALIZABLE) and path in self._referring:
                _write(obj, kind, content)
        roots = self._originals.roots
        if roots and loading.predates_launch:
            loading.messages.append(
                "That snapshot is of an earlier launch. If the script has changed a tracked object "
                "after resume(), the rollback undoes that too."
            )
        loading.messages.extend(
            starts_fresh(path)
            for path in roots
            if path in self._originals.objects and path not in contents
            if path not in self._elsewhere
        )
        for path in contents:
            if "/" not in path and path not in roots:
                loading.warnings.append(is_not_tracked(loading.source.name, path))

    def _target(self, path: str, kind: Kind, class_name: str, loading: Loading) -> Any:
        """Return the object to restore the saved original into, or ``None`` if there is none."""
        source = loading.source
        obj, own_kind = self._originals.objects.get(path, (None, None))
        own, saved = type(obj).__name__, class_name
        if kind is Kind.ARRAY and own_kind is kind:
            member = source.members[self._prefix + path]
            pair: tuple[Any, Any] = obj, member
            own, saved = (f"{array.dtype} of shape {array.shape}" for array in pair)
        if own_kind is kind and own == saved:
            return obj
        root = path.partition("/")[0]
        if root not in self._originals.roots:
            return None
        # What the script fills in before it calls track() may differ between launches.
        if root != path and kind is Kind.ARRAY and own_kind is None:
            return source.read(self._prefix + path)
        if root != path and kind in _CONTAINERS and type(_CONTAINERS[kind]()).__name__ == saved:
            return _CONTAINERS[kind]()
        raise SnapshotError(
            f"{source.name} does not fit: the tracked {path} is {saved} in the file and "
            f"{'missing' if own_kind is None else own} here. Resume with the objects that it was "
            "saved with."
        )


def _references(parameters: Mapping[str, Any]) -> dict[int, str]:
    """Return, by ``id``, a path for each parameter and for its array. No original's is like it."""
    paths = {id(param): json.dumps([name]) for name, param in parameters.items()}
    for name, param in parameters.items():
        if param.array is not None:
            paths[id(param.array)] = json.dumps([name, param.shape])
    return paths


class _Targets(Dict[str, Any]):
    """The originals by path. It also follows the paths of `_references`."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        super().__init__()
        self._parameters = parameters

    def __missing__(self, path: str) -> Any:
        if not path.startswith("["):
            raise KeyError(path)
        name, *shape = json.loads(path)
        param = self._parameters[name]
        if shape and param.array is None:  # Its own part is about to fill it.
            param.initialize(tuple(shape[0]))
        return param.array if shape else param


def starts_fresh(path: str) -> str:
    return f"{path} is tracked but not in the snapshot, and starts fresh."


def is_not_tracked(file: str, path: str) -> str:
    return (
        f"{file} holds {path}, which this run does not track, so the training goes on without it. "
        "Call track() before resume()."
    )


def _read(obj: Any, kind: Kind) -> Any:
    """Return the contents of an original, in a new container."""
    if kind is Kind.STATE_DICT:
        state = obj.state_dict()
        return copy.copy(state) if isinstance(state, dict) else state
    if kind is Kind.SERIALIZABLE:
        values: dict[str, Any] = {}
        obj.serialize(_Serializer(values.setdefault))
        return values
    if kind is Kind.GENERATOR:
        return generators.get_state(obj)
    if kind is Kind.VARIABLE:
        return obj.array
    items = None
    if kind is not Kind.INSTANCE:
        items = dict(obj.items()) if kind is Kind.MAPPING else items_of(obj)
    return items, search.attributes(obj)


def _write(obj: Any, kind: Kind, content: Any) -> None:
    if kind is Kind.STATE_DICT:
        obj.load_state_dict(content)
    elif kind is Kind.SERIALIZABLE:
        obj.serialize(_Serializer(functools.partial(_fetch, content)))
    elif kind is Kind.GENERATOR:
        generators.set_state(obj, content)
    elif kind is Kind.VARIABLE:
        obj.array = content
    else:
        items, attributes = content
        if items is not None:
            obj.clear()
        if kind is Kind.MAPPING:
            for key, value in items.items():
                obj[key] = value
        elif items is not None:
            (obj.update if kind is Kind.SET else obj.extend)(items)
        for name, value in attributes.items():
            object.__setattr__(obj, name, value)


def _undo(obj: Any, kind: Kind, before: Any, error_type: object, *_: object) -> None:
    if error_type is not None:
        _write(obj, kind, before)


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
