"""What a folder holds, and which of it a resume would pick."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from typing import Iterator

from chainer_ext._inspect import checking
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._npz.reader import Archive
from chainer_ext._store import catalog, opening
from chainer_ext._store.record import Record, read_record

_CHECKPOINTS = "checkpoints"  # Persist's.
_GARAGE_NAME = re.compile(r"itr_(-?[0-9]+)\.pkl|params\.pkl")


@dataclasses.dataclass(frozen=True)
class Row:
    """One file. ``None`` stands for what it does not record.

    Attributes:
        kind: That of its record, ``arrays`` for a plain npz file, or ``pickle`` for garage's.
        time: Seconds since 1970. That of the file, where it has no record of its own.
        finite: Whether its weights are free of NaN and infinities.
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
    finite: bool | None = None
    resume: bool = False
    problem: str | None = None


def rows(folder: str) -> list[Row]:
    """List the folder's snapshots from the newest down, and then its npz and garage files."""
    entries = catalog.in_resume_order(folder)
    picked, problems = _try_resume(entries)
    entries += catalog.scan(os.path.join(folder, catalog.OLDER))
    entries += [_other(path) for path in _other_paths(folder, {e.path for e in entries})]
    found = []
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):  # A live run has pruned it.
            row = _row(entry.path, entry.record, problems.get(entry.path, entry.problem))
            found.append(dataclasses.replace(row, resume=entry.path == picked))
    return found


def resumable(folder: str) -> str | None:
    """Return the path of the snapshot that a resume would pick."""
    return _try_resume(catalog.in_resume_order(folder))[0]


def snapshot_at(path: str) -> str:
    """Return a file's path as it is, and for a folder the snapshot that a resume would pick."""
    found = resumable(path) if os.path.isdir(path) else path
    if found is None:
        raise ValueError(f"{path} has no snapshot to resume. `chainer-ext ls` shows what it holds.")
    return found


def _try_resume(
    entries: list[catalog.SnapshotFile],
) -> tuple[str | None, dict[str, Exception | None]]:
    """Return the file that a resume would pick, and the damage that it would meet on its way."""
    entries = catalog.resumable(entries)
    try:
        choice = opening.open_first_undamaged(entries)
    except (SnapshotError, OSError):
        return None, {e.path: e.problem or checking.problem_of(e.path) for e in entries}
    if choice is None:
        return None, {}
    choice.archive.close()
    return choice.archive.name, {entry.path: entry.problem for entry in choice.damaged}


def _other_paths(folder: str, known: set[str]) -> Iterator[str]:
    for parent in (folder, os.path.join(folder, _CHECKPOINTS)):
        if not os.path.isdir(parent):
            continue
        for name in sorted(os.listdir(parent)):
            path = os.path.join(parent, name)
            is_new = path not in known and os.path.isfile(path)
            if is_new and (_GARAGE_NAME.fullmatch(name) or checking.is_npz(path)):
                yield path


def _other(path: str) -> catalog.SnapshotFile:
    garage = _GARAGE_NAME.fullmatch(os.path.basename(path))
    if garage:  # It is never opened, as only unpickling could tell more.
        return catalog.SnapshotFile(path, Record("pickle", int(garage[1] or 0), reason="garage"))
    try:
        with Archive(path) as archive:
            record = read_record(archive.container)
            if record is None:
                with contextlib.suppress(SnapshotError):
                    record = catalog.describe(archive)
            return catalog.SnapshotFile(path, record)
    except (SnapshotError, OSError) as error:
        return catalog.SnapshotFile(path, problem=error)


def _row(path: str, record: Record | None, problem: Exception | None) -> Row:
    status = os.stat(path, follow_symlinks=os.path.exists(path))
    row = Row(path, status.st_size, status.st_mtime, problem=str(problem) if problem else None)
    if record is None:
        return row if problem else dataclasses.replace(row, kind="arrays")
    return dataclasses.replace(
        row,
        time=record.time or row.time,
        kind=record.kind,
        iteration=None if os.path.basename(path) == "params.pkl" else record.iteration,
        epoch=record.epoch,
        ranks=None if record.reason in ("stock", "garage") else record.world_size,
        reason=record.reason or None,
        tag=record.tag,
        finite=record.notes.get("finite"),
    )
