"""Keeps the run that a folder holds out of the way of another, and brings it back for a resume.

Runs in a folder are numbered. The files of run N are those in ``earlier_runs/N`` and, if the
folder's marker says N, those in the folder. The marker leaves last and comes back first, so this
holds wherever a kill falls, and the next launch completes the move in the direction that it needs.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from typing import Iterable

from chainer_ext._fs import atomic, files
from chainer_ext._log import logger
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._store import earlier_runs, run_archive
from chainer_ext.persist import _documents, _history, _values
from chainer_ext.persist._checker import JSON_FILES, Checker
from chainer_ext.persist._documents import MARKER

_OF_THE_MODEL = "model", "init_state", "final_state", "model_structure"
_OF_THE_RUN = *_OF_THE_MODEL, "model_class", "model_params"


class EarlierRuns:
    """The earlier runs in one Persist folder. The caller must hold the folder's lock.

    `start_afresh` and `resume` return the number of the run that is about to start.

    Args:
        stores_model: Whether the new run writes the model's files, over whatever has their names.
    """

    def __init__(self, checker: Checker, stores_model: bool) -> None:
        self._folder = checker.path
        self._checkpoints = checker.checkpoints.path
        self._marker = checker._marker
        self._archive = run_archive.RunArchive(checker.path)
        self._stores_model = stores_model

    def start_afresh(self) -> int:
        current = _documents.read_note(self._marker).get("run", 0)
        if number := self._clear():
            self._prune(number)
            logger.warning(
                "Starting afresh in %s. The run that it held is now in %s, and a resume from that "
                "run's snapshot brings it back. %s",
                self._folder,
                self._archive.folder_of(number),
                self._archive.summary(),
            )
        return self._archive.next_number(current)

    def resume(self, number: int | None, iteration: int) -> int:
        """Make the folder that of the run with this number, if the snapshot has one."""
        current = _documents.read_note(self._marker).get("run")
        number = number or current or self._archive.next_number()
        archived = self._archive.folder_of(number)
        if current != number and (current or os.path.isdir(archived)) and (other := self._clear()):
            logger.warning(
                "%s held another run than the snapshot's. That one is now in %s.",
                self._folder,
                self._archive.folder_of(other),
            )
        self._bring_back(archived)
        if iteration < (_documents.read_note(self._marker).get("finished_at") or 0):
            logger.warning(
                "The run in %s had finished, and now goes back to iteration %d. It is kept as it "
                "was in %s. %s",
                *(self._folder, iteration, self.keep_copy(number), self._archive.summary()),
            )
        return number

    def _prune(self, newest: int) -> None:
        self._archive.prune(
            newest,
            _describe_if_unfinished,
            lambda folder: shutil.rmtree(folder, ignore_errors=True),
        )

    def _clear(self) -> int | None:
        """Take the run out of the folder. Return its number, unless it had nothing to keep."""
        note = _documents.read_note(self._marker)
        number: int = note.get("run") or self._archive.next_number()
        archived, own, checkpoints = (
            self._archive.folder_of(number),
            self._files(),
            self._checkpoint_files(),
        )
        if "run" not in note:
            if not own:
                return None
            _documents.write_note(self._marker, finished_at=note.get("finished_at"), run=number)
        elif not (checkpoints or os.path.isdir(archived) or any(map(_is_irreplaceable, own))):
            for path in own:
                files.remove(path)
            return None
        # They stay too, as a script may have stored them just now, for the new run.
        for path in self._own_values():
            files.link(path, self._in(archived, path))
        for path in own + checkpoints:
            files.move(path, self._in(archived, path))
        files.move(self._marker, os.path.join(archived, MARKER))
        self._archive.sync(number)
        return number

    def _bring_back(self, archived: str) -> None:
        if not os.path.isdir(archived):
            return
        if os.path.exists(os.path.join(archived, MARKER)):
            files.move(os.path.join(archived, MARKER), self._marker)
        # If this is also the trainer's folder, its snapshots were set aside here, and stay.
        snapshots = earlier_runs.snapshot_paths(archived)
        for folder, _, names in os.walk(archived, topdown=False):
            home = os.path.normpath(os.path.join(self._folder, os.path.relpath(folder, archived)))
            for name in names:
                if os.path.join(folder, name) not in snapshots:
                    files.move(os.path.join(folder, name), os.path.join(home, name))
            if names:
                atomic.sync_folder(home)
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def keep_copy(self, current: int) -> str:
        """Copy the run with this number, which goes on in the folder. Returns the copy's path."""
        number = self._archive.next_number(current)
        archived = self._archive.folder_of(number)
        for path in self._own_values() + self._files() + self._checkpoint_files():
            keep = files.copy if path.endswith(_history.FILE_NAME) else files.link
            keep(path, self._in(archived, path))
        finished_at = _documents.read_note(self._marker)["finished_at"]
        _documents.write_note(
            os.path.join(archived, MARKER), finished_at=finished_at, run=number, is_copy=True
        )
        self._archive.sync(number)
        if finished_at is None:
            self._prune(number)
        return archived

    def _files(self) -> list[str]:
        """List what the run stored directly in the folder, and what the new one would replace."""
        taken = [os.path.join(self._folder, name) for name in JSON_FILES.values()]
        if self._stores_model:
            taken += [_values.path_of(self._folder, name) for name in _OF_THE_MODEL]
        found = _ours(self._folder, _OF_THE_RUN) + list(filter(os.path.isfile, taken))
        return list(dict.fromkeys(found))

    def _checkpoint_files(self) -> list[str]:
        return _ours(self._checkpoints, _values.names_in(self._checkpoints))

    def _own_values(self) -> list[str]:
        return _ours(self._folder, set(_values.names_in(self._folder)) - set(_OF_THE_RUN))

    def _in(self, archived: str, path: str) -> str:
        return os.path.join(archived, os.path.relpath(path, self._folder))


def _ours(folder: str, names: Iterable[str]) -> list[str]:
    return [path for name in names for path in _values.our_files(_values.path_of(folder, name))]


def _is_irreplaceable(path: str) -> bool:
    """Say whether a file is more than what a run stores before its first update."""
    name = os.path.basename(path)
    if name == _history.FILE_NAME:
        return os.path.getsize(path) > 0
    is_foreign = name.endswith(_values.SUFFIX) and not _values.our_files(path)
    return is_foreign or name == "final_state" + _values.SUFFIX


def _describe_if_unfinished(archived: str) -> run_archive.EarlierRun | None:
    with contextlib.suppress(OSError, SnapshotError):
        is_open = _documents.read_note(os.path.join(archived, MARKER)).get("finished_at", 0) is None
        has_snapshots = earlier_runs.snapshot_paths(archived)
        if is_open and not has_snapshots and "final_state" not in _values.names_in(archived):
            is_copy = _documents.read_note(os.path.join(archived, MARKER)).get("is_copy")
            worth = run_archive.Worth.LEFTOVER if is_copy else run_archive.Worth.INTERRUPTED
            length = _history.length(os.path.join(archived, _history.FILE_NAME))
            return run_archive.EarlierRun(worth, length)
    return None
