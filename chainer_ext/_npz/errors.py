"""What can be wrong with a stored file. Each message names the file and the cause."""

from __future__ import annotations


class SnapshotError(ValueError):
    """A file cannot be loaded: it is damaged, foreign, too new, or does not fit the object."""


class DamagedError(SnapshotError):
    """The file is cut short or corrupt. A resume may then try an older snapshot."""


class MissingKeyError(SnapshotError, KeyError):
    """The file lacks a key. ``serialize`` methods catch this as ``KeyError``."""

    # KeyError would print the sentence in quotes.
    __str__ = ValueError.__str__
