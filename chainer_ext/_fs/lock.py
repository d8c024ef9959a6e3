"""Keeps a second job out of a folder, and takes over the folder of a job that has died.

The folder belongs to the job whose ``lease`` is in it. That job also holds a POSIX record lock,
which the kernel drops when a process dies, and which loader workers do not inherit. Where a
newcomer is sure to see that lock, it knows at once whether the holder is alive. Elsewhere it
watches whether the lease is renewed, and so needs no clock in common with the holder.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import socket
import time
from typing import Iterator

from chainer_ext._fs import atomic, lease
from chainer_ext._fs import note as notes
from chainer_ext._fs.lease import lost
from chainer_ext._fs.note import Note, describe, read_note
from chainer_ext._log import logger

__all__ = ["FILE_NAME", "FolderInUseError", "hold", "holder", "lost"]

FILE_NAME = notes.LOCK_FILE
#: A job whose lock cannot be seen counts as dead after this long without renewing its lease.
SILENCE_SECONDS = 50.0
#: What a job's keeper runs once the job has died. It may still write one snapshot.
KEEPER_MODULE = "chainer_ext._engine.keeper"

# A job that was just killed may need a moment to let go, and `holder` takes the lock briefly.
_WAIT_SECONDS = 2.0
_POLL_SECONDS = 0.1
_KEEPER_SECONDS, _KEEPER_POLL_SECONDS = 600.0, 0.02
# These errors pass, and a job that went on without the folder's lease would then write there.
_OUTAGES = errno.EIO, errno.ENOTCONN, errno.ESTALE, errno.ETIMEDOUT
# Closing any descriptor of the file drops a process's lock, so each file is opened only once.
# It stays open until the last hold in this process ends.
_held: dict[str, _Hold] = {}
os.register_at_fork(after_in_child=_held.clear)


class FolderInUseError(RuntimeError):
    """Another process holds the folder."""


@contextlib.contextmanager
def hold(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Hold the folder for the block. It is created if need be. If it is read-only, only warn.

    Taking it over from a dead job on another machine takes `SILENCE_SECONDS`.

    Raises:
        FolderInUseError: If another process holds it.
        OSError: If its file system does not answer.
    """
    folder = os.path.realpath(directory)
    if folder not in _held:
        _held[folder] = _Hold(os.fspath(directory))
    shared = _held[folder]
    shared.count += 1
    try:
        yield
    finally:
        shared.count -= 1
        if not shared.count and _held.get(folder) is shared:  # A forked child has none.
            del _held[folder]
            shared.release()


def holder(directory: str | os.PathLike[str]) -> str | None:
    """Describe the process that holds the folder, or return ``None`` if none seems to be alive.

    This does not wait, so it judges a job on another machine by that machine's clock.
    """
    folder = os.path.realpath(directory)
    if folder in _held:
        return f"process {os.getpid()} on {os.uname().nodename}"
    with contextlib.suppress(OSError, TypeError), open(_lock_path(folder), "rb") as file:
        note = read_note(_lease_path(folder))
        if _is_copy(file.fileno(), folder):
            return None
        alive = _is_alive(note, file.fileno(), _try_lock(file.fileno(), fcntl.LOCK_SH))
        if alive is None and note:
            alive = time.time() - note.get("renewed", 0) < SILENCE_SECONDS
        if alive:
            return describe(note or notes.parse_note(file.fileno()))
    return None


def token_of(directory: str) -> str | None:
    """Return what identifies this process's lease on a folder, if it has one."""
    held = _held.get(os.path.realpath(directory))
    return str(held._note["token"]) if held and held._lease else None


@contextlib.contextmanager
def inherit(folder: str, token: str) -> Iterator[None]:
    """Hold a dead job's lease for the block, unless another job has come first."""
    note = read_note(_lease_path(folder)) or {}
    if note.get("token") != token:
        raise FolderInUseError(f"{folder} is no longer the dead job's.")
    with contextlib.ExitStack() as stack:
        stack.callback(lease.Lease(folder, note, is_inherited=True).end)
        atomic.sweep(folder)
        yield


def keepers_mark(token: str) -> socket.socket:
    """Return what a keeper holds open, so that a newcomer on its machine waits for it.

    It is a name that the kernel frees with its last holder. Nothing listens on it.
    """
    with contextlib.ExitStack() as stack:
        mark = stack.enter_context(socket.socket(socket.AF_UNIX))
        mark.bind(f"\0chainer_ext keeper {token}")
        stack.pop_all()
    return mark


def wait_for_keeper(directory: str) -> None:
    """If the folder's job has just died on this machine, wait until its keeper has written."""
    deadline = time.monotonic() + _KEEPER_SECONDS
    with contextlib.suppress(OSError):
        note = read_note(_lease_path(directory))
        if _has_keeper(note) and holder(directory) is None:
            while _has_keeper(note) and time.monotonic() < deadline:
                time.sleep(_KEEPER_POLL_SECONDS)


def _has_keeper(note: Note | None) -> bool:
    try:
        if note and "token" in note:
            keepers_mark(note["token"]).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


class _Hold:
    """This process's hold on one folder, and the number of `hold` blocks that share it."""

    def __init__(self, directory: str) -> None:
        self.count = 0
        self._shown, self._folder = directory, os.path.realpath(directory)
        self._note = notes.new_note(directory)
        self._descriptor = -1
        self._lease: lease.Lease | None = None
        try:
            atomic.make_folder(directory)
            self._take()
        except BaseException as error:
            if not isinstance(error, OSError) or error.errno in _OUTAGES:
                self.release()
                raise
            logger.warning(
                "%s cannot be locked (%s). Make sure that no other job uses it.",
                *(directory, error.strerror),
            )

    def release(self) -> None:
        if self._lease is not None:
            with contextlib.suppress(OSError):
                if (read_note(_lease_path(self._folder)) or {}).get("token") == self._note["token"]:
                    self._sign({**self._note, "released": True})
            self._lease.end()
        self._close()

    def _take(self) -> None:
        self._open()
        if _is_copy(self._descriptor, self._folder):
            self._remove_lease()
            self._open(anew=True)
        while self._lease is None:
            dead, is_locked = self._wait_until_free()
            if dead is not None:
                self._remove_lease()
            if is_locked is not None:
                self._note["lock_scope"] = notes.lock_scope(self._descriptor)
            with contextlib.suppress(FileExistsError):  # Another newcomer was quicker.
                self._lease = lease.Lease(self._folder, self._note)
        earlier = dead or notes.parse_note(self._descriptor)
        if earlier.get("host") not in (None, self._note["host"]) and not earlier.get("released"):
            logger.warning("%s is taken over from %s.", self._shown, describe(earlier))
        if dead:
            # If it is only cut off, a rename that it has already sent must find nothing to rename.
            atomic.sweep(self._folder, evicted=dead.get("machine"))
        # Some file systems keep a dead machine's lock for good.
        if is_locked is False or os.fstat(self._descriptor).st_nlink > 1:
            self._open(anew=True)
            is_locked = _try_lock(self._descriptor, fcntl.LOCK_EX)
        if is_locked is None:
            logger.info("%s cannot be locked, so only its lease keeps others out.", self._shown)
        self._sign(self._note)

    def _wait_until_free(self) -> tuple[Note | None, bool | None]:
        """Return the lease of the dead holder if it left one, and the result of `_try_lock`."""
        started, first, has_said = time.monotonic(), None, False
        while True:
            self._open()  # Another newcomer may have replaced the file.
            is_locked = _try_lock(self._descriptor, fcntl.LOCK_EX)
            note = read_note(_lease_path(self._folder))
            self._refuse_same_step(note or {})
            alive = _is_alive(note, self._descriptor, is_locked)
            first, waited = first or note, time.monotonic() - started
            if alive is False and _has_keeper(note) and waited < _KEEPER_SECONDS:
                time.sleep(_KEEPER_POLL_SECONDS)
                continue
            if alive is False or (alive is None and note == first and waited > SILENCE_SECONDS):
                return note, is_locked
            if waited > _WAIT_SECONDS and (alive or (note and note != first)):
                user = describe(note or notes.parse_note(self._descriptor))
                raise FolderInUseError(
                    f"{self._shown} is in use by {user}. Stop that job, or give this one a folder "
                    "of its own."
                )
            if waited > 2 * lease.RENEW_SECONDS and not has_said:
                has_said = True
                logger.info(
                    "%s was held by %s. Waiting up to %g s to see whether that job is alive.",
                    *(self._shown, describe(note or {}), SILENCE_SECONDS),
                )
            time.sleep(_POLL_SECONDS)

    def _refuse_same_step(self, note: Note) -> None:
        message = notes.same_step_message(self._shown, self._note, note)
        if message is None:
            return
        # The task that got the folder must fail too, or it would train and be requeued alone.
        if not note.get("released"):
            self._remove_lease()
            with contextlib.suppress(OSError):
                self._sign({**self._note, "released": True})
                lease.create(_lease_path(self._folder), {**self._note, "released": True})
        raise FolderInUseError(message)

    def _open(self, *, anew: bool = False) -> None:
        self._close()
        if anew:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(_lock_path(self._folder))
        self._descriptor = os.open(_lock_path(self._folder), os.O_RDWR | os.O_CREAT, 0o666)

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        with contextlib.suppress(OSError):
            os.close(descriptor)

    def _remove_lease(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(_lease_path(self._folder))

    def _sign(self, note: Note) -> None:
        with contextlib.suppress(OSError):  # On a full disk the lock holds without its note.
            # Padded over the last note, as some file systems cannot truncate.
            size = os.fstat(self._descriptor).st_size
            os.pwrite(self._descriptor, json.dumps(note).encode().ljust(size), 0)


def _is_alive(note: Note | None, descriptor: int, is_locked: bool | None) -> bool | None:
    """Return whether the folder's holder is alive, or ``None`` if only time can tell.

    Args:
        note: The folder's lease. A job that wrote format 1 has none.
        descriptor: The lock's file.
        is_locked: What `_try_lock` gave for it.
    """
    if note is None or note.get("released"):
        return is_locked is False
    scope = note.get("lock_scope") if note else notes.LOCAL_DISK  # A power cut can empty it.
    sees_lock = is_locked is not None and scope == notes.lock_scope(descriptor)
    if sees_lock and (not is_locked or scope == notes.LOCAL_DISK):
        return not is_locked
    pid = note.get("pid")
    if note.get("machine") != notes.machine() or not isinstance(pid, int):
        return False if sees_lock else None
    if pid == os.getpid() or not atomic.is_running(pid):
        return False
    # If its lock is free, then an outage has dropped it, or the id is now another process's.
    return None if is_locked else True


def _is_copy(descriptor: int, folder: str) -> bool:
    """Return whether the lock's file is another folder's, as it is after ``cp -al``."""
    own = notes.folder_id(folder)
    is_shared = os.fstat(descriptor).st_nlink > 1
    return is_shared and notes.parse_note(descriptor).get("folder", own) != own


def _try_lock(descriptor: int, mode: int) -> bool | None:
    """Return whether we got the lock, or ``None`` if the file system has no locks."""
    try:
        fcntl.lockf(descriptor, mode | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


def _lock_path(folder: str) -> str:
    return os.path.join(folder, FILE_NAME)


def _lease_path(folder: str) -> str:
    return os.path.join(folder, lease.FILE_NAME)
