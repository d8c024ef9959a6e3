"""A folder of snapshots. Every front end locks, lists, saves and deletes through this class."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Callable, Iterator, NamedTuple

from chainer_ext._fs import atomic, files, lock
from chainer_ext._log import logger
from chainer_ext._npz import background
from chainer_ext._npz.writer import write_npz
from chainer_ext._store import catalog, tree
from chainer_ext._store.catalog import SnapshotFile
from chainer_ext._store.record import RECORD_KEY, Record
from chainer_ext._store.write_order import WriteOrder


class SaveOptions(NamedTuple):
    """Where and how to write one snapshot.

    Attributes:
        name: The file's name in the folder.
        in_background: Return once the state is copied. A failure is then only a warning.
        previous: The name that the file now called ``name`` gets, rather than being replaced.
        on_saved: Called once the file is durable, perhaps on the writer thread.
        on_failure: Called on the writer thread when a background write fails.
    """

    name: str
    in_background: bool = False
    previous: str | None = None
    on_saved: Callable[[], object] | None = None
    on_failure: Callable[[], object] | None = None


class SnapshotStore:
    """The snapshots in one folder. Under MPI, only rank 0 calls its methods.

    A method that looks at the files first waits for the background write in flight, if any.

    Attributes:
        directory: The folder as the user gave it, which is how messages show it.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        files.local_path(directory)  # Refuses a URL.
        self.directory = os.fspath(directory)

    def path(self, name: str) -> str:
        """Return the path of a file in the folder."""
        return os.path.join(self.directory, name)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out of the folder, and delete the temporary files that dead ones left."""
        with lock.hold(self.directory):
            atomic.sweep(self.directory)
            try:
                yield
            finally:
                background.wait()
                atomic.sweep(self.directory)  # Another host's are deleted only once they are old.

    def newest_first(self) -> list[SnapshotFile]:
        """List the snapshots, as ``catalog.scan`` does."""
        background.wait()
        return catalog.scan(self.directory)

    def resume_candidates(self, path: str | os.PathLike[str] | None) -> str | list[SnapshotFile]:
        """Return what ``resume(path)`` tries: this folder's files, another's, or one file.

        Raises:
            FileNotFoundError: If ``path`` is a folder with no snapshot.
        """
        if not path:  # Chainer's examples give `--resume` the default "".
            return self.newest_first()
        if not os.path.isdir(path):
            background.wait()
            return os.fspath(path)
        found = SnapshotStore(path).newest_first()
        if not found:
            raise FileNotFoundError(f"{os.fspath(path)} has no snapshot to resume from.")
        return found

    def save(self, arrays: tree.Arrays, record: Record, options: SaveOptions) -> None:
        """Write one snapshot. In the foreground it is durable on return, and a failure raises.

        The record's ``order`` and ``time`` are filled in here.
        """
        folder = os.path.abspath(self.directory)  # The working directory may change meanwhile.
        previous = options.previous and os.path.join(folder, options.previous)
        record = record._replace(time=time.time())

        def write(members: tree.Arrays) -> None:
            os.makedirs(folder, exist_ok=True)
            order = WriteOrder.of(folder)
            label = tree.to_member(record._replace(order=order.next()).to_json())
            target = os.path.join(folder, options.name)
            write_npz(target, {**members, RECORD_KEY: label}, keep_previous=previous)
            if options.on_saved is not None:
                options.on_saved()
            order.note_own_changes()

        def write_or_warn(members: tree.Arrays) -> None:
            try:
                write(members)
            except Exception as error:
                logger.warning(
                    "%s could not be saved (%s). Training goes on, and will try again; "
                    "earlier snapshots are unharmed.",
                    self.path(options.name),
                    error,
                )
                if options.on_failure is not None:
                    options.on_failure()

        background.wait()  # An earlier save must get the lower order.
        if not options.in_background:
            write(arrays)
            return
        try:
            background.submit(arrays, write_or_warn)
        except MemoryError:  # With no room for a copy of the state, pause rather than not save.
            write_or_warn(arrays)

    def prune(self, name: str) -> None:
        """Delete a snapshot that is no longer wanted. A failure is only a warning."""
        try:
            files.remove(self.path(name))
        except OSError as error:
            logger.warning("%s could not be pruned (%s).", self.path(name), error.strerror)
