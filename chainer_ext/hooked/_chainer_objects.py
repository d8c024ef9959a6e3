"""Chainer's links, optimizers and iterators in a loop's snapshot. Imported only if there is one."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping

import chainer

from chainer_ext._chainer import layout, link_state, optimizer_state, saving
from chainer_ext._chainer.cuda_random import CudaRandom
from chainer_ext._chainer.hyperparams import Hyperparams
from chainer_ext._chainer.loading import Loader, scalar_types
from chainer_ext._chainer.patches import safe_to_serialize
from chainer_ext._chainer.undo import Provider, Undo
from chainer_ext._npz.arrays import copy_into, is_array
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._run.generators import CudaSeeds
from chainer_ext._run.ranks import Ranks
from chainer_ext._store import tree


class ChainerObjects:
    """Objects with a ``serialize`` method, each under its name."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.links = {n: o for n, o in objects.items() if isinstance(o, chainer.Link)}
        self.optimizers = {
            n: o for n, o in objects.items() if isinstance(layout.unwrap(o), chainer.Optimizer)
        }
        # A link gives its parameters their shapes, which its optimizer's state then needs.
        self._objects = {**self.links, **objects}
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

    def capture(self) -> tuple[tree.Arrays, dict[str, Any]]:
        values = {}
        for name, obj in self._objects.items():
            values.update(saving.collect(obj, f"{name}/"))
        return saving.as_arrays(values), {
            "scalar_types": scalar_types(values),
            "optimizers": {n: optimizer_state.capture(o) for n, o in self.optimizers.items()},
            "links": {name: link_state.capture(link) for name, link in self.links.items()},
            "hyperparams": self._hyperparams.capture(),
            "cuda_seed": self._seeds.base,
        }

    def restore(self, ranks: Ranks, source: Any, state: Mapping[str, Any]) -> list[str]:
        """Restore all the objects of every rank, or none. Returns lines to tell the user."""
        with contextlib.ExitStack() as stack:
            ranks.run_on_all(lambda: self._load(source, state, stack))
        for name, optimizer in self.optimizers.items():
            optimizer_state.restore(optimizer, state["optimizers"][name])
        self._seeds.base = state["cuda_seed"]
        return self._hyperparams.restore(state["hyperparams"])

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """Undo, when the block ends, whatever it did to the objects and their hyperparameters."""
        settings = Hyperparams(self.optimizers)
        with contextlib.ExitStack() as stack:
            stack.callback(settings.restore, settings.capture())
            for link in self.links.values():
                stack.callback(link_state.restore, link, link_state.capture(link))
            for obj in self._objects.values():
                rollback = Undo(obj, "")
                rollback.keep_arrays(needed=True)
                stack.callback(rollback.restore)
            yield

    def _load(self, source: Any, state: Mapping[str, Any], stack: contextlib.ExitStack) -> None:
        for name in self._objects:
            if not state or (name in self.optimizers and name not in state["optimizers"]):
                raise SnapshotError(
                    f"{source.name} does not fit: it has no {name!r}. Resume with the objects "
                    "that it was saved with."
                )
        for name, optimizer in self.optimizers.items():
            optimizer_state.check(optimizer, state["optimizers"][name], name, source.name)
        for name, obj in self._objects.items():
            loader = Loader(source, f"{name}/", scalar_types=state["scalar_types"])
            # A later object, or another rank's, may yet turn out not to fit.
            stack.enter_context(loader.checked(obj)).keep_arrays(needed=True)
            loader.apply(obj)
            if name in self.links:
                stack.enter_context(_link_state_back_on_failure(obj))
                link_state.restore(obj, state["links"].get(name, {}))
                _refuse_other_parameters(source, obj, loader.path)

    def _params(self) -> list[Any]:
        return [param for link in self.links.values() for param in link.params()]


@contextlib.contextmanager
def _link_state_back_on_failure(link: Any) -> Iterator[None]:
    before = link_state.capture(link)
    try:
        yield
    except BaseException:
        link_state.restore(link, before)
        raise


def _refuse_other_parameters(source: Any, link: Any, path: str) -> None:
    own = saving.collect(link, path)
    for key in source.members:
        if key.startswith(path) and key not in own:
            raise SnapshotError(
                f"{source.name} does not fit: it has {key}, which this model lacks. Resume with "
                "the model that it was saved with."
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
