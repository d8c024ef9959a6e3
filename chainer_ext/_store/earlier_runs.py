"""Sets aside, in ``earlier_runs/N``, the snapshots that a new history of a run would replace.

They first get a second name, and leave the folder only once the new history has a snapshot there.
So a resume finds the old run until then.
"""

from __future__ import annotations

import contextlib
import os
from typing import Collection, Mapping, NamedTuple

from chainer_ext._fs import atomic, files
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._store import catalog
from chainer_ext._store.catalog import SnapshotFile
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import ABANDONED, FINISHED, START, STOPPED, Record
from chainer_ext._store.run_archive import EarlierRun, RunArchive, Worth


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
    """Keep the snapshots that are not of the history ``lineage``.

    Returns ``None`` if there are none, as after an ordinary resume.

    Args:
        in_use: The file that the new history starts from. Its own folder is not pruned.
    """
    top, others = replaceable(directory, kind), _others(directory, kind, lineage)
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
    leaving = {
        path: record
        for path, record in others.items()
        if latest.includes(record) or not any(record.identity in run for run in kept.values())
    }
    if not leaving:
        return None
    newest = max(record.identity for record in leaving.values())
    # A launch that was killed before its first save has set the very same run aside.
    number = next((n for n, run in kept.items() if max(run, default=None) == newest), None)
    return _link_into(archive, number, {**leaving, **dict.fromkeys(unreadable)}, in_use)


def remove_others(directory: str, kind: str, lineage: Lineage, in_use: str | None) -> None:
    """Take the snapshots of other histories out of the folder, having set them aside."""
    if others := _others(directory, kind, lineage):
        set_aside(directory, kind, lineage, in_use)
        _remove(others)


def move_aside(directory: str, snapshots: list[SnapshotFile]) -> SetAside:
    """Set these snapshots aside as one run, and take them out of the folder."""
    records = {path: record for path, record, _ in snapshots}
    kept = _link_into(RunArchive(directory), None, records, None)
    _remove(records)
    return kept


def _others(directory: str, kind: str, lineage: Lineage) -> dict[str, Record]:
    found = replaceable(directory, kind) + replaceable(os.path.join(directory, catalog.OLDER), kind)
    records = {path: record for path, record, _ in found if record is not None}
    histories = {lineage, *(Lineage.of(it) for it in records.values() if it.reason != START)}
    for path, record in list(records.items()):
        # The start of a launch that saved nothing else holds no training.
        if record.reason == START and not any(it.includes(record) for it in histories):
            files.remove(path)
            del records[path]
    return {path: record for path, record in records.items() if not lineage.includes(record)}


def _link_into(
    archive: RunArchive,
    number: int | None,
    records: Mapping[str, Record | None],
    in_use: str | None,
) -> SetAside:
    number = number or archive.next_number()
    folder, directory = archive.folder_of(number), os.path.dirname(archive.path)
    known = {path: record for path, record in records.items() if record is not None}
    # Newest first, so that a folder which a kill leaves incomplete is found again.
    for path in sorted(records, key=lambda path: -known[path].order if path in known else 0):
        files.link(path, os.path.join(folder, os.path.relpath(path, directory)))
    archive.sync(number)

    def describe(run: str) -> EarlierRun | None:
        is_in_use = in_use and os.path.realpath(in_use).startswith(os.path.realpath(run) + "/")
        return None if is_in_use else _describe([it.record for it in _all_in(run) if it.record])

    archive.prune(number, describe, _delete_snapshots)
    return SetAside(folder, max((record.iteration for record in known.values()), default=None))


def _describe(records: list[Record]) -> EarlierRun | None:
    if not records:
        return None
    last, iterations = max(records, key=lambda it: it.identity), max(it.iteration for it in records)
    # A loop that calls `save_itr_params` does not say when it has finished.
    ends = [it for it in records if it.reason in (FINISHED, STOPPED) or it.kind == "params"]
    if any(record.is_finite for record in ends):
        return EarlierRun(Worth.COMPLETE, iterations)
    is_leftover = last.reason == ABANDONED or not last.is_finite
    return EarlierRun(Worth.LEFTOVER if is_leftover else Worth.INTERRUPTED, iterations)


def _remove(paths: Collection[str]) -> None:
    for path in paths:
        files.remove(path)
    for folder in set(map(os.path.dirname, paths)):
        atomic.sync_folder(folder)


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


def run_folder_of(path: str) -> str:
    """Return the folder of the run that a snapshot belongs to, also from a subfolder of ours."""
    folder = os.path.dirname(os.path.abspath(path))
    if os.path.basename(folder) == catalog.OLDER:
        folder = os.path.dirname(folder)
    parent = os.path.dirname(folder)
    return os.path.dirname(parent) if os.path.basename(parent) == RunArchive.NAME else folder


def all_snapshots(directory: str) -> list[SnapshotFile]:
    """List a folder's snapshots, with the older ones and those of its earlier runs."""
    archive = RunArchive(directory)
    folders = [directory, *map(archive.folder_of, archive.numbers())]
    return [file for folder in folders for file in _all_in(folder)]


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
    return [file for file in found if file.record is None or file.record.reason != "Persist"]


def _identities(folder: str) -> set[tuple[int, float, int]]:
    return {file.record.identity for file in _all_in(folder) if file.record}


def _delete_snapshots(folder: str) -> None:
    """Delete only the snapshots, as a Persist may keep an earlier run in this folder too."""
    for file in _all_in(folder):
        files.remove(file.path)
    for emptied in (os.path.join(folder, catalog.OLDER), folder):
        with contextlib.suppress(OSError):
            os.rmdir(emptied)
