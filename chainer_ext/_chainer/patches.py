"""Replaces, during a save or load, the ``serialize`` methods that would crash or change results.

The keys stay Chainer's own. An iterator that ``loaders.adopt`` has taken over needs none of this,
but ``save_npz`` also meets iterators that belong to no run.
"""

from __future__ import annotations

import contextlib
import functools
import time
from typing import Any, Callable, Iterator

import chainer
from chainer import iterators as stock

from chainer_ext._chainer import layout
from chainer_ext._chainer.loaders.loader import loader_of


@contextlib.contextmanager
def safe_to_serialize(obj: Any) -> Iterator[None]:
    """Let ``obj`` be serialized at any time, without disturbing its iterators."""
    with contextlib.ExitStack() as stack:
        # Chainer refuses to save a trainer whose clock has not been started.
        if layout.is_real(obj) and obj._start_at is None:
            stack.enter_context(patch_attribute(obj, "_start_at", time.perf_counter()))
        for outer in layout.iterators(obj).values():
            inner = layout.unwrap_iterator(outer)
            serialize = _safe_serialize(inner)
            if serialize is not None:
                stack.enter_context(
                    patch_attribute(inner, "serialize", functools.partial(serialize, inner))
                )
            if inner is not outer:
                # ChainerMN's master would pickle the serializer and broadcast it.
                stack.enter_context(patch_attribute(outer, "serialize", inner.serialize))
        yield


@contextlib.contextmanager
def patch_attribute(obj: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one instance for a while."""
    attributes, missing = vars(obj), object()
    earlier = attributes.get(name, missing)
    attributes[name] = value
    try:
        yield
    finally:
        if earlier is missing:
            del attributes[name]
        else:
            attributes[name] = earlier


def _safe_serialize(iterator: Any) -> Callable[[Any, Any], None] | None:
    if loader_of(iterator) is not None:
        return None
    if getattr(type(iterator), "serialize", None) is stock.MultiprocessIterator.serialize:
        return _multiprocess
    if isinstance(iterator, (stock.MultiprocessIterator, stock.MultithreadIterator)):
        return _keeping_prefetched
    return _follower if type(iterator).__name__ == "_MultiNodeIteratorSlave" else None


def _multiprocess(iterator: Any, serializer: Any) -> None:
    # Its own method crashes without an order, and throws the prefetched batches away on a save.
    stock.SerialIterator.serialize(iterator, serializer)
    if isinstance(serializer, chainer.Deserializer):
        iterator._reset_state(*iterator._state)


def _keeping_prefetched(iterator: Any, serializer: Any) -> None:
    # Chainer's method throws the prefetched batches away, so a save would change the result.
    with contextlib.ExitStack() as stack:
        if isinstance(serializer, chainer.Serializer):
            if isinstance(iterator, stock.MultithreadIterator):
                stack.enter_context(patch_attribute(iterator, "_next", iterator._next))
            else:
                stack.enter_context(patch_attribute(iterator, "_reset_state", lambda *state: None))
        type(iterator).serialize(iterator, serializer)


def _follower(iterator: Any, serializer: Any) -> None:
    for name in ("current_position", "epoch", "is_new_epoch"):
        setattr(iterator, name, serializer(name, getattr(iterator, name)))
