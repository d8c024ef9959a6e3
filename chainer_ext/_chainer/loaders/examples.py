"""Loads each example of a dataset with random numbers that depend on its own seed alone."""

from __future__ import annotations

import hashlib
from typing import Any, Callable, Iterator, Sequence, Tuple

from chainer_ext._chainer.loaders.watch import Watch
from chainer_ext._state import fingerprint, generators

# An example to load: the seed for its random numbers, and its index in the dataset.
Task = Tuple[bytes, Any]

_MOST_GENERATORS = 100  # Each is seeded again for every example.


def key_of(seed: bytes) -> bytes:
    """Return the key for ``generators.seed`` that stands for a seed of any length."""
    return hashlib.blake2b(seed, digest_size=16).digest()


class Examples:
    """A dataset, and the generators that it may draw from in this process.

    Args:
        in_worker: Whether this is a worker's copy of the dataset, which no snapshot can hold.
    """

    def __init__(self, dataset: Any, in_worker: bool = False) -> None:
        # The first example may set the dataset up, so the second is the one to check.
        self._until_check = 2 if in_worker else 0
        self._dataset = dataset
        self._generators = list(generators.GLOBAL.values())
        self._is_first_load = True

    def load(self, tasks: Sequence[Task]) -> Iterator[Any]:
        """Seed the generators for each example, and load it."""
        for seed, index in tasks:
            self._seed(seed)
            self._until_check -= 1
            yield self._dataset[index] if self._until_check else self._load_checked(index)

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
        with generators.kept(self._generators):
            batch = list(self.load(tasks))
        return self.load_here(tasks) if self.must_load_again() else batch

    def unless_random(self, load: Callable[[], list[Any]]) -> list[Any] | None:
        """Return what ``load`` gives without seeding, or ``None`` if it draws a random number."""
        with generators.kept(self._generators) as read:
            before, batch = read(), load()
            has_drawn = read() != before
        return None if self.must_load_again() or has_drawn else batch

    def _seed(self, seed: bytes) -> None:
        for place, generator in enumerate(self._generators):
            generators.seed(generator, key_of(b"%s %d" % (seed, place)))

    def _load_checked(self, index: Any) -> Any:
        """If an example draws numbers, load it again, to see whether the dataset has a memory."""
        with generators.kept(self._generators) as read:
            start, example = read(), self._dataset[index]
            end = read()
        if end == start:
            return example
        watch, first = Watch(self._dataset), fingerprint.of_example(example)
        differs = fingerprint.of_example(self._dataset[index]) != first
        if read() != end:
            raise ValueError(
                "The dataset caches a random result. Each worker would keep another, and no "
                "snapshot could hold them. Cache the example before it is augmented, or load it "
                "with SerialIterator."
            )
        if differs and (names := watch.changed()):
            raise ValueError(
                f"Loading an example changes {names[0]}, and with it the next example. Each worker "
                "would have its own, and no snapshot could hold them. Have an extension set it, "
                "or load the dataset with SerialIterator."
            )
        return example
