"""The files that steering keeps in a run's folder, and the inbox among them.

The command line hands a live run its commands through the inbox, a file each. No editor or
server writes there, so they arrive whatever is being done to the commands file, and from any
machine: appending is not atomic over NFS.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from typing import Container, Iterator, NamedTuple

from chainer_ext._steering.command import Command, UnreadableError
from chainer_ext._steering.parse import document

DEFAULT_FILE_NAME = "commands"


class Folder(NamedTuple):
    """A run's folder, and the name of the commands file in it."""

    directory: str
    file_name: str = DEFAULT_FILE_NAME

    @property
    def commands(self) -> str:
        """The commands file."""
        return os.path.join(self.directory, self.file_name)

    @property
    def journal(self) -> str:
        """The record of what has been received and run."""
        return self.commands + ".journal"

    @property
    def heartbeat(self) -> str:
        """The run's latest word on its state and progress."""
        return self._hidden("heartbeat")

    @property
    def inbox(self) -> str:
        """The folder of commands sent to a live run."""
        return self._hidden("inbox")

    def post(self, command: Command) -> None:
        """Leaves a command in the inbox."""
        from chainer_ext._fs import atomic

        atomic.make_folder(self.inbox)
        name = os.path.join(self.inbox, f"{time.time_ns():020d}-{command.uid}.json")
        atomic.write_bytes(name, json.dumps(command.entry()).encode())
        # The run looks at the inbox once a second, and whenever the commands file changes.
        with contextlib.suppress(OSError):
            try:
                os.utime(self.commands)
            except FileNotFoundError:
                open(self.commands, "xb").close()

    def posted(self, receivers: Container[str] = ()) -> Iterator[tuple[str, Command]]:
        """Each file in the inbox with its command, oldest first."""
        try:
            names = sorted(name for name in os.listdir(self.inbox) if name.endswith(".json"))
        except OSError:
            return
        for name in names:
            path = os.path.join(self.inbox, name)
            with contextlib.suppress(UnreadableError):
                for command in document.parse(document.read_file(path), receivers):
                    if command.uid is not None:
                        yield path, command

    def _hidden(self, suffix: str) -> str:
        folder, name = os.path.split(self.commands)
        return os.path.join(folder, f".{name}.{suffix}")
