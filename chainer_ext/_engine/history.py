"""Which history a run is in, and that its folders hold no other.

A history begins with a fresh start, or branches off where a run goes back. The newest snapshot in
a folder names the history that the folder is in. So going back is recorded by saving the restored
state as the newest snapshot, before anything else acts on it. A resume, the Snapshotter's "last",
the decisions in force, the result files and the mirror then all follow from that one file.

Only rank 0 calls these functions.
"""

from __future__ import annotations

import contextlib
import os
from typing import Callable, NamedTuple

from chainer_ext._log import logger
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._store import catalog, earlier_runs, opening, results
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import Record
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore, wait_for_writer


class RunFolder(NamedTuple):
    """A folder that a run saves to.

    Attributes:
        way_back: The call that resumes from another folder, with ``{!r}`` for that folder.
        is_main: Whether the run would normally resume from here. Any other folder may well be
            ahead of the restored snapshot after a kill, and that is not going back.
    """

    directory: str
    kind: str
    way_back: str
    is_main: bool


def make_newest(
    folder: RunFolder,
    restored: catalog.SnapshotFile,
    world_size: int,
    names_for: Callable[[Record], tuple[str, str | None]],
) -> catalog.SnapshotFile:
    """Save a snapshot that the script has named as the folder's newest, unless it is that already.

    Returns:
        The file that the run now goes on from.
    """
    store, (path, record, _) = SnapshotStore(folder.directory), restored
    assert record is not None
    with store.locked():
        newest = _newest_undamaged(store, folder.kind)
        if newest is not None and newest.identity == record.identity:
            return restored
        lineage = _new_history([folder], restored)
        set_aside([folder], lineage, path)
        notes = {**record.notes, **lineage.notes(), "left_results": {}}
        notes["was_set_aside"] = earlier_runs.is_set_aside(path)
        notes["went_back"] = newest is not None and not lineage.includes(newest)
        if newest is not None and notes["went_back"] and Lineage.of(newest).includes(record):
            notes["left_results"] = newest.notes.get(results.NOTE, {})
        record = record._replace(
            notes=notes, world_size=record.world_size if record.order else world_size
        )
        results.bring_along(path, notes.get(results.NOTE, {}), folder.directory)
        name, previous = names_for(record)
        store.save_again(path, record, SaveOptions(name, previous=previous))
        remove_others([folder], lineage, path)
        if notes["was_set_aside"]:
            earlier_runs.bring_back(folder.directory, folder.kind, lineage)
        return catalog.examine(store.path(name)) or restored


def _newest_undamaged(store: SnapshotStore, kind: str) -> Record | None:
    with contextlib.suppress(SnapshotError):
        if found := opening.open_first_undamaged(store.newest_first(), kind):
            found.archive.close()
            return found.record
    return None


def remove_others(folders: list[RunFolder], lineage: Lineage, in_use: str | None) -> None:
    """Take other histories' snapshots out of the folders, now that ``lineage`` has one."""
    for folder in dict.fromkeys(folders):
        with contextlib.suppress(OSError):  # The next launch tries again.
            earlier_runs.remove_others(folder.directory, folder.kind, lineage, in_use)


def lineage_to_continue(
    folders: list[RunFolder],
    iteration: int,
    restored: catalog.SnapshotFile | None,
    damaged: list[str],
) -> Lineage:
    """Return the history of a run that begins at ``iteration``. Set aside what it would replace.

    Call it on rank 0.

    Args:
        restored: The snapshot that it was resumed from.
        damaged: The newer snapshots that the resume skipped.
    """
    wait_for_writer()
    skipped = set(map(os.path.realpath, damaged))
    saved = {
        folder: [
            record
            for directory in (folder.directory, os.path.join(folder.directory, catalog.OLDER))
            for path, record, _ in earlier_runs.replaceable(directory, folder.kind)
            if record is not None and os.path.realpath(path) not in skipped
        ]
        for folder in folders
    }
    lineage = _continued(saved, iteration, restored) or _new_history(folders, restored)
    set_aside(folders, lineage, restored.path if restored else None)
    for folder in dict.fromkeys(folders) if restored and restored.record else ():
        # The files of a Snapshotter beside a Manager come back with the Manager's.
        if restored and restored.record and restored.record.notes.get("was_set_aside"):
            earlier_runs.bring_back(folder.directory, folder.kind, lineage)
    return lineage


def set_aside(folders: list[RunFolder], lineage: Lineage, in_use: str | None) -> None:
    """Keep the snapshots that ``lineage`` leaves behind, and say how to get them back."""
    for folder in dict.fromkeys(folders):
        kept = earlier_runs.set_aside(folder.directory, folder.kind, lineage, in_use)
        if kept is not None and kept.iteration is None:
            logger.info("The snapshots that cannot be read are kept in %s.", kept.folder)
        elif kept is not None:
            logger.info(
                "The snapshots that this run would replace, up to iteration %d, are kept in %s. "
                "To go back to them, call %s.",
                kept.iteration,
                kept.folder,
                folder.way_back.format(kept.folder),
            )


def _continued(
    saved: dict[RunFolder, list[Record]], iteration: int, restored: catalog.SnapshotFile | None
) -> Lineage | None:
    """Return the history that the run goes on with, or ``None`` if it needs a new one.

    Args:
        saved: Each folder's snapshots, newest first, followed by those in its ``older``.
    """
    if restored is None or restored.record is None:
        # The script may have loaded the newest snapshot by other means.
        newest = [records[0] for records in saved.values() if records]
        same = [record for record in newest if iteration and record.iteration == iteration]
        return Lineage.of(same[0]) if same else None
    start, lineage = restored.record, Lineage.of(restored.record)
    sources = [folder for folder in saved if _is_in(restored.path, folder.directory)]
    goes_back = any(
        lineage.includes(record) and record.order >= start.order and record.iteration > iteration
        for folder, records in saved.items()
        if folder.is_main or folder in sources
        for record in records
    )
    # A branch that was left earlier must not grow again: its later snapshots may still be there.
    is_latest = all(saved[folder] and lineage.includes(saved[folder][0]) for folder in sources)
    return lineage if sources and not goes_back and (is_latest or not start.order) else None


def _new_history(folders: list[RunFolder], restored: catalog.SnapshotFile | None) -> Lineage:
    if restored is None or restored.record is None:
        return Lineage.new()
    lineage = Lineage.of(restored.record)
    is_ours = any(_is_in(restored.path, folder.directory) for folder in folders)
    # Files of stock Chainer and of earlier releases all have the branch "". So one from another
    # folder must not become an ancestor: this folder's own such files would then count as its past.
    if lineage.branch or is_ours:
        return lineage.branched_at(restored.record.iteration)
    return Lineage.new()


def _is_in(path: str, directory: str) -> bool:
    parent, folder = os.path.realpath(os.path.dirname(path)), os.path.realpath(directory)
    return parent in (folder, os.path.join(folder, catalog.OLDER))
