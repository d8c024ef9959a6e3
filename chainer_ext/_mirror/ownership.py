"""Keeps a mirror to the run of one folder, and to one job at a time.

A folder that uses a mirror gets a random id, which each launch writes into its claim in the mirror.
A folder that resumes from the mirror takes over that id, and so counts as the same folder.
"""

from __future__ import annotations

import contextlib
import io
import os
import re

from chainer_ext._fs import atomic
from chainer_ext._mirror.remote import Claim, Listing, RemoteFolder, SnapshotId
from chainer_ext._mirror.storage import MirrorError
from chainer_ext._store import catalog

_ID_FILE = ".chainer_ext.mirror-id"


class OtherRunError(MirrorError):
    """The mirror holds the run of another folder."""


class TakenOverError(MirrorError):
    """Another job has resumed from the mirror, so trying again is of no use."""


def require_own(remote: RemoteFolder, listing: Listing, directory: str) -> None:
    """Raise `OtherRunError` unless the mirror has no snapshot, or has this folder's run."""
    if not listing.snapshots:
        return
    last_run, owner = listing.snapshots[0].run, _read_id(directory)
    if listing.claims and owner is not None:
        is_own = owner == listing.claims[0].owner
    else:
        own = {SnapshotId.of(file.record) for file in catalog.scan(directory) if file.record}
        if listing.claims:  # The folder was copied without its hidden files.
            is_own = not own.isdisjoint(listing.of_run(last_run))
        else:  # Format 1.
            is_own = any(snapshot.run == last_run for snapshot in own)
    if not is_own:
        raise OtherRunError(
            f"The mirror {remote.name} holds another run than {directory} does. Give this run a "
            "mirror of its own, or empty that one. To go on with the mirror's run, call resume() "
            "in an empty folder."
        )


def adopt(listing: Listing, directory: str) -> None:
    """Make the folder the mirror's own, as it is about to get the mirror's snapshot."""
    if listing.claims:
        _write_id(directory, listing.claims[0].owner)


def claim(remote: RemoteFolder, listing: Listing, directory: str, held: Claim | None) -> Claim:
    """Return this launch's claim on the mirror, having written one if need be.

    Args:
        held: What the last call returned.

    Raises:
        OtherRunError: If the mirror is another folder's.
        TakenOverError: If a later launch has claimed it.
    """
    last = listing.claims[0] if listing.claims else None
    if held is not None and last == held:
        return held
    if held is not None and last is not None and last > held:
        if _read_id(directory) == last.owner:
            # Two jobs went on from one state. The other's uploads must never replace this one's.
            _write_id(directory, os.urandom(8).hex())
        raise TakenOverError(
            f"Another job has taken over the mirror {remote.name}, so this one's state is only in "
            f"{directory}. To go on from there, give it a mirror of its own."
        )
    require_own(remote, listing, directory)
    owner = _read_id(directory)
    if owner is None:
        owner = last.owner if last and listing.snapshots else os.urandom(8).hex()
        _write_id(directory, owner)
    new = Claim(last.number + 1 if last else 1, owner, os.urandom(4).hex())
    remote.storage.write(new.file_name(), io.BytesIO())
    for earlier in listing.claims:
        remote.storage.remove(earlier.file_name())
    return new


def _read_id(directory: str) -> str | None:
    with contextlib.suppress(FileNotFoundError), open(os.path.join(directory, _ID_FILE), "rb") as f:
        if match := re.fullmatch(rb"([0-9a-f]+)\s*", f.read(100)):
            return match[1].decode()
    return None


def _write_id(directory: str, owner: str) -> None:
    atomic.make_folder(directory)
    atomic.write_bytes(os.path.join(directory, _ID_FILE), f"{owner}\n".encode())
