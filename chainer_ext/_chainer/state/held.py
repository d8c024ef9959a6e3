"""Links, optimizers and iterators that an updater, an extension or a hook holds, and never saves.

Examples are the replicas of ``ParallelUpdater``, an averaged model and an evaluator's iterators.
The script did not ask for them to be saved, so one that does not fit is a warning and no error.
"""

from __future__ import annotations

import copy
from typing import Any, Callable, Mapping, Union

import chainer
import numpy

from chainer_ext._chainer import layout, saving
from chainer_ext._chainer.patches import safe_to_serialize
from chainer_ext._chainer.state.gradients import Gradients
from chainer_ext._chainer.state.hyperparams import Hyperparams
from chainer_ext._chainer.state.links import LinkState
from chainer_ext._chainer.state.optimizers import OptimizerState
from chainer_ext._chainer.undo import providing
from chainer_ext._npz.arrays import is_array
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state.search import Search
from chainer_ext._state.stateful import Loading, Notes, Stateful
from chainer_ext._store import tree

_Part = Union[LinkState, OptimizerState, Hyperparams, Gradients]
_WANTED = (chainer.Link, chainer.Optimizer, chainer.dataset.Iterator)
# A search of a trainer's parts stops at these, which lead to everything or are saved whole.
BOUNDARIES = (
    *(chainer.Link, chainer.Optimizer, chainer.Variable),
    *(chainer.Reporter, chainer.training.Trainer),
)


class HeldObjects(Stateful):
    """They are searched for at each use, as the run may make or replace them.

    Their arrays are kept in the document. So `apply` can restore them again after the extensions'
    initializers, which is where many of them are made.

    Args:
        holders: Returns, by name, the objects to search.
        saved_elsewhere: Returns the objects that other parts save.
    """

    def __init__(
        self, holders: Callable[[], Mapping[str, Any]], saved_elsewhere: Callable[[], list[Any]]
    ) -> None:
        self._holders = holders
        self._saved_elsewhere = saved_elsewhere
        self._search = Search(_WANTED, (*BOUNDARIES, *_WANTED))
        self._found: dict[str, tuple[Any, dict[str, _Part]]] = {}

    def find(self) -> dict[str, Any]:
        """Search again, and return the objects by path, with the links first."""
        others = [layout.unwrap(layout.unwrap_iterator(obj)) for obj in self._saved_elsewhere()]
        holders, hooks = dict(self._holders()), {}
        for number, optimizer in enumerate(o for o in others if isinstance(o, chainer.Optimizer)):
            for name, hook in layout.hooks(optimizer).items():
                holders[f"hook:{number}:{name}"] = hook
                if not type(hook).__module__.startswith("chainer."):
                    held = hook if hasattr(hook, "serialize") else _HookArrays(hook, optimizer)
                    hooks[f"hook:{number}:{name}"] = held
        found = {**self._search.find(holders), **hooks}
        for path, obj in list(found.items()):
            if isinstance(obj, chainer.Optimizer):
                if obj.target is None:
                    del found[path]
                elif all(obj.target is not other for other in found.values()):
                    found[f"{path}.target"] = obj.target
        skipped = set(map(id, others))
        for link in (obj for obj in others if isinstance(obj, chainer.Link)):
            skipped.update(map(id, link.links()))
        earlier, self._found = self._found, {}
        for path, obj in sorted(found.items(), key=lambda it: not isinstance(it[1], chainer.Link)):
            if id(layout.unwrap_iterator(obj)) not in skipped:
                is_new = path not in earlier or earlier[path][0] is not obj
                self._found[path] = (obj, _more_parts(path, obj)) if is_new else earlier[path]
        return {path: obj for path, (obj, _) in self._found.items()}

    def gradients(self) -> list[Gradients]:
        """Return the watches on the gradients of the optimizers that were last found."""
        every = (part for _, parts in self._found.values() for part in parts.values())
        return [part for part in every if isinstance(part, Gradients)]

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        self.find()
        states: dict[str, Any] = {}
        taken = set(map(id, arrays.values())) if self._found else set()
        for path, (obj, parts) in self._found.items():
            try:
                values = {key: _as_stored(value) for key, value in saving.collect(obj).items()}
            except Exception as error:
                states[path] = {"class": type(obj).__name__, "error": type(error).__name__}
                continue
            # An evaluator's model, say, shares its arrays with the one that is trained.
            shared = [
                key for key, value in values.items() if is_array(value) and id(value) in taken
            ]
            for key in shared:
                del values[key]
            taken.update(map(id, values.values()))
            more = {name: part.capture(arrays) for name, part in parts.items()}
            states[path] = {"class": type(obj).__name__, "values": values, "shared": shared, **more}
        return states

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        # Before the run, it is too early to say that something is missing.
        self.apply(saved or {}, loading if loading.live else Notes())

    def apply(self, saved: Mapping[str, Any], notes: Notes) -> None:
        """Restore what is there and fits, and add a warning to ``notes`` for the rest."""
        self.find()
        for path, state in saved.items():
            obj, parts = self._found.get(path, (None, {}))
            try:
                _require_fit(obj, state)
                with safe_to_serialize(obj):
                    obj.serialize(providing(state["values"]))
                for name, part in parts.items():
                    notes.messages.extend(part.apply(state[name]) or [])
            except SnapshotError as error:
                # An evaluator starts its iterator afresh in any case.
                if not (state["class"] in vars(chainer.iterators) and path.startswith("extension")):
                    notes.warnings.append(f"{path} is not restored, as {error}.")


class _HookArrays:
    """Stands in for the ``serialize`` that a hook lacks. Its numbers count as hyperparameters."""

    def __init__(self, hook: Any, optimizer: chainer.Optimizer) -> None:
        self._attributes = getattr(hook, "__dict__", {})
        self._device = optimizer.target.device

    def serialize(self, serializer: chainer.AbstractSerializer) -> None:
        own = {name: value for name, value in self._attributes.items() if _holds_arrays(value)}
        saved = serializer("arrays", own)
        if saved is not own:
            for name, value in saved.items():
                # Only arrays that were on a GPU go back there.
                self._attributes[name] = self._on_device(value, own.get(name))

    def _on_device(self, value: Any, present: Any) -> Any:
        if isinstance(value, dict):
            moved = copy.copy(present) if isinstance(present, dict) else {}
            moved.update({key: self._on_device(item, None) for key, item in value.items()})
            return moved
        if isinstance(value, (list, tuple)):
            return type(value)(self._on_device(item, None) for item in value)
        stays = not is_array(value) or isinstance(present, numpy.ndarray)
        return value if stays else self._device.send(value)


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, dict):
        has_stable_keys = all(isinstance(key, (str, int)) for key in value)
        return has_stable_keys and _holds_arrays(list(value.values()))
    if isinstance(value, (list, tuple)):
        return bool(value) and all(map(_holds_arrays, value))
    return is_array(value)


def _more_parts(path: str, obj: Any) -> dict[str, _Part]:
    if isinstance(obj, chainer.Link):
        return {"links": LinkState({path: obj})}
    if isinstance(obj, chainer.Optimizer):
        return {
            "optimizers": OptimizerState({path: obj}, needs_all=True),
            "hyperparams": Hyperparams({path: obj}),
            "gradients": Gradients(obj),
        }
    return {}


def _as_stored(value: Any) -> Any:
    is_foreign = isinstance(value, (chainer.Variable, *chainer.get_array_types()))
    return saving.as_array(value) if is_foreign else value


def _require_fit(obj: Any, state: Mapping[str, Any]) -> None:
    if "error" in state:
        raise SnapshotError(f"its serialize method raised {state['error']}")
    if obj is None:
        raise SnapshotError(
            "the script has not made it by the first iteration. Make it in __init__ or initialize"
        )
    if type(obj).__name__ != state["class"]:
        raise SnapshotError(f"it is {state['class']} in the file and {type(obj).__name__} here")
    for key, own in saving.collect(obj).items():
        saved = state["values"].get(key)
        if key not in state["values"] and key not in state["shared"]:
            if isinstance(obj, chainer.Link):
                raise SnapshotError(f"the file has no {key} for it")
        elif is_array(saved) and getattr(own, "shape", saved.shape) != saved.shape:
            raise SnapshotError(
                f"its {key} has shape {saved.shape} in the file and {own.shape} here"
            )
        elif isinstance(saved, str) and not isinstance(own, (str, type(None))):
            raise SnapshotError(f"its {key} would need a pickle. Pass it to track()")
