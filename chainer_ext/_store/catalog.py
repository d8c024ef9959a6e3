"""Lists the snapshots in a folder, in the order in which a resume tries them.

There are two orders. A folder is listed newest first: by ``Record.order``, the order of writing.
A Snapshotter's series is tried by `highest_number_first`. Listing needs NumPy only for files that
stock Chainer wrote.
"""

from __future__ import annotations

import collections
import contextlib
import heapq
import math
import os
import re
import stat
from typing import TYPE_CHECKING, Callable, Iterable, NamedTuple

from chainer_ext._npz.container import Container
from chainer_ext._npz.errors import DamagedError, SnapshotError
from chainer_ext._npz.source import Source
from chainer_ext._store.record import Record, read_record

if TYPE_CHECKING:
    from chainer_ext._npz.reader import Archive

OLDER = "older"
NUMBERED_NAME = re.compile(r"itr_(0|-?[1-9]\d*)\.(npz|pkl)")
# Only snapshots have these names, so such a file that cannot be read is a loss to report.
_SNAPSHOT_NAME = re.compile(
    r"trainer_snapshot(\.previous)?\.npz|snapshot_(iter|epoch|step)_\d+(\.npz)?"
    r"|itr_-?\d+\.npz|params\.npz"
)
_DIGITS = re.compile(r"\d+")
_FEW_FILES, _LIKELY_FILES = 100, 8

Lister = Callable[[str], Iterable[str]]


class NotASnapshotError(SnapshotError):
    """The file is an undamaged npz file that holds something else, such as a model."""


class SnapshotFile(NamedTuple):
    """A file that is, or was, a snapshot.

    Attributes:
        record: Its metadata, if that can be read. Stock Chainer's snapshots get one with order 0.
        problem: Otherwise, why not. After a ``DamagedError``, an older snapshot may be used.
    """

    path: str
    record: Record | None = None
    problem: Exception | None = None

    @property
    def itr(self) -> int | None:
        """The number that a Snapshotter wrote into the file, if one did."""
        return None if self.record is None else self.record.notes.get("itr")

    @property
    def number(self) -> float:
        """Its number in a Snapshotter's series. An unreadable ``params.npz`` counts as the last."""
        match = NUMBERED_NAME.fullmatch(os.path.basename(self.path))
        number = int(match[1]) if match else self.itr
        return math.inf if number is None else number


def scan(directory: str | os.PathLike[str], lister: Lister = os.listdir) -> list[SnapshotFile]:
    """List the snapshots in a folder: unreadable ones first, then from the newest down.

    Only records are read, so a listed snapshot may still be damaged further in.
    """
    found: dict[str, SnapshotFile | None] = {}
    while True:
        try:
            names = sorted(set(lister(os.fspath(directory))) - found.keys())
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            if os.path.basename(directory) == OLDER:  # The user has a file of that name.
                return []
            raise
        is_current = True
        for name in names:
            try:
                found[name] = examine(os.path.join(directory, name))
            except FileNotFoundError:
                # A live run pruned it just now, so there is a newer one.
                found[name], is_current = None, False
        if is_current:
            return sorted(filter(None, found.values()), key=_age)


def likely_newest(directory: str) -> list[str]:
    """Name the files worth opening to show the newest snapshot. A resume opens them all.

    Of a long numbered series, these are the few with the highest numbers and the few written last.
    """
    names = list(filter(may_be_snapshot, os.listdir(directory)))
    if len(names) <= _FEW_FILES:
        return names
    series, written = collections.defaultdict(list), {}
    for name in names:
        with contextlib.suppress(OSError):  # A live run may have pruned it.
            written[name] = os.lstat(f"{directory}/{name}").st_mtime_ns
            series[_DIGITS.sub("", name)].append(name)
    likely = heapq.nlargest(_LIKELY_FILES, written, key=written.__getitem__)
    for members in series.values():
        likely += heapq.nlargest(_LIKELY_FILES, members, key=lambda name: (len(name), name))
    return likely


def highest_number_first(files: Iterable[SnapshotFile]) -> list[SnapshotFile]:
    """Sort a Snapshotter's files. Its "last" is the highest number, even after a run went back."""
    return sorted(files, key=lambda file: -file.number)  # Of equals, the newer stays ahead.


def in_resume_order(
    directory: str | os.PathLike[str], lister: Lister = os.listdir
) -> list[SnapshotFile]:
    """List a folder's snapshots in the order that the front end which wrote them would try."""
    files = scan(directory, lister)
    if all(file.itr is not None for file in files if file.record):
        return highest_number_first(files)
    return files


def resumable(files: list[SnapshotFile]) -> list[SnapshotFile]:
    """Keep the files of the folder's run: a trainer's, else a loop's, else numbered params."""
    for kind in ("trainer", "run", "loop"):
        if any(file.record and file.record.kind == kind for file in files):
            return [file for file in files if file.record is None or file.record.kind == kind]
    return [file for file in files if file.record is None or file.itr is not None]


def describe(archive: Archive) -> Record:
    """Return the record of a snapshot, ours or stock Chainer's."""
    record = read_record(archive.container)
    if record is not None:
        return record
    archive.verify(())  # A flipped bit in the record's name must not make it an old stock file.
    if not {"updater/iteration", "_snapshot_elapsed_time"} & archive.members.keys():
        held = ", ".join(sorted(archive.members)[:3]) or "nothing"
        raise NotASnapshotError(
            f"{archive.name} is not a snapshot of a trainer: it holds {held}. "
            "Load a model's file with load_npz(file, model)."
        )
    iteration, epoch = (
        _read_count(archive, key) for key in ("updater/iteration", "updater/iterator:main/epoch")
    )
    return Record("trainer", iteration or 0, epoch, reason="stock")


def _read_count(archive: Archive, key: str) -> int | None:
    member = archive.members.get(key)
    if member is None:
        return None
    if math.prod(member.shape) != 1 or member.dtype.kind not in "iu":
        raise archive.container.damaged(f"{key} is not a whole number")
    return int(archive.read(key).item())


def may_be_snapshot(name: str) -> bool:
    """Say whether a file of this name is listed, if it turns out to be a snapshot."""
    return bool(_SNAPSHOT_NAME.fullmatch(name)) or ("snapshot" in name and not name.startswith("."))


def is_managers(path: str) -> bool:
    """Say whether a file has one of the two names that the Manager keeps replacing."""
    return os.path.basename(path).startswith("trainer_snapshot")


def examine(path: str) -> SnapshotFile | None:
    """Return what `scan` lists for this path, or ``None`` if it lists nothing.

    Raises:
        FileNotFoundError: If the file has gone.
    """
    name = os.path.basename(path)
    if not may_be_snapshot(name):
        return None
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode) and not os.path.isfile(path):
            raise DamagedError(f"{path} is not a file.")
        with contextlib.closing(Source(path)) as source:
            record = read_record(Container(source))
        return SnapshotFile(path, record or _describe_stock_file(path))
    except FileNotFoundError:
        raise
    except (SnapshotError, OSError) as error:
        return SnapshotFile(path, problem=error) if _SNAPSHOT_NAME.fullmatch(name) else None


def _describe_stock_file(path: str) -> Record:
    from chainer_ext._npz.reader import Archive  # It imports NumPy.

    with Archive(path) as archive:
        return describe(archive)


def _age(file: SnapshotFile) -> tuple[bool, int, int, int]:
    if file.record is None:
        return False, 0, 0, 0
    # A kill in mid-rotation leaves one snapshot under two names; the shorter is the usual one.
    return True, -file.record.order, -file.record.iteration, len(file.path)
