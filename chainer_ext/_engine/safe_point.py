"""Who acts at the safe point: the one place in a loop where its state is consistent.

A signal, a clock or a changed file only ever makes a request. At the safe point, ``Engine.sync``
has the ranks agree on the requests, and then all ranks handle them in the same order.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from chainer_ext._mpi.ranks import Ranks

# The order in which participants act. Records and commands come first, so that any snapshot of
# this point includes them. An interruption is only noted here; the loop ends after the last one.
RECORDS = 10
COMMANDS = 20
INTERRUPTION = 30
NUMBERED_SNAPSHOTS = 40
SNAPSHOTS = 50


class Participant(Protocol):
    """Something that acts at the safe point."""

    order: int

    def poll(self) -> int:
        """Return this rank's request, 0 for none. Called at every step: local and cheap."""

    def handle(self, request: int) -> None:
        """Act on the largest request of any rank. Called on every rank."""


def require_same(ranks: Ranks, names: list[str]) -> None:
    """Raise on every rank, where they would hang, if they attached different things."""
    ranks.require_equal(
        names,
        lambda first, rank, theirs: RuntimeError(
            f"Rank 0 has {first} but rank {rank} has {theirs}. Attach chainer_ext's extensions "
            "and hooks, and resume, on every rank; only rank 0 will touch the disk."
        ),
    )
