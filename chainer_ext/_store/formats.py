"""The check that every reader of a versioned file makes."""

from __future__ import annotations

from chainer_ext._npz.errors import SnapshotError


def require_known_format(name: str, what: str, found: int, newest: int, verb: str = "load") -> None:
    """Refuse a file that a later release wrote.

    Args:
        name: The file or folder, as the message shows it.
        what: The name of the format, such as ``snapshot``.
        found: The version that the file states.
        newest: The highest version that this release reads.
        verb: What the user wanted to do with the file.
    """
    if found > newest:
        raise SnapshotError(
            f"{name} has {what} format {found}, and this chainer_ext reads up to {newest}. "
            f"Upgrade chainer_ext to {verb} it."
        )
