"""An iterator whose order and augmentation are functions of a seed and of the position alone."""

from __future__ import annotations

import functools
import hashlib
import operator
import os
import pickle
import sys
import traceback
import warnings
from dataclasses import dataclass
from typing import Any

import chainer
import numpy
from chainer.iterators import _statemachine, multiprocess_iterator

from chainer_ext._state import generators

_MOST_GENERATORS = 100  # Each is seeded again for every example.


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
        self._workers: Any = None
        self._examples: _Examples | None = None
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
        self._workers_at = -1
        self._state = _statemachine.IteratorState(0, 0, False, None)
        # Chainer's class counts the positions. The order is not part of its state.
        super().__init__(dataset, batch_size, repeat, shuffle=False)

    def __next__(self) -> list[Any]:
        size = len(self.dataset)
        state, positions = _statemachine.iterator_statemachine(
            self._state, self.batch_size, self.repeat, None, size
        )
        if positions is None:
            self._previous_epoch_detail = self.epoch_detail
            raise StopIteration
        first = (self._earlier_epochs + self.epoch) * size + self.current_position
        batch = self._load(int(first), len(positions))
        self._previous_epoch_detail, self._state = self.epoch_detail, state
        return batch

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
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.finalize()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_workers": None, "_examples": None}

    def _load(self, first: int, count: int) -> list[Any]:
        examples = self._examples
        if examples is None or not examples.are_those_of(self):
            self.finalize()
            examples = self._examples = _Examples(self)
        if self._workers is not None:
            return self._load_in_workers(first)[:count]
        batch = examples.load_here(range(first, first + count))
        if self.n_processes and batch:
            # Left to measure the examples itself, Chainer would seed this process's generators.
            self._workers = chainer.iterators.MultiprocessIterator(
                examples,
                self.batch_size,
                shuffle=False,
                n_processes=self.n_processes,
                n_prefetch=self.n_prefetch,
                shared_mem=max(map(multiprocess_iterator._measure, batch)),
            )
            self._workers_at = -1
        return batch

    def _load_in_workers(self, first: int) -> list[Any]:
        if first != self._workers_at:  # After a reset() or a load, what they prefetched is no use.
            self._workers._reset_state(first, 0, False, None)
        self._workers_at = -1
        batch: list[Any] = next(self._workers)
        self._workers_at = first + len(batch)
        for example in batch:
            if type(example) is _Failure:
                raise example.error from RuntimeError(f"In a worker:\n{example.traceback}")
        return batch


def epoch_order(seed: int, epoch: int, size: int) -> numpy.ndarray:
    """Return the order in which a shuffling `SeededIterator` visits its dataset in an epoch."""
    # RandomState, because NumPy promises that its stream never changes.
    words = numpy.frombuffer(_key(seed, b"%d" % epoch), "<u4")
    return numpy.random.RandomState(words).permutation(size)


def _key(seed: int, text: bytes) -> bytes:
    return hashlib.blake2b(b"%d %s" % (seed, text), digest_size=16).digest()


@dataclass(frozen=True)
class _Failure:
    """A worker's error. Raised there, it would leave Chainer's iterator waiting for ever."""

    error: Exception
    traceback: str


class _Examples:
    """The examples of all epochs as one endless dataset: number = epoch * size + position."""

    def __init__(self, iterator: SeededIterator) -> None:
        self._dataset = iterator.dataset
        self._settings = self._settings_of(iterator)
        self._size, self._seed, self._shuffle = self._settings[:3]
        self._order: tuple[int, Any] = (-1, None)
        self._pid = os.getpid()

    def are_those_of(self, iterator: SeededIterator) -> bool:
        return iterator.dataset is self._dataset and self._settings_of(iterator) == self._settings

    def __len__(self) -> int:
        return sys.maxsize // 2

    def __getitem__(self, number: int) -> Any:
        """Load an example in a worker."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            # A larger example is pickled instead, and the option that Chainer advises is not ours.
            warnings.filterwarnings("ignore", "Shared memory size is too small")
        try:
            return self.load(int(number))
        except Exception as error:
            text = traceback.format_exc()
            try:
                return _Failure(pickle.loads(pickle.dumps(error)), text)
            except Exception:
                return _Failure(RuntimeError(repr(error)), text)

    def __getstate__(self) -> dict[str, Any]:
        # A worker that is not forked has its own copy of a module's generator.
        return {key: value for key, value in vars(self).items() if key != "_generators"}

    def load(self, number: int) -> Any:
        epoch, index = divmod(number, self._size)
        for place, generator in enumerate(self._generators):
            generators.seed(generator, _key(self._seed, b"%d %d %d" % (epoch, index, place)))
        if self._shuffle:
            if self._order[0] != epoch:
                self._order = epoch, epoch_order(self._seed, epoch, self._size)
            index = self._order[1][index]
        return self._dataset[index]

    def load_here(self, numbers: range) -> list[Any]:
        """Load examples in the training's process, and leave its generators as they were."""
        is_first, known = "_generators" not in vars(self), self._generators
        states = [generators.get_state(generator) for generator in known]
        try:
            batch = [self.load(number) for number in numbers]
        finally:
            for generator, state in zip(known, states):
                generators.set_state(generator, state)
        if is_first:  # The dataset may have made a generator for its first example.
            del self._generators
            if len(self._generators) != len(known):
                return self.load_here(numbers)
        return batch

    @functools.cached_property
    def _generators(self) -> list[Any]:
        own = generators.held_by(self._dataset)
        if len(own) > _MOST_GENERATORS:
            raise ValueError(
                f"The dataset holds {len(own)} random generators, and SeededIterator seeds at most "
                f"{_MOST_GENERATORS} for each example. Draw from numpy.random or random instead."
            )
        return [*generators.GLOBAL.values(), *own]

    @staticmethod
    def _settings_of(iterator: SeededIterator) -> tuple[int, int, bool, int]:
        return len(iterator.dataset), iterator.seed, iterator.shuffle, iterator.batch_size
