"""Finds and ends a job's processes, whatever group or session they have moved to.

This needs Linux's ``/proc`` and ``prctl``. Elsewhere only the command's own group is reached.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import os
import signal
import time
from typing import Collection, Iterator

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A process that is stuck on a dead disk outlasts even SIGKILL.
_PATIENCE_SECONDS = 30.0

_prctl = getattr(ctypes.CDLL(None), "prctl", None)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent ends, so that none gets away."""
    _set(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _set(_PR_SET_PDEATHSIG, signal.SIGKILL)


def send(pid: int, number: int) -> None:
    """Signal a process, or with a negative ``pid`` a group, unless it has gone."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def reap() -> dict[int, int]:
    """Collect the children that have ended, and return their statuses as a shell would."""
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, raw = ended
            statuses[pid] = 128 + os.WTERMSIG(raw) if os.WIFSIGNALED(raw) else os.WEXITSTATUS(raw)
    return statuses


def descendants(spared: Collection[int] = ()) -> list[int]:
    """List all below this process, but for the spared ones and what is below those."""
    children = collections.defaultdict(list)
    for pid, stat in _each("stat"):
        if stat and pid not in spared:
            # The parent comes after the program's name, which may hold anything.
            children[int(stat.rpartition(b")")[2].split()[1])].append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def kill_descendants(spared: Collection[int] = ()) -> None:
    """Return once there are none, even if they go on forking."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (left := descendants(spared)) and time.monotonic() < deadline:
        for pid in left:
            send(pid, signal.SIGKILL)
        time.sleep(0.005)
        reap()


def environments() -> Iterator[set[bytes]]:
    """Give the ``NAME=value`` entries that each process of this user was started with."""
    return (set(environ.split(b"\0")) for _, environ in _each("environ"))


def _each(name: str) -> Iterator[tuple[int, bytes]]:
    for pid in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
            yield int(pid), file.read()


def _set(option: int, value: int) -> None:
    if _prctl is not None:
        _prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
