"""The one place in a loop where its state is whole, and where all ranks act as one.

Signals, clocks and files only ever raise a request. At the safe point the ranks agree on the
requests with one small reduction, and then all of them act, in the same order.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from chainer_ext._run.ranks import Ranks

# Records come first, so that any snapshot of this point holds them. The stop comes last, so
# that nothing due at this point is left undone.
RECORDS = 10
COMMANDS = 20
SNAPSHOTS = 30
INTERRUPTION = 40


class Participant(Protocol):
    """Something that acts at the safe point."""

    order: int

    def poll(self) -> int:
        """Return this rank's request, 0 for none. Called at every step: local and cheap."""

    def handle(self, request: int) -> None:
        """Act on the largest request of any rank. Called on every rank."""


class SafePoint:
    """Lets the participants act whenever the loop crosses it."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._participants: list[Participant] = []
        self._compared = False

    def join(self, participant: Participant) -> None:
        """Add a participant, once. Every rank adds the same ones."""
        if participant not in self._participants:
            self._participants = sorted([*self._participants, participant], key=lambda p: p.order)
            self._compared = False

    def leave(self, participant: Participant) -> None:
        self._participants = [p for p in self._participants if p is not participant]

    def cross(self, alert: bool = False) -> bool:
        """Serve every rank's requests. Returns whether any rank had a request or an alert."""
        participants = self._participants
        if not self._compared:
            require_same(self.ranks, [type(p).__name__ for p in participants])
            self._compared = True
        requests = [participant.poll() for participant in participants]
        requests.append(alert)
        agreed = self.ranks.allreduce_max(requests)
        if not any(agreed):
            return False
        for participant, request in zip(participants, agreed):
            if request:
                participant.handle(request)
        return True


def require_same(ranks: Ranks, names: list[str]) -> None:
    """Raise on every rank, where they would hang, if they attached different things."""
    ranks.require_equal(
        names,
        lambda first, rank, theirs: RuntimeError(
            f"Rank 0 has {first} but rank {rank} has {theirs}. Attach chainer_ext's extensions "
            "and hooks, and resume, on every rank; only rank 0 will touch the disk."
        ),
    )
