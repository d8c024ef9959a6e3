"""Finds the files that are meant to be npz, and checks every byte of them."""

from __future__ import annotations

import contextlib
import os
from typing import Iterator

from chainer_ext._npz import zipformat
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._npz.reader import Archive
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
            if file in snapshots or _looks_like_npz(file):
                problem = problem_of(file)
                if problem is None or os.path.lexists(file):  # Or a live run has pruned it.
                    found = True
                    yield file, problem
    yield from ((error.filename, error) for error in unreadable)
    if not found and not unreadable:
        yield path, SnapshotError(f"{path} holds no snapshot or npz file")


def _looks_like_npz(path: str) -> bool:
    name = os.path.basename(path)
    if name.startswith(".") or (os.path.exists(path) and not os.path.isfile(path)):
        return False
    if name.endswith(".npz"):
        return True
    # Stock Chainer's have no suffix, and the catalog leaves out a damaged one of an unusual name.
    if "snapshot" in name and not name.endswith(".zip"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return zipformat.LOCAL_MAGIC.startswith(file.read(4))
    return False


def problem_of(path: str) -> Exception | None:
    """Say why a file is not a whole npz file that this version can read."""
    try:
        with Archive(path) as archive:
            archive.verify()
            read_record(archive.container)  # Refuses a newer format.
    except (SnapshotError, OSError) as error:
        return error
    return None
