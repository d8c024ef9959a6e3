"""Links, optimizers and iterators that an updater, an extension or a hook holds, and never saves.

Examples are the replicas of ``ParallelUpdater``, an averaged model and an evaluator's iterators.
The script did not ask for them to be saved, so one that does not fit is a warning and no error.
"""

from __future__ import annotations

import copy
from typing import Any, Callable, Mapping, Union

import chainer

from chainer_ext._chainer import layout, saving
from chainer_ext._chainer.patches import safe_to_serialize
from chainer_ext._chainer.state.gradients import Gradients
from chainer_ext._chainer.state.hyperparams import Hyperparams
from chainer_ext._chainer.state.links import LinkState
from chainer_ext._chainer.state.optimizers import OptimizerState
from chainer_ext._chainer.undo import providing
from chainer_ext._npz.arrays import is_array
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state.baseline import Baseline
from chainer_ext._state.changes import Changes
from chainer_ext._state.holders import Kind, Role
from chainer_ext._state.stateful import Loading, Notes, Stateful
from chainer_ext._store import tree

_Part = Union[LinkState, OptimizerState, Hyperparams, Gradients]
_WANTED = (chainer.Link, chainer.Optimizer, chainer.dataset.Iterator)


class HeldObjects(Stateful):
    """They are among the baseline's holders, or the run has made them since.

    Their arrays are kept in the document. So they can be restored again after the extensions'
    initializers, which is where many of them are made.

    Args:
        saved_elsewhere: Returns the objects that other parts save.
    """

    def __init__(
        self, baseline: Baseline, changes: Changes, saved_elsewhere: Callable[[], list[Any]]
    ) -> None:
        self._baseline, self._changes = baseline, changes
        self._saved_elsewhere = saved_elsewhere
        self._found: dict[str, tuple[Any, dict[str, _Part]]] = {}

    def find(self) -> dict[str, Any]:
        """Return the objects by path, with the links first."""
        own = self._baseline.of_kind(Kind.SERIALIZABLE, Role.OWN).items()
        found = {p: o for p, o in [*own, *self._changes.made_by_run.items()] if _is_wanted(o)}
        others = [layout.unwrap(layout.unwrap_iterator(obj)) for obj in self._saved_elsewhere()]
        skipped = set(map(id, others))
        inside: set[int] = set()
        for link in (obj for obj in [*others, *found.values()] if isinstance(obj, chainer.Link)):
            if id(link) not in inside:
                inside.update(map(id, link.links(skipself=True)))
        skipped |= inside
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
        self.restore_again(saved, loading if loading.live else Notes())

    def restore_again(self, saved: Mapping[str, Any] | None, notes: Notes) -> None:
        """Restore what is there and fits, and add a warning to ``notes`` for the rest."""
        self.find()
        for path, state in (saved or {}).items():
            obj = self._baseline.find(path)
            if state["class"] == "_HookArrays":  # As release 0828f19 stored a hook's arrays.
                getattr(obj, "__dict__", {}).update(copy.deepcopy(state["values"]["arrays"]))
                continue
            try:
                _require_fit(obj, state)
                parts = self._found[path][1] if path in self._found else _more_parts(path, obj)
                with safe_to_serialize(obj):
                    obj.serialize(providing(state["values"]))
                for name, part in parts.items():
                    notes.messages.extend(part.apply(state[name]) or [])
            except SnapshotError as error:
                # An evaluator starts its iterator afresh in any case.
                if not (state["class"] in vars(chainer.iterators) and path.startswith("extension")):
                    notes.warnings.append(f"{path} is not restored, as {error}.")


def _is_wanted(obj: Any) -> bool:
    return isinstance(obj, _WANTED) and getattr(obj, "target", True) is not None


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
    if obj is None or getattr(obj, "target", obj) is None:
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
