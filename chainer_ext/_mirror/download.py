"""Brings a folder up to date with its mirror, before a resume looks at the folder."""

from __future__ import annotations

import contextlib
import os
from typing import Callable

from chainer_ext._fs import atomic, files
from chainer_ext._log import logger
from chainer_ext._mirror import command_files
from chainer_ext._mirror.remote import RemoteFolder, SnapshotId
from chainer_ext._npz.errors import DamagedError
from chainer_ext._store import catalog, opening
from chainer_ext._store.older import OlderSnapshots
from chainer_ext._store.record import Record
from chainer_ext._store.snapshot_store import SnapshotStore


def fetch_newest(
    remote: RemoteFolder,
    store: SnapshotStore,
    kind: str,
    names_for: Callable[[Record], tuple[str, str | None]],
) -> None:
    """If the mirror has a newer undamaged snapshot than the folder, download it.

    Args:
        names_for: Returns its name, and the one that an undamaged file of that name then gets.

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
    damaged: list[SnapshotId] = []
    for snapshot in snapshots:
        # An earlier run's snapshot is no stand-in for a damaged one of the last run.
        if snapshot.order < own_order or (damaged and snapshot.run != damaged[0].run):
            break
        history = remote.command_files(snapshot)
        if history is None:
            continue
        is_newer = snapshot.order > own_order
        if not is_newer or _download_newest(remote, snapshot, store, names_for, own_path):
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


def _download_newest(
    remote: RemoteFolder,
    snapshot: SnapshotId,
    store: SnapshotStore,
    names_for: Callable[[Record], tuple[str, str | None]],
    own_path: str | None,
) -> bool:
    arriving = store.path(os.path.join(catalog.OLDER, "snapshot_from_mirror.npz"))
    found = catalog.examine(arriving) if _download(remote, snapshot, arriving) else None
    if found is None or found.record is None:
        return False
    name, previous = names_for(found.record)
    if previous is not None and own_path == store.path(name):
        files.move(own_path, store.path(previous))
    files.move(arriving, store.path(name))
    atomic.sync_folder(store.directory)
    logger.info("Downloaded %s/%s as %s.", remote.name, snapshot.file_name(), store.path(name))
    return True


def _download_last_finite(
    remote: RemoteFolder, snapshots: list[SnapshotId], store: SnapshotStore
) -> None:
    """Put the newest of them whose weights are finite in ``older``, for a rollback."""
    path = store.path(os.path.join(catalog.OLDER, "snapshot_from_mirror.npz"))
    if any(snapshot.finite and _download(remote, snapshot, path) for snapshot in snapshots):
        found = catalog.examine(path)
        if found and found.record:
            OlderSnapshots(store.directory, found.record).add(path, found.record)
            os.remove(path)


def _download(remote: RemoteFolder, snapshot: SnapshotId, path: str) -> bool:
    source = f"{remote.name}/{snapshot.file_name()}"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        with atomic.commit(path) as file:
            remote.download(snapshot, file)
            file.flush()
            opening.open_verified(file.name).archive.close()
    except DamagedError:
        logger.warning("%s is damaged, so an older snapshot is tried.", source)
        return False
    return True
