"""Finds and ends a job's processes, whatever group or session they have moved to.

Finding a process whose parent has ended needs Linux's ``prctl``.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from typing import Collection, Iterator

import psutil

from chainer_ext._fs.lock import KEEPER_MODULE

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A process that is stuck on a dead disk outlasts even SIGKILL.
_KILL_TIMEOUT_SECONDS = 30.0

_prctl = getattr(ctypes.CDLL(None), "prctl", None)


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent ends, so that none gets away."""
    _set_process_option(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    _set_process_option(_PR_SET_PDEATHSIG, signal.SIGKILL)


def send(pid: int, number: int) -> None:
    """Signal a process, or with a negative ``pid`` a group, unless it has gone."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def reap() -> dict[int, int]:
    """Collect the children that have ended, and return their statuses as a shell would."""
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            pid, raw = ended
            statuses[pid] = 128 + os.WTERMSIG(raw) if os.WIFSIGNALED(raw) else os.WEXITSTATUS(raw)
    return statuses


def wait_for_child(pid: int, seconds: float) -> None:
    """Wait at most this long for a child to end, and leave its status for `reap`."""
    deadline = time.monotonic() + seconds
    while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
        time.sleep(0.02)


def descendants(spared: Collection[int] = ()) -> list[int]:
    """List the children of this process and all below them, but for the ``spared`` children."""
    found = []
    for child in psutil.Process().children():
        if child.pid not in spared:
            found.append(child.pid)
            with contextlib.suppress(psutil.NoSuchProcess):
                found.extend(process.pid for process in child.children(recursive=True))
    return found


def kill_descendants(spared: Collection[int] = ()) -> None:
    """Kill and reap all descendants, also those that they fork in the meantime.

    A keeper is given the time to write its snapshot.
    """
    deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
    while (left := descendants(spared)) and time.monotonic() < deadline:
        kill(left)
        time.sleep(0.01)
        reap()


def kill(pids: Collection[int]) -> None:
    """Kill these processes, but for a training's keeper."""
    for pid in pids:
        if not _may_be_keeper(pid):
            send(pid, signal.SIGKILL)


def environments() -> Iterator[dict[str, str]]:
    """Yield the variables that each process was started with, where we may read them."""
    for process in psutil.process_iter(["environ"]):
        yield process.info["environ"] or {}


def _may_be_keeper(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        words = process.cmdline()
        # It has none for a moment during an exec, or for good if only its main thread has ended.
        return KEEPER_MODULE in words if words else process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _set_process_option(option: int, value: int) -> None:
    if _prctl is not None:
        _prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
