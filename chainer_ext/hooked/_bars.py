"""The two progress bars: epochs, and the batches of a pass."""

from __future__ import annotations

import sys
from typing import Any

EPOCHS, BATCHES = 0, 1


class Bars:
    """Shows nothing unless it is rank 0's and stderr is a terminal."""

    def __init__(self, desc: str, position: int, rank: int) -> None:
        self._prefix = f"{desc} - " if desc else ""
        self._position = position
        self.shown = rank == 0 and sys.stderr is not None and sys.stderr.isatty()
        self._bars: dict[int, Any] = {}

    def start(self, row: int, label: str, done: int, total: int | None) -> None:
        if self.shown:
            from tqdm import tqdm

            if row in self._bars:
                self._bars[row].close()
            self._bars[row] = tqdm(
                desc=f"{self._prefix}{label}",
                initial=done,
                total=total,
                position=self._position + row,
                dynamic_ncols=True,
                leave=False,
            )

    def advance(self, row: int) -> None:
        if row in self._bars:
            self._bars[row].update()

    def close(self) -> None:
        while self._bars:
            self._bars.popitem()[1].close()
