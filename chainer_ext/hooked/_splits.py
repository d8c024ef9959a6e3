"""One interface for the three kinds of split: Chainer's iterators, lists, and edflow's kind."""

from __future__ import annotations

import math
import sys
from typing import Any, Mapping

import numpy


class Split:
    """Draws batches without end from an object with ``len``, ``next`` and ``reset``.

    Attributes:
        length: The number of batches in one pass.
        epoch: That of the last reset.
        draws: The number of batches drawn since then.
    """

    def __init__(self, name: str, source: Any, length: int) -> None:
        self.name = name
        self.source = source
        self.length = length
        self.epoch = self.draws = 0

    @property
    def is_new_epoch(self) -> bool:
        return bool(getattr(self.source, "is_new_epoch", False))

    def reset(self, epoch: int) -> None:
        self.epoch, self.draws = epoch, 0
        self._rewind()

    def draw(self) -> Any:
        self.draws += 1
        try:
            return next(self.source)
        except StopIteration:
            self._rewind()
        try:
            return next(self.source)
        except StopIteration:
            raise ValueError(
                f"The split {self.name!r} gives no batch, even after its reset()."
            ) from None

    def skip(self, count: int) -> None:
        for _ in range(count):
            self.draw()

    def arrange(self, feeds: Any) -> Any:
        """Return what ``make_feeds`` gave, as the ops' arguments."""
        return feeds

    def _rewind(self) -> None:
        self.source.reset()


class ListSplit(Split):
    """A sequence of batches, in its own order. A hook may shuffle a list in place."""

    def __init__(self, name: str, source: Any, length: int) -> None:
        super().__init__(name, source, length)
        self._first = list(source) if type(source) is list else []

    def order(self) -> numpy.ndarray | None:
        """Return where each batch stood at first, or ``None`` if they are not those batches."""
        if not self._first:
            return None
        places = {id(batch): at for at, batch in enumerate(self._first)}
        order = [places.get(id(batch), -1) for batch in self.source]
        are_those = len(order) == len(self._first) and -1 not in order
        return numpy.array(order, numpy.int32) if are_those else None

    def reorder(self, order: numpy.ndarray) -> None:
        if len(order) == len(self._first):
            self.source[:] = [self._first[at] for at in order]

    @property
    def is_new_epoch(self) -> bool:
        return self.draws >= self.length

    def draw(self) -> Any:
        if len(self.source) != self.length:
            raise ValueError(
                f"The split {self.name!r} had {self.length} batches when iterate() began, and now "
                f"has {len(self.source)}. A hook may replace them, but must keep their number."
            )
        self.draws += 1
        return self.source[(self.draws - 1) % self.length]

    def skip(self, count: int) -> None:
        self.draws += count

    def _rewind(self) -> None:
        if self._first and set(map(id, self._first)).isdisjoint(map(id, self.source)):
            self._first = []  # They have been replaced, and must not be kept in memory.


class ChainerSplit(Split):
    """One of Chainer's iterators, whose batches are lists of examples."""

    def arrange(self, feeds: Any) -> Any:
        if not isinstance(feeds, list):
            return feeds
        try:
            return sys.modules["chainer"].dataset.concat_examples(feeds)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The examples of the split {self.name!r} cannot be stacked into arrays ({error}). "
                "Override make_feeds(batch) to return a dict or a tuple of the ops' arguments."
            ) from error

    def _rewind(self) -> None:
        sampler = getattr(self.source, "order_sampler", None)
        if sampler is None or not hasattr(sampler, "_has_no_state"):
            self.source.reset()
            return
        from chainer_ext._chainer import layout, patches

        # A reset starts ChainedOrderSampler's chain again, so every epoch would get one order.
        def for_this_epoch(order: Any, position: int) -> Any:
            return sampler(order + self.epoch, position)

        with patches.patch_attribute(
            layout.unwrap_iterator(self.source), "order_sampler", for_this_epoch
        ):
            self.source.reset()


class FollowerSplit(ChainerSplit):
    """ChainerMN's multi-node iterator, on a rank that is sent its batches."""

    def _rewind(self) -> None:
        self.source.epoch, self.source.current_position, self.source.is_new_epoch = 0, 0, False


def open_splits(batches: Any) -> dict[str, Split]:
    """Check the argument of ``iterate``, and return its splits."""
    require_splits("batches", batches, ["train"])
    if "global_step" in batches:
        raise ValueError("A split cannot be named 'global_step': the results have that key.")
    splits = {name: _open(name, source) for name, source in batches.items()}
    for name, split in splits.items():
        if not split.length:
            raise ValueError(f"The split {name!r} is empty. Each split needs at least one batch.")
    return splits


def share_lengths(splits: Mapping[str, Split]) -> None:
    """Tell each follower the length of its master's split. All ranks call this together."""
    for split in splits.values():
        if isinstance(split, ChainerSplit) and hasattr(split.source, "rank_master"):
            own = None if isinstance(split, FollowerSplit) else split.length
            split.length = split.source.communicator.bcast_obj(own, root=split.source.rank_master)


def require_splits(what: str, splits: Any, names: list[str]) -> None:
    if not isinstance(splits, Mapping):
        raise TypeError(
            f"{what} must be a dict such as {{'train': ..., 'validation': ...}}, and is of type "
            f"{type(splits).__name__}."
        )
    for name in names:
        if name not in splits:
            raise ValueError(f"The split {name!r} is missing from {what}: it has {list(splits)}.")


def _open(name: str, source: Any) -> Split:
    chainer = sys.modules.get("chainer")
    is_chainers = isinstance(source, getattr(getattr(chainer, "dataset", None), "Iterator", ()))
    # ChainerMN's wrappers hand on the attribute, but not the call of len().
    has_length = hasattr(type(source), "__len__")
    if is_chainers and hasattr(source, "rank_master") and not hasattr(source, "reset"):
        return FollowerSplit(name, source, source.dataset_size)  # Until share_lengths.
    if hasattr(source, "__next__") and hasattr(source, "reset"):
        if has_length:
            return (ChainerSplit if is_chainers else Split)(name, source, len(source))
        if is_chainers and hasattr(source, "dataset") and hasattr(source, "batch_size"):
            from chainer_ext._chainer.layout import epoch_size

            return ChainerSplit(name, source, math.ceil(epoch_size(source) / source.batch_size))
    elif has_length and hasattr(source, "__getitem__") and not isinstance(source, (Mapping, str)):
        return ListSplit(name, source, len(source))
    if is_chainers:
        raise TypeError(
            f"The split {name!r} cannot be passed over once per epoch. Give "
            f"{type(source).__name__} a reset() method, and either __len__ or the attributes "
            "dataset and batch_size."
        )
    raise TypeError(
        f"The split {name!r} is of type {type(source).__name__}. Pass a list of batches, a Chainer "
        "iterator, or an object with len, next, reset() and is_new_epoch."
    )
