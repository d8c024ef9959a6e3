"""The randomness around a trainer that Chainer does not save: generators and random splits."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import types
from typing import Any, Iterator, Mapping

import chainer
import numpy

from chainer_ext._chainer import layout
from chainer_ext._control import generators
from chainer_ext._log import logger
from chainer_ext._storage.errors import SnapshotError

_PREFETCHING = (chainer.iterators.MultiprocessIterator, chainer.iterators.MultithreadIterator)
_DATASET_DEPTH = 5
_FEW = 16  # A longer list in a dataset is data, not structure.


class DataState:
    """Finds, once, the generators and splits that some iterators and other objects hold.

    Args:
        iterators: Their order samplers and datasets are searched in depth.
        holders: Only their own attributes are searched, like the iterators' and the script's.
    """

    def __init__(self, iterators: Mapping[str, Any], holders: Mapping[str, Any]) -> None:
        self._iterators = {name: layout.unwrap_iterator(it) for name, it in iterators.items()}
        owners = {**holders, **self._iterators, "__main__": sys.modules["__main__"]}
        for name, iterator in self._iterators.items():
            for part in ("order_sampler", "dataset"):
                owners.update(_parts(f"{name}.{part}", getattr(iterator, part, None), set()))
        self._splits = {
            name: owner
            for name, owner in owners.items()
            if isinstance(owner, chainer.datasets.SubDataset) and owner._order is not None
        }
        self._generators = {
            f"{name}.{key}": (owner, key)
            for name, owner in owners.items()
            for key, value in _children(owner).items()
            if isinstance(value, generators.KINDS) and not isinstance(value, random.SystemRandom)
        }

    def capture(self) -> dict[str, Any]:
        return {
            "sizes": self._sizes(),
            # scatter_dataset and split_dataset_random split anew at each launch, unless seeded.
            "splits": {name: numpy.asarray(split._order) for name, split in self._splits.items()},
            "generators": {
                name: (type(generator).__name__, generators.get_state(generator))
                for name, generator in self._present_generators().items()
            },
            "global": generators.get_global_state(),
        }

    def check(self, state: Mapping[str, Any], file: str, names: Mapping[str, Any]) -> None:
        """Refuse the snapshot if the dataset of an iterator in ``names`` has changed its size."""
        for name, size in self._sizes().items():
            if name in names and state["sizes"].get(name, size) != size:
                raise SnapshotError(
                    f"{file} does not fit: the dataset size of iterator {name!r} is "
                    f"{state['sizes'][name]} in the file and {size} here. Resume with the same "
                    "data, or start a new run and load only the model with load_npz."
                )

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, order in state["splits"].items():
            if name in self._splits and len(self._splits[name]._order) == len(order):
                self._splits[name]._order = order
        present = self._present_generators()
        for name, (kind, saved) in state["generators"].items():
            if name in present and type(present[name]).__name__ == kind:
                generators.set_state(present[name], saved)
        generators.set_global_state(state["global"])

    def _present_generators(self) -> dict[str, Any]:
        found = {name: _children(owner).get(key) for name, (owner, key) in self._generators.items()}
        return {name: value for name, value in found.items() if isinstance(value, generators.KINDS)}

    def _sizes(self) -> dict[str, int]:
        return {
            name: len(iterator.dataset)
            for name, iterator in self._iterators.items()
            if hasattr(getattr(iterator, "dataset", None), "__len__")
        }


def warn_of_prefetching(iterators: Mapping[str, Any]) -> None:
    """Say, in one line, which iterators draw their order at a moment that cannot be saved."""
    names = [
        name
        for name, iterator in iterators.items()
        if isinstance(layout.unwrap_iterator(iterator), _PREFETCHING)
        and iterator.order_sampler is not None
        and not hasattr(iterator.order_sampler, "_has_no_state")
    ]
    if names:
        logger.warning(
            "Iterator %s shuffles ahead of the training, so a resume may not be exact. Give it "
            "order_sampler=chainer_ext.ChainedOrderSampler(seed), or shuffle=False.",
            ", ".join(map(repr, names)),
        )


def _parts(name: str, obj: Any, seen: set[int], depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > _DATASET_DEPTH or id(obj) in seen or isinstance(obj, (type, types.ModuleType)):
        return
    seen.add(id(obj))
    yield name, obj
    for key, child in _children(obj).items():
        yield from _parts(f"{name}.{key}", child, seen, depth + 1)


def _children(obj: Any) -> dict[Any, Any]:
    """Return what an object holds; for a function, what it refers to."""
    if isinstance(obj, (list, tuple)):
        return dict(enumerate(obj)) if len(obj) <= _FEW else {}
    if isinstance(obj, dict):
        return dict(obj) if len(obj) <= _FEW else {}
    if isinstance(obj, functools.partial):
        return {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    if isinstance(obj, (types.MethodType, types.BuiltinMethodType)):
        return {"self": obj.__self__}
    if isinstance(obj, types.FunctionType):
        code, known = obj.__code__, obj.__globals__
        found = {name: known[name] for name in code.co_names if name in known}
        for name, cell in zip(code.co_freevars, obj.__closure__ or ()):
            with contextlib.suppress(ValueError):  # It has no value yet.
                found[name] = cell.cell_contents
        return {**found, **dict(enumerate(obj.__defaults__ or ())), **(obj.__kwdefaults__ or {})}
    return dict(getattr(obj, "__dict__", {}))
