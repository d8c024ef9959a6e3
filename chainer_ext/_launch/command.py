"""Starts the user's command, and knows how MPI launchers differ from other programs."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import signal
import subprocess
from typing import Sequence

from chainer_ext._launch import processes
from chainer_ext._run import launcher_events

_MPI_LAUNCHER = re.compile(r"(mpiexec|mpirun|orterun|prterun)([._]\w+)?")
_RANK_0 = {b"PMI_RANK=0", b"PMIX_RANK=0", b"OMPI_COMM_WORLD_RANK=0"}


class Command:
    """A command line whose trainings report to the file ``events``."""

    def __init__(self, words: Sequence[str], events: str) -> None:
        self.words = words
        self.events = events

    def start(self) -> subprocess.Popen[bytes]:
        """Start it in a session of its own, so that it gets only the signals that it is sent."""
        # Slurm signals every process of a job, and Open MPI's launcher would answer by killing
        # the ranks in mid-save. It does not hand its mask down to them.
        blocked = [signal.SIGINT, signal.SIGTERM] if self._is_open_mpi else []

        def prepare() -> None:
            processes.die_with_parent()
            signal.pthread_sigmask(signal.SIG_BLOCK, blocked)

        return subprocess.Popen(
            self.words,
            env={**os.environ, launcher_events.VARIABLE: self.events},
            close_fds=False,  # Ours are not inheritable, and the caller's are meant for the job.
            start_new_session=True,
            preexec_fn=prepare,
        )

    def advice(self) -> str:
        """A sentence on the likely slip in a command that cannot be started, or nothing."""
        first = self.words[0]
        if re.match(r"\w+=", first):
            return " To set a variable, put `env` before it."
        if " " in first and not os.path.exists(first):
            return " Leave out the quotes around the command, or give it to `sh -c`."
        return " Put `python` before it." if first.endswith(".py") else ""

    def may_have_rank_0_elsewhere(self) -> bool:
        """Whether it is a launcher, which hands on SIGUSR1, and no rank 0 of it is seen here."""
        if not self._is_mpi and os.path.basename(self._program) != "srun":
            return False
        mark = os.fsencode(f"{launcher_events.VARIABLE}={self.events}")
        return not any(mark in found and _RANK_0 & found for found in processes.environments())

    @property
    def _program(self) -> str:
        return next((w for w in self.words if w != "env" and "=" not in w), self.words[0])

    @property
    def _is_mpi(self) -> bool:
        return bool(_MPI_LAUNCHER.fullmatch(os.path.basename(self._program)))

    @functools.cached_property
    def _is_open_mpi(self) -> bool:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            if self._is_mpi:
                version = subprocess.run(
                    [self._program, "--version"],
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=30,
                )
                return bool(re.search(rb"Open MPI|OpenRTE|PRRTE", version.stdout + version.stderr))
        return False
