"""Sends a command to a run from another process, and waits for its response."""

from __future__ import annotations

import json
import time

from chainer_ext._fs import atomic, files
from chainer_ext._steering import heartbeat
from chainer_ext._steering.command import Command, Response, UnreadableError, new_uid, now
from chainer_ext._steering.folder import Folder
from chainer_ext._steering.journal import Journal
from chainer_ext._steering.parse import document

_POLL_SECONDS = 0.02
_STATE_SECONDS = 0.2
# A network file system may show that a run has ended before it shows the run's last response.
_LAST_RESPONSE_SECONDS = 1.5


def state(folder: Folder) -> str | None:
    """``"running"``, ``"stopped"`` or ``"dead"``; ``None`` before the first launch."""
    beat = heartbeat.read(folder)
    return None if beat is None else str(beat["state"])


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
        addition = document.encode_line(json.dumps([command.entry()]), after=data)
    except UnreadableError as error:
        raise ValueError(f"{folder.commands} cannot be read: {error}. Nothing was sent.") from None
    atomic.unshare(folder.commands)
    with open(folder.commands, "ab", buffering=0) as file:
        file.write(addition)
    return command


def wait(folder: Folder, command: Command, timeout: float | None) -> Response:
    """Returns the command's response once the run has recorded one.

    Raises:
        ValueError: It was cancelled, the run is not running, or the time is up.
    """
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    journal, journal_size = Journal(folder.journal, read=False), 0
    checked_at, alive_at, run = 0.0, time.monotonic(), None
    while True:
        # The state is read first, so a run that answers and then ends counts as having answered.
        if time.monotonic() - checked_at > _STATE_SECONDS:
            checked_at, run = time.monotonic(), state(folder)
            if run not in (heartbeat.STOPPED, heartbeat.DEAD):
                alive_at = checked_at
        if (size := _size(folder.journal)) != journal_size:
            journal, journal_size = Journal(folder.journal), size
        record = journal.records.get(str(command.uid))
        if record is not None and record.command.response is not None:
            # A script may look at the commands file next, so give the run a moment to rewrite it.
            deadline = min(deadline, time.monotonic() + 1)
            if journal.answers_in_file >= record.number or time.monotonic() > deadline:
                return record.command.response
        elif record is not None and record.uid not in journal.waiting:
            raise ValueError(f"`{command}` was deleted from {folder.commands} before it ran.")
        elif checked_at - alive_at > _LAST_RESPONSE_SECONDS:
            raise ValueError(f"The run is {run}, and `{command}` has not run. It stays queued.")
        elif time.monotonic() > deadline:
            raise ValueError(f"No response within {timeout:g} s. `{command}` stays queued.")
        time.sleep(_POLL_SECONDS)


def _size(path: str) -> int:
    try:
        return files.fresh_stat(path).st_size
    except OSError:  # It is missing, or a launch on another machine is replacing it.
        return 0
