"""What a run tells ``chainer-ext run``, which cannot see through ``mpiexec``.

Rank 0 appends a line for each event to the file that ``CHAINER_EXT_EVENTS`` names. The line
starts with ``<pid>@<machine>``, and goes on with one of these:

* ``began``: a loop has reached its first safe point; ``ended``: it has been left in an orderly way.
* ``crashed``: the exception that ended a loop was never caught.
* ``ready <number>``: every rank now saves and stops on this signal; ``busy``: no longer.
* ``saved <iteration> <path>``: a snapshot is durable.
* ``went_back``: a rollback has restored a snapshot, so later saves may have lower iterations.
* ``interrupted``: the run was asked to stop, and all that it had to save is durable.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from typing import Iterator

from chainer_ext._log import logger

VARIABLE = "CHAINER_EXT_EVENTS"


def is_present() -> bool:
    return VARIABLE in os.environ


def emit(event: str) -> None:
    """Report an event, if ``chainer-ext run`` started us and shares our file system."""
    if is_present():
        with contextlib.suppress(OSError), open(os.environ[VARIABLE], "ab", buffering=0) as file:
            line = f"{process_name()} {event}".replace("\n", " ")
            file.write(os.fsencode(line) + b"\n")


@contextlib.contextmanager
def loop_running() -> Iterator[None]:
    """Report the start and the end of a loop. Only rank 0 calls this."""
    emit("began")
    try:
        yield
    finally:
        emit("ended")
        # The block may be left from a `finally` clause, which passes it no exception.
        if is_present() and isinstance(sys.exc_info()[1], Exception):
            atexit.unregister(_report_uncaught_error)
            atexit.register(_report_uncaught_error)


def _report_uncaught_error() -> None:
    # A shell around the script may hide its exit status.
    if hasattr(sys, "last_value"):
        emit("crashed")


def process_name() -> str:
    """Return ``<pid>@<machine>``, which no other process of the job has."""
    return f"{os.getpid()}@{_machine()}"


def local_pid(name: str) -> int | None:
    """Return the process id in a `process_name`, or ``None`` if it is another machine's."""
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
            "save, so that costs as much work as a crash. Launch with "
            "`chainer-ext run -- mpiexec ...`, or stop the job with SIGUSR1."
        )
