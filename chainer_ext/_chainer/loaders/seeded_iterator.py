"""An iterator whose order and augmentation are functions of a seed and of the position alone."""

from __future__ import annotations

import operator
from typing import Any, Sequence

import chainer
import numpy
from chainer.iterators import _statemachine

from chainer_ext._chainer.loaders.examples import Task, key_of
from chainer_ext._chainer.loaders.loader import Loader, Workers


class SeededIterator(chainer.iterators.SerialIterator):
    """Gives the same batches with any number of workers, and across a resume.

    Before each example is loaded, ``numpy.random``, ``random`` and the dataset's own generators
    are seeded from ``seed``, the epoch and the example's position. So an unchanged
    ``get_example`` gets fresh numbers each time. The training's own numbers are not disturbed.

    Args:
        dataset: Anything that Chainer's iterators take.
        batch_size: The number of examples in a batch.
        repeat: ``False`` stops after one epoch. ``reset()`` then starts the next, with a new order
            and new numbers.
        shuffle: Whether each epoch has a random order.
        seed: Picks the orders and the numbers. Give each MPI rank its own.
        n_processes: The number of worker processes. With 0, this process loads the examples.
        n_prefetch: How many batches the workers load ahead.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool = True,
        *,
        seed: int = 0,
        n_processes: int = 0,
        n_prefetch: int = 1,
    ) -> None:
        self._chainer_ext_loader = _PositionLoader()
        for name, value, least in [
            ("batch_size", batch_size, 1),
            ("seed", seed, 0),
            ("n_processes", n_processes, 0),
            ("n_prefetch", n_prefetch, 1),
        ]:
            if not isinstance(value, (int, numpy.integer)) or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
        self.seed = operator.index(seed)
        self.n_processes = n_processes
        self.n_prefetch = n_prefetch
        self.shuffle = shuffle is None or bool(shuffle)  # As in Chainer, None means True.
        self._earlier_epochs = 0  # Those before the last reset().
        self._state = _statemachine.IteratorState(0, 0, False, None)
        # Chainer's class counts the positions. The order is not part of its state.
        super().__init__(dataset, batch_size, repeat, shuffle=False)

    def __next__(self) -> list[Any]:
        workers = Workers(self.n_processes, batches_ahead=self.n_prefetch)
        return self._chainer_ext_loader.next_batch(self, workers)

    next = __next__

    def reset(self) -> None:
        """Go back to epoch 0, with an order and numbers that have not been used yet."""
        self._earlier_epochs += self.epoch + (self.current_position > 0)
        super().reset()

    def serialize(self, serializer: Any) -> None:
        """Save or load the position of the last batch given out, not of those loaded ahead."""
        super().serialize(serializer)
        self._earlier_epochs = int(serializer("earlier_epochs", self._earlier_epochs))

    def finalize(self) -> None:
        """End the workers. They start again if another batch is asked for."""
        self._chainer_ext_loader.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_chainer_ext_loader": _PositionLoader()}


def epoch_order(seed: int, epoch: int, size: int) -> numpy.ndarray:
    """Return the order in which a shuffling `SeededIterator` visits its dataset in an epoch."""
    # RandomState, because NumPy promises that its stream never changes.
    words = numpy.frombuffer(key_of(b"%d %d" % (seed, epoch)), "<u4")
    return numpy.random.RandomState(words).permutation(size)


class _PositionLoader(Loader):
    """Derives each example's seed, and its index too, from its epoch and position."""

    def __init__(self) -> None:
        self._orders: dict[tuple[int, int, int], numpy.ndarray] = {}

    def tasks(self, iterator: Any, offset: int, indices: Sequence[Any]) -> list[Task]:
        seed, size = iterator.seed, iterator._epoch_size
        now = int(iterator._earlier_epochs + iterator.epoch)
        first = now * size + int(iterator.current_position) + offset
        # ChainerMN's synchronized iterator sets a sampler, which gives all ranks the same order.
        has_sampler = iterator._state.order is not None
        tasks = []
        for number, index in enumerate(indices, first):
            epoch, position = divmod(number, size)
            if not has_sampler:
                index = self._order(seed, epoch, size, now)[index] if iterator.shuffle else position
            tasks.append((b"%d %d %d" % (seed, epoch, position), index))
        return tasks

    def _order(self, seed: int, epoch: int, size: int, now: int) -> numpy.ndarray:
        key = seed, epoch, size
        if key not in self._orders:
            self._orders = {k: order for k, order in self._orders.items() if now <= k[1] < epoch}
            self._orders[key] = epoch_order(*key)
        return self._orders[key]
