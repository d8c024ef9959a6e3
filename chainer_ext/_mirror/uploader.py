"""Uploads a folder's newest snapshot, its result files and its commands on a thread of its own."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import BinaryIO, Callable, NamedTuple, Sequence

from chainer_ext._fs import lease
from chainer_ext._log import logger
from chainer_ext._mirror import command_files, deadlines, ownership
from chainer_ext._mirror.remote import (
    RESULT_PREFIX,
    RESULTS,
    Claim,
    Listing,
    Manifest,
    RemoteFolder,
    SnapshotId,
    results_of,
)
from chainer_ext._mirror.storage import MirrorTimeoutError
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._store import catalog

_POLL_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0
_LAST_TRIES_AFTER_SECONDS = (0.0, 0.5, 1.5)


class _Upload(NamedTuple):
    """A snapshot, held open so that the next save may rename or delete it."""

    id: SnapshotId
    file: BinaryIO
    results: list[str]


class Uploader:
    """Keeps a mirror up to date from now until `close`. Only rank 0 has one.

    Args:
        on_uploaded: Called with the seconds that a snapshot's upload took.

    Attributes:
        problem: Why the last try in the background failed, if it did.
    """

    def __init__(
        self, remote: RemoteFolder, directory: str, on_uploaded: Callable[[float], object]
    ) -> None:
        self._remote, self._on_uploaded = remote.for_folder(directory), on_uploaded
        self._directory = os.path.abspath(directory)
        self.problem: str | None = None
        self._offer_lock = threading.Lock()
        self._offered: _Upload | None = None
        self._work_lock = threading.Lock()  # Guards the next five, and each use of the mirror.
        self._claim: Claim | None = None
        self._unfinished: _Upload | None = None
        self._uploaded: _Upload | None = None
        self._committed: object = None  # The snapshot and the commands' versions in the mirror.
        self._missing_results: set[str] = set()
        self._wakeup = threading.Event()
        self._is_awaited = self._is_closed = False
        threading.Thread(target=self._run, name="chainer_ext mirror", daemon=True).start()

    def claim(self) -> None:
        """Claim the mirror for this launch. If it cannot be reached, the first upload does that.

        Raises:
            OtherRunError: If it holds the run of another folder.
        """
        with deadlines.waiting_for(f"the mirror {self._remote.name}"), self._work_lock:
            try:
                self._claimed_listing()
            except ownership.OtherRunError:
                raise
            except (SnapshotError, OSError) as problem:
                _warn(problem)

    def offer(self, path: str) -> None:
        """Upload this snapshot next, in place of any that is still waiting. Never blocks."""
        if os.path.dirname(os.path.abspath(path)) != self._directory:
            return
        with contextlib.suppress(FileNotFoundError):
            found = catalog.examine(path)
            if found is not None and found.record is not None and found.record.order:
                file = open(path, "rb")  # noqa: SIM115
                upload = _Upload(SnapshotId.of(found.record), file, results_of(found.record))
                with self._offer_lock:
                    overtaken, self._offered = self._offered, upload
                if overtaken is not None:
                    overtaken.file.close()
                self._wakeup.set()

    def flush(self) -> None:
        """Wait until the mirror has the newest snapshot, or warn that it does not."""
        if problem := self._wait_for_update([0.0]):
            _warn(problem)

    def finish(self, in_a_hurry: bool) -> str | None:
        """Wait until the mirror has the run's last state. If it does not, return why."""
        if in_a_hurry:
            self._remote.storage.deadlines.hurry()
        problem = self._wait_for_update(_LAST_TRIES_AFTER_SECONDS)
        if problem is None or isinstance(problem, ownership.TakenOverError):
            return str(problem) if problem else None
        return (
            f"{problem} The last upload failed, so the run's newest state is only in "
            f"{self._directory}. The next launch there uploads it."
        )

    def close(self) -> None:
        """Start no further upload. This does not wait."""
        self._is_closed = True
        self._wakeup.set()

    def _run(self) -> None:
        failures = 0
        while True:
            self._wakeup.wait(min(_POLL_SECONDS * 2 ** min(failures, 10), _LONGEST_RETRY_SECONDS))
            self._wakeup.clear()
            with self._work_lock:
                if self._is_closed:
                    for upload in filter(None, (self._unfinished, self._offered)):
                        upload.file.close()
                    return
                if self._is_awaited:  # The caller tries by itself, and must not wait for us too.
                    continue
                problem = self._try_to_update()
                self.problem = str(problem) if problem else None
                if problem and not failures and not self._is_awaited:
                    _warn(problem)
                elif failures and not problem:
                    logger.info("The mirror %s works again.", self._remote.name)
            failures = failures + 1 if problem else 0

    def _wait_for_update(self, pauses: Sequence[float]) -> Exception | None:
        """Try after each of the pauses, on the caller's thread. Returns the last problem."""
        self._is_awaited, problem = True, None
        with deadlines.waiting_for(
            f"the upload to the mirror {self._remote.name}"
        ), self._work_lock:
            for pause in pauses:
                time.sleep(pause)
                problem = self._try_to_update()
                if problem is None or isinstance(problem, MirrorTimeoutError):
                    break
            self._is_awaited = False
        return problem

    def _try_to_update(self) -> Exception | None:
        try:
            self._upload_snapshot()
            upload, versions = self._uploaded, command_files.versions(self._directory)
            if upload is not None and (upload.id, versions) != self._committed:
                listing = self._claimed_listing()
                manifest = Manifest(command_files.read(self._directory), upload.results)
                mode = command_files.common_mode(self._directory)
                self._remote.commit(upload.id, manifest, listing, mode)
                self._committed = upload.id, versions
        except (SnapshotError, OSError) as error:
            return error
        return None

    def _claimed_listing(self) -> Listing:
        lease.require(os.path.join(self._directory, RESULTS))  # The mirror goes with the folder.
        listing = self._remote.listing()
        self._claim = ownership.claim(self._remote, listing, self._directory, self._claim)
        return listing

    def _upload_snapshot(self) -> None:
        with self._offer_lock:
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
        listing, name = self._claimed_listing(), upload.id.file_name()
        self._remote.remove_unfinished(listing, but=upload.id)
        if not all(self._upload_result(result, listing) for result in upload.results):
            return
        if not self._upload_file(name, upload.file, listing):
            return
        if name not in listing.sizes:
            self._on_uploaded(time.monotonic() - started)
        upload.file.close()
        self._unfinished, self._uploaded = None, upload

    def _upload_result(self, result: str, listing: Listing) -> bool:
        """Upload a result file. Returns ``False`` if a newer snapshot should go first."""
        path, name = os.path.join(self._directory, RESULTS, result), RESULT_PREFIX + result
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            return self._upload_file(name, file, listing)
        if name in listing.sizes or result in self._missing_results:
            return True
        if self._offered is not None:
            return False  # The run has gone on, and has deleted the file.
        self._missing_results.add(result)
        logger.warning("The result file %s is missing, so the mirror does not get it.", path)
        return True

    def _upload_file(self, name: str, file: BinaryIO, listing: Listing) -> bool:
        """Upload a file unless the mirror has all of it. Returns ``False`` if that was given up."""
        status = os.fstat(file.fileno())
        if listing.sizes.get(name) == status.st_size:
            return True
        return self._remote.storage.write(name, file, status.st_mode, self._is_overtaken)

    def _is_overtaken(self) -> bool:
        # While nobody waits, a slow upload is finished, or else none might ever be.
        return self._is_awaited and self._offered is not None


def _warn(problem: Exception) -> None:
    is_final = isinstance(problem, ownership.TakenOverError)
    advice = "" if is_final else " Training goes on, and the upload will be tried again."
    logger.warning("%s%s", problem, advice)
