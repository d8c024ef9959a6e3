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
