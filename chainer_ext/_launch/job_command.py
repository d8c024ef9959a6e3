"""Starts the user's command, and knows how MPI launchers differ from other programs."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import signal
import subprocess
from typing import Mapping, Sequence

from chainer_ext._engine import launcher_events
from chainer_ext._launch import processes

_MPI_LAUNCHER = re.compile(r"(mpiexec|mpirun|orterun|prterun)([._]\w+)?")
_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")


class JobCommand:
    """The command line after ``--``. Its trainings report to the file ``events_path``."""

    def __init__(self, words: Sequence[str], events_path: str) -> None:
        self.words = words
        self.events_path = events_path

    def start(self, variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
        """Start it in a session of its own, so that it gets only the signals that it is sent."""
        # Slurm may signal every process of a job, and Open MPI's launcher would answer by killing
        # the ranks in mid-save. The ranks do not inherit its signal mask.
        blocked = [signal.SIGINT, signal.SIGTERM] if self._is_open_mpi else []

        def prepare() -> None:
            processes.die_with_parent()
            signal.pthread_sigmask(signal.SIG_BLOCK, blocked)

        return subprocess.Popen(
            self.words,
            env={**os.environ, **variables, launcher_events.VARIABLE: self.events_path},
            close_fds=False,  # Ours are not inheritable, and the caller's are meant for the job.
            start_new_session=True,
            preexec_fn=prepare,
        )

    def advice(self) -> str:
        """Return a hint on the likely mistake in a command that cannot be started, or ``""``."""
        first = self.words[0]
        if re.match(r"\w+=", first):
            return " To set a variable, put `env` before it."
        if " " in first and not os.path.exists(first):
            return " Leave out the quotes around the command, or give it to `sh -c`."
        return " Put `python` before it." if first.endswith(".py") else ""

    def may_have_rank_0_elsewhere(self) -> bool:
        """Whether the command is ``mpiexec`` or ``srun``, and no rank 0 runs on this machine."""
        if not self._is_mpi and not self.is_srun:
            return False
        return not any(
            variables.get(launcher_events.VARIABLE) == self.events_path
            and "0" in map(variables.get, _RANK_VARIABLES)
            for variables in processes.environments()
        )

    @property
    def is_srun(self) -> bool:
        return os.path.basename(self._program) == "srun"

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
