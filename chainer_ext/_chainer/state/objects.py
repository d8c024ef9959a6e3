"""The parts for Chainer's objects that a script hands over by name, outside a trainer."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping

import chainer

from chainer_ext._chainer import layout, saving
from chainer_ext._chainer.cuda_random import CudaRandom
from chainer_ext._chainer.patches import safe_to_serialize
from chainer_ext._chainer.state.hyperparams import Hyperparams
from chainer_ext._chainer.state.links import LinkState
from chainer_ext._chainer.state.optimizers import OptimizerState
from chainer_ext._chainer.state.serialized import Serialized
from chainer_ext._chainer.undo import Provider, Undo
from chainer_ext._npz.arrays import copy_into, is_array
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._run.generators import CudaSeeds
from chainer_ext._run.stateful import Loading, Stateful, Value, missing_object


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

    def cuda_random(self) -> CudaRandom:
        return CudaRandom(self._params(), self._seeds)

    def parts(self) -> dict[str, Stateful]:
        """Return the parts by path, in the order to restore them."""
        return {
            "scalar_types": _NamedObjects(self._objects),
            "links": _StrictLinks(self.links),
            "optimizers": OptimizerState(self.optimizers, needs_all=False),
            "hyperparams": self._hyperparams,
            "cuda_seed": Value.attribute(self._seeds, "base"),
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

    def fetch(key: str, value: Any) -> Any:
        saved = values.get(key, value)
        if is_array(value) and is_array(saved):
            copy_into(value, saved)
            return value
        return saved

    with safe_to_serialize(iterator):
        iterator.serialize(Provider(fetch, ""))
