"""Turns ``'last'``, ``'first'`` or a number into the files to try, in order."""

from __future__ import annotations

import errno
import math
import numbers
import os
from typing import Any

from chainer_ext._store import catalog
from chainer_ext._store.catalog import NUMBERED_NAME, SnapshotFile
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import Record
from chainer_ext._store.snapshot_store import SnapshotStore

LAST = "params.npz"
_GARAGE_LAST = "params.pkl"


def name_of(itr: int) -> str:
    return f"itr_{itr}.npz"


def parse(itr: Any) -> int | str:
    """Return the number, ``'last'`` or ``'first'``."""
    if isinstance(itr, str) and itr in ("last", "first"):
        return itr
    whole = isinstance(itr, numbers.Integral) and not isinstance(itr, bool)
    if whole or (isinstance(itr, str) and itr.isdecimal()):
        return int(itr)
    raise ValueError("itr should be an integer or 'last' or 'first'")


def candidates(folder: str, itr: int | str) -> list[SnapshotFile]:
    """List the files that can answer ``itr``, the wanted one first.

    Raises:
        FileNotFoundError: If ``itr`` is a number that no file has.
    """
    if isinstance(itr, int):
        return [_by_number(folder, itr)]
    ours = [file for file in SnapshotStore(folder).newest_first() if _is_ours(file.path)]
    if records := [file.record for file in ours if file.record is not None]:
        lineage = Lineage.of(records[0])  # Another run's files may not have left yet.
        ours = [file for file in ours if file.record is None or lineage.includes(file.record)]
    garage = _garage_files(folder)
    files = catalog.highest_number_first(ours + garage)
    if itr == "first":
        files.sort(key=lambda file: file.number)
    return files


def _by_number(folder: str, itr: int) -> SnapshotFile:
    for name in name_of(itr), f"itr_{itr}.pkl":
        if os.path.lexists(os.path.join(folder, name)):
            return SnapshotFile(os.path.join(folder, name))
    there = candidates(folder, "first")
    for file in there:
        if os.path.basename(file.path) == LAST and file.itr == itr:
            return file
    names = [os.path.basename(file.path) for file in there]
    held = ", ".join(names if len(names) < 8 else [*names[:3], "...", *names[-3:]]) or "none"
    message = f"No snapshot of iteration {itr} (the folder has {held})"
    raise FileNotFoundError(errno.ENOENT, message, os.path.join(folder, name_of(itr)))


def _is_ours(path: str) -> bool:
    name = os.path.basename(path)
    return name == LAST or NUMBERED_NAME.fullmatch(name) is not None


def _garage_files(folder: str) -> list[SnapshotFile]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    pickles = [name for name in names if name.endswith(".pkl") and NUMBERED_NAME.fullmatch(name)]
    files = [SnapshotFile(os.path.join(folder, name)) for name in pickles]
    if _GARAGE_LAST in names:
        # It does not say its number. It is garage's latest, and older than what we wrote since.
        number = max((file.number for file in files), default=-math.inf) + 0.5
        record = Record("pickle", 0, notes={"itr": number})
        files.append(SnapshotFile(os.path.join(folder, _GARAGE_LAST), record))
    return files
