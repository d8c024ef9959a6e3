"""Keeps a second job out of a folder. The kernel drops the lock of a process that dies.

It is a POSIX record lock, which works over NFS and is not inherited by loader workers.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import sys
import time
from typing import Iterator

from chainer_ext._log import logger

FILE_NAME = ".chainer_ext.lock"
FORMAT = 1

# A job that was just killed may need a moment to let go, and `holder` takes the lock briefly.
_WAIT_SECONDS = 2.0
# Closing any descriptor of the file drops a process's lock, so each file is opened only once.
# It stays open until the last hold in this process ends.
_held: dict[str, _Hold] = {}
os.register_at_fork(after_in_child=_held.clear)


class _Hold:
    """This process's lock on one folder, and the number of `hold` blocks that share it."""

    def __init__(self, path: str, directory: str) -> None:
        self.count = 0
        with contextlib.ExitStack() as stack:
            try:
                os.makedirs(directory, exist_ok=True)
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, descriptor)
                _take(descriptor, directory)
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
            raise RuntimeError(
                f"{directory} is in use by {_read_holder(descriptor)}. Stop that job, or give "
                "this one a folder of its own."
            )
        time.sleep(0.02)
    note = {
        "format": FORMAT,
        "pid": os.getpid(),
        "host": os.uname().nodename,
        "since": time.strftime("%Y-%m-%d %H:%M:%S"),
        "command": " ".join(sys.argv)[:200],
    }
    with contextlib.suppress(OSError):  # On a full disk the lock holds without its note.
        os.ftruncate(descriptor, 0)
        os.write(descriptor, json.dumps(note).encode())


def _read_holder(descriptor: int) -> str:
    try:
        note = json.loads(os.pread(descriptor, 4096, 0))
        return "process {pid} on {host} ({command}, since {since})".format(**note)
    except (ValueError, KeyError, TypeError):
        return "another process"
