"""The randomness around a trainer that Chainer does not save: generators and random splits."""

from __future__ import annotations

from typing import Any, Mapping

import chainer
import numpy

from chainer_ext._chainer import layout
from chainer_ext._chainer.state.held import BOUNDARIES
from chainer_ext._log import logger
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state.generators import Generators, make_search, not_restored
from chainer_ext._state.search import Search, is_known
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_EVERY_LINKS = frozenset(vars(chainer.Chain()))
_PREFETCHING = (chainer.iterators.MultiprocessIterator, chainer.iterators.MultithreadIterator)


class DataState(Stateful):
    """The generators and splits that some iterators and other objects hold.

    Args:
        iterators: They are searched in depth, with their order samplers and datasets.
        searched: More objects to search in depth.
        links: Each is searched apart from its sublinks and variables.
        fixed_sizes: For the iterators whose datasets must keep their size, the script's size.
        earlier: The part that this one replaces, whose walk of the data it need not repeat.
    """

    def __init__(
        self,
        iterators: Mapping[str, Any],
        searched: Mapping[str, Any],
        links: Mapping[str, chainer.Link],
        fixed_sizes: Mapping[str, int],
        earlier: DataState | None = None,
    ) -> None:
        self._fixed_sizes = fixed_sizes
        self._search: Search = earlier._search if earlier else make_search(BOUNDARIES)
        self._iterators = {name: layout.unwrap_iterator(it) for name, it in iterators.items()}
        self._generators = Generators(
            {**links, **searched, **self._iterators},
            {**drawn_from(self._iterators), **self._iterators, **searched},
            self._search,
            lambda: {name: _own_attributes(link) for name, link in links.items()},
        )
        self._splits = RandomSplits(self._generators.parts)

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        return {
            "sizes": layout.dataset_sizes(self._iterators),
            "scripted_sizes": dict(self._fixed_sizes),
            "splits": self._splits.capture(),
            **self._generators.capture(),
        }

    def check(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is None:
            return
        for name, size in self._other_sizes(saved).items():
            if saved.get("scripted_sizes", {}).get(name) != self._fixed_sizes[name]:
                raise SnapshotError(
                    f"{loading.source.name} does not fit: the dataset size of iterator {name!r} is "
                    f"{saved['sizes'][name]} in the file and {size} here. Resume with the same "
                    "data, or start a new run and load only the model with load_npz."
                )
            # The run itself resized it. `require_sizes` will see whether that is restored.
            _make_room_for_order(self._iterators[name], name, loading)

    def require_sizes(self, saved: Mapping[str, Any], file: str) -> None:
        """Once all is restored, refuse to go on with a dataset that has not got its size back."""
        for name, size in self._other_sizes(saved).items():
            if saved["sizes"][name] != saved.get("scripted_sizes", saved["sizes"]).get(name):
                raise SnapshotError(
                    f"{file} does not fit: the run had changed the dataset size of iterator "
                    f"{name!r} to {saved['sizes'][name]}, and here it is {size}. Resize it again "
                    "in the serialize or initialize method of the extension that did."
                )

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is not None:
            self.apply(saved)

    def apply(self, state: Mapping[str, Any]) -> list[str]:
        """Give the splits and generators the state that `capture` returned. Returns warnings."""
        self._splits.restore(state["splits"])
        lost = self._generators.restore(state)
        return [not_restored(lost)] if lost else []

    def reseed(self, salt: bytes) -> None:
        """Give each generator a new state, derived from its present one and from ``salt``."""
        self._generators.reseed(salt)

    def path_of(self, split: chainer.datasets.SubDataset) -> str | None:
        """Return the name under which `capture` stores this split's order."""
        return next((path for path, part in self._generators.parts.items() if part is split), None)

    def _other_sizes(self, saved: Mapping[str, Any]) -> dict[str, int]:
        return {
            name: size
            for name, size in layout.dataset_sizes(self._iterators).items()
            if name in self._fixed_sizes and saved["sizes"].get(name, size) != size
        }


def _own_attributes(link: chainer.Link) -> dict[str, Any]:
    own = {
        name: value
        for name, value in vars(link).items()
        if name not in _EVERY_LINKS and not isinstance(value, BOUNDARIES)
    }
    return own if is_known(type(link).__module__) else {**own, "__class__": type(link)}


def _make_room_for_order(iterator: Any, name: str, loading: Loading) -> None:
    """Chainer loads an iterator's order into the array that it has, so give that the saved size."""
    state = getattr(iterator, "_state", None)
    keys = (f"updater/iterator:{name}/order", f"{name}/order")
    member = next(filter(None, map(loading.source.members.get, keys)), None)
    if member is not None and state is not None and getattr(state, "order", None) is not None:
        iterator._state = state._replace(order=numpy.zeros(member.shape, state.order.dtype))
        loading.undo.push(lambda kind, *_: setattr(iterator, "_state", state) if kind else None)


class RandomSplits:
    """What ``scatter_dataset`` and ``split_dataset_random`` draw at each launch, unless seeded."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._splits = {
            name: part
            for name, part in parts.items()
            if isinstance(part, chainer.datasets.SubDataset)
        }

    def capture(self) -> dict[str, Any]:
        return {
            name: numpy.asarray(split._order)
            for name, split in self._splits.items()
            if split._order is not None
        }

    def restore(self, orders: Mapping[str, Any]) -> None:
        for name, order in orders.items():
            # Resharding gives an order also to a split that the script makes without one.
            if name in self._splits and len(self._splits[name]._dataset) == len(order):
                own = self._splits[name]._order
                # The other parts of the split, such as the test set, share this array.
                if isinstance(own, numpy.ndarray) and own.flags.writeable:
                    own[...] = order
                else:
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
            "Iterator %s shuffles ahead of the training, so a resume may not be exact. Use "
            "chainer_ext.SeededIterator, which also covers random augmentation. Or give it "
            "order_sampler=chainer_ext.ChainedOrderSampler(seed), or shuffle=False.",
            ", ".join(map(repr, names)),
        )
