"""Follows what the trainings of one launch report, as ``_control.supervisor`` writes it."""

from __future__ import annotations

import contextlib
import dataclasses
import os

from chainer_ext._launch import processes
from chainer_ext._run import launcher_events


@dataclasses.dataclass
class Training:
    """A rank 0. A job has several where its ranks train independently.

    Attributes:
        pid: Its process id, or ``None`` if it is on another machine.
        listens_to: For each block that it is in, the signal that makes it save and stop.
        asked: Whether it was sent that signal since it last became ready.
        interrupted: Whether it has saved and stopped since then.
        gone: Whether it was seen to have ended, so that its id may now be another's.
    """

    pid: int | None
    listens_to: list[int] = dataclasses.field(default_factory=list)
    asked: bool = False
    interrupted: bool = False
    gone: bool = False


class Reports:
    """Reads an events file from its present end.

    Attributes:
        trainings: All that have reported, by their name in the file.
        saved: The highest iteration that was saved into each folder.
    """

    def __init__(self, path: str) -> None:
        self.trainings: dict[str, Training] = {}
        self.saved: dict[str, int] = {}
        self._path = path
        with open(path, "ab") as file:
            self._offset = file.tell()

    @property
    def listening(self) -> list[Training]:
        return [t for t in self.trainings.values() if t.listens_to and not t.gone]

    @property
    def interrupted_and_saved(self) -> bool:
        """Whether a training was interrupted, and none that had to save failed to."""
        trainings = self.trainings.values()
        concerned = [t for t in trainings if t.interrupted or t.asked or t.listens_to]
        return bool(concerned) and all(t.interrupted for t in concerned)

    def update(self) -> None:
        """Take in what has happened since the last call."""
        for training in self.listening:
            training.gone = training.pid is not None and not processes.exists(training.pid)
        try:
            # Opened anew, or NFS would not show what another machine has added.
            with open(self._path, "a+b") as file:
                file.seek(self._offset)
                *lines, _unfinished = file.read().split(b"\n")
        except OSError:
            return
        for line in lines:
            self._offset += len(line) + 1
            with contextlib.suppress(ValueError):  # Cut short by a full disk.
                self._take(os.fsdecode(line))

    def _take(self, line: str) -> None:
        name, event, *details = line.split(" ", 3)
        training = self.trainings.setdefault(name, Training(launcher_events.local_pid(name)))
        if event == "ready":
            (number,) = details
            training.listens_to.append(int(number))
            training.asked = training.interrupted = training.gone = False
        elif event == "busy":
            del training.listens_to[-1:]
        elif event == "interrupted":
            training.interrupted = True
        elif event == "saved":
            iteration, path = details
            folder = os.path.dirname(path)
            self.saved[folder] = max(self.saved.get(folder, 0), int(iteration))
