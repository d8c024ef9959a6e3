"""The note that says which job holds a folder. It stands in the lock's file and in the lease."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import sys
import time
import zlib
from typing import Any, Dict

from chainer_ext._fs import inodes

LOCK_FILE = ".chainer_ext.lock"
FORMAT = 2
LOCAL_DISK = "local disk"

Note = Dict[str, Any]


def new_note(directory: str) -> Note:
    """Describe this process, which is about to hold ``directory``."""
    step = None
    if "SLURM_STEP_ID" in os.environ:
        names = "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"
        step = [os.environ.get(name) for name in names]
    return {
        "format": FORMAT,
        "token": os.urandom(8).hex(),
        "pid": os.getpid(),
        "host": os.uname().nodename,
        "machine": machine(),
        "since": time.strftime("%Y-%m-%d %H:%M:%S"),
        # The arguments are left out, as one may be a password.
        "command": os.path.basename("".join(sys.argv[:1]))[:40],
        "folder": folder_id(directory),
        "lock_scope": None,
        "slurm_step": step,
        "slurm_task": os.environ.get("SLURM_PROCID"),
    }


def read_note(path: str) -> Note | None:
    """Return the note in a file, an empty one if it is damaged, or ``None`` if there is none."""
    try:
        with open(path, "rb") as file:
            return parse_note(file.fileno())
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):  # Stale: another machine has removed it.
            return None
        raise


def parse_note(descriptor: int) -> Note:
    """Return the note in an open file, or an empty one."""
    inodes.fresh_stat(descriptor)
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return dict(json.loads(os.pread(descriptor, 4096, 0)))
    return {}


def describe(note: Note) -> str:
    """Name a note's process for a message."""
    try:
        return "process {pid} on {host} ({command}, since {since})".format_map(note)
    except KeyError:
        return "another process"


def same_step_message(directory: str, ours: Note, theirs: Note) -> str | None:
    """Return what to tell the user if the two notes are from different tasks of one ``srun``."""
    if ours["slurm_step"] is None or ours["slurm_step"] != theirs.get("slurm_step"):
        return None
    if ours["slurm_task"] == theirs.get("slurm_task"):
        return None
    return (
        f"Tasks {ours['slurm_task']} and {theirs.get('slurm_task')} of one Slurm step each train "
        f"on their own in {directory}. For one training, give srun the --mpi option that your MPI "
        "needs, such as --mpi=pmix or --mpi=pmi2. Otherwise give each task its own folder."
    )


def folder_id(directory: str) -> str:
    """Return a hash of a folder's real path, which tells the folder from a copy of it."""
    return _hash(os.path.realpath(directory))


def lock_scope(descriptor: int) -> str:
    """Return an id shared by processes that are sure to see each other's locks on this file."""
    if inodes.is_local(descriptor):
        return LOCAL_DISK
    # Some network file systems keep locks within one mount on one machine.
    return _hash(f"{_boot_id() or os.uname().nodename} {os.fstat(descriptor).st_dev}")


@functools.lru_cache(maxsize=None)
def machine() -> str:
    """Return an id shared by exactly those processes that see the same process ids as we do."""
    identity = os.uname().nodename
    with contextlib.suppress(OSError):
        identity += os.readlink("/proc/self/ns/pid")
    return _hash(identity + _boot_id())


def _boot_id() -> str:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read()
    return ""


def _hash(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
