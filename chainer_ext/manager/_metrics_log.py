"""A plain loop's metrics, in a file like ``LogReport``'s, which ``plot`` and ChainerUI read."""

from __future__ import annotations

import json
import math
import time
from typing import Any, Mapping

from chainer_ext._fs import atomic
from chainer_ext._log import logger
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_MOST_ROWS = 1000
_SECONDS_BETWEEN_WRITES = 5.0


class MetricsLog(Stateful):
    """Each row holds the means over some iterations.

    That is one iteration at first, and twice as many whenever the log is full. So neither the
    file nor a snapshot grows with the length of the run.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._span = 1
        # Each row is where it ends, and by metric a sum and a count. The last one is still open.
        self._rows: list[tuple[dict[str, Any], dict[str, list[Any]]]] = [({}, {})]
        self._next_write = -math.inf
        self._has_warned = False

    def add(self, position: dict[str, Any], metrics: Mapping[str, Any]) -> None:
        """Add one iteration. ``position`` has its ``iteration``, ``epoch`` and ``elapsed_time``."""
        end, sums = self._rows[-1]
        end.update(position)
        _accumulate(sums, {name: [value, 1] for name, value in metrics.items()})
        if position["iteration"] % self._span == 0:
            self._rows[-1] = end, _on_host(sums)
            if len(self._rows) >= _MOST_ROWS:
                self._merge_pairs()
            self._rows.append(({}, {}))
        if time.monotonic() >= self._next_write:
            self.write()

    def write(self) -> None:
        """Replace the file. A failure is only a warning, as each snapshot holds the log too."""
        self._next_write = time.monotonic() + _SECONDS_BETWEEN_WRITES
        rows = [
            {**{name: float(total) / count for name, (total, count) in sums.items()}, **end}
            for end, sums in self._rows
            if end
        ]
        try:
            atomic.write_bytes(self._path, json.dumps(rows).encode(), durable=False)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("%s could not be written (%s).", self._path, error)

    def capture(self, arrays: tree.Arrays) -> str:
        return json.dumps([self._span, [(end, _on_host(sums)) for end, sums in self._rows]])

    def restore(self, saved: str | None, loading: Loading) -> None:
        if saved is not None:
            self._span, self._rows = json.loads(saved)

    def _merge_pairs(self) -> None:
        for (_, first), (_, second) in zip(self._rows[::2], self._rows[1::2]):
            _accumulate(second, first)
        self._rows, self._span = self._rows[1::2], self._span * 2


def _accumulate(sums: dict[str, list[Any]], more: Mapping[str, list[Any]]) -> None:
    for name, (total, count) in more.items():
        before = sums.get(name, [0.0, 0])
        sums[name] = [before[0] + total, before[1] + count]


def _on_host(sums: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """Until a row is closed, its sums may stay on a GPU, so that a step need not wait for it."""
    return {name: [float(total), count] for name, (total, count) in sums.items()}
