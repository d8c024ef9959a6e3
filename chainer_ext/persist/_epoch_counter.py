"""Numbers the batches of each epoch, for the rows of ``training_info``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from chainer_ext._engine.member import Member
from chainer_ext._mpi.ranks import Ranks

if TYPE_CHECKING:
    from chainer.training import Updater


class EpochCounter(Member):
    """Follows the updater at every iteration, whatever the extension's trigger.

    Attributes:
        mark: The number of whole epochs, and the iteration at which the last one ended.
        error: What rank 0 failed with in this iteration, to be raised on every rank.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.mark = 0, 0
        self.error: Exception | None = None
        self._ranks = ranks
        self._updater: Any = None

    def start(self, updater: Updater | None, saved: list[int] | None) -> None:
        self._updater = updater
        self.mark = (saved[0], saved[1]) if saved else self._now()

    def position(self) -> dict[str, int]:
        """Say which batch of which epoch the last update took, counting from 1."""
        epochs, ended = self.mark
        iteration = self._now()[1]
        return {"total_iters": iteration, "i_epoch": epochs + 1, "i_batch": iteration - ended}

    def ends_epoch(self) -> bool:
        return self._now()[0] != self.mark[0]

    def poll(self) -> int:
        if self.ends_epoch():
            self.mark = self._now()
        return self.error is not None

    def handle(self, request: int) -> None:
        self._ranks.run_on_all(self._raise)

    def _raise(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise error

    def _now(self) -> tuple[int, int]:
        return int(getattr(self._updater, "epoch", 0)), int(getattr(self._updater, "iteration", 0))
