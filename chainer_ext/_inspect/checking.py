"""Finds the files that are meant to be npz, and checks every byte of them."""

from __future__ import annotations

import contextlib
import os
from typing import Iterator

from chainer_ext._npz import zipformat
from chainer_ext._npz.errors import DamagedError, SnapshotError
from chainer_ext._npz.reader import Archive
from chainer_ext._npz.source import Source
from chainer_ext._store import catalog
from chainer_ext._store.record import read_record


def check(path: str) -> Iterator[tuple[str, Exception | None]]:
    """Give the file, or each npz file in or below the folder, with what is wrong with it."""
    if not os.path.isdir(path):
        yield path, problem_of(path)
        return
    unreadable: list[OSError] = []
    found = False
    for folder, folders, names in os.walk(path, onerror=unreadable.append):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        snapshots = {entry.path for entry in catalog.scan(folder)}
        for name in sorted(names):
            file = os.path.join(folder, name)
            if file in snapshots or is_npz(file):
                problem = problem_of(file)
                if problem is None or os.path.lexists(file):  # Or a live run has pruned it.
                    found = True
                    yield file, problem
    yield from ((error.filename, error) for error in unreadable)
    if not found and not unreadable:
        yield path, SnapshotError(f"{path} holds no snapshot or npz file")


def is_npz(path: str) -> bool:
    """Say whether a file is, or was meant to be, an npz file. Its name need not show it."""
    name = os.path.basename(path)
    if name.startswith(".") or (os.path.exists(path) and not os.path.isfile(path)):
        return False
    if name.endswith(".npz"):
        return True
    with contextlib.suppress(OSError, DamagedError), contextlib.closing(Source(path)) as source:
        head = source.read(min(source.size, 4096), 0)
        is_zip = zipformat.LOCAL_MAGIC.startswith(head[:4])
        if is_zip and "snapshot" in name and not name.endswith(".zip"):
            return True  # Even if it is too short to hold the name of a member.
        # A file that was cut short still has its first header, and most others their directory.
        if is_zip and zipformat.first_name(head).endswith(b".npy"):
            return True
        with contextlib.suppress(zipformat.BadZipError):
            entries, _ = zipformat.read_directory(source.read, source.size)
            # A tar file ends with the directory of the last npz file in it.
            is_whole = bool(entries) and min(entry[6] for entry in entries) == 0
            return is_whole and all(entry[0].endswith(b".npy") for entry in entries)
    return False


def problem_of(path: str) -> Exception | None:
    """Say why a file is not an undamaged npz file that this version can read."""
    try:
        with Archive(path) as archive:
            archive.verify()
            read_record(archive.container)  # Refuses a newer format.
    except (SnapshotError, OSError) as error:
        return error
    return None
