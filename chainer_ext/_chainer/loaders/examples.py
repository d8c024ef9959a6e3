"""Loads each example of a dataset with random numbers that depend on its own seed alone."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
from typing import Any, Callable, Iterator, Sequence, Tuple

from chainer_ext._state import generators

# An example to load: the seed for its random numbers, and its index in the dataset.
Task = Tuple[bytes, Any]

_MOST_GENERATORS = 100  # Each is seeded again for every example.


def key_of(seed: bytes) -> bytes:
    """Return the key for ``generators.seed`` that stands for a seed of any length."""
    return hashlib.blake2b(seed, digest_size=16).digest()


class Examples:
    """A dataset, and the generators that it may draw from in this process."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._generators = list(generators.GLOBAL.values())
        self._is_first_load = True

    def load(self, tasks: Sequence[Task]) -> Iterator[Any]:
        """Seed the generators for each example, and load it."""
        for seed, index in tasks:
            for place, generator in enumerate(self._generators):
                generators.seed(generator, key_of(b"%s %d" % (seed, place)))
            yield self._dataset[index]

    def must_load_again(self) -> bool:
        """Call this after a load. Returns True if the dataset has a generator that was not seeded.

        A dataset may make its generator when it is first used, so that is when it is searched.
        """
        is_first, self._is_first_load = self._is_first_load, False
        return is_first and self.find_generators()

    def find_generators(self) -> bool:
        """Search the dataset for generators. Returns True if they are not those known before."""
        own = generators.held_by(self._dataset)
        if len(own) > _MOST_GENERATORS:
            raise ValueError(
                f"The dataset holds {len(own)} random generators, and at most {_MOST_GENERATORS} "
                "can be seeded for each example. Draw from numpy.random or random instead."
            )
        known, self._generators = self._generators, [*generators.GLOBAL.values(), *own]
        return list(map(id, known)) != list(map(id, self._generators))

    def load_here(self, tasks: Sequence[Task]) -> list[Any]:
        """Load examples in the training's thread, and leave its generators as they were."""
        with self._generators_kept():
            batch = list(self.load(tasks))
        return self.load_here(tasks) if self.must_load_again() else batch

    def unless_random(self, load: Callable[[], list[Any]]) -> list[Any] | None:
        """Return what ``load`` gives without seeding, or ``None`` if it draws a random number."""
        with self._generators_kept() as before:
            batch = load()
            has_drawn = pickle.dumps(self._states()) != pickle.dumps(before)
        return None if self.must_load_again() or has_drawn else batch

    @contextlib.contextmanager
    def _generators_kept(self) -> Iterator[list[Any]]:
        states = self._states()
        try:
            yield states
        finally:
            for generator, state in zip(self._generators, states):
                generators.set_state(generator, state)

    def _states(self) -> list[Any]:
        return [generators.get_state(generator) for generator in self._generators]
