"""Spreading copies and checksums, which release the GIL, over a few cores.

Threads are started for each call. A pool would refuse work at interpreter exit, just when the
last snapshot is written, and would not survive a fork.
"""

from __future__ import annotations

import os
import threading
from typing import Callable, Sequence, TypeVar

T = TypeVar("T")

# Less than this is done before a second thread has started.
_WORTHWHILE_BYTES = 4 << 20
# Memory bandwidth runs out beyond this, and the other cores may belong to other ranks.
_MOST_THREADS = 4


def for_each(work: Callable[[T], object], items: Sequence[T], nbytes: int) -> None:
    """Calls ``work`` on every item, in any order. No thread works on after it returns or raises.

    Args:
        work: What to do with one item.
        items: The pieces of the job.
        nbytes: The size of the whole job, which decides whether to use threads.
    """
    if nbytes < _WORTHWHILE_BYTES or len(items) < 2:
        for item in items:
            work(item)
        return
    remaining = iter(items)
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            for item in remaining:
                if errors:
                    return
                work(item)
        except BaseException as error:
            errors.append(error)

    threads = []
    for _ in range(min(_cores(), _MOST_THREADS, len(items)) - 1):
        thread = threading.Thread(target=drain, name="chainer_ext-copy")
        try:
            thread.start()
        except RuntimeError:
            break  # The interpreter is exiting, or out of threads.
        threads.append(thread)
    drain()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
