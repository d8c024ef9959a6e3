"""Writes this rank's trace, one JSON object a line, and ends the process."""

from __future__ import annotations

import json
import os
import sys
import traceback
from typing import Any, NoReturn

from chainer_ext._check.plan import Plan


def write(**line: object) -> None:
    """Append a line."""
    mpi = _started_mpi()
    name = f"{mpi.COMM_WORLD.rank if mpi else 0}.jsonl"
    with open(os.path.join(Plan.from_environment().traces, name), "a", encoding="ascii") as file:
        file.write(json.dumps(line) + "\n")


def finish(outcome: str) -> NoReturn:
    """End the trace and the process."""
    from chainer_ext._store.snapshot_store import wait_for_writer  # It imports NumPy.

    wait_for_writer()
    write(outcome=outcome)
    _exit(0)


def fail(error: BaseException | None) -> NoReturn:
    """Show what ended the training, and end the process."""
    if error is not None:
        traceback.print_exception(type(error), error, error.__traceback__)
    _exit(1)


def _exit(status: int) -> NoReturn:
    """An exception would run the script's own handlers, so none is raised."""
    import multiprocessing

    try:
        for worker in multiprocessing.active_children():
            worker.kill()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        mpi = _started_mpi()
        if mpi and status == 0:
            mpi.Finalize()  # It waits for the other ranks, which the launcher would otherwise kill.
        os._exit(status)


def _started_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi is not None and mpi.Is_initialized() else None
