"""Keeps the run that a folder holds out of the way of another, and brings it back for a resume.

Runs in a folder are numbered. The files of run N are those in ``earlier_runs/N`` and, if the
folder's marker says N, those in the folder. The marker leaves last and comes back first, so this
holds wherever a kill falls, and the next launch completes the move in the direction that it needs.
"""

from __future__ import annotations

import contextlib
import os
from typing import Iterable

from chainer_ext._fs import atomic
from chainer_ext._log import logger
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._store import run_archive
from chainer_ext.persist import _documents, _history, _values
from chainer_ext.persist._checker import JSON_FILES, Checker
from chainer_ext.persist._documents import MARKER

_OF_THE_MODEL = "model", "init_state", "final_state", "model_structure"
_OF_THE_RUN = *_OF_THE_MODEL, "model_class", "model_params"


class EarlierRuns:
    """Those of a folder that the caller holds. Each method returns the number of the new run.

    Args:
        stores_model: Whether the new run writes the model's files, over whatever has their names.
    """

    def __init__(self, checker: Checker, stores_model: bool) -> None:
        self._folder = checker.path
        self._checkpoints = checker.checkpoints.path
        self._marker = checker._marker
        self._attic = run_archive.RunArchive(os.path.join(checker.path, "earlier_runs"))
        self._stores_model = stores_model

    def start_afresh(self) -> int:
        current = _documents.read_note(self._marker).get("run", 0)
        if number := self._clear():
            self._attic.prune(number, _length_if_unfinished)
            logger.warning(
                "Starting afresh in %s. The run that it held is now in %s, and a resume from that "
                "run's snapshot brings it back. %s",
                self._folder,
                self._attic.room(number),
                self._attic.summary(),
            )
        return self._attic.next_number(current)

    def resume(self, number: int | None, iteration: int) -> int:
        """Make the folder that of the run with this number, if the snapshot has one."""
        current = _documents.read_note(self._marker).get("run")
        number = number or current or self._attic.next_number()
        room = self._attic.room(number)
        if current != number and (current or os.path.isdir(room)) and (other := self._clear()):
            logger.warning(
                "%s held another run than the snapshot's. That one is now in %s.",
                self._folder,
                self._attic.room(other),
            )
        self._bring_back(room)
        if iteration < (_documents.read_note(self._marker).get("finished_at") or 0):
            self._keep_copy(self._attic.next_number(number), iteration)
        return number

    def _clear(self) -> int | None:
        """Take the run out of the folder. Return its number, unless it had nothing to keep."""
        note = _documents.read_note(self._marker)
        number: int = note.get("run") or self._attic.next_number()
        room, files, checkpoints = self._attic.room(number), self._files(), self._checkpoint_files()
        if "run" not in note:
            if not files:
                return None
            _documents.write_note(self._marker, finished_at=note.get("finished_at"), run=number)
        elif not (checkpoints or os.path.isdir(room) or any(map(_is_irreplaceable, files))):
            for path in files:
                os.remove(path)
            return None
        # They stay too, as a script may have stored them just now, for the new run.
        for path in self._own_values():
            run_archive.link(path, self._in(room, path))
        for path in files + checkpoints:
            run_archive.move(path, self._in(room, path))
        run_archive.move(self._marker, os.path.join(room, MARKER))
        self._attic.sync(number)
        return number

    def _bring_back(self, room: str) -> None:
        if not os.path.isdir(room):
            return
        if os.path.exists(os.path.join(room, MARKER)):
            run_archive.move(os.path.join(room, MARKER), self._marker)
        for folder, _, names in os.walk(room, topdown=False):
            home = os.path.normpath(os.path.join(self._folder, os.path.relpath(folder, room)))
            for name in names:
                run_archive.move(os.path.join(folder, name), os.path.join(home, name))
            if names:
                atomic.sync_folder(home)
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def _keep_copy(self, number: int, iteration: int) -> None:
        room = self._attic.room(number)
        for path in self._own_values() + self._files() + self._checkpoint_files():
            keep = run_archive.copy if path.endswith(_history.FILE_NAME) else run_archive.link
            keep(path, self._in(room, path))
        finished_at = _documents.read_note(self._marker)["finished_at"]
        _documents.write_note(os.path.join(room, MARKER), finished_at=finished_at, run=number)
        self._attic.sync(number)
        logger.warning(
            "The run in %s had finished, and now goes back to iteration %d. It is kept as it was "
            "in %s. %s",
            self._folder,
            iteration,
            room,
            self._attic.summary(),
        )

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

    def _in(self, room: str, path: str) -> str:
        return os.path.join(room, os.path.relpath(path, self._folder))


def _ours(folder: str, names: Iterable[str]) -> list[str]:
    return [path for name in names for path in _values.our_files(_values.path_of(folder, name))]


def _is_irreplaceable(path: str) -> bool:
    """Say whether a file is more than what a run stores before its first update."""
    name = os.path.basename(path)
    if name == _history.FILE_NAME:
        return os.path.getsize(path) > 0
    is_foreign = name.endswith(_values.SUFFIX) and not _values.our_files(path)
    return is_foreign or name == "final_state" + _values.SUFFIX


def _length_if_unfinished(room: str) -> int | None:
    with contextlib.suppress(OSError, SnapshotError):
        is_open = _documents.read_note(os.path.join(room, MARKER)).get("finished_at", 0) is None
        if is_open and "final_state" not in _values.names_in(room):
            return _history.length(os.path.join(room, _history.FILE_NAME))
    return None
