"""Gives an iterator its next batch, and has workers load the ones after it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Sequence

from chainer.iterators._statemachine import iterator_statemachine

from chainer_ext._chainer.loaders.examples import Examples, Task
from chainer_ext._chainer.loaders.pool import Pool
from chainer_ext._chainer.loaders.process import WorkerDiedError
from chainer_ext._chainer.loaders.watch import Watch
from chainer_ext._log import logger
from chainer_ext._state import generators

_TRIES = 3
_MANY_RESTARTS = 10  # In a row.


@dataclass(frozen=True)
class Workers:
    """Who loads an iterator's examples.

    Attributes:
        count: With 0, the training's own thread does.
        are_processes: Otherwise they are threads.
        batches_ahead: How many batches they load before these are asked for.
        lifetime: They are replaced after this many batches.
        warn_after: The seconds to wait for them before a warning.
    """

    count: int
    are_processes: bool = True
    batches_ahead: int = 1
    lifetime: int | None = None
    warn_after: float | None = None


class Loader:
    """The workers of one iterator, which keeps this as ``_chainer_ext_loader``.

    A subclass says which seed each example gets.
    """

    _pool: Pool | None = None
    _examples: Examples | None = None
    _dataset: Any = None
    _settings: tuple[int, Workers, int] | None = None
    _watch: Watch | None = None
    _restarts = 0
    _may_draw = _is_too_random_for_threads = _has_named_restarts = False

    def next_batch(self, iterator: Any, workers: Workers) -> list[Any]:
        """Do the work of the iterator's ``__next__``."""
        # Chainer's own function keeps the counting, and the calls of the sampler, as they were.
        state, indices = _advance(iterator, iterator._state)
        if indices is None:
            iterator._previous_epoch_detail = iterator.epoch_detail
            raise StopIteration
        ahead = _indices_ahead(iterator, state, workers.batches_ahead if workers.count else 0)
        batches, offset = [], 0
        for batch_indices in [indices, *ahead]:
            batches.append(self.tasks(iterator, offset, batch_indices))
            offset += len(batch_indices)
        batch = self._load(iterator.dataset, workers, batches)
        iterator._previous_epoch_detail, iterator._state = iterator.epoch_detail, state
        return batch

    def tasks(self, iterator: Any, offset: int, indices: Sequence[Any]) -> list[Task]:
        """Return the tasks for a batch that starts ``offset`` examples after the last one given."""
        raise NotImplementedError

    def close(self) -> None:
        """End the workers. They start again if another batch is asked for."""
        pool, self._pool = self._pool, None
        self._examples = self._dataset = self._settings = self._watch = None
        if pool is not None:
            pool.close()

    def __getstate__(self) -> dict[str, Any]:
        unpicklable = ["_pool", "_examples", "_dataset", "_settings", "_watch"]
        return {**vars(self), **dict.fromkeys(unpicklable)}

    def _load(self, dataset: Any, workers: Workers, batches: list[list[Task]]) -> list[Any]:
        settings = len(dataset), workers, os.getpid()
        is_worn = self._pool is not None and self._pool.batches == workers.lifetime
        is_other = dataset is not self._dataset or settings != self._settings
        if is_other or is_worn or self._has_changed():
            self.close()
            self._dataset, self._settings = dataset, settings
        if workers.count and workers.are_processes:
            return self._load_in_processes(workers, batches)
        if self._examples is None:
            examples = Examples(dataset)
            examples.find_generators()  # If it refuses the dataset, it must do so next time too.
            self._examples = examples
        if workers.count and not self._is_too_random_for_threads:
            if (batch := self._load_in_threads(self._examples, workers, batches)) is not None:
                return batch
            self.give_up_threads()
        return self._examples.load_here(batches[0])

    def _load_in_threads(
        self, examples: Examples, workers: Workers, batches: list[list[Task]]
    ) -> list[Any] | None:
        """Returns ``None`` if the dataset has drawn a random number."""
        is_first = self._pool is None
        if self._pool is None:
            self._watch, self._may_draw = Watch(self._dataset), generators.may_draw(self._dataset)
            self._pool = Pool(self._dataset, workers.count, in_processes=False)
        pool = self._pool
        if not (is_first or self._may_draw):
            return pool.load(batches, workers.warn_after)
        # A draw can be told from the training's own only while the training waits.
        batch = examples.unless_random(lambda: pool.load(batches[:1], workers.warn_after))
        if is_first and self._watch is not None:
            self._watch.ignore_changed()  # The threads will go on changing that.
        return batch

    def _load_in_processes(
        self, workers: Workers, batches: list[list[Task]], tries: int = _TRIES
    ) -> list[Any]:
        if self._pool is None:
            self._watch = Watch(self._dataset)
            self._pool = Pool(self._dataset, workers.count, in_processes=True)
        try:
            return self._pool.load(batches, workers.warn_after)
        except WorkerDiedError as error:
            self._pool.close()
            self._pool = None
            if tries == 1:
                raise RuntimeError(
                    f"{error}, and this batch has now failed {_TRIES} times. Signal 9 often means "
                    "too little memory: use fewer workers. To find a crash in the dataset, load "
                    "it with SerialIterator."
                ) from None
            logger.warning("%s. New workers load its examples again.", error)
        return self._load_in_processes(workers, batches, tries - 1)

    def _has_changed(self) -> bool:
        """Say whether the workers, or what they have loaded ahead, are behind the dataset."""
        names = self._watch.changed() if self._watch else []
        self._restarts = self._restarts + 1 if names else 0
        if self._restarts == _MANY_RESTARTS and not self._has_named_restarts:
            self._has_named_restarts = True
            logger.warning(
                "The run changes %s before every batch, and the dataset can read it, so its "
                "workers start again each time. That is slow: change it less often, or keep it "
                "where the dataset cannot reach it.",
                names[0],
            )
        return bool(names)

    def give_up_threads(self) -> None:
        """Load in the training's thread from now on, as threads share their random generators."""
        self._is_too_random_for_threads = True
        pool, self._pool, self._watch = self._pool, None, None
        if pool is not None:
            pool.close()
        logger.warning(
            "The dataset of a MultithreadIterator draws random numbers, which threads cannot do "
            "repeatably. So it is loaded without threads, which may be slower. To load it in "
            "parallel, use MultiprocessIterator."
        )


def loader_of(iterator: Any) -> Loader | None:
    return getattr(iterator, "__dict__", {}).get("_chainer_ext_loader")


def _advance(iterator: Any, state: Any) -> tuple[Any, Any]:
    return iterator_statemachine(
        state, iterator.batch_size, iterator.repeat, iterator.order_sampler, len(iterator.dataset)
    )


def _indices_ahead(iterator: Any, state: Any, count: int) -> list[Any]:
    """Return the indices of up to ``count`` batches after ``state``, without drawing an order."""
    batches: list[Any] = []
    while len(batches) < count and (iterator.repeat or state.epoch == 0):
        order, position = state.order, state.current_position
        if order is not None and position + iterator.batch_size >= len(order):
            return [*batches, order[position:]]
        state, indices = _advance(iterator, state)
        batches.append(indices)
    return batches
