"""The metadata inside each snapshot. "Newest" is decided from it, never from a file's mtime."""

from __future__ import annotations

import json
import re
from collections.abc import ValuesView
from typing import TYPE_CHECKING, Any, Iterator, Mapping, NamedTuple

from chainer_ext._store.formats import UPGRADE_TO_LOAD, parsing, require_known_format

if TYPE_CHECKING:
    from chainer_ext._npz.container import Container

FORMAT = 1
PREFIX = "_chainer_ext/"
RECORD_KEY = PREFIX + "record"
# Matches the start of the keys of any rank but 0.
OTHER_RANK = re.compile(re.escape(PREFIX) + r"rank\d+/")
# How a run ends, and the other reasons in a snapshot's record.
FINISHED, STOPPED, INTERRUPTED = "finished", "stopped", "interrupted"
PERIODIC, COMMAND, START, CRASH = "periodic", "command", "start", "crash"
ROLLBACK, ABANDONED = "rollback", "abandoned"

# A Snapshotter's record holds every reported metric, and ParameterStatistics reports thousands.
MAX_BYTES = 16 << 20
MAX_VALUES = 200_000
MAX_DEPTH = 32

# These JSON documents grow with the state, so they are limited only against the size of the file.
_OUTLINES = (PREFIX + "state", PREFIX + "params")
_MAX_INFLATION = 50
_YEAR_9000 = 2.2e11
_NUMBER = (int, float)
_NESTED = (list, ValuesView)
_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    "kind": (str,),
    "iteration": (int,),
    "epoch": (int, type(None)),
    "reason": (str,),
    "tag": (str, type(None)),
    "world_size": (int,),
    "order": (int,),
    "time": _NUMBER,
    "notes": (dict,),
}
_NOTE_TYPES: dict[str, tuple[type, ...]] = {
    "itr": (int,),
    "metrics": (dict,),
    "elapsed_time": _NUMBER,
    "score": _NUMBER,
    "ranking": (str,),
    "file": (str,),
    "branch": (str,),
    "ancestors": (list,),
    "auto": (dict, type(None)),
    "results": (dict,),
    "left_results": (dict,),
}


class Record(NamedTuple):
    """The metadata of a snapshot.

    Attributes:
        kind: What it holds: ``trainer``, ``run`` (a plain loop), ``loop`` (a hooked loop)
            or ``params``.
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

    @property
    def identity(self) -> tuple[int, float, int]:
        """What is equal in copies of a snapshot, and greater in a newer one."""
        return self.order, self.time, self.iteration

    def to_json(self) -> dict[str, Any]:
        """Return the document that is stored under ``RECORD_KEY``."""
        return {"format": FORMAT, **self._asdict()}


def read_record(file: Container) -> Record | None:
    """Return the file's record, or ``None`` for a plain npz file.

    Raises:
        DamagedError: If it is over a limit, or a field has the wrong type.
        SnapshotError: If a later release wrote it.
    """
    if RECORD_KEY not in file:
        return None
    if file.sizes(RECORD_KEY)[1] > MAX_BYTES:
        raise file.damaged(f"its record is over the limit of {MAX_BYTES >> 20} MiB")
    for key in _OUTLINES:
        packed, size = file.sizes(key) if key in file else (0, 0)
        if size > max(packed * _MAX_INFLATION, 1 << 20):
            raise file.damaged(f"{key} inflates to over {_MAX_INFLATION} times its size")
    data = file.read_bytes(RECORD_KEY)
    if sum(map(data.count, b",[{")) > MAX_VALUES:
        raise file.damaged(f"its record is over the limit of {MAX_VALUES:,} values")
    with parsing(file.name, "record"):
        fields = json.loads(data, parse_int=_short_int)
        require_known_format(
            f"{file.name} has snapshot format", int(fields["format"]), FORMAT, UPGRADE_TO_LOAD
        )
        record = Record(*(fields[name] for name in Record._fields))
    wrong = next(_wrong_fields(record), None)
    if wrong is not None:
        raise file.damaged(f"its record has an impossible {wrong}")
    return record


def _short_int(digits: str) -> int:
    if len(digits) > 300:  # Longer ones are slow to read, and overflow a float.
        raise ValueError("too many digits")
    return int(digits)


def _wrong_fields(record: Record) -> Iterator[str]:
    for name, types in _FIELD_TYPES.items():
        if type(getattr(record, name)) not in types:
            yield name
    if not 0 <= record.time < _YEAR_9000:
        yield "time"
    if record.world_size < 1:
        yield "world_size"
    for name, types in _NOTE_TYPES.items():
        if name in record.notes and type(record.notes[name]) not in types:
            yield name
    if any(type(score) not in _NUMBER for score in record.notes.get("metrics", {}).values()):
        yield "metric"
    for name in ("results", "left_results"):
        for ids in record.notes.get(name, {}).values():
            if type(ids) is not dict or any(type(id) is not str for id in ids.values()):
                yield name
    for pair in record.notes.get("ancestors", ()):
        if not isinstance(pair, list) or list(map(type, pair)) != [str, int]:
            yield "ancestor"
    if auto := record.notes.get("auto"):
        numbers = [auto.get(name) for name in ("interval", "cost", "size")]
        if auto.get("refresh_interval") is not None:
            numbers.append(auto["refresh_interval"])
        if not all(type(n) in _NUMBER and 0 <= n < 2**63 for n in numbers) or not auto["interval"]:
            yield "auto"
    level: list[object] = [record.notes]
    for _ in range(MAX_DEPTH):
        containers = [node.values() if isinstance(node, dict) else node for node in level]
        level = [item for node in containers if isinstance(node, _NESTED) for item in node]
    if level:
        yield f"depth of over {MAX_DEPTH} levels"
