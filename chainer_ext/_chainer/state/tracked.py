"""The part for the objects with a ``serialize`` method that a script tracks."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import chainer

from chainer_ext._chainer import layout, saving
from chainer_ext._chainer.patches import safe_to_serialize
from chainer_ext._chainer.state.gradients import Gradients
from chainer_ext._chainer.state.hyperparams import Hyperparams
from chainer_ext._chainer.state.links import LinkState
from chainer_ext._chainer.state.optimizers import OptimizerState
from chainer_ext._chainer.state.serialized import Serialized
from chainer_ext._chainer.undo import providing
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state.changes import starts_fresh
from chainer_ext._state.stateful import Loading, Stateful, missing_object
from chainer_ext._store import tree


class TrackedObjects(Stateful):
    """The objects with a ``serialize`` method that ``track`` was given or found.

    Each has parts of its own, so the script may track more or fewer of them in the next launch.

    Attributes:
        objects: By path, those that this part saves. An optimizer brings its link along.
        gradients: The watches on the optimizers' gradients.
    """

    def __init__(
        self, objects: Mapping[str, Any], prefix: str, saved_elsewhere: list[Any], needs_all: bool
    ) -> None:
        self._needs_all = needs_all
        found = dict(objects)
        links = [
            obj for obj in (*found.values(), *saved_elsewhere) if isinstance(obj, chainer.Link)
        ]
        saved = {id(param) for link in links for param in link.params()}
        for path, obj in objects.items():
            if isinstance(layout.unwrap(obj), chainer.Optimizer):
                if obj.target is None:
                    raise ValueError(f"Call setup(link) on the optimizer {path!r} first.")
                if not saved.issuperset(map(id, obj.target.params())):
                    found[f"{path}.target"] = obj.target
        # A link gives its parameters their shapes, which its optimizer's state then needs.
        ordered = sorted(found.items(), key=lambda item: not isinstance(item[1], chainer.Link))
        skipped = set(map(id, saved_elsewhere))
        self.objects = {path: obj for path, obj in ordered if id(obj) not in skipped}
        self.links = {p: it for p, it in self.objects.items() if isinstance(it, chainer.Link)}
        self.iterators = {
            path: obj
            for path, obj in self.objects.items()
            if isinstance(layout.unwrap_iterator(obj), chainer.dataset.Iterator)
        }
        self.gradients: list[Gradients] = []
        self._skipped = found.keys() - self.objects.keys()
        self._parts: dict[str, dict[str, Stateful]] = {}
        for path, obj in self.objects.items():
            parts = self._parts[path] = {
                "scalar_types": Serialized({f"{prefix}{path}/": obj}, may_fail_later=True)
            }
            if isinstance(obj, chainer.Link):
                parts["links"] = _StrictLinks({prefix + path: obj})
            elif isinstance(layout.unwrap(obj), chainer.Optimizer):
                self.gradients.append(Gradients(obj))
                parts["optimizers"] = OptimizerState({path: obj}, needs_all=True)
                parts["hyperparams"] = Hyperparams({path: obj})
                parts["gradients"] = self.gradients[-1]

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        return {
            path: {name: part.capture(arrays) for name, part in parts.items()}
            for path, parts in self._parts.items()
        }

    def check(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        for path in self._parts.keys() - (saved or {}).keys() if self._needs_all else ():
            raise missing_object(loading.source.name, path)
        # An optimizer's check gives its link's parameters their shapes, which the link must undo.
        for part, state in self._paired(saved, reversed):
            part.check(state, loading)

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        for part, state in self._paired(saved):
            part.restore(state, loading)
        names = (saved or {}).keys()
        loading.messages.extend(map(starts_fresh, (p for p in self._parts if p not in names)))
        loading.untracked.update(names - self._parts.keys() - self._skipped)

    def _paired(
        self, saved: Mapping[str, Any] | None, order: Callable[[Any], Any] = list
    ) -> list[tuple[Stateful, Any]]:
        """Return each part with its saved state. ``order`` is for the parts of one object."""
        return [
            (part, saved[path].get(name))
            for path, parts in self._parts.items()
            if saved and path in saved
            for name, part in order(parts.items())
        ]


class _StrictLinks(LinkState):
    """Refuses a file with values that a link lacks, even once its hooks have made theirs."""

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        super().restore(saved, loading)
        for name, link in self._models.items():
            own = saving.collect(link, f"{name}/")
            for key in loading.source.members:
                if key.startswith(f"{name}/") and key not in own:
                    raise SnapshotError(
                        f"{loading.source.name} does not fit: it has {key}, which this model "
                        "lacks. Resume with the model that it was saved with."
                    )


def restore_iterator(iterator: Any, values: Mapping[str, Any]) -> None:
    """Put an iterator where it was when ``saving.collect`` gave ``values``."""
    state: Any = getattr(iterator, "_state", None)
    if getattr(state, "order", None) is not None and "order" in values:
        # Chainer loads the order in place, and the run may have resized the dataset.
        iterator._state = state._replace(order=values["order"].copy())
    with safe_to_serialize(iterator):
        iterator.serialize(providing(values))
