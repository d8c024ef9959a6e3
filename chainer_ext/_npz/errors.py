"""What can be wrong with a stored file. Each message names the file and the cause."""

from __future__ import annotations

from chainer_ext._log import printable


class SnapshotError(ValueError):
    """A file cannot be loaded: it is damaged, of another kind or too new, or it does not fit."""

    def __str__(self) -> str:
        # The message quotes keys from the file. A `KeyError` would also put it all in quotes.
        return "\n".join(map(printable, ValueError.__str__(self).split("\n")))


class DamagedError(SnapshotError):
    """The file is cut short or corrupt. A resume may then try an older snapshot."""


class MissingKeyError(SnapshotError, KeyError):
    """The file lacks a key. ``serialize`` methods catch this as ``KeyError``."""
