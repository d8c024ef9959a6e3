"""The two ends of a long list of commands, which a run puts into its heartbeat.

With them, ``status`` need not read a history of thousands to show ten. A summary names the state
of the commands file and of the journal, and is used only while both are still in that state.
"""

from __future__ import annotations

import contextlib
import heapq
import json
import os
from typing import Any, Sequence

from chainer_ext._steering.command import Command
from chainer_ext._steering.file.open_file import Signature, signature
from chainer_ext._steering.folder import Folder
from chainer_ext._steering.journal import Journal

SHOWN = 10

_LONG_HISTORY = 500
_MOST_BYTES = 64 << 10  # The heartbeat is written every second.


def listing(commands: Sequence[Command], *, brief: bool) -> dict[str, Any]:
    """The waiting and the answered entries. If ``brief``, the next and the latest, and counts."""
    waiting = [command for command in commands if not command.response]
    answered = [command for command in commands if command.response]
    counts = {}
    if brief:
        counts = {"waiting_count": len(waiting), "answered_count": len(answered)}
        waiting = waiting[:SHOWN]
        answered = heapq.nlargest(SHOWN, reversed(answered), key=_executed_at)[::-1]
    return {
        "waiting": [{**command.entry(), "line": str(command)} for command in waiting],
        "answered": [{**command.entry(), "line": str(command)} for command in answered],
        **counts,
    }


class Summarizer:
    """Makes the summary of a run, again only when a command has changed."""

    def __init__(self) -> None:
        self._state: list[Any] | None = None
        self._summary: dict[str, Any] | None = None

    def __call__(self, journal: Journal, file: Signature) -> dict[str, Any] | None:
        """The summary of a journal that has taken in all of this version of the file."""
        state = [journal.size, *(file or ())]
        if state != self._state and len(journal.records) > _LONG_HISTORY:
            shown = listing([record.command for record in journal.listed()], brief=True)
            fits = len(json.dumps(shown)) <= _MOST_BYTES
            self._state, self._summary = state, {"state": state, "listing": shown} if fits else None
        return self._summary


def current_listing(folder: Folder, summary: dict[str, Any] | None) -> dict[str, Any] | None:
    """The brief `listing` in a heartbeat's summary, unless it is out of date."""
    if summary is not None and not any(folder.posted()):
        with contextlib.suppress(OSError):
            file = signature(os.stat(folder.commands))
            if summary["state"] == [os.path.getsize(folder.journal), *(file or ())]:
                return dict(summary["listing"])
    return None


def _executed_at(command: Command) -> str:
    return str((command.response or {}).get("executed_at"))
