"""The commands file and its journal, which travel in each snapshot's manifest."""

from __future__ import annotations

import contextlib
import json
import os
import re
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


def common_mode(directory: str) -> int:
    """Return the permissions that all the files have."""
    mode = 0o666
    for path in versions(directory):
        mode &= path.stat().st_mode
    return mode


def decisions(files: Mapping[str, bytes]) -> set[str]:
    """Return the uids of the commands by which these journals' runs have been steered."""
    uids = set()
    for name, data in files.items():
        is_current = name.endswith(_SUFFIX) and not re.search(r"\.\d+\.journal$", name)
        for line in data.splitlines() if is_current else ():
            with contextlib.suppress(ValueError, LookupError, TypeError):
                event = json.loads(line)
                if event["event"] == "rollback" or event.get("decision"):
                    uids.add(event["uid"])
    return uids


def restore(directory: str, files: Mapping[str, bytes], mirror_is_ahead: bool) -> None:
    """Write the mirror's files where its journal knows more than the folder's own.

    A file that is replaced is kept as ``<name>.local``. Commands queued in it stay queued.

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
        if commands.name in files:
            own = commands.read_bytes() if commands.exists() else b""
            text = files[commands.name]
            queued = b"" if text.startswith(own) else _queued(own, theirs)
            if queued is not None:
                _replace(commands, text + queued)
        _replace(journal, theirs)


def _queued(commands: bytes, journal: bytes) -> bytes | None:
    """Return, as text to append, what a stale commands file asks for and ``journal`` lacks.

    Returns ``None`` if the run did not write the file. It then stays, and counts as an edit.
    """
    try:
        text = commands.decode("utf-8", "surrogateescape")
        entries, end = json.JSONDecoder().raw_decode(text)
        if not any("revision" in entry.get("request", {}) for entry in entries):
            return None
        new = []
        for entry in entries:
            request = entry.get("request", {})
            run = request.pop("revision", "").partition("-")[0]
            is_known = "uid" in request and request["uid"].encode() in journal
            if run.encode() in journal and not (is_known or entry.get("response")):
                new.append(json.dumps([entry]))
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    lines = "\n".join([*new, text[end:]]).strip()
    return f"\n{lines}\n".encode("utf-8", "surrogateescape") if lines else b""


def _replace(path: Path, data: bytes) -> None:
    with atomic.commit(path, keep_previous=f"{path}.local") as file:
        file.write(data)
