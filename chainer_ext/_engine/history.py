"""Decides, when a run begins, whether it continues its folders' history or starts another."""

from __future__ import annotations

import os
from typing import NamedTuple

from chainer_ext._log import logger
from chainer_ext._store import catalog, earlier_runs
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import Record
from chainer_ext._store.snapshot_store import wait_for_writer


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
    for folder in dict.fromkeys(folders) if restored else ():
        if restored and earlier_runs.is_set_aside(restored.path):
            earlier_runs.bring_back(folder.directory, folder.kind, lineage)
        if not folder.is_main:
            _warn_of_other_runs_files(folder, lineage, iteration)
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


def _warn_of_other_runs_files(folder: RunFolder, lineage: Lineage, iteration: int) -> None:
    """Name the numbered files that the run has passed, and so will never replace."""
    names = [
        os.path.basename(path)
        for path, record, _ in earlier_runs.replaceable(folder.directory, folder.kind)
        if record and record.iteration < iteration and not lineage.includes(record)
        if catalog.NUMBERED_NAME.fullmatch(os.path.basename(path))
    ]
    if names:
        logger.warning(
            "%d file(s) in %s, such as %s, are another run's and not from this run's past.",
            *(len(names), folder.directory, names[0]),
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
