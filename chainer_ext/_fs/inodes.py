"""File operations that are safe against another program writing to the same path.

They use Linux's leases, ``statx`` and ``renameat2``, and do the best they can on other systems.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import signal
import sys
from typing import Callable

_AT_FDCWD = -100
_AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS = 0x1000, 0x2000, 0x7FF
_RENAME_EXCHANGE = 2
_MFD_CLOEXEC = 1
# ext, XFS, Btrfs, tmpfs, overlay, ZFS, F2FS. NFS refuses a lease whether or not anyone writes.
_LOCAL = {0xEF53, 0x58465342, 0x9123683E, 0x01021994, 0x794C7630, 0x2FC12FC1, 0xF2F52010}

_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


def memory_file(name: str) -> int:
    """Opens a new file that is only in memory. conda's Python has no ``os.memfd_create``."""
    create = getattr(_libc, "memfd_create", None)
    descriptor: int = -1 if create is None else create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError("This system gives no file in memory.")
    return descriptor


def is_local(descriptor: int) -> bool:
    """Whether the file is known to lie on a file system that only this machine has mounted."""
    statfs = (ctypes.c_long * 32)()
    if _libc is None or _libc.fstatfs(descriptor, statfs):
        return False
    return statfs[0] & 0xFFFFFFFF in _LOCAL


def fresh_stat(descriptor: int) -> os.stat_result:
    """The status of a file that was just opened, and not what the kernel remembers of it.

    A read stops at the size that the kernel remembers, so call this before reading a file that
    another machine writes.
    """
    statx = getattr(_libc, "statx", None)
    if statx is not None:
        flags, result = _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC, ctypes.create_string_buffer(256)
        statx(descriptor, b"", flags, _STATX_BASIC_STATS, result)
    return os.fstat(descriptor)


def has_writer(descriptor: int) -> bool | None:
    """Whether any process has this file open for writing; ``None`` where that cannot be told."""
    if not is_local(descriptor):
        return None
    try:
        # A read lease is refused while there is a writer. If a writer opens the file while we
        # hold the lease, the kernel signals us. The default, SIGIO, would kill; SIGURG is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return True if error.errno == errno.EAGAIN else None
    return False


def exchange(new: str, path: str, on_link: Callable[[str], object]) -> None:
    """Puts the file ``new`` at ``path``, and whatever was at ``path`` under the name ``new``.

    Where the system cannot do it in one step, the old file first gets a second name, which is
    passed to ``on_link``. A file that is renamed onto ``path`` just then is overwritten. Where
    there are no hard links either, nothing is left at ``new``.
    """
    renameat2 = getattr(_libc, "renameat2", None)
    names = _AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(path)
    if renameat2 is not None and renameat2(*names, _RENAME_EXCHANGE) == 0:
        return
    with contextlib.suppress(OSError):
        os.link(path, new + "~")
        on_link(new + "~")
    try:
        os.replace(new, path)
    finally:
        with contextlib.suppress(OSError):
            os.replace(new + "~", new)


def create(new: str, path: str) -> bool:
    """Moves the file ``new`` to ``path``. Returns ``False`` instead if ``path`` exists."""
    try:
        os.link(new, path)
    except OSError:
        if os.path.exists(path):
            return False
        os.replace(new, path)
    else:
        os.unlink(new)
    return True
