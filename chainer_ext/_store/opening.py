"""Opens a snapshot and checks every byte of it, falling back from damaged files to older ones."""

from __future__ import annotations

import contextlib
import os
from typing import Iterable, NamedTuple

from chainer_ext._npz.errors import DamagedError
from chainer_ext._npz.reader import Archive
from chainer_ext._store import catalog
from chainer_ext._store.catalog import NotASnapshotError, SnapshotFile, describe, is_managers
from chainer_ext._store.record import Record


class VerifiedSnapshot(NamedTuple):
    """An open snapshot with no damage. The caller closes ``archive``.

    Attributes:
        damaged: The files that were tried before it and skipped.
    """

    archive: Archive
    record: Record
    damaged: list[SnapshotFile]


def open_verified(path: str | os.PathLike[str]) -> VerifiedSnapshot:
    """Open one snapshot, and raise ``DamagedError`` if any byte of it is wrong."""
    with contextlib.ExitStack() as stack:
        archive = stack.enter_context(Archive(path))
        record = describe(archive)
        archive.verify()
        stack.pop_all()
    return VerifiedSnapshot(archive, record, [])


def open_first_undamaged(
    files: Iterable[SnapshotFile], kind: str | None = None
) -> VerifiedSnapshot | None:
    """Open the first undamaged snapshot of this kind, or return ``None`` if there is no snapshot.

    Raises:
        SnapshotError: If all are damaged, or one has a newer format, or a Manager's file was
            overwritten with something else. Skipping those would silently lose training.
    """
    damaged, foreign = [], []
    for file in files:
        if isinstance(file.problem, DamagedError):
            damaged.append(file)
        elif isinstance(file.problem, NotASnapshotError) and not is_managers(file.path):
            foreign.append(file.problem)  # `snapshot_object` gives a model's file such names.
        elif file.problem is not None:
            raise file.problem
        elif file.record is not None and kind in (None, file.record.kind):
            try:
                return open_verified(file.path)._replace(damaged=damaged)
            except DamagedError as error:
                damaged.append(SnapshotFile(file.path, problem=error))
    if damaged:
        older = catalog.scan(os.path.join(os.path.dirname(damaged[0].path), catalog.OLDER))
        spare = next((f" An older one is {file.path}." for file in older if file.record), "")
        raise DamagedError(
            "\n".join(str(file.problem) for file in damaged)
            + "\nNo whole snapshot is left. Restore one from a backup, or move these files away "
            f"to start afresh.{spare}"
        )
    if foreign:
        raise foreign[0]
    return None
