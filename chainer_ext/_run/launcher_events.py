"""What a run tells ``chainer-ext run``, which cannot see through ``mpiexec``.

Rank 0 appends a line for each event to the file that ``CHAINER_EXT_EVENTS`` names. The line
starts with ``<pid>@<machine>``, and goes on with one of these:

* ``ready <number>``: every rank now saves and stops on this signal; ``busy``: no longer.
* ``saved <iteration> <path>``: a snapshot is durable.
* ``interrupted``: the run was asked to stop, and all that it had to save is durable.
"""

from __future__ import annotations

import contextlib
import functools
import os

from chainer_ext._log import logger

VARIABLE = "CHAINER_EXT_EVENTS"


def is_present() -> bool:
    return VARIABLE in os.environ


def emit(event: str) -> None:
    """Report an event, if ``chainer-ext run`` started us and shares our file system."""
    if is_present():
        with contextlib.suppress(OSError), open(os.environ[VARIABLE], "ab", buffering=0) as file:
            line = f"{os.getpid()}@{_machine()} {event}".replace("\n", " ")
            file.write(os.fsencode(line) + b"\n")


def local_pid(name: str) -> int | None:
    """Return the process id in a line's first word, unless it is another machine's."""
    pid, _, machine = name.partition("@")
    return int(pid) if machine == _machine() else None


def _machine() -> str:
    name = "_".join(os.uname().nodename.split())
    with contextlib.suppress(OSError):  # A container may share the name, but not the ids.
        name += f":{os.stat('/proc/self/ns/pid').st_ino}"
    return name


@functools.lru_cache(maxsize=None)
def warn_if_needed_and_absent() -> None:
    """Say, once, that Open MPI gives no time to save unless ``chainer-ext run`` starts it."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ and not is_present():
        logger.warning(
            "Open MPI kills its ranks a moment after a SIGTERM or Ctrl-C, which is too soon to "
            "save. Launch with `chainer-ext run -- mpiexec ...`, or stop the job with SIGUSR1."
        )
