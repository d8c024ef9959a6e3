"""Brings a folder up to date with its mirror, before a resume looks at the folder."""

from __future__ import annotations

import contextlib
import os
from typing import Callable

from chainer_ext._fs import atomic, files
from chainer_ext._log import logger
from chainer_ext._mirror import command_files, deadlines, ownership
from chainer_ext._mirror.remote import (
    RESULT_PREFIX,
    RESULTS,
    Listing,
    Manifest,
    RemoteFolder,
    SnapshotId,
    results_of,
)
from chainer_ext._npz.errors import DamagedError
from chainer_ext._store import catalog, opening
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.older import OlderSnapshots
from chainer_ext._store.record import Record
from chainer_ext._store.snapshot_store import SnapshotStore

# Hidden, so that a resume never sees a snapshot before all that belongs to it has come.
_ARRIVING, _ARRIVING_OLDER = ".from_mirror.npz", ".from_mirror.older.npz"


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
        MirrorError: If the mirror cannot be reached, or holds another run than the folder.
        DamagedError: If all its snapshots are damaged, and the folder has none that is not.
    """
    remote = remote.for_folder(store.directory)
    with deadlines.waiting_for(f"the mirror {remote.name}, to get its newest snapshot"):
        listing = remote.listing()
        if listing.snapshots:
            _Download(remote, listing, store).update_folder(kind, names_for)


class _Download:
    """The transfers from one mirror to one folder."""

    def __init__(self, remote: RemoteFolder, listing: Listing, store: SnapshotStore) -> None:
        self._remote, self._listing, self._store = remote, listing, store

    def update_folder(
        self, kind: str, names_for: Callable[[Record], tuple[str, str | None]]
    ) -> None:
        remote, listing, store = self._remote, self._listing, self._store
        own, own_order, own_path = None, -1, None
        with contextlib.suppress(DamagedError):
            if found := opening.open_first_undamaged(store.newest_first(), kind):
                found.archive.close()
                own, own_order, own_path = found.record, found.record.order, found.archive.name
        if own_order > 0:  # Stock Chainer's files have the order 0, and belong to no run.
            ownership.require_own(remote, listing, store.directory)
        # An earlier run's snapshot is no stand-in for a damaged one of the last run.
        snapshots = listing.of_run(listing.snapshots[0].run)
        for at, snapshot in enumerate(snapshots):
            if snapshot.order < own_order:
                return
            manifest = remote.manifest(snapshot, listing)
            if manifest is None:
                self._warn_of_damage(snapshot)
            elif snapshot.order == own_order:
                command_files.restore(store.directory, manifest.files, mirror_is_ahead=False)
                return
            elif record := self._snapshot(snapshot, store.path(_ARRIVING)):
                if own is not None and own_order and self._is_further(own, record, manifest):
                    files.remove(store.path(_ARRIVING))
                    command_files.restore(store.directory, manifest.files, mirror_is_ahead=True)
                    return
                self._results(record)
                self._older(snapshots[at + 1 :], record)
                command_files.restore(store.directory, manifest.files, mirror_is_ahead=True)
                ownership.adopt(listing, store.directory)
                name, previous = names_for(record)
                if previous is not None and own_path == store.path(name):
                    files.move(own_path, store.path(previous))
                files.move(store.path(_ARRIVING), store.path(name))
                atomic.sync_folder(store.directory)
                source = f"{remote.name}/{snapshot.file_name()}"
                logger.info("Downloaded %s as %s.", source, store.path(name))
                return
        if own_path is None:
            raise DamagedError(
                f"Every snapshot of the last run in the mirror {remote.name} is damaged. Restore "
                "one from a backup, or name another mirror to start afresh."
            )

    def _is_further(self, own: Record, newer: Record, manifest: Manifest) -> bool:
        """Say whether the folder has come further than the job that has since used the mirror.

        Raises:
            OtherRunError: If the two have gone different ways.
        """
        if SnapshotId.of(own).run != SnapshotId.of(newer).run:
            return False
        ours = command_files.decisions(command_files.read(self._store.directory))
        theirs = command_files.decisions(manifest.files)
        is_further = own.iteration > newer.iteration and Lineage.of(newer).includes(own)
        if ours - theirs or (is_further and theirs - ours):
            files.remove(self._store.path(_ARRIVING))
            raise ownership.OtherRunError(
                f"The run in {self._store.directory} has also gone on elsewhere, from the mirror "
                f"{self._remote.name}, and with other commands. To go on with this folder's, give "
                "it a mirror of its own. For the mirror's, call resume() in an empty folder."
            )
        return is_further

    def _older(self, snapshots: list[SnapshotId], newest: Record) -> None:
        """Put into ``older`` the two newest that a rollback could use, if they are missing."""
        store, path = self._store, self._store.path(_ARRIVING_OLDER)
        present = [*store.newest_first(), *catalog.scan(store.path(catalog.OLDER))]
        orders = {file.record.order for file in present if file.record}
        # Oldest first, so that of two of one iteration the newer stays.
        for snapshot in reversed([it for it in snapshots if it.finite][:2]):
            if snapshot.order not in orders and (record := self._snapshot(snapshot, path)):
                if Lineage.of(newest).includes(record):
                    self._results(record)
                    OlderSnapshots(store.directory, newest).add(path, record)
                files.remove(path)

    def _snapshot(self, snapshot: SnapshotId, path: str) -> Record | None:
        """Download a snapshot and return its record, or ``None`` if it is damaged."""
        try:
            with atomic.commit(path) as file:
                self._remote.storage.read(snapshot.file_name(), file)
                file.flush()
                verified = opening.open_verified(file.name)
                verified.archive.close()
        except DamagedError:
            self._warn_of_damage(snapshot)
            return None
        return verified.record

    def _results(self, record: Record) -> None:
        """Download the result files of a snapshot that the folder lacks."""
        for result in results_of(record):
            path, name = self._store.path(os.path.join(RESULTS, result)), RESULT_PREFIX + result
            if os.path.exists(path):
                continue
            atomic.make_folder(os.path.dirname(path))
            try:
                with atomic.commit(path) as file:
                    if not self._remote.storage.read(name, file):
                        raise FileNotFoundError(name)
            except FileNotFoundError:
                logger.warning("The result file %s/%s is missing.", self._remote.name, name)

    def _warn_of_damage(self, snapshot: SnapshotId) -> None:
        source = f"{self._remote.name}/{snapshot.file_name()}"
        logger.warning("%s is damaged, so an older snapshot is tried.", source)
