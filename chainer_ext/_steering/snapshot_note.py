"""What a snapshot's record says about decisions, so that one can be chosen without opening it."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from chainer_ext._steering.decision import Decision, fingerprint
from chainer_ext._store.record import Record

NOTE_KEY = "commands"


class SnapshotNote(NamedTuple):
    """The note under `NOTE_KEY`.

    Attributes:
        applied: How many decisions the snapshot includes.
        fingerprint: Theirs.
        ends_epoch: Whether its last update completed an epoch.
    """

    applied: int
    fingerprint: str
    ends_epoch: bool


def matching_note(record: Record, decisions: Sequence[Decision]) -> SnapshotNote | None:
    """The snapshot's note, if the run that made these decisions went through its state."""
    if NOTE_KEY not in record.notes:  # It may include any decision up to its own iteration.
        applied = [decision for decision in decisions if decision.iteration <= record.iteration]
        return SnapshotNote(len(applied), fingerprint(applied), False)
    note = SnapshotNote(*(record.notes[NOTE_KEY][name] for name in SnapshotNote._fields))
    skips_one = any(d.iteration < record.iteration for d in decisions[note.applied :][:1])
    matches = fingerprint(decisions[: note.applied]) == note.fingerprint
    return note if matches and not skips_one else None
