"""Sets aside, in ``earlier_runs/N``, the snapshots that a new history of a run would replace.

They get a second name and also stay where they are, so that a resume finds the old run until the
new one has saved.
"""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from chainer_ext._fs import atomic, files
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._store import catalog
from chainer_ext._store.catalog import SnapshotFile
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import Record
from chainer_ext._store.run_archive import RunArchive


class SetAside(NamedTuple):
    """The folder that now holds the snapshots, and the highest iteration among them if known."""

    folder: str
    iteration: int | None


def replaceable(directory: str, kind: str) -> list[SnapshotFile]:
    """List, newest first, the snapshots of this kind that our saves may overwrite or prune."""
    return [
        file
        for file in catalog.scan(directory)
        if file.record is not None and file.record.kind == kind
        if file.record.order or catalog.is_managers(file.path)  # Or it is stock Chainer's own.
    ]


def set_aside(directory: str, kind: str, lineage: Lineage, in_use: str | None) -> SetAside | None:
    """Keep the snapshots that saves in the history ``lineage`` could replace or delete.

    Returns ``None`` if there are none, as after an ordinary resume.

    Args:
        in_use: The file that the new history starts from. Its own folder is not pruned.
    """
    top = replaceable(directory, kind)
    older = replaceable(os.path.join(directory, catalog.OLDER), kind)
    others = {
        path: record for path, record, _ in top + older if record and not lineage.includes(record)
    }
    unreadable = [
        path
        for path, _, problem in catalog.scan(directory)
        if isinstance(problem, SnapshotError) and not isinstance(problem, catalog.NotASnapshotError)
        if os.path.isfile(path)
    ]
    if not others:
        # A resume has passed over such files, and said so. A fresh start has not seen them.
        starts_afresh = in_use is None and not top
        return _set_aside_unreadable(directory, unreadable) if starts_afresh else None
    archive = RunArchive(directory)
    kept = {number: _identities(archive.folder_of(number)) for number in archive.numbers()}
    latest = Lineage.of(top[0].record) if top and top[0].record else Lineage.new()
    # Files of yet earlier runs were set aside in their time, unless someone has since copied
    # snapshots into the folder. So check those that the very next save would delete.
    at_risk = {file.path for file in older} | set(filter(catalog.is_managers, others))
    leaving = {
        path: record
        for path, record in others.items()
        if latest.includes(record)
        or (path in at_risk and not any(_identity(record) in run for run in kept.values()))
    }
    if not leaving:
        return None
    newest = max(map(_identity, leaving.values()))
    # A launch that was killed before its first save has set the very same run aside.
    number = next((n for n, run in kept.items() if max(run, default=None) == newest), None)
    number = number or archive.next_number()
    folder = archive.folder_of(number)
    # Newest first, so that a folder which a kill leaves incomplete is found again.
    for path in [*sorted(leaving, key=lambda path: -leaving[path].order), *unreadable]:
        files.link(path, os.path.join(folder, os.path.relpath(path, directory)))
    archive.sync(number)

    def length(run: str) -> int | None:
        if in_use is not None and os.path.realpath(in_use).startswith(os.path.realpath(run) + "/"):
            return None
        return max((file.record.iteration for file in _all_in(run) if file.record), default=None)

    archive.prune(number, length, _delete_snapshots)
    return SetAside(folder, max(record.iteration for record in leaving.values()))


def bring_back(directory: str, kind: str, lineage: Lineage) -> None:
    """Put back the snapshots of ``lineage`` that were set aside.

    Call `set_aside` first, as they replace another history's files of the same names.
    """
    archive = RunArchive(directory)
    for folder in map(archive.folder_of, sorted(archive.numbers(), reverse=True)):
        for path, record, _ in _all_in(folder):
            is_ours = record and record.kind == kind and record.order and lineage.includes(record)
            target = os.path.join(directory, os.path.relpath(path, folder))
            if is_ours and not catalog.is_managers(path) and _may_replace(target, kind, lineage):
                files.remove(target)
                files.link(path, target)
                atomic.sync_folder(os.path.dirname(target))


def _may_replace(path: str, kind: str, lineage: Lineage) -> bool:
    if not os.path.lexists(path):
        return True
    record = (catalog.examine(path) or SnapshotFile(path)).record
    return bool(record and record.kind == kind and record.order and not lineage.includes(record))


def is_set_aside(path: str) -> bool:
    """Say whether a file lies in some folder's ``earlier_runs``."""
    return RunArchive.NAME in os.path.abspath(path).split(os.sep)[-4:-2]


def _set_aside_unreadable(directory: str, paths: list[str]) -> SetAside | None:
    """Keep files that are damaged, or of a later release's format, and may yet be of use."""
    archive = RunArchive(directory)
    kept = {
        os.stat(file.path).st_ino
        for n in archive.numbers()
        for file in _all_in(archive.folder_of(n))
    }
    if all(os.stat(path).st_ino in kept for path in paths):
        return None
    number = archive.next_number()
    for path in paths:
        files.link(path, os.path.join(archive.folder_of(number), os.path.basename(path)))
    archive.sync(number)
    return SetAside(archive.folder_of(number), None)


def snapshot_paths(folder: str) -> set[str]:
    """Return the paths of the snapshots in one ``earlier_runs/N``."""
    return {file.path for file in _all_in(folder)}


def _all_in(folder: str) -> list[SnapshotFile]:
    found = catalog.scan(folder) + catalog.scan(os.path.join(folder, catalog.OLDER))
    return [file for file in found if file.record is None or file.record.kind != "params"]


def _identity(record: Record) -> tuple[int, float, int]:
    """Return what is equal in copies of a snapshot, and greater in a newer one."""
    return record.order, record.time, record.iteration


def _identities(folder: str) -> set[tuple[int, float, int]]:
    return {_identity(file.record) for file in _all_in(folder) if file.record}


def _delete_snapshots(folder: str) -> None:
    """Delete only the snapshots, as a Persist may keep an earlier run in this folder too."""
    for file in _all_in(folder):
        files.remove(file.path)
    for emptied in (os.path.join(folder, catalog.OLDER), folder):
        with contextlib.suppress(OSError):
            os.rmdir(emptied)
