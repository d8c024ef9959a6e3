"""Shuffling that survives a resume even when the iterator draws ahead."""

from __future__ import annotations

import hashlib
import operator

import numpy

__all__ = ["ChainedOrderSampler"]


class ChainedOrderSampler:
    """Shuffles each epoch into an order that depends only on the seed and the order before it.

    It has no state of its own, because the previous order is in the snapshot. So even an iterator
    that shuffles in the background resumes exactly with it, also under Chainer's own ``load_npz``.
    The iterators of a run that this package resumes do not need it.

    Args:
        seed: Picks the chain of orders. Use the same one when you resume.
    """

    _has_no_state = True

    def __init__(self, seed: int = 0) -> None:
        self._seed = operator.index(seed)

    def __call__(self, current_order: numpy.ndarray, current_position: int) -> numpy.ndarray:
        """Return the order of the next epoch."""
        digest = hashlib.sha256(b"%d:" % self._seed)
        digest.update(numpy.asarray(current_order, "<i8").tobytes())
        # RandomState, because NumPy promises that its stream never changes.
        generator = numpy.random.RandomState(numpy.frombuffer(digest.digest(), "<u4"))
        return generator.permutation(len(current_order))
