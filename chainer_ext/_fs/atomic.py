"""Replaces a file atomically: a crash at any moment leaves the complete old or new file.

The new bytes go to a hidden temporary file in the same folder, which is synced and then renamed.
Its name says which machine and process made it, and its writer holds a lock on it. By those,
:func:`sweep` tells the leftover of a crash from a write in progress.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import shutil
import stat
import time
from typing import BinaryIO, Iterator, Union

from chainer_ext._fs import lease
from chainer_ext._fs.note import machine as this_machine

Path = Union[str, "os.PathLike[str]"]

_TEMPORARY = re.compile(r"\.chainer_ext-([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{8}\.tmp")
# A second name for the file being replaced, on its way to becoming `keep_previous`.
_LINK_SUFFIX = ".old"
# Some cluster file systems keep locks within one host, so a free lock alone proves nothing.
_ABANDONED_AFTER_SECONDS = 600


@contextlib.contextmanager
def commit(
    path: Path, *, keep_previous: Path | None = None, durable: bool = True
) -> Iterator[BinaryIO]:
    """Gives a binary file that replaces ``path`` if the block ends without an error.

    A symbolic link stays, and the file it points to is replaced. A device or a pipe is written
    to directly. A file that is replaced passes its permissions on. In a folder that this process
    has lost to another job, nothing is replaced and `lease.FolderLostError` is raised.

    Args:
        path: The file to create or replace. Its folder must exist.
        keep_previous: If given, the old file is kept under this name.
        durable: Whether the file and its name are on the disk when the block ends.
    """
    shown = os.fsdecode(path)
    try:
        if _is_special(shown):
            with open(shown, "wb") as file:
                yield file
        else:
            with _replacing(os.path.realpath(shown), keep_previous, durable) as file:
                yield file
    except OSError as error:
        name = error.filename
        if error.errno and (name is None or _TEMPORARY.search(str(name))):
            renamed = type(error)(error.errno, error.strerror, shown)
            raise renamed.with_traceback(error.__traceback__) from None
        raise


def write_bytes(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Replaces ``path`` with ``data``, as :func:`commit` does."""
    with commit(path, durable=durable) as file:
        file.write(data)


def truncate(path: Path, size: int) -> None:
    """Cuts a file down to ``size`` bytes. Where the file system cannot, it is written anew."""
    if os.path.getsize(path) <= size:
        return
    try:
        os.truncate(path, size)
    except OSError:  # An rclone mount, for one, answers with EIO.
        with open(path, "rb") as old, commit(path) as new:
            while chunk := old.read(min(size - new.tell(), 1 << 20)):
                new.write(chunk)


def unshare(path: Path) -> None:
    """Gives ``path`` a file of its own, if it shares one with a copy made by ``cp -al``.

    Call this before changing a file in place.
    """
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
            with open(path, "rb") as old, commit(path) as new:
                shutil.copyfileobj(old, new)


def sweep(directory: Path, evicted: str | None = None) -> None:
    """Removes the temporaries that dead processes left in ``directory``. Never raises.

    One from another machine goes once it is unlocked and has not changed for ten minutes, or at
    once if that machine is the one ``evicted`` from the folder.
    """
    try:
        names = os.listdir(directory)
    except OSError:
        return
    for match in filter(None, map(_TEMPORARY.fullmatch, names)):
        temporary = os.path.join(directory, match[0])
        with contextlib.suppress(OSError):
            is_evicted = match[1] == evicted != this_machine()
            if is_evicted or _is_abandoned(temporary, match[1], int(match[2])):
                _discard(temporary + _LINK_SUFFIX)
                _discard(temporary)


@contextlib.contextmanager
def _replacing(target: str, keep_previous: Path | None, durable: bool) -> Iterator[BinaryIO]:
    folder = os.path.dirname(target)
    name = f".chainer_ext-{this_machine()}-{os.getpid()}-{os.urandom(4).hex()}.tmp"
    temporary = os.path.join(folder, name)
    try:
        # It stays open, and so locked, until it has its real name.
        with open(temporary, "xb") as file:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), os.stat(target).st_mode & 0o777)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            lease.require(target)
            if keep_previous is not None and os.path.exists(target):
                _rotate(temporary, target, os.fsdecode(keep_previous), durable)
            else:
                os.replace(temporary, target)
    except BaseException:
        _discard(temporary)
        raise
    if durable:
        sync_folder(folder)


def _rotate(temporary: str, target: str, previous: str, durable: bool) -> None:
    """Renames ``temporary`` to ``target``, and keeps the old file as ``previous``."""
    link = temporary + _LINK_SUFFIX
    moved = False
    try:
        os.link(target, link)
        os.replace(link, previous)
    except OSError as error:
        if error.errno == errno.EXDEV:
            with open(target, "rb") as old, commit(previous, durable=durable) as copy:
                shutil.copyfileobj(old, copy)
        elif os.path.exists(link):
            raise
        else:
            os.replace(target, previous)
            moved = True
    finally:
        # Renaming onto another name of the same file leaves both names.
        _discard(link)
    try:
        os.replace(temporary, target)
    except OSError:
        if moved:
            with contextlib.suppress(OSError):
                os.replace(previous, target)
        raise
    elsewhere = os.path.realpath(os.path.dirname(previous))
    if durable and elsewhere != os.path.dirname(target):
        sync_folder(elsewhere)


def make_folder(folder: Path) -> None:
    """Creates a folder and its parents if need be, so that a power cut cannot take them away."""
    if os.path.isdir(folder):
        return
    parent = os.path.dirname(os.path.abspath(folder))
    if not os.path.lexists(parent):
        make_folder(parent)
    os.makedirs(folder, exist_ok=True)
    sync_folder(parent)


def sync_folder(folder: Path) -> None:
    """Makes the names in ``folder`` durable, where its file system can."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return  # A drop folder can be written to but not opened.
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems have no such call for folders.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def _is_special(path: str) -> bool:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        # With no file name in it, `open` raises the usual error.
        return not os.path.basename(path)
    # `/dev/fd/N` can lead to a file that has no name to replace.
    nameless = not status.st_nlink and os.path.realpath(path).endswith(" (deleted)")
    return nameless or not stat.S_ISREG(status.st_mode)


def _discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def is_running(pid: int) -> bool:
    """Returns whether a process of this machine has this id, and has not ended."""
    import psutil  # Slow to import, and needed only after a crash.

    with contextlib.suppress(psutil.Error, ValueError):
        # A zombie's launcher was killed with it, and nobody has collected it yet.
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return psutil.pid_exists(pid)


def _is_abandoned(temporary: str, machine: str, pid: int) -> bool:
    here = machine == this_machine()
    if here and not is_running(pid):
        return True
    with open(temporary, "rb") as file:
        status = os.fstat(file.fileno())
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            if here:
                return False
        # A writer locks the file before its first byte. So this one is dead, and its id reused.
        if here and status.st_size:
            return True
    return time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS
