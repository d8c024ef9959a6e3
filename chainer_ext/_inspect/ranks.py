"""Lists the keys that each rank has in a snapshot."""

from __future__ import annotations

import re

from chainer_ext._mpi import shards
from chainer_ext._npz.reader import Archive
from chainer_ext._store.formats import parsing
from chainer_ext._store.record import OTHER_RANK


def ranks_in(archive: Archive) -> list[int]:
    """Return rank 0, and the other ranks that have stored something."""
    matches = filter(None, map(OTHER_RANK.match, archive.members))
    return sorted({0, *(int(re.sub(r"\D", "", match[0])[:9]) for match in matches)})


def keys_of(archive: Archive, rank: int) -> dict[str, str]:
    """Return, for each key of a rank, the key that the file stores it under."""
    with parsing(archive.name, shards.prefix(rank) + shards.ABSENT):
        return shards.keys_of(archive, rank)
