"""Replaces the prefetching of ``MultiprocessIterator`` and ``MultithreadIterator`` by a loader.

Python looks ``__next__`` up on the class, and a subclass calls it through ``super()``. So the
methods of Chainer's two classes are wrapped. For an iterator with no loader, they work as before.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Sequence

import numpy
from chainer.datasets import SubDataset
from chainer.iterators import MultiprocessIterator, MultithreadIterator, SerialIterator

from chainer_ext._chainer.loaders.examples import Task, key_of
from chainer_ext._chainer.loaders.loader import Loader, Workers, loader_of

KINDS = (MultiprocessIterator, MultithreadIterator)

_serialize_threads = MultithreadIterator.serialize


class _CountingLoader(Loader):
    """Seeds each example by how many came before it, so ``reset()`` never repeats the numbers."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.count = 0

    def tasks(self, iterator: Any, offset: int, indices: Sequence[Any]) -> list[Task]:
        start = _start_of_shard(iterator.dataset)
        numbered = enumerate(indices, self.count + offset)
        return [(b"%d %d %d" % (self.seed, start, number), index) for number, index in numbered]


def take_over(iterator: Any) -> None:
    """End the iterator's own prefetching, and give it a loader."""
    _wrap_methods()
    # Its `_state` is that of the last batch given out, so nothing is lost.
    if isinstance(iterator, MultithreadIterator):
        if iterator._next is not None:
            iterator._next.wait()  # The threads may be drawing numbers.
        MultithreadIterator.finalize(iterator)
    elif not iterator._finalized:  # After its `finalize`, it could not be reset.
        iterator._comm.terminate()
        iterator._prefetch_loop.terminate()
    iterator._chainer_ext_loader = _CountingLoader(_seed_for(iterator))


def _seed_for(iterator: Any) -> int:
    """Derive a seed from NumPy's global generator, without drawing from it."""
    state = numpy.random.get_state(legacy=False)["state"]
    order = iterator._state.order
    # The size and the order tell apart the iterators of one run.
    parts: list[Any] = [*state.values(), len(iterator.dataset), [] if order is None else order[:64]]
    text = repr([numpy.asarray(part).tolist() for part in parts])
    return int.from_bytes(key_of(text.encode())[:7], "little")


def _start_of_shard(dataset: Any) -> int:
    """Return where a rank's shard starts, so that ranks with one seed draw other numbers."""
    while not isinstance(dataset, SubDataset):
        dataset = getattr(dataset, "__dict__", {}).get("_dataset")  # As in a TransformDataset.
        if dataset is None:
            return 0
    return int(dataset._start)


def _next(iterator: Any) -> list[Any]:
    if isinstance(iterator, MultithreadIterator):
        workers = Workers(iterator.n_threads or 1, are_processes=False)
    else:
        workers = Workers(
            iterator.n_processes,
            batches_ahead=iterator.n_prefetch,
            lifetime=iterator._maxtasksperchild,
            warn_after=iterator.dataset_timeout,
        )
    loader = iterator._chainer_ext_loader
    batch: list[Any] = loader.next_batch(iterator, workers)
    loader.count += len(batch)
    return batch


def _serialize(iterator: Any, serializer: Any) -> None:
    if isinstance(iterator, MultithreadIterator):
        _serialize_threads(iterator, serializer)
    else:  # It has the same keys as MultiprocessIterator's, which crashes without an order.
        SerialIterator.serialize(iterator, serializer)
    loader = iterator._chainer_ext_loader
    with contextlib.suppress(KeyError):  # Chainer's own files, and our older ones, lack these.
        loader.seed = int(serializer("loader_seed", loader.seed))
        loader.count = int(serializer("loader_count", loader.count))


def _finalize(iterator: Any) -> None:
    iterator._chainer_ext_loader.close()


def _getstate(iterator: Any) -> dict[str, Any]:
    # Chainer's own passes `serialize` a function that returns None for each value.
    unpicklable = ("_comm", "_state", "_prefetch_loop")
    return {
        **iterator._state._asdict(),
        "previous_epoch_detail": iterator._previous_epoch_detail,
        "init": {key: value for key, value in vars(iterator).items() if key not in unpicklable},
    }


@functools.lru_cache(maxsize=None)
def _wrap_methods() -> None:
    for kind in KINDS:
        _wrap(kind, "__next__", _next)
        _wrap(kind, "next", _next)
        _wrap(kind, "serialize", _serialize)
        _wrap(kind, "finalize", _finalize)
    _wrap(MultiprocessIterator, "__getstate__", _getstate)


def _wrap(kind: type, name: str, ours: Callable[..., Any]) -> None:
    chainers = getattr(kind, name)

    @functools.wraps(chainers)
    def method(iterator: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = chainers if loader_of(iterator) is None else ours
        return chosen(iterator, *args, **kwargs)

    setattr(kind, name, method)
