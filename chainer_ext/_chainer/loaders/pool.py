"""Shares examples out among workers, and keeps those that were loaded ahead."""

from __future__ import annotations

import math
import os
import queue
import threading
import warnings
from concurrent import futures
from typing import Any, Callable, Sequence

from chainer.iterators import MultiprocessIterator

from chainer_ext._chainer.loaders.examples import Task
from chainer_ext._chainer.loaders.process import WorkerProcess


class Pool:
    """Threads that each load examples, either themselves or through a process of their own.

    Attributes:
        batches: How many batches it has given.
        pid: The process that it belongs to. A forked copy has no threads.
    """

    def __init__(self, dataset: Any, size: int, in_processes: bool) -> None:
        self.batches = 0
        self.pid = os.getpid()
        self._size = size
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._requested: dict[Task, tuple[futures.Future[list[Any]], int]] = {}
        self._processes: list[WorkerProcess] = []

        def load_in_thread(tasks: Sequence[Task]) -> list[Any]:
            return [dataset[index] for _, index in tasks]

        loads: list[Any] = [load_in_thread] * size
        if in_processes:  # All are forked before the first thread starts.
            self._processes = [WorkerProcess(dataset) for _ in range(size)]
            loads = [process.load for process in self._processes]
        self._threads = [
            threading.Thread(target=_work, args=(self._jobs, load), daemon=True) for load in loads
        ]
        for thread in self._threads:
            thread.start()

    def load(self, batches: Sequence[Sequence[Task]], warn_after: float | None) -> list[Any]:
        """Return the first batch, and have the others loaded ahead."""
        self._request(batches)
        return self._take(batches[0], warn_after)

    def _request(self, batches: Sequence[Sequence[Task]]) -> None:
        """Have these batches loaded, and forget any other example that was requested before."""
        earlier = self._requested
        self._requested = {t: earlier[t] for batch in batches for t in batch if t in earlier}
        needed = {future for future, _ in self._requested.values()}
        for future in {future for future, _ in earlier.values()} - needed:
            future.cancel()
        for batch in batches:
            missing = [task for task in batch if task not in earlier]
            share = max(math.ceil(len(missing) / self._size), 1)
            for start in range(0, len(missing), share):
                tasks, future = missing[start : start + share], futures.Future()
                self._requested.update((task, (future, at)) for at, task in enumerate(tasks))
                self._jobs.put((future, tasks))

    def _take(self, batch: Sequence[Task], warn_after: float | None) -> list[Any]:
        """Wait for a batch that was requested, and return it."""
        places = [self._requested.pop(task) for task in batch]
        for future in dict.fromkeys(future for future, _ in places):
            if not futures.wait([future], warn_after).done:
                warnings.warn(
                    f"Stalled dataset is detected: a batch has taken over {warn_after} seconds. "
                    "If that is normal, raise the iterator's dataset_timeout.",
                    MultiprocessIterator.TimeoutWarning,
                    stacklevel=1,
                )
            future.result()  # An error does not wait for the other workers.
        examples = [future.result()[at] for future, at in places]
        self.batches += 1
        return examples

    def close(self) -> None:
        if self.pid != os.getpid():
            return
        self._request([])
        for _ in range(self._size):
            self._jobs.put(None)
        for process in self._processes:
            process.kill()
        # They should be gone before the next fork. The garbage collector may run this in one.
        if self._processes and threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join(1)


def _work(jobs: queue.SimpleQueue[Any], load: Callable[[Sequence[Task]], list[Any]]) -> None:
    for future, tasks in iter(jobs.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(load(tasks))
            except BaseException as error:
                future.set_exception(error)
