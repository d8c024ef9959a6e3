"""The parts for Chainer's objects that a script hands over by name, outside a trainer."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping
from urllib.parse import quote

import chainer

from chainer_ext._chainer import layout, saving
from chainer_ext._chainer.cuda_random import CudaRandom
from chainer_ext._chainer.patches import safe_to_serialize
from chainer_ext._chainer.state.gradients import Gradients
from chainer_ext._chainer.state.hyperparams import Hyperparams
from chainer_ext._chainer.state.links import LinkState
from chainer_ext._chainer.state.optimizers import OptimizerState
from chainer_ext._chainer.state.serialized import Serialized
from chainer_ext._chainer.undo import Undo, providing
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state.generators import CudaSeeds
from chainer_ext._state.stateful import Loading, Stateful, Value, missing_object
from chainer_ext._state.tracked_values import is_not_tracked, starts_fresh
from chainer_ext._store import tree


class ChainerObjects:
    """Objects with a ``serialize`` method, each under its name."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.links = {n: o for n, o in objects.items() if isinstance(o, chainer.Link)}
        self.optimizers = {
            n: o for n, o in objects.items() if isinstance(layout.unwrap(o), chainer.Optimizer)
        }
        self._objects = objects
        saved = {id(param) for param in self._params()}
        for name, optimizer in self.optimizers.items():
            if optimizer.target is None:
                raise ValueError(f"Call setup(link) on the optimizer {name!r} first.")
            if not saved.issuperset(map(id, optimizer.target.params())):
                raise ValueError(
                    f"An optimizer does not save its link's weights. Add the link of {name!r} to "
                    "objects."
                )
        self._hyperparams = Hyperparams(self.optimizers)
        self._seeds = CudaSeeds()
        self.gradients = {name: Gradients(o) for name, o in self.optimizers.items()}

    def cuda_random(self) -> CudaRandom:
        return CudaRandom(self._params(), self._seeds)

    def weight_keys(self) -> set[str]:
        """Return the keys of the links' parameters."""
        return {name + path for name, link in self.links.items() for path, _ in link.namedparams()}

    def parts(self) -> dict[str, Stateful]:
        """Return the parts by path, in the order to restore them."""
        return {
            "scalar_types": _NamedObjects(self._objects),
            "links": _StrictLinks(self.links),
            "optimizers": OptimizerState(self.optimizers, needs_all=False),
            "hyperparams": self._hyperparams,
            **{f"gradients/{quote(name, safe='')}": it for name, it in self.gradients.items()},
            "cuda_seed": Value.attribute(self._seeds, "base"),
            "cuda_devices": Value.attribute(self._seeds, "devices"),
        }

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """Undo, when the block ends, whatever it did to the objects and their hyperparameters."""
        settings, links = Hyperparams(self.optimizers), LinkState(self.links)
        with contextlib.ExitStack() as stack:
            stack.callback(settings.apply, settings.capture({}))
            stack.callback(links.apply, links.capture({}))
            for obj in {**self.links, **self._objects}.values():
                undo = Undo(obj, "")
                undo.keep_arrays(needed=True)
                stack.callback(undo.restore)
            yield

    def _params(self) -> list[Any]:
        return [param for link in self.links.values() for param in link.params()]


class TrackedChainerObjects(Stateful):
    """The objects with a ``serialize`` method that ``track`` was given or found.

    Each has parts of its own, so the script may track more or fewer of them in the next launch.

    Attributes:
        objects: By path, those that this part saves. An optimizer brings its link along.
        gradients: The watches on the optimizers' gradients.
    """

    def __init__(self, objects: Mapping[str, Any], prefix: str, saved_elsewhere: list[Any]) -> None:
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
        self.gradients: list[Gradients] = []
        self._skipped = found.keys() - self.objects.keys()
        self._parts: dict[str, dict[str, Stateful]] = {}
        for path, obj in self.objects.items():
            parts = self._parts[path] = {"scalar_types": _NamedObjects({prefix + path: obj})}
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
        for part, state in reversed(self._paired(saved)):
            part.check(state, loading)

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        for part, state in self._paired(saved):
            part.restore(state, loading)
        names = (saved or {}).keys()
        loading.messages.extend(map(starts_fresh, (p for p in self._parts if p not in names)))
        for path in sorted(names - self._parts.keys() - self._skipped):
            loading.warnings.append(is_not_tracked(loading.source.name, path))

    def _paired(self, saved: Mapping[str, Any] | None) -> list[tuple[Stateful, Any]]:
        return [
            (part, saved[path].get(name))
            for path, parts in self._parts.items()
            if saved and path in saved
            for name, part in parts.items()
        ]


class _NamedObjects(Serialized):
    """Each object's keys start with its name."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        super().__init__({f"{name}/": obj for name, obj in objects.items()}, may_fail_later=True)

    def check(self, saved: Mapping[str, str] | None, loading: Loading) -> None:
        if saved is None:  # The file was saved with no such object at all.
            raise missing_object(loading.source.name, next(iter(self._objects))[:-1])
        super().check(saved, loading)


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
    with safe_to_serialize(iterator):
        iterator.serialize(providing(values))
