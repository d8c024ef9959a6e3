"""Chooses the folder ``path@N`` for ``increment=True``. A resumed run gets its old one."""

from __future__ import annotations

import contextlib
import os
import re
import zlib

from chainer_ext.persist import _documents
from chainer_ext.persist._checker import Checker, claim


class RunDirAllocator:
    """Gives a resumed run its old folder, as named by its snapshot or by a note in ``trainer.out``.

    The note is for a run that died before its first snapshot.

    Args:
        out: The trainer's folder, where the note lies until the run has finished. ``None`` for a
            run that has not asked to be resumed.
    """

    def __init__(self, path: str, out: str | None) -> None:
        self._path = path
        name = f"{_documents.MARKER}-{zlib.crc32(os.fsencode(os.path.basename(path))):08x}"
        self._note = None if out is None else os.path.join(os.path.abspath(out), name)

    def take(self, earlier: str | None) -> Checker:
        """Open the folder, given the name of the one that the restored snapshot used."""
        parent, stem = os.path.split(self._path)
        if earlier is None and self._note is not None:
            note = _documents.read_note(self._note)
            folder = os.path.join(parent, note.get("folder", stem))
            # A run killed in mid-claim may have lost the number, and then the folder is in use.
            if note.get("claimed") or (note and os.path.isdir(folder) and not os.listdir(folder)):
                earlier = note["folder"]
        if earlier is not None and re.fullmatch(re.escape(stem) + "@[0-9]+", earlier):
            folder = os.path.join(parent, earlier)
        else:
            folder = claim(self._path, self._remember)
        self._remember(folder, claimed=True)
        return Checker(folder)

    def forget(self) -> None:
        if self._note is not None:
            with contextlib.suppress(FileNotFoundError):
                os.remove(self._note)

    def _remember(self, folder: str, claimed: bool = False) -> None:
        if self._note is not None:
            _documents.write_note(self._note, folder=os.path.basename(folder), claimed=claimed)
