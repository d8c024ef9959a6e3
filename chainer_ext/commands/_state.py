"""Whether a job takes commands, as the ChainerUI server reads it."""

from __future__ import annotations

import enum
import os
from typing import TYPE_CHECKING, Any

from chainer_ext._steering import job_status
from chainer_ext._steering.folder import DEFAULT_FILE_NAME

if TYPE_CHECKING:
    from chainer.training import Trainer


class JobStatus(enum.Enum):
    """The state of a job. ``NO_EXTENSION_ERROR`` is that of a folder that no job has marked."""

    INITIALIZED = 0
    RUNNING = 1
    STOPPED = 2
    NO_EXTENSION_ERROR = 3

    def __str__(self) -> str:
        return self.name.lower()


class CommandsState:
    """Reads and writes the :class:`JobStatus` of a run's folder.

    A killed job stays ``RUNNING`` here; ``chainer-ext status`` tells it from a live one.
    """

    @classmethod
    def run(
        cls,
        out_path: str | os.PathLike[str] | Trainer | None = None,
        *,
        trainer: str | os.PathLike[str] | Trainer | None = None,
    ) -> None:
        """Marks the job as running, and creates the folder if need be.

        It takes a folder or a trainer. ``trainer`` is ChainerUI's name for that argument.
        """
        given: Any = trainer if out_path is None else out_path
        job_status.write(getattr(given, "out", given), str(JobStatus.RUNNING))

    @classmethod
    def stop(cls, out_path: str | os.PathLike[str]) -> None:
        """Marks the job as stopped."""
        job_status.write(out_path, str(JobStatus.STOPPED))

    @classmethod
    def job_status(cls, out_path: str | os.PathLike[str]) -> JobStatus:
        """Returns the mark. An unmarked folder with a commands file counts as stopped."""
        name = str((job_status.read(out_path) or {}).get("job_status")).upper()
        if name in JobStatus.__members__:
            return JobStatus[name]
        has_commands = os.path.isfile(os.path.join(out_path, DEFAULT_FILE_NAME))
        return JobStatus.STOPPED if has_commands else JobStatus.NO_EXTENSION_ERROR
