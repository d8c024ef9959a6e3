"""What a run tells ``chainer-ext run``, which cannot see through ``mpiexec``.

Rank 0 appends a line for each event to the file that ``CHAINER_EXT_EVENTS`` names:

* ``ready``: every rank now saves and stops on SIGUSR1; ``busy``: no longer.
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


def tell(event: str) -> None:
    """Report an event, if there is a supervisor and it shares a file system with us."""
    if is_present():
        with contextlib.suppress(OSError), open(os.environ[VARIABLE], "ab", buffering=0) as file:
            file.write(os.fsencode(event.replace("\n", " ")) + b"\n")


@functools.lru_cache(maxsize=None)
def warn_if_needed_and_absent() -> None:
    """Say, once, that Open MPI leaves a run without a supervisor no time to save."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ and not is_present():
        logger.warning(
            "Open MPI kills its ranks a moment after a SIGTERM or Ctrl-C, which is too soon to "
            "save. Launch with `chainer-ext run -- mpiexec ...`, or stop the job with SIGUSR1."
        )
