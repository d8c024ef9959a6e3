"""Turns ``'last'``, ``'first'`` or a number into the files to try, in order."""

from __future__ import annotations

import errno
import math
import numbers
import os
import re
from typing import Any

from chainer_ext._store import catalog

LAST = "params.npz"
_NUMBERED = re.compile(r"itr_(0|-?[1-9]\d*)\.(npz|pkl)")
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


def itr_of(entry: catalog.Entry) -> int | None:
    """Return the number that a Snapshotter wrote into the file, if one did."""
    return None if entry.record is None else entry.record.notes.get("itr")


def candidates(folder: str, itr: int | str) -> list[catalog.Entry]:
    """List the files that can answer ``itr``, the wanted one first. Garage's have no record.

    Raises:
        FileNotFoundError: If ``itr`` is a number that no file has.
    """
    if isinstance(itr, int):
        return [_by_number(folder, itr)]
    # Of two files with one number, the catalog's newer one stays ahead: the sort is stable.
    found = [(_number(entry), entry) for entry in catalog.scan(folder) if _is_ours(entry.path)]
    found += _garage_files(folder)
    found.sort(key=lambda item: -item[0] if itr == "last" else item[0])
    return [entry for _, entry in found]


def _by_number(folder: str, itr: int) -> catalog.Entry:
    for name in name_of(itr), f"itr_{itr}.pkl":
        if os.path.lexists(os.path.join(folder, name)):
            return catalog.Entry(os.path.join(folder, name))
    there = candidates(folder, "first")
    for entry in there:
        if os.path.basename(entry.path) == LAST and itr_of(entry) == itr:
            return entry
    names = [os.path.basename(entry.path) for entry in there]
    held = ", ".join(names if len(names) < 8 else [*names[:3], "...", *names[-3:]]) or "none"
    message = f"No snapshot of iteration {itr} (the folder has {held})"
    raise FileNotFoundError(errno.ENOENT, message, os.path.join(folder, name_of(itr)))


def _is_ours(path: str) -> bool:
    name = os.path.basename(path)
    return name == LAST or _NUMBERED.fullmatch(name) is not None


def _number(entry: catalog.Entry) -> float:
    match = _NUMBERED.fullmatch(os.path.basename(entry.path))
    number = int(match[1]) if match else itr_of(entry)
    return math.inf if number is None else number  # An unreadable params.npz was likely the last.


def _garage_files(folder: str) -> list[tuple[float, catalog.Entry]]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    matches = [_NUMBERED.fullmatch(name) for name in names if name.endswith(".pkl")]
    found: list[tuple[float, str]] = [(int(match[1]), match[0]) for match in matches if match]
    if _GARAGE_LAST in names:
        # It does not say its number. It is garage's latest, and older than what we wrote since.
        found.append((max((number for number, _ in found), default=-math.inf) + 0.5, _GARAGE_LAST))
    return [(number, catalog.Entry(os.path.join(folder, name))) for number, name in found]
