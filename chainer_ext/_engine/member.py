"""What takes part in a run, such as a checkpointer or the commands file.

The *safe point* is the place between two steps where a loop's state is consistent. A signal, a
clock or a changed file only ever makes a request. At the safe point the ranks agree on the
requests, and then all ranks handle them in the same order.
"""

from __future__ import annotations

from typing import Any, Mapping

from chainer_ext._store.results import ResultFiles

# The order in which members act. Records and commands come first, so that any snapshot of this
# point includes them. An interruption is only noted here; the loop ends after the last member.
RECORDS = 10
COMMANDS = 20
INTERRUPTION = 30
NUMBERED_SNAPSHOTS = 40
SNAPSHOTS = 50
AFTER_SNAPSHOTS = 60


class Member:
    """Override what you need. The engine calls each method on every rank.

    Attributes:
        waits_for_cut: Whether its requests wait while a graph of Chainer's spans iterations.
    """

    order = RECORDS
    waits_for_cut = False

    def begin(self) -> None:
        """Called at the first safe point, when the state is as it will be in the first step."""

    def poll(self) -> int:
        """Return this rank's request, or 0. It is called at every step, so be local and cheap."""
        return 0

    def handle(self, request: int) -> None:
        """Act on the largest request of any rank."""

    def notes(self) -> Mapping[str, Any]:
        """Return entries for the record of a snapshot that is taken now."""
        return {}

    def before_save(self) -> None:
        """Called before each snapshot."""

    def results(self) -> ResultFiles | None:
        """Return the files that are to go back with the run. Only rank 0 is asked."""
        return None

    def after_rollback(self) -> None:
        """Called when the run has gone back, and the files on disk have followed."""

    def before_end(self) -> None:
        """Called before the last snapshot."""

    def end(self, outcome: str) -> None:
        """Called after the last snapshot. A crash skips this."""

    def leave(self, error: BaseException | None) -> None:
        """Called when the loop is left, in any way. It must not wait for other ranks."""
