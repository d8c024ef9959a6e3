"""Brings a folder up to date with its mirror, before a resume looks at the folder."""

from __future__ import annotations

import contextlib
import os

from chainer_ext._fs import atomic
from chainer_ext._log import logger
from chainer_ext._mirror import command_files
from chainer_ext._mirror.remote import RemoteFolder, SnapshotId
from chainer_ext._npz.errors import DamagedError
from chainer_ext._store import catalog, opening
from chainer_ext._store.older import OlderSnapshots
from chainer_ext._store.snapshot_store import SnapshotStore


def fetch_newest(
    remote: RemoteFolder, store: SnapshotStore, kind: str, name: str, previous: str
) -> None:
    """If the mirror has a newer undamaged snapshot than the folder, download it as ``name``.

    Args:
        previous: The name that an undamaged file called ``name`` then gets.

    Raises:
        MirrorError: If the mirror cannot be reached.
        DamagedError: If all its snapshots are damaged, and the folder has none that is not.
    """
    snapshots = remote.snapshots()
    if not snapshots:
        return
    own_order, own_path = -1, None
    with contextlib.suppress(DamagedError):
        if found := opening.open_first_undamaged(store.newest_first(), kind):
            found.archive.close()
            own_order, own_path = found.record.order, found.archive.name
    keep_as = store.path(previous) if own_path == store.path(name) else None
    damaged: list[SnapshotId] = []
    for snapshot in snapshots:
        # An earlier run's snapshot is no stand-in for a damaged one of the last run.
        if snapshot.order < own_order or (damaged and snapshot.run != damaged[0].run):
            break
        history = remote.command_files(snapshot)
        if history is None:
            continue
        is_newer = snapshot.order > own_order
        if not is_newer or _download(remote, snapshot, store.path(name), keep_as):
            command_files.restore(store.directory, history, is_newer)
            if is_newer and not snapshot.finite:
                _download_last_finite(
                    remote, [s for s in snapshots if s.run == snapshot.run], store
                )
            return
        damaged.append(snapshot)
    if damaged and own_path is None:
        raise DamagedError(
            f"Every snapshot of the last run in the mirror {remote.name} is damaged. Restore one "
            "from a backup, or name another mirror to start afresh."
        )


def _download_last_finite(
    remote: RemoteFolder, snapshots: list[SnapshotId], store: SnapshotStore
) -> None:
    """Put the newest of them whose weights are finite in ``older``, for a rollback."""
    path = store.path(os.path.join(catalog.OLDER, "snapshot_from_mirror.npz"))
    if any(snapshot.finite and _download(remote, snapshot, path, None) for snapshot in snapshots):
        found = catalog.examine(path)
        if found and found.record:
            OlderSnapshots(store.directory, found.record).add(path, found.record)
            os.remove(path)


def _download(remote: RemoteFolder, snapshot: SnapshotId, path: str, keep_as: str | None) -> bool:
    source = f"{remote.name}/{snapshot.file_name()}"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        with atomic.commit(path, keep_previous=keep_as) as file:
            remote.download(snapshot, file)
            file.flush()
            opening.open_verified(file.name).archive.close()
    except DamagedError:
        logger.warning("%s is damaged, so an older snapshot is tried.", source)
        return False
    logger.info("Downloaded %s as %s.", source, path)
    return True
