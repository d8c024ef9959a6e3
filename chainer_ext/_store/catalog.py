"""The snapshots in a folder, and the one idea of "newest" that every front end shares."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import stat
import time
from typing import Iterable

from chainer_ext._npz.errors import DamagedError, SnapshotError
from chainer_ext._npz.reader import Archive
from chainer_ext._store import naming
from chainer_ext._store.record import Record, read_record

_last_order: dict[str, int] = {}


class _ForeignError(SnapshotError):
    """The file is whole, and holds something else."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """A file that is, or was, a snapshot.

    Attributes:
        record: Its label, if that can be read. Stock Chainer's snapshots get one with order 0.
        problem: Otherwise, why not. ``DamagedError`` lets an older snapshot stand in.
    """

    path: str
    record: Record | None = None
    problem: Exception | None = None


@dataclasses.dataclass(frozen=True)
class Choice:
    """The newest whole snapshot, open and verified, and the damaged ones passed over."""

    archive: Archive
    record: Record
    damaged: list[Entry]


def describe(archive: Archive) -> Record:
    """Return the record of a snapshot, ours or stock Chainer's."""
    record = read_record(archive)
    if record is not None:
        return record
    archive.verify(())  # A flipped bit in the record's name must not make it an old stock file.
    if not {"updater/iteration", "_snapshot_elapsed_time"} & archive.members.keys():
        held = ", ".join(sorted(archive.members)[:3]) or "nothing"
        raise _ForeignError(
            f"{archive.name} is not a snapshot of a trainer: it holds {held}. "
            "Load a model's file with load_npz(file, model)."
        )
    iteration, epoch = (
        int(archive.read(key)) if key in archive.members else None
        for key in ("updater/iteration", "updater/iterator:main/epoch")
    )
    return Record("trainer", iteration or 0, epoch, reason="stock")


def scan(directory: str | os.PathLike[str]) -> list[Entry]:
    """List the snapshots in a folder: unreadable ones first, then from the newest down.

    Only labels are read, so a listed snapshot may still be damaged further in.
    """
    found: dict[str, Entry | None] = {}
    while True:
        try:
            names = sorted(set(os.listdir(directory)) - found.keys())
        except FileNotFoundError:
            return []
        is_current = True
        for name in names:
            try:
                found[name] = _entry(os.path.join(directory, name))
            except FileNotFoundError:
                # A live run pruned it just now, so there is a newer one.
                found[name], is_current = None, False
        if is_current:
            return sorted(filter(None, found.values()), key=_age)


def choose(entries: Iterable[Entry], kind: str | None = None) -> Choice | None:
    """Open the first whole snapshot of this kind among ``entries``, or return ``None``.

    Raises:
        SnapshotError: If none is whole, or one is too new, or a Manager's was overwritten. To
            pass over those would silently lose training.
    """
    damaged, foreign = [], []
    for entry in entries:
        if isinstance(entry.problem, DamagedError):
            damaged.append(entry)
        elif isinstance(entry.problem, _ForeignError) and not _is_managers(entry.path):
            foreign.append(entry.problem)  # `snapshot_object` gives a model's file such names.
        elif entry.problem is not None:
            raise entry.problem
        elif entry.record is not None and kind in (None, entry.record.kind):
            try:
                return Choice(*open_whole(entry.path), damaged)
            except DamagedError as error:
                damaged.append(Entry(entry.path, problem=error))
    if damaged:
        raise DamagedError(
            "\n".join(str(entry.problem) for entry in damaged)
            + "\nNo whole snapshot is left. Restore one from a backup, or move these files away "
            "to start afresh."
        )
    if foreign:
        raise foreign[0]
    return None


def open_whole(path: str | os.PathLike[str]) -> tuple[Archive, Record]:
    """Open a snapshot and check every byte of it. The caller closes the archive."""
    with contextlib.ExitStack() as stack:
        archive = stack.enter_context(Archive(path))
        record = describe(archive)
        archive.verify()
        stack.pop_all()
    return archive, record


def next_order(directory: str | os.PathLike[str]) -> int:
    """Return an order above that of every snapshot in the folder, even if the clock went back."""
    folder = os.path.realpath(directory)
    if folder not in _last_order:
        _last_order[folder] = max((e.record.order for e in scan(folder) if e.record), default=0)
    _last_order[folder] = max(_last_order[folder] + 1, time.time_ns() // 1000)
    return _last_order[folder]


def _entry(path: str) -> Entry | None:
    name = os.path.basename(path)
    if not naming.is_candidate(name):
        return None
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode) and not os.path.isfile(path):
            raise DamagedError(f"{path} is not a file.")
        with Archive(path) as archive:
            return Entry(path, describe(archive))
    except FileNotFoundError:
        raise
    except (SnapshotError, OSError) as error:
        return Entry(path, problem=error) if naming.is_claimed(name) else None


def _is_managers(path: str) -> bool:
    return os.path.basename(path).startswith("trainer_snapshot")


def _age(entry: Entry) -> tuple[bool, int, int, int]:
    if entry.record is None:
        return False, 0, 0, 0
    # A kill in mid-rotation leaves one snapshot under two names; the shorter is the usual one.
    return True, -entry.record.order, -entry.record.iteration, len(entry.path)
