"""The arguments that say which runs are meant: a run's folder, several, or a folder of runs."""

from __future__ import annotations

import argparse
import contextlib
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chainer_ext._steering.folder import Folder

_LEVELS_SEARCHED = 3
_RUNS_NAMED = 10
# A run keeps its own history in these.
_NOT_RUNS = ("earlier_runs", "older")


def add_folder_arguments(parser: argparse.ArgumentParser, *, several: bool = False) -> None:
    """Adds ``DIR`` and ``--file-name``."""
    if several:
        about = "a run's folder (trainer.out), or a folder that holds runs"
        parser.add_argument("directories", nargs="+", metavar="DIR", help=about)
    else:
        parser.add_argument("directory", metavar="DIR", help="the run's folder, trainer.out")
    parser.add_argument(
        "--file-name",
        default="commands",
        metavar="NAME",
        help="the commands file in DIR, if the run was given another (default: commands)",
    )


def add_log_argument(parser: argparse.ArgumentParser) -> None:
    """Adds the argument that names ``LogReport``'s file."""
    parser.add_argument(
        "--log", default="log", metavar="NAME", help="LogReport's file in DIR (default: log)"
    )


def folder_of(args: argparse.Namespace) -> Folder:
    """Returns the one run that the arguments name.

    Raises:
        ValueError: ``DIR`` is no folder, or is a folder of runs.
    """
    folder = _existing(args.directory, args.file_name)
    runs = [run.directory for run in _runs_below(folder, "log")]
    if runs:
        more = f" and {len(runs) - _RUNS_NAMED} more" if len(runs) > _RUNS_NAMED else ""
        raise ValueError(
            f"{args.directory} is a folder of runs, so nothing was done. Give one of them: "
            f"{', '.join(runs[:_RUNS_NAMED])}{more}."
        )
    return folder


def folders_of(args: argparse.Namespace) -> list[Folder]:
    """Returns the runs that the arguments name, each once."""
    found: dict[str, Folder] = {}
    for directory in args.directories:
        folder = _existing(directory, args.file_name)
        for run in _runs_below(folder, args.log) or [folder]:
            found.setdefault(os.path.realpath(run.directory), run)
    return list(found.values())


def names_one_run(args: argparse.Namespace, folders: list[Folder]) -> bool:
    """Says whether the user gave a single run's own folder."""
    return bool(args.directories == [folders[0].directory])


def _existing(directory: str, file_name: str) -> Folder:
    from chainer_ext._steering.folder import Folder

    if not os.path.isdir(directory):
        raise ValueError(f"{directory} is not a folder. Give the trainer's `out` folder.")
    return Folder(directory, file_name)


def _runs_below(folder: Folder, log_name: str) -> list[Folder]:
    """Returns the runs inside a folder, or none if the folder is itself a run's."""
    runs, level = [], [folder]
    for _ in range(_LEVELS_SEARCHED + 1):
        below = []
        for candidate in level:
            with contextlib.suppress(OSError):
                if _is_run(candidate, log_name):
                    runs.append(candidate)
                else:
                    below += _subfolders(candidate)
        level = below
    return [] if runs == [folder] else sorted(runs)


def _subfolders(folder: Folder) -> list[Folder]:
    with os.scandir(folder.directory) as entries:
        return [
            folder._replace(directory=entry.path)
            for entry in entries
            if entry.is_dir() and not entry.name.startswith(".") and entry.name not in _NOT_RUNS
        ]


def _is_run(folder: Folder, log_name: str) -> bool:
    from chainer_ext._fs import lock
    from chainer_ext._store import catalog

    directory = folder.directory
    marks = folder.heartbeat, folder.journal, os.path.join(directory, lock.FILE_NAME)
    if any(map(os.path.exists, marks)):
        return True
    log = os.path.join(directory, log_name)
    if os.path.isfile(log):
        with open(log, "rb") as file:
            if file.read(64).lstrip().startswith((b"[\n", b"[{", b"[\r")):
                return True
    with os.scandir(directory) as entries:
        return any(entry.is_file() and catalog.examine(entry.path) for entry in entries)
