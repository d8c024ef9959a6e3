"""Copying, linking, moving and removing files, such that a crash never leaves half of one."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import time

from chainer_ext._fs import atomic, inodes, lease

_COPY_BYTES = 4 << 20
_STALE_SECONDS = 3.0

# `pathlib` drops one of the two slashes.
_URL = re.compile(r"[a-z][a-z0-9+.-]+://|(s3a?|gc?s|az|abfss?|hdfs|https?):/", re.IGNORECASE)


def copy(path: str, target: str) -> None:
    """Copy a file, so that ``target`` is whole or as it was."""
    atomic.make_folder(os.path.dirname(target))
    with open(path, "rb") as source, atomic.commit(target) as file:
        shutil.copyfileobj(source, file, _COPY_BYTES)


def link(path: str, target: str) -> None:
    """Give a second name to a file that is never changed in place, unless that name is taken."""
    lease.require(target)
    atomic.make_folder(os.path.dirname(target))
    try:
        os.link(os.path.realpath(path), target)
    except FileExistsError:
        pass
    except OSError:
        if not os.path.exists(target):
            copy(path, target)


def move(path: str, target: str) -> None:
    """Rename a file, or copy and remove it if ``target`` is on another file system."""
    lease.require(path)
    atomic.make_folder(os.path.dirname(target))
    try:
        os.replace(path, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy(path, target)
    # Renaming onto another name of the same file leaves both names.
    remove(path)


def remove(path: str) -> None:
    """Delete a file, if it is there."""
    lease.require(path)
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)


def read(path: str) -> bytes:
    """Return a file's bytes as they are now, even if another machine has just changed them."""
    deadline = time.monotonic() + _STALE_SECONDS
    while True:
        try:
            with open(path, "rb") as file:
                inodes.fresh_stat(file.fileno())
                return file.read()
        except OSError as error:
            # Another machine has replaced the file, and this one still remembers the old one.
            if error.errno != errno.ESTALE or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def fresh_stat(path: str) -> os.stat_result:
    """Return a file's status as it is now. A plain ``stat`` may be answered from a cache."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return inodes.fresh_stat(descriptor)
    finally:
        os.close(descriptor)


def local_path(path: str | os.PathLike[str]) -> str:
    """Return the absolute path of a file or folder that the user named.

    Raises:
        ValueError: If it is a URL. ``s3://bucket`` would otherwise become a local folder ``s3:``.
    """
    if _URL.match(os.fsdecode(path)):
        raise ValueError(
            f"{os.fsdecode(path)} is a URL. Give a path on this machine. A Manager can copy its "
            "snapshots to a URL, which it calls a mirror."
        )
    return os.path.abspath(path)
