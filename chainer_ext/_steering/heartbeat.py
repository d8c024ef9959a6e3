"""The heartbeat file, which tells other processes that a run is alive and how far it is.

A thread repeats the run's last report, so a long iteration does not look like a dead run. It
never touches the model or the trainer.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from typing import Any, Callable
from weakref import WeakMethod

from chainer_ext._fs import atomic, files, lock
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._steering.folder import Folder
from chainer_ext._store.formats import require_known_format

VERSION = 1
BEAT_SECONDS = 1.0
#: After this long without a beat, a run whose lock cannot be seen counts as dead.
SILENCE_SECONDS = 30.0

RUNNING, STOPPED, DEAD = "running", "stopped", "dead"


class Heartbeat:
    """Writes ``report`` to the folder once a second, from now until `end`.

    Args:
        after_beat: Called after each beat.

    Attributes:
        commands: The run's latest ``summary`` of its commands, if it has many.
    """

    def __init__(
        self, folder: Folder, report: dict[str, Any], after_beat: WeakMethod[Callable[[], None]]
    ) -> None:
        self.report = report
        self.commands: dict[str, Any] | None = None
        self._folder, self._after_beat = folder, after_beat
        self._started = self._last_step = time.monotonic()
        self._steps, self._longest_step = 0, 0.0
        self._locked = False
        with contextlib.suppress(OSError):
            # Where locks do not work, the lock's file stays empty.
            size = os.path.getsize(os.path.join(folder.directory, lock.FILE_NAME))
            self._locked = size > 0 and lock.holder(folder.directory) is not None
        self._ended = threading.Event()
        self._write(RUNNING)
        self._thread = threading.Thread(target=self._beat, name="chainer_ext heartbeat")
        self._thread.daemon = True
        self._thread.start()

    def note_step(self, now: float) -> None:
        """Notes that the loop has reached a safe point, at this ``time.monotonic()``."""
        if now - self._last_step > self._longest_step:
            self._longest_step = now - self._last_step
        self._last_step = now
        self._steps += 1

    def end(self) -> None:
        """Stops beating, and marks the run as stopped."""
        self.abandon()
        self._thread.join()
        self._write(STOPPED)

    def abandon(self) -> None:
        """Stops beating."""
        self._ended.set()

    def _beat(self) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            self._write(RUNNING)
            self._call_after_beat()

    def _call_after_beat(self) -> None:
        # A method of its own, so that no reference to its owner outlasts the call.
        after_beat = self._after_beat()
        if after_beat is not None:
            after_beat()

    def _write(self, state: str) -> None:
        beat = {"version": VERSION, "state": state, "time": time.time(), "pid": os.getpid()}
        beat.update(
            progress_time=time.time() - (time.monotonic() - self._last_step),
            mean_step=(self._last_step - self._started) / self._steps if self._steps else None,
            longest_step=self._longest_step,
        )
        beat.update(host=os.uname().nodename, locked=self._locked, **self.report)
        if self.commands is not None:
            beat["commands"] = self.commands
        with contextlib.suppress(OSError):
            atomic.write_bytes(self._folder.heartbeat, json.dumps(beat).encode(), durable=False)


def read(folder: Folder) -> dict[str, Any] | None:
    """The last beat, whose ``state`` may now be ``"dead"``; ``None`` if no run has left one.

    Raises:
        ValueError: It is of a newer format.
    """
    beat = _load(folder)
    if beat is None or beat["state"] != RUNNING or lock.holder(folder.directory) is not None:
        return beat
    # It may have stopped, and let go of its lock, since we read.
    beat = _load(folder) or beat
    lock_is_seen = beat.get("locked") and beat.get("host") == os.uname().nodename
    if beat["state"] == RUNNING and (lock_is_seen or time.time() - beat["time"] > SILENCE_SECONDS):
        beat["state"] = DEAD
    return beat


def furthest_possible(folder: Folder, unit: str) -> float:
    """The iteration or epoch that the last launch cannot have passed before it was killed."""
    with contextlib.suppress(ValueError, LookupError, TypeError, ZeroDivisionError, OSError):
        beat = _load(folder) or {}
        # A report is up to one beat old when it is written, and the kill comes within another.
        iterations = beat["iteration"] + 3 * BEAT_SECONDS / beat["mean_step"] + 1
        scale = 1 if unit == "iteration" else beat["epoch_detail"] / beat["iteration"]
        return float(iterations * scale)
    return float("inf")


def _load(folder: Folder) -> dict[str, Any] | None:
    try:
        beat: dict[str, Any] = json.loads(files.read(folder.heartbeat))
        require_known_format(f"{folder.heartbeat} is of format version", beat["version"], VERSION)
        return {**beat, "state": str(beat["state"]), "time": float(beat["time"])}
    except SnapshotError:
        raise
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, RecursionError):
        # It is not synced, so a power cut may leave it empty.
        return {"state": RUNNING, "time": os.path.getmtime(folder.heartbeat)}
