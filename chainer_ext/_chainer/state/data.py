"""The randomness around a trainer that Chainer does not save: generators and random splits."""

from __future__ import annotations

from typing import Any, Container, Mapping

import chainer
import numpy

from chainer_ext._chainer import layout
from chainer_ext._log import logger
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._run.generators import Generators
from chainer_ext._run.stateful import Loading, Stateful
from chainer_ext._store import tree

_PREFETCHING = (chainer.iterators.MultiprocessIterator, chainer.iterators.MultithreadIterator)


class DataState(Stateful):
    """The generators and splits that some iterators and other objects hold.

    Args:
        iterators: Their order samplers and datasets are searched in depth.
        holders: Only their own attributes are searched, like the iterators' and the script's.
        fixed_size: The names of the iterators whose datasets must keep their size.
    """

    def __init__(
        self, iterators: Mapping[str, Any], holders: Mapping[str, Any], fixed_size: Container[str]
    ) -> None:
        self._fixed_size = fixed_size
        self._iterators = {name: layout.unwrap_iterator(it) for name, it in iterators.items()}
        self._generators = Generators({**holders, **self._iterators}, drawn_from(self._iterators))
        self._splits = RandomSplits(self._generators.parts)

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        splits = self._splits.capture()
        return {"sizes": self._sizes(), "splits": splits, **self._generators.capture()}

    def check(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is None:
            return
        for name, size in self._sizes().items():
            if name in self._fixed_size and saved["sizes"].get(name, size) != size:
                raise SnapshotError(
                    f"{loading.source.name} does not fit: the dataset size of iterator {name!r} is "
                    f"{saved['sizes'][name]} in the file and {size} here. Resume with the same "
                    "data, or start a new run and load only the model with load_npz."
                )

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is not None:
            self.apply(saved)

    def apply(self, state: Mapping[str, Any]) -> None:
        """Give the splits and generators the state that `capture` returned."""
        self._splits.restore(state["splits"])
        self._generators.restore(state)

    def _sizes(self) -> dict[str, int]:
        return {
            name: len(iterator.dataset)
            for name, iterator in self._iterators.items()
            if hasattr(getattr(iterator, "dataset", None), "__len__")
        }


class RandomSplits:
    """What ``scatter_dataset`` and ``split_dataset_random`` draw at each launch, unless seeded."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._splits = {
            name: part
            for name, part in parts.items()
            if isinstance(part, chainer.datasets.SubDataset) and part._order is not None
        }

    def capture(self) -> dict[str, Any]:
        return {name: numpy.asarray(split._order) for name, split in self._splits.items()}

    def restore(self, orders: Mapping[str, Any]) -> None:
        for name, order in orders.items():
            if name in self._splits and len(self._splits[name]._order) == len(order):
                self._splits[name]._order = order


def drawn_from(iterators: Mapping[str, Any]) -> dict[str, Any]:
    """Return, by path, what the iterators' batches depend on."""
    return {
        f"{name}.{part}": getattr(iterator, part, None)
        for name, iterator in iterators.items()
        for part in ("order_sampler", "dataset")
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
