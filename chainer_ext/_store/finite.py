"""Notices weights that are NaN or infinite, and keeps the last snapshot from before that."""

from __future__ import annotations

import shlex
from typing import Callable

from chainer_ext._npz.arrays import is_finite
from chainer_ext._npz.errors import DamagedError
from chainer_ext._store import catalog, opening, tree
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.older import OlderSnapshots
from chainer_ext._store.record import OTHER_RANK, Record


def first_not_finite(arrays: tree.Arrays, is_weight: Callable[[str], bool]) -> str | None:
    """Return the key of a weight, of any rank, that holds NaN or an infinity."""
    for key, array in arrays.items():
        if is_weight(OTHER_RANK.sub("", key, count=1)) and not is_finite(array):
            return key
    return None


def keep_last_finite(directory: str, record: Record) -> bool:
    """Before saving weights that are not finite, put the newest finite snapshot in ``older``.

    Returns:
        Whether ``record`` is the first of its history that is not finite.
    """
    lineage = Lineage.of(record)
    earlier = [
        (path, saved)
        for path, saved, _ in catalog.scan(directory)
        if saved is not None and saved.kind == record.kind and lineage.includes(saved)
    ]
    older = OlderSnapshots(directory, record)
    kept = older.last_finite()
    for path, saved in earlier:
        if kept is not None and kept.record is not None and kept.record.order >= saved.order:
            break
        if saved.is_finite and _is_undamaged(path):
            older.add(path, saved)
            break
    return not earlier or earlier[0][1].is_finite


def _is_undamaged(path: str) -> bool:
    try:
        opening.open_verified(path).archive.close()
    except DamagedError:
        return False
    return True


def warning(path: str, directory: str, record: Record, key: str | None = None) -> str:
    """Return a message that a snapshot's weights are not finite, and how to go back."""
    kept = OlderSnapshots(directory, record).last_finite()
    if kept is None or kept.record is None:
        advice = "No earlier snapshot with finite weights is in the folder."
    else:
        advice = (
            f"The last snapshot with finite weights, of iteration {kept.record.iteration}, is kept "
            f"as {kept.path}. To go back, resume from that file, or run "
            f"`chainer-ext rollback {shlex.quote(directory)}`."
        )
    where = f" (NaN or infinity in {key})" if key else ""
    return (
        f"The weights in {path}, at iteration {record.iteration}, are not finite{where}. {advice}"
    )
