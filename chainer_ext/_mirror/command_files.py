"""The commands file and its journal, which travel in each snapshot's manifest."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Mapping

from chainer_ext._fs import atomic

_SUFFIX = ".journal"


def versions(directory: str) -> dict[Path, tuple[int, int]]:
    """Return each file's size and time, which change whenever it does."""
    found = {}
    for journal in Path(directory).glob(f"*{_SUFFIX}"):
        # In this order, a journal is never behind its commands file, just as after a kill.
        for path in (journal.with_suffix(""), journal):
            with contextlib.suppress(OSError):
                status = path.stat()
                found[path] = status.st_size, status.st_mtime_ns
    return found


def read(directory: str) -> dict[str, bytes]:
    """Return the files' contents by name."""
    return {path.name: path.read_bytes() for path in versions(directory) if path.is_file()}


def restore(directory: str, files: Mapping[str, bytes], mirror_is_ahead: bool) -> None:
    """Write the mirror's files where its journal knows more than the folder's own.

    A file that is replaced is kept as ``<name>.local``.

    Args:
        mirror_is_ahead: Whether the run went on elsewhere. Then a journal that has gone another
            way is replaced too.
    """
    for name, theirs in files.items():
        if name != os.path.basename(name) or not name.endswith(_SUFFIX):
            continue
        journal = Path(directory, name)
        commands = journal.with_suffix("")
        ours = journal.read_bytes() if journal.exists() else b""
        if ours.startswith(theirs) or not (mirror_is_ahead or theirs.startswith(ours)):
            continue
        # A commands file with no journal was typed for this launch, and counts as an edit.
        if commands.name in files and (ours or not commands.exists()):
            _replace(commands, files[commands.name])
        _replace(journal, theirs)


def _replace(path: Path, data: bytes) -> None:
    with atomic.commit(path, keep_previous=f"{path}.local") as file:
        file.write(data)
