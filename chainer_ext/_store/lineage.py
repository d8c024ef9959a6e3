"""Which snapshots lie on the way to the present state of a run.

A folder can hold snapshots of several histories: a fresh start begins a new one, and going back
to an earlier snapshot branches off from an old one. An iteration number does not tell them apart.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from chainer_ext._store.record import Record

# A branch that is older than these counts as another run.
_MOST_ANCESTORS = 256


class Lineage(NamedTuple):
    """One history of a run.

    Attributes:
        branch: A random name, or ``""`` for files that record none.
        ancestors: Each earlier branch, with the last of its iterations that this history includes.
    """

    branch: str
    ancestors: tuple[tuple[str, int], ...] = ()

    @classmethod
    def new(cls) -> Lineage:
        """Return the history of a run that starts afresh."""
        return cls(os.urandom(6).hex())

    @classmethod
    def of(cls, record: Record) -> Lineage:
        """Return the history that a snapshot was taken in."""
        ancestors = record.notes.get("ancestors", ())
        return cls(record.notes.get("branch", ""), tuple((name, end) for name, end in ancestors))

    def branched_at(self, iteration: int) -> Lineage:
        """Return a new history, which is this one up to and including ``iteration``."""
        earlier = [(name, min(end, iteration)) for name, end in self.ancestors]
        ancestors = (*earlier, (self.branch, iteration))[-_MOST_ANCESTORS:]
        return Lineage.new()._replace(ancestors=ancestors)

    def includes(self, record: Record) -> bool:
        """Say whether a snapshot was taken in this history."""
        branch = record.notes.get("branch", "")
        return branch == self.branch or any(
            branch == name and record.iteration <= end for name, end in self.ancestors
        )

    def notes(self) -> dict[str, Any]:
        """Return the entries for the ``notes`` of a snapshot's record."""
        return {"branch": self.branch, "ancestors": self.ancestors}
