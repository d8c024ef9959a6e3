"""Keeps a second job out of a folder. The kernel drops the lock of a process that dies.

It is a POSIX record lock, which works over NFS and is not inherited by loader workers. Some
file systems keep such a lock within one machine. So the holder also signs the file, and a process
that finds another machine's signature still in force warns.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import sys
import time
from typing import Any, Iterator

from chainer_ext._fs import atomic
from chainer_ext._fs.urls import redact
from chainer_ext._log import logger

FILE_NAME = ".chainer_ext.lock"
FORMAT = 1

# A job that was just killed may need a moment to let go, and `holder` takes the lock briefly.
_WAIT_SECONDS = 2.0
# Closing any descriptor of the file drops a process's lock, so each file is opened only once.
# It stays open until the last hold in this process ends.
_held: dict[str, _Hold] = {}
os.register_at_fork(after_in_child=_held.clear)


class FolderInUseError(RuntimeError):
    """Another process holds the folder's lock."""


class _Hold:
    """This process's lock on one folder, and the number of `hold` blocks that share it."""

    def __init__(self, path: str, directory: str) -> None:
        self.count = 0
        with contextlib.ExitStack() as stack:
            try:
                atomic.make_folder(directory)
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, descriptor)
                _take(descriptor, directory)
                _warn_of_other_machine(descriptor, directory)
                stack.enter_context(_signed(descriptor))
            except OSError as error:
                logger.warning(
                    "%s cannot be locked (%s). Make sure that no other job uses it.",
                    directory,
                    error.strerror,
                )
            self.descriptors = stack.pop_all()


@contextlib.contextmanager
def hold(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Lock the folder for the block. It is created if need be. Without locks, only warn.

    Raises:
        RuntimeError: If another process holds it.
    """
    path = _path(directory)
    if path not in _held:
        _held[path] = _Hold(path, os.fspath(directory))
    shared = _held[path]
    shared.count += 1
    try:
        yield
    finally:
        shared.count -= 1
        if not shared.count:
            _held.pop(path, None)  # A forked child has none.
            shared.descriptors.close()


def holder(directory: str | os.PathLike[str]) -> str | None:
    """Describe the process that has locked the folder, or return ``None`` if we see no lock."""
    path = _path(directory)
    if path in _held:
        return f"process {os.getpid()} on {os.uname().nodename}"
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if not _try_lock(file.fileno(), fcntl.LOCK_SH):
            return _read_holder(file.fileno())
    return None


def _path(directory: str | os.PathLike[str]) -> str:
    return os.path.join(os.path.realpath(directory), FILE_NAME)


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.lockf(descriptor, mode | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise
    return True


def _take(descriptor: int, directory: str) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not _try_lock(descriptor, fcntl.LOCK_EX):
        if time.monotonic() > deadline:
            raise FolderInUseError(
                f"{directory} is in use by {_read_holder(descriptor)}. Stop that job, or give "
                "this one a folder of its own."
            )
        time.sleep(0.02)


def _warn_of_other_machine(descriptor: int, directory: str) -> None:
    note, here = _read_note(descriptor), os.uname().nodename
    if note.get("host", here) != here and not note.get("released"):
        logger.warning(
            "%s was locked by %s, which has not released it. If that job has died, all is well. If "
            "it still runs, this file system's locks hold on one machine only: stop one job.",
            directory,
            _read_holder(descriptor),
        )


@contextlib.contextmanager
def _signed(descriptor: int) -> Iterator[None]:
    """Name this process in the lock's file, and mark that as released after the block."""
    note = {
        "format": FORMAT,
        "pid": os.getpid(),
        "host": os.uname().nodename,
        "since": time.strftime("%Y-%m-%d %H:%M:%S"),
        "command": " ".join(map(redact, sys.argv))[:200],
    }
    _write_note(descriptor, note)
    try:
        yield
    finally:
        # Not from a forked child, and not over the note of a machine that got in as well.
        if os.getpid() == note["pid"] and _read_note(descriptor) == note:
            _write_note(descriptor, {**note, "released": True})


def _write_note(descriptor: int, note: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # On a full disk the lock holds without its note.
        # Padded over the last note, as some file systems cannot truncate.
        os.pwrite(descriptor, json.dumps(note).encode().ljust(os.fstat(descriptor).st_size), 0)


def _read_note(descriptor: int) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(os.pread(descriptor, 4096, 0)))
    return {}


def _read_holder(descriptor: int) -> str:
    try:
        return "process {pid} on {host} ({command}, since {since})".format_map(
            _read_note(descriptor)
        )
    except KeyError:
        return "another process"
