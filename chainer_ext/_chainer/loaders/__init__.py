"""Loads examples ahead of the training, in such a way that a resume is exact.

Two rules make it so. An epoch's order is drawn in the training's thread, at the moment when
``SerialIterator`` would draw it. And each example's random numbers come from a seed of its own. So
what has been loaded ahead is no part of the state, and can be thrown away at any time.
"""

from __future__ import annotations

from typing import Any

from chainer.iterators import MultithreadIterator

from chainer_ext._chainer import layout
from chainer_ext._chainer.loaders import stock
from chainer_ext._chainer.loaders.loader import loader_of

__all__ = ["adopt", "load_without_threads", "restart"]


def adopt(iterator: Any) -> None:
    """Make one of Chainer's prefetching iterators exact from now on. Any other is left alone."""
    iterator = layout.unwrap_iterator(iterator)
    if isinstance(iterator, stock.KINDS) and loader_of(iterator) is None:
        stock.take_over(iterator)


def load_without_threads(iterator: Any) -> None:
    """Keep an iterator from trying threads, whose random numbers would stay in a cache."""
    loader = loader_of(iterator)
    if loader is not None and isinstance(iterator, MultithreadIterator):
        loader.give_up_threads()


def restart(iterator: Any) -> None:
    """End an iterator's workers. Its next batch starts new ones, with the dataset as it is then."""
    loader = loader_of(layout.unwrap_iterator(iterator))
    if loader is not None:
        loader.close()
