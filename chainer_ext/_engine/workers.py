"""Keeps the workers of a script's own pools alive through the signals that make it save and stop.

Ctrl-C reaches the whole process group, and Slurm signals every process of a job. If a pool's
worker dies of that, its result never comes and the safe point is never reached. The workers of a
run's iterators are no pool's: see ``_chainer/loaders``.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.pool
import signal
from typing import Any, Callable, Iterator, Sequence


@contextlib.contextmanager
def ignore_signals_in_pools(numbers: Sequence[int]) -> Iterator[None]:
    """Make the workers of each ``multiprocessing.Pool`` created in the block ignore signals."""
    # A pool makes its workers with this, and keeps it for those that it replaces later.
    pool: Any = multiprocessing.pool.Pool
    earlier = vars(pool)["Process"]
    pool.Process = staticmethod(functools.partial(_make_worker, pool.Process, numbers))
    try:
        yield
    finally:
        pool.Process = earlier


def _make_worker(
    make: Callable[..., Any], numbers: Sequence[int], context: Any, *, target: Any, **kwargs: Any
) -> Any:
    if context.get_start_method() == "forkserver":  # The signal would kill the server.
        context = multiprocessing.get_context("spawn")
    worker = make(context, target=functools.partial(_work, numbers, target), **kwargs)
    # Pool.terminate() would send SIGTERM, and then wait for ever.
    worker.terminate = worker.kill
    return worker


def _work(numbers: Sequence[int], target: Callable[..., object], *args: Any) -> None:
    for number in numbers:
        # Not SIG_IGN, which a program started by the worker would inherit.
        signal.signal(number, lambda *_: None)
    target(*args)
