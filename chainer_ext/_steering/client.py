"""Handing a command to a run from outside, and waiting for its response."""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import Any, Mapping

from chainer_ext._steering import heartbeat, text
from chainer_ext._steering.command import Command, UnreadableError, new_uid, now
from chainer_ext._steering.folder import Folder
from chainer_ext._steering.parse import document

_POLL_SECONDS = 0.02
_STATE_SECONDS = 0.2


def state(folder: Folder) -> str | None:
    """``"running"``, ``"stopped"`` or ``"dead"``; ``None`` before the first launch."""
    beat = heartbeat.read(folder)
    return beat and beat["state"]  # type: ignore[return-value]


def send(folder: Folder, command: Command, *, live: bool) -> Command:
    """Queues a command, and returns it with its uid.

    For a live run it goes to the inbox. Otherwise it is appended to the commands file, where it
    can be seen and deleted until the run starts.

    Raises:
        ValueError: It would be appended to a file that cannot be read.
    """
    command = command._replace(uid=new_uid(), extra={"created_at": now()})
    if live:
        folder.post(command)
        return command
    try:
        data = document.read_file(folder.commands)
        document.parse(data)
    except UnreadableError as error:
        raise ValueError(f"{folder.commands} cannot be read: {error}. Nothing was sent.") from None
    with open(folder.commands, "ab", buffering=0) as file:
        file.write(text.missing_line_end(data) + f"{json.dumps([command.entry()])}\n".encode())
    return command


def wait(folder: Folder, command: Command, timeout: float | None) -> Mapping[str, Any]:
    """Returns the command's response once the run has recorded one.

    Raises:
        ValueError: It was cancelled, the run is not running, or the time is up.
    """
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    events = _Events(folder.journal, str(command.uid))
    checked_at, run = 0.0, None
    while True:
        # The state first: a run that answers and then ends must not count as ending unanswered.
        if time.monotonic() - checked_at > _STATE_SECONDS:
            checked_at, run = time.monotonic(), state(folder)
        events.read()
        if events.response is not None:
            # A script may look at the commands file next, so give the run a moment to show it.
            deadline = min(deadline, time.monotonic() + 1)
            if events.shown or time.monotonic() > deadline:
                return events.response
        elif events.cancelled:
            raise ValueError(f"`{command}` was deleted from {folder.commands} before it ran.")
        elif run in (heartbeat.STOPPED, heartbeat.DEAD):
            raise ValueError(f"The run is {run}, and `{command}` has not run. It stays queued.")
        elif time.monotonic() > deadline:
            raise ValueError(f"No response within {timeout:g} s. `{command}` stays queued.")
        time.sleep(_POLL_SECONDS)


class _Events:
    """Follows the journal for the events of one command."""

    def __init__(self, path: str, uid: str) -> None:
        self.response: Mapping[str, Any] | None = None
        self.cancelled = self.shown = False
        self._path, self._uid = path, uid.encode()
        self._header, self._offset = b"", 0

    def read(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._path, "rb") as file:
            header = file.readline()
            if header != self._header or os.fstat(file.fileno()).st_size < self._offset:
                self._header, self._offset = header, 0
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                if self._uid in line or self.response is not None:
                    with contextlib.suppress(ValueError, KeyError):
                        self._take(json.loads(line))

    def _take(self, event: dict[str, Any]) -> None:
        if event["event"] == "shown":
            self.shown = True
        elif event["uid"] == self._uid.decode():
            self.cancelled = event["event"] == "cancelled"
            self.response = event.get("response")
