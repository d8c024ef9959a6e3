"""Has the files that a script saves during its run, such as its best model, follow the history."""

from __future__ import annotations

import contextlib
import math
import os
import pathlib
import threading
import weakref
import zipfile
from typing import TYPE_CHECKING, Sequence

from chainer_ext._engine import moved_files
from chainer_ext._engine.member import Member
from chainer_ext._store import results
from chainer_ext._store.results import ResultFiles

if TYPE_CHECKING:
    from chainer_ext._engine.engine import Engine

_USUAL_SUFFIXES = (".npz", ".model", ".state", ".weights", ".ckpt", ".chainer")
_running: weakref.WeakSet[SavedPaths] = weakref.WeakSet()


def note_saved(path: str | os.PathLike[str]) -> None:
    """Call this before saving a file for the script. Then replace it, never write in place."""
    for paths in list(_running):
        paths.note(os.path.abspath(path))


def _note_moved(source: str, target: str) -> None:
    for paths in list(_running):
        paths.follow(source, target)


def unlink_if_kept(path: str) -> None:
    """Call this before writing in place. A snapshot may keep the old contents by a hard link."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and os.stat(path).st_nlink > 1:
            os.unlink(os.path.realpath(path))


class SavedPaths(Member):
    """Tells the owners on rank 0 of what any rank saves, and of where the script then moves it."""

    def __init__(self, engine: Engine, owners: Sequence[SavedFiles]) -> None:
        self._ranks, self._owners = engine.ranks, owners
        self._recent: set[str] = set()  # Since the last snapshot.
        self._thread = threading.get_ident()
        self._patches = contextlib.ExitStack()

    def note(self, path: str) -> None:
        # Another thread's file may be half written at the safe point.
        if threading.get_ident() == self._thread:
            self._recent.add(path)
            for owner in self._owners:
                owner.note(path, keeps_original=self._ranks.rank == 0)

    def begin(self) -> None:
        _running.add(self)
        self._patches.enter_context(moved_files.reporting(_note_moved))

    def before_save(self) -> None:
        recent, self._recent = self._recent, set()
        for path in set().union(*(self._ranks.gather(recent) or ())):
            for owner in self._owners:
                owner.note(path, keeps_original=False)

    def leave(self, error: BaseException | None) -> None:
        _running.discard(self)
        self._patches.close()

    def follow(self, source: str, target: str) -> None:
        """Note where a saved file goes, or those in a folder."""
        for path in self._recent.union(*(owner.paths() for owner in self._owners)):
            if path == source or path.startswith(os.path.join(source, "")):
                self.note(target + path[len(source) :])
                if path == source != target and os.path.isfile(source):
                    unlink_if_kept(target)


class SavedFiles(Member):
    """The files that are saved inside the run's folder."""

    def __init__(self, engine: Engine, folder: str) -> None:
        self._engine, self._folder = engine, os.path.abspath(folder)
        self._owner, self._directory = "trainer", self._folder
        self._names: set[str] = set()

    def paths(self) -> list[str]:
        return [os.path.join(self._directory, name) for name in self._names]

    def note(self, path: str, keeps_original: bool) -> None:
        """Add a file, if it is one of these. ``keeps_original`` if it has yet to be written."""
        if not self._covers(path):
            return
        engine, name = self._engine, os.path.relpath(path, self._directory)
        if name not in self._names and keeps_original and engine.checkpointers:
            # What is newer than the snapshot may be a leftover of this run's last launch.
            since = engine.restored.record.time if engine.restored else math.inf
            if not (os.path.isfile(path) and os.path.getmtime(path) > since):
                run_folder = engine.checkpointers[0].store.directory
                results.keep_original(run_folder, self._owner, name, path)
        self._names.add(name)

    def begin(self) -> None:
        self._put_back()

    def results(self) -> ResultFiles:
        paths = {name: os.path.join(self._directory, name) for name in self._names}
        # Chainer's snapshot extensions first save into a temporary folder.
        self._names = {n for n, path in paths.items() if os.path.isdir(os.path.dirname(path))}
        names = [name for name in sorted(self._names) if not self._is_spared(paths[name])]
        return ResultFiles(self._owner, self._directory, names, are_scripts=True)

    def after_rollback(self) -> None:
        self._put_back()
        assert self._engine.restored is not None
        with contextlib.suppress(OSError):
            for path in pathlib.Path(self._directory).glob("*.npz"):
                is_later = path.stat().st_mtime > self._engine.restored.record.time
                if is_later and path.name not in self._names and not self._is_spared(str(path)):
                    self._engine.warn(
                        "%s was written after the snapshot, and does not go back with the run. "
                        "One that save_npz writes would.",
                        path,
                    )

    def _put_back(self) -> None:
        self._names.update(self._engine.result_names(self._owner))
        self._engine.put_back(self.results(), spare=self._is_spared)

    def _covers(self, path: str) -> bool:
        return path.startswith(os.path.join(self._directory, ""))

    def _is_spared(self, path: str) -> bool:
        return results.is_snapshot(path)


class FilesBesideScript(SavedFiles):
    """The files that are saved elsewhere inside the working directory.

    They belong to the run in one folder. A run that starts from its snapshot leaves them alone.
    """

    def __init__(self, engine: Engine, folder: str) -> None:
        super().__init__(engine, folder)
        self._owner, self._directory = f"beside {os.path.relpath(folder)}", os.getcwd()

    def _covers(self, path: str) -> bool:
        return super()._covers(path) and not path.startswith(os.path.join(self._folder, ""))

    def _is_spared(self, path: str) -> bool:
        # A snapshot from elsewhere must not be able to replace the script, say.
        is_npz = path.endswith(_USUAL_SUFFIXES) or zipfile.is_zipfile(path)
        return not (is_npz and self._covers(path)) or results.is_snapshot(path)
