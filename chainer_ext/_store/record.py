"""What a snapshot says of itself. "Newest" comes from here, never from mtimes or names."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy

from chainer_ext._npz.errors import DamagedError, SnapshotError
from chainer_ext._store import tree

if TYPE_CHECKING:
    from chainer_ext._npz.reader import Archive

FORMAT = 1
PREFIX = "_chainer_ext/"
RECORD_KEY = PREFIX + "record"


@dataclasses.dataclass(frozen=True)
class Record:
    """The label of a snapshot.

    Attributes:
        kind: What it holds: ``trainer``, ``loop`` (a hooked loop) or ``params``.
        reason: Why it was taken, in the user's words: ``periodic``, ``SIGTERM``, ``finished``.
        order: Grows with each snapshot written into the folder.
        time: When it was taken, in seconds since 1970.
        notes: JSON values of the front end that wrote it.
    """

    kind: str
    iteration: int
    epoch: int | None = None
    reason: str = ""
    tag: str | None = None
    world_size: int = 1
    order: int = 0
    time: float = 0.0
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def to_member(self) -> numpy.ndarray:
        return tree.to_member({"format": FORMAT, **dataclasses.asdict(self)})


def read_record(archive: Archive) -> Record | None:
    """Return the file's record, or ``None`` for a plain npz file."""
    if RECORD_KEY not in archive.members:
        return None
    member = archive.read(RECORD_KEY)
    try:
        fields = tree.from_member(member)
        version = int(fields["format"])
        if version <= FORMAT:
            return Record(
                **{field.name: fields[field.name] for field in dataclasses.fields(Record)}
            )
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{archive.name} is damaged (its record is unreadable).") from error
    raise SnapshotError(
        f"{archive.name} has snapshot format {version}, and this chainer_ext reads up to "
        f"{FORMAT}. Upgrade chainer_ext to load it."
    )
