"""The checks that every reader of one of our formats makes."""

from __future__ import annotations

import contextlib
from typing import Iterator

from chainer_ext._npz.errors import DamagedError, SnapshotError


@contextlib.contextmanager
def parsing(name: str, what: str) -> Iterator[None]:
    """Turn what JSON of the wrong shape raises in the block into an error that names the file."""
    try:
        yield
    except SnapshotError:
        raise
    except RecursionError:
        raise DamagedError(f"{name} is damaged (its {what} is nested too deep).") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise DamagedError(f"{name} is damaged (its {what} is unreadable).") from error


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
