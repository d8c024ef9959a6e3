"""Uploads a folder's newest snapshot and its commands on a thread of its own."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import BinaryIO, Callable, NamedTuple

from chainer_ext._log import logger
from chainer_ext._mirror import command_files
from chainer_ext._mirror.remote import MirrorError, RemoteFolder, SnapshotId
from chainer_ext._store import catalog

_POLL_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0
_LAST_TRIES_AFTER_SECONDS = (0.0, 0.5, 1.5)


class _Upload(NamedTuple):
    """A snapshot, held open so that the next save may rename or delete it."""

    id: SnapshotId
    file: BinaryIO


class Uploader:
    """Keeps a mirror up to date from now until `close`. Only rank 0 has one.

    Args:
        on_uploaded: Called on the thread with the seconds that a snapshot's upload took.
    """

    def __init__(
        self, remote: RemoteFolder, directory: str, on_uploaded: Callable[[float], object]
    ) -> None:
        self._remote, self._on_uploaded = remote, on_uploaded
        self._directory = os.path.abspath(directory)
        self._lock = threading.Lock()
        self._offered: _Upload | None = None  # The lock guards this; the rest is the thread's.
        self._unfinished: _Upload | None = None
        self._uploaded: SnapshotId | None = None
        self._committed: object = None  # The snapshot and the commands' versions in the mirror.
        self._wakeup, self._closing = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="chainer_ext mirror", daemon=True)
        self._thread.start()

    def offer(self, path: str) -> None:
        """Upload this snapshot next, in place of any that is still waiting. Never blocks."""
        if os.path.dirname(os.path.abspath(path)) != self._directory:
            return
        with contextlib.suppress(FileNotFoundError):
            found = catalog.examine(path)
            if found is not None and found.record is not None and found.record.order:
                upload = _Upload(SnapshotId.of(found.record), open(path, "rb"))  # noqa: SIM115
                with self._lock:
                    overtaken, self._offered = self._offered, upload
                if overtaken is not None:
                    overtaken.file.close()
                self._wakeup.set()

    def close(self) -> None:
        """Wait until the mirror has the newest snapshot, or say that it does not."""
        self._closing = True
        self._wakeup.set()
        self._thread.join()

    def _run(self) -> None:
        delay, failures = _POLL_SECONDS, 0
        while not self._closing:
            self._wakeup.wait(delay)
            self._wakeup.clear()
            problem = None if self._closing else self._try_to_update()
            if problem and not failures:
                logger.warning("%s Training goes on, and the upload will be tried again.", problem)
            elif failures and not problem and not self._closing:
                logger.info("The mirror %s works again.", self._remote.name)
            failures = failures + 1 if problem else 0
            delay = min(_POLL_SECONDS * 2 ** min(failures, 10), _LONGEST_RETRY_SECONDS)
        for pause in _LAST_TRIES_AFTER_SECONDS:
            time.sleep(pause)
            if (problem := self._try_to_update()) is None:
                return
        logger.error(
            "%s The last upload failed, so the run's newest state is only in %s.",
            *(problem, self._directory),
        )
        if self._unfinished is not None:
            self._unfinished.file.close()

    def _try_to_update(self) -> Exception | None:
        try:
            self._upload_snapshot()
            state = self._uploaded, command_files.versions(self._directory)
            if self._uploaded is not None and state != self._committed:
                self._remote.commit(self._uploaded, command_files.read(self._directory))
                self._committed = state
        except (MirrorError, OSError) as error:
            return error
        return None

    def _upload_snapshot(self) -> None:
        with self._lock:
            offered, self._offered = self._offered, None
        if offered is not None:
            if self._unfinished is not None:
                self._unfinished.file.close()
            self._unfinished = offered
        upload, started = self._unfinished, time.monotonic()
        if upload is None:
            return
        # The next upload deletes a file that has no manifest, so this one must not get it later.
        self._uploaded = None
        if upload.id not in self._remote.snapshots():
            # In mid-run a slow upload is finished, or else none might ever be.
            if not self._remote.upload(upload.id, upload.file, self._is_overtaken_by_last):
                return
            self._on_uploaded(time.monotonic() - started)
        upload.file.close()
        self._unfinished, self._uploaded = None, upload.id

    def _is_overtaken_by_last(self) -> bool:
        return self._closing and self._offered is not None
