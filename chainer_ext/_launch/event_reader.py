"""Reads the events that a job's trainings report through ``_engine/launcher_events.py``."""

from __future__ import annotations

import contextlib
import dataclasses
import os

import psutil

from chainer_ext._engine import launcher_events


@dataclasses.dataclass
class ReportedTraining:
    """What one training's rank 0 has reported. Independent ranks are a training each.

    Attributes:
        pid: Its process id, or ``None`` if it is on another machine.
        unfinished: How many of its loops have begun and not ended.
        stop_signals: The signal that makes it save and stop, once for each nested Manager or loop.
        asked: Whether we have sent it that signal since it last became ready.
        interrupted: Whether it has saved and stopped since then.
        gone: Whether it was seen to have ended, so that its id may now be another's.
    """

    pid: int | None
    unfinished: int = 0
    stop_signals: list[int] = dataclasses.field(default_factory=list)
    asked: bool = False
    interrupted: bool = False
    gone: bool = False


class EventReader:
    """Follows the events file, from where it ended when the reader was made.

    Attributes:
        trainings: All that have reported, by their name in the file.
        saved: The highest iteration that was saved into each folder, since the last rollback.
        went_back: Whether there was a rollback.
    """

    def __init__(self, path: str) -> None:
        self.trainings: dict[str, ReportedTraining] = {}
        self.saved: dict[str, int] = {}
        self.went_back = False
        self._path = path
        with open(path, "ab") as file:
            self._offset = file.tell()

    @property
    def ready(self) -> list[ReportedTraining]:
        """The trainings that would now save and stop on a signal."""
        return [t for t in self.trainings.values() if t.stop_signals and not t.gone]

    @property
    def interrupted_and_saved(self) -> bool:
        """Whether a training was interrupted, and none that had to save failed to."""
        trainings = self.trainings.values()
        concerned = [t for t in trainings if t.interrupted or t.asked or t.stop_signals]
        return bool(concerned) and all(t.interrupted for t in concerned)

    @property
    def unfinished(self) -> bool:
        """Whether a training has begun and not ended."""
        return any(training.unfinished > 0 for training in self.trainings.values())

    def update(self) -> None:
        """Read the events that have been added since the last call."""
        for training in self.ready:
            training.gone = training.pid is not None and not psutil.pid_exists(training.pid)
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
                self._apply(os.fsdecode(line))

    def _apply(self, line: str) -> None:
        name, event, *details = line.split(" ", 3)
        training = self.trainings.setdefault(
            name, ReportedTraining(launcher_events.local_pid(name))
        )
        if event in ("began", "crashed"):
            training.unfinished += 1
        elif event == "ended":
            training.unfinished -= 1
        elif event == "ready":
            (number,) = details
            training.stop_signals.append(int(number))
            training.asked = training.interrupted = training.gone = False
        elif event == "busy":
            del training.stop_signals[-1:]
        elif event == "interrupted":
            training.interrupted = True
        elif event == "went_back":
            self.saved, self.went_back = {}, True
        elif event == "saved":
            iteration, path = details
            folder = os.path.dirname(path)
            self.saved[folder] = max(self.saved.get(folder, 0), int(iteration))
