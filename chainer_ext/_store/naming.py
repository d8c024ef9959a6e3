"""Which names in a folder may be snapshots. It needs no NumPy, so ``status`` can share it."""

from __future__ import annotations

import re

_CLAIMED = re.compile(
    r"(trainer_snapshot(\.previous)?\.npz|snapshot_(iter|epoch|step)_\d+(\.npz)?"
    r"|itr_-?\d+\.npz|params\.npz)"
)


def is_claimed(name: str) -> bool:
    """Say whether only snapshots go by this name, so that an unreadable one is a loss to report."""
    return bool(_CLAIMED.fullmatch(name))


def is_candidate(name: str) -> bool:
    """Say whether a file of this name counts, if it turns out to be a snapshot."""
    return is_claimed(name) or ("snapshot" in name and not name.startswith("."))
