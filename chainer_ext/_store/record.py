"""The metadata inside each snapshot. "Newest" is decided from it, never from a file's mtime."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple

from chainer_ext._npz.errors import DamagedError, SnapshotError
from chainer_ext._store.formats import require_known_format

if TYPE_CHECKING:
    from chainer_ext._npz.container import Container

FORMAT = 1
PREFIX = "_chainer_ext/"
RECORD_KEY = PREFIX + "record"
# Matches the start of the keys of any rank but 0.
OTHER_RANK = re.compile(re.escape(PREFIX) + r"rank\d+/")


class Record(NamedTuple):
    """The metadata of a snapshot.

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
    notes: Mapping[str, Any] = {}

    @property
    def is_finite(self) -> bool:
        """Whether the weights are free of NaN and infinities. True if the file does not say."""
        return self.notes.get("finite") is not False

    def to_json(self) -> dict[str, Any]:
        """Return the document that is stored under ``RECORD_KEY``."""
        return {"format": FORMAT, **self._asdict()}


def read_record(file: Container) -> Record | None:
    """Return the file's record, or ``None`` for a plain npz file."""
    if RECORD_KEY not in file:
        return None
    data = file.read_bytes(RECORD_KEY)
    try:
        fields = json.loads(data)
        require_known_format(file.name, "snapshot", int(fields["format"]), FORMAT)
        return Record(*(fields[name] for name in Record._fields))
    except SnapshotError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{file.name} is damaged (its record is unreadable).") from error
