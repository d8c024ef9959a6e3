"""A folder's lease: a small file that names the job which may write there.

A lock on a network file system can be lost in an outage, or outlive its machine. So the holder
also rewrites this file every few seconds, and a newcomer removes one that has stopped changing.
Whoever is about to change a file in the folder first calls `require`.

A lease never runs out by itself. A job that was suspended goes on, unless another took its place.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time

from chainer_ext._fs.note import LOCK_FILE, Note, describe, read_note, same_step_message

FILE_NAME = LOCK_FILE + ".lease"
RENEW_SECONDS = 2.0

# Always the same, because a network file system may remember an earlier file's size.
_FILE_BYTES = 1024

_leases: list[Lease] = []
#: The errors of those whose folder another job has taken. The run must stop with one.
lost: list[FolderLostError] = []
os.register_at_fork(after_in_child=_leases.clear)
os.register_at_fork(after_in_child=lost.clear)


class FolderLostError(OSError):
    """Another job has taken over a folder that this process held."""


class Lease:
    """This process's lease on one folder. A thread renews it until `end`.

    Args:
        is_inherited: Go on with the lease that a dead job has left, whose ``note`` this is. It
            is not renewed, or a relaunch on another machine would take the job for alive.

    Attributes:
        error: Set once the folder is known to be lost.

    Raises:
        FileExistsError: The folder has a lease already.
    """

    def __init__(self, directory: str, note: Note, is_inherited: bool = False) -> None:
        self.directory = directory
        self.error: FolderLostError | None = None
        self._path, self._note = os.path.join(directory, FILE_NAME), note
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="chainer_ext lease", daemon=True)
        if not is_inherited:
            create(self._path, note)
            self._thread.start()
        _leases.append(self)

    def verify(self) -> None:
        """Raise `FolderLostError` if the lease is another's, or `OSError` if we cannot tell."""
        if not self._is_in_place():
            # The user has deleted it, perhaps with the whole folder and the file that we locked.
            self._note = {**self._note, "lock_scope": None}
            with contextlib.suppress(OSError):
                create(self._path, self._note)
            self._is_in_place()

    def end(self) -> None:
        """Stop renewing, and remove the file if it is still ours."""
        if self not in _leases:
            return  # This is a forked child.
        _leases.remove(self)
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()
        with contextlib.suppress(OSError):
            if self._is_in_place():
                os.unlink(self._path)
        lost[:] = [error for error in lost if error is not self.error]

    def _renew(self) -> None:
        while not self._ended.wait(RENEW_SECONDS):
            with contextlib.suppress(OSError):
                self._is_in_place(renew=True)

    def _is_in_place(self, *, renew: bool = False) -> bool:
        """Return whether our file is there. Raise `FolderLostError` if another job has come."""
        if self.error is not None:
            raise FolderLostError(*self.error.args)
        try:
            # A write that an outage delays goes to this very file, and never to a successor's.
            with open(self._path, "r+b" if renew else "rb", buffering=0) as file:
                if self._note["token"].encode() in file.read(_FILE_BYTES):
                    if renew:
                        os.pwrite(file.fileno(), _encode(self._note), 0)
                    return True
            successor = read_note(self._path) or {}
        except FileNotFoundError:
            # A successor that has ended has removed its lease, but its note stays.
            successor = read_note(os.path.join(self.directory, LOCK_FILE)) or self._note
            if successor.get("token") == self._note["token"]:
                return False
        self.error = FolderLostError(
            same_step_message(self.directory, self._note, successor)
            or f"{self.directory} was taken over by {describe(successor)}, so this job writes "
            "nothing more there. That happens if a job is suspended or cut off from its folder "
            "for about a minute, and another is launched."
        )
        lost.append(self.error)
        raise FolderLostError(*self.error.args)


def require(path: str | os.PathLike[str]) -> None:
    """Raise `OSError` unless we still hold each folder that we have leased and ``path`` lies in."""
    for lease in tuple(_leases):
        if os.path.realpath(path).startswith(os.path.join(lease.directory, "")):
            lease.verify()


def create(path: str, note: Note) -> None:
    """Write a new lease file. Of several jobs that try at once, the others get an error."""
    file = open(path, "xb")  # noqa: SIM115 (a full disk may show only on closing)
    try:
        with file:
            file.write(_encode(note))
    except OSError:
        os.unlink(path)
        raise


def _encode(note: Note) -> bytes:
    return json.dumps({**note, "renewed": time.time()}).encode().ljust(_FILE_BYTES)
