"""The check that every reader of a versioned file makes."""

from __future__ import annotations

from chainer_ext._npz.errors import SnapshotError

UPGRADE_TO_LOAD = "Upgrade chainer_ext to load it."


def require_known_format(
    subject: str, found: int, newest: int, advice: str = "Upgrade chainer-ext."
) -> None:
    """Refuse a file that a later release wrote.

    Args:
        subject: The start of the message, up to the number: ``"x.npz has snapshot format"``.
        found: The version that the file states.
        newest: The highest version that this release reads.
        advice: The end of the message.
    """
    if found > newest:
        raise SnapshotError(
            f"{subject} {found}, and this chainer_ext reads up to {newest}. {advice}"
        )
