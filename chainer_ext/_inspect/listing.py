"""What a folder holds, and which of it a resume would pick."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from typing import Iterator

from chainer_ext._inspect import checking
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._npz.reader import Archive
from chainer_ext._store import catalog
from chainer_ext._store.record import Record, read_record

_CHECKPOINTS = "checkpoints"  # Persist's.


@dataclasses.dataclass(frozen=True)
class Row:
    """One file. ``None`` stands for what it does not record.

    Attributes:
        kind: That of its record, or ``arrays`` for a plain npz file.
        time: Seconds since 1970. That of the file, where it has no record of its own.
        resume: Whether a resume would pick it.
        problem: Why it cannot be loaded.
    """

    path: str
    size: int
    time: float
    kind: str | None = None
    iteration: int | None = None
    epoch: int | None = None
    ranks: int | None = None
    reason: str | None = None
    tag: str | None = None
    resume: bool = False
    problem: str | None = None


def rows(folder: str) -> list[Row]:
    """List the folder's snapshots from the newest down, and then its other npz files."""
    entries = _in_order_of_resume(folder)
    picked, problems = _try_resume(entries)
    entries += [_other(path) for path in _other_paths(folder, {e.path for e in entries})]
    found = []
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):  # A live run has pruned it.
            row = _row(entry.path, entry.record, problems.get(entry.path, entry.problem))
            found.append(dataclasses.replace(row, resume=entry.path == picked))
    return found


def resumable(folder: str) -> str | None:
    """Return the path of the snapshot that a resume would pick."""
    return _try_resume(_in_order_of_resume(folder))[0]


def _in_order_of_resume(folder: str) -> list[catalog.Entry]:
    entries = catalog.scan(folder)
    if all("itr" in entry.record.notes for entry in entries if entry.record):
        # A Snapshotter's 'last' is its highest number, even after a run went back to a lower one.
        entries.sort(key=lambda e: (True, -e.record.notes["itr"]) if e.record else (False, 0))
    return entries


def _try_resume(entries: list[catalog.Entry]) -> tuple[str | None, dict[str, Exception | None]]:
    """Return the choice of a resume, and the damage that it would meet on its way."""
    kinds = {entry.record.kind for entry in entries if entry.record}
    kind = next((kind for kind in ("trainer", "loop") if kind in kinds), None)
    if kind is None:  # Of the files of params, only a Snapshotter's are a run's history.
        entries = [e for e in entries if e.record is None or "itr" in e.record.notes]
    try:
        choice = catalog.choose(entries, kind)
    except (SnapshotError, OSError):
        return None, {e.path: e.problem or checking.problem_of(e.path) for e in entries}
    if choice is None:
        return None, {}
    choice.archive.close()
    return choice.archive.name, {entry.path: entry.problem for entry in choice.damaged}


def _other_paths(folder: str, known: set[str]) -> Iterator[str]:
    for place in (folder, os.path.join(folder, _CHECKPOINTS)):
        for name in sorted(os.listdir(place)) if os.path.isdir(place) else ():
            path = os.path.join(place, name)
            is_npz = name.endswith(".npz") and not name.startswith(".") and os.path.isfile(path)
            if is_npz and path not in known:
                yield path


def _other(path: str) -> catalog.Entry:
    try:
        with Archive(path) as archive:
            record = read_record(archive)
            if record is None:
                with contextlib.suppress(SnapshotError):
                    record = catalog.describe(archive)
            return catalog.Entry(path, record)
    except (SnapshotError, OSError) as error:
        return catalog.Entry(path, problem=error)


def _row(path: str, record: Record | None, problem: Exception | None) -> Row:
    status = os.stat(path, follow_symlinks=os.path.exists(path))
    row = Row(path, status.st_size, status.st_mtime, problem=str(problem) if problem else None)
    if record is None:
        return row if problem else dataclasses.replace(row, kind="arrays")
    return dataclasses.replace(
        row,
        time=record.time or row.time,
        kind=record.kind,
        iteration=record.iteration,
        epoch=record.epoch,
        ranks=None if record.reason == "stock" else record.world_size,
        reason=record.reason or None,
        tag=record.tag,
    )
