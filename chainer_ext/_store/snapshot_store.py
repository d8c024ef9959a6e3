"""A folder of snapshots. Every front end locks, lists, saves and deletes through this class."""

from __future__ import annotations

import contextlib
import errno
import os
import time
from typing import Callable, Iterator, NamedTuple

from chainer_ext._fs import atomic, files, lock, scratch
from chainer_ext._log import logger
from chainer_ext._npz import background
from chainer_ext._npz.reader import Archive
from chainer_ext._npz.writer import write_npz
from chainer_ext._store import catalog, finite, tree
from chainer_ext._store.catalog import OLDER, SnapshotFile
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.memory import HeldState, SharedMemory
from chainer_ext._store.older import OlderLimit, OlderSnapshots
from chainer_ext._store.record import OTHER_RANK, RECORD_KEY, Record
from chainer_ext._store.write_order import WriteOrder


def wait_for_writer() -> None:
    """Wait until no snapshot is being written in the background."""
    background.wait()


def is_writing() -> bool:
    return background.is_busy()


def release_buffer() -> None:
    """Wait for the writer, and free its copy of the state."""
    background.release()


class SaveOptions(NamedTuple):
    """Where and how to write one snapshot.

    Attributes:
        name: The file's name in the folder.
        in_background: Return once the state is copied. A failure is then only a warning.
        previous: The name that the file now called ``name`` gets, rather than being replaced.
        older: Keep the file that ``previous`` pushes out in ``older``, within this limit.
        is_weight: Says by their keys which arrays must be finite for the snapshot to be of use.
        on_saved: Called once the file is durable, perhaps on the writer thread.
        on_failure: Called on the writer thread when a background write fails.
        only_if: Called on the writer thread first. If it returns ``False``, nothing is written.
        memory: Where a background save holds its state, in case the process dies.
        on_held: If given, the state is only held. It is then called on the writer thread.
    """

    name: str
    in_background: bool = False
    previous: str | None = None
    older: OlderLimit | None = None
    is_weight: Callable[[str], bool] | None = None
    on_saved: Callable[[], object] | None = None
    on_failure: Callable[[], object] | None = None
    only_if: Callable[[], bool] | None = None
    memory: SharedMemory | None = None
    on_held: Callable[[], object] | None = None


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

    def resume_candidates(
        self, path: str | os.PathLike[str] | None, fallback: str | os.PathLike[str] | None = None
    ) -> str | list[SnapshotFile]:
        """Return what ``resume(path)`` tries: this folder's files, another's, or one file.

        Args:
            fallback: Stands for ``path`` if this folder has no snapshot.

        Raises:
            FileNotFoundError: If ``path`` is a folder with no snapshot.
        """
        if path and fallback:
            raise ValueError("Give resume() a path or a fallback, not both.")
        lock.wait_for_keeper(self.directory)  # A resume may come before the folder is locked.
        if scratch.is_in_use() and self.newest_first():
            path = None  # `chainer-ext check` starts from the path, and then from its own saves.
        if not path:  # Chainer's examples give `--resume` the default "".
            own = self.newest_first()
            return self.resume_candidates(fallback) if fallback and not own else own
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
        record = record._replace(time=time.time())

        def write(members: tree.Arrays) -> None:
            atomic.make_folder(folder)
            order = WriteOrder.of(folder)
            self.write(members, record._replace(order=order.next()), options, folder)
            if options.on_saved is not None:
                options.on_saved()
            order.note_own_changes()

        def write_or_warn(members: tree.Arrays) -> None:
            try:
                if options.memory is not None and members is not arrays:
                    with contextlib.suppress(OSError):  # The folder is gone. A save will say so.
                        numbered = record._replace(order=WriteOrder.of(folder).next())
                        options.memory.publish(_held(folder, members, numbered, options))
                if options.on_held is not None:
                    options.on_held()
                elif options.only_if is None or options.only_if():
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
            background.submit(arrays, write_or_warn, options.memory)
        except MemoryError:  # With no room for a copy of the state, pause rather than not save.
            if options.only_if is None:
                write_or_warn(arrays)

    def save_again(self, path: str, record: Record, options: SaveOptions) -> None:
        """Write a snapshot's arrays as the folder's newest, with another record."""
        with Archive(path) as archive:
            keys = [key for key in archive.members if key != RECORD_KEY]
            # It has just been restored, so it has no pickle unless the user allows that.
            arrays = {key: archive.read(key, allow_pickle=True) for key in keys}
        self.save(arrays, record, options)

    def write(
        self, arrays: tree.Arrays, record: Record, options: SaveOptions, folder: str = ""
    ) -> None:
        """Write a file whose record is complete, having first kept what it must not push out."""
        folder = folder or self.directory
        bad_key, is_first_bad = None, False
        if options.is_weight is not None:
            bad_key = finite.first_not_finite(arrays, options.is_weight)
            record = record._replace(notes={**record.notes, "finite": bad_key is None})
        if bad_key is not None:
            is_first_bad = finite.keep_last_finite(folder, record)
        older, lineage = OlderSnapshots(folder, record), Lineage.of(record)
        target = os.path.join(folder, options.name)
        previous = os.path.join(folder, options.previous) if options.previous else None
        pushed_out = _record_at(previous) if previous else None
        replaced = _record_at(target) if previous else None
        # A snapshot of another history has been set aside, and is no stand-in for this one.
        rotates = previous is not None and (replaced is None or lineage.includes(replaced))
        is_ours = pushed_out is not None and lineage.includes(pushed_out)
        if previous and pushed_out and rotates and is_ours and options.older:
            with contextlib.suppress(OSError):  # Saving matters more.
                if options.older.files and os.path.getsize(previous) <= options.older.size:
                    older.add(previous, pushed_out)
        members = {**arrays, RECORD_KEY: tree.to_member(record.to_json())}
        while True:
            try:
                write_npz(target, members, keep_previous=previous if rotates else None)
                break
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not older.make_room():
                    raise
                logger.warning(
                    "The disk is full, so a snapshot in %s is deleted.", self.path(OLDER)
                )
        if options.older is not None:
            with contextlib.suppress(OSError):  # The next save tries again.
                older.prune(options.older)
        if is_first_bad:
            logger.warning(
                "%s", finite.warning(self.path(options.name), self.directory, record, bad_key)
            )

    def prune(self, name: str) -> None:
        """Delete a snapshot that is no longer wanted. A failure is only a warning."""
        try:
            files.remove(self.path(name))
        except OSError as error:
            logger.warning("%s could not be pruned (%s).", self.path(name), error.strerror)


def _held(folder: str, arrays: tree.Arrays, record: Record, options: SaveOptions) -> HeldState:
    keys = (OTHER_RANK.sub("", key, count=1) for key in arrays)
    weights = frozenset(filter(options.is_weight, keys) if options.is_weight else ())
    return HeldState(folder, arrays, record, options.name, options.previous, options.older, weights)


def _record_at(path: str) -> Record | None:
    with contextlib.suppress(FileNotFoundError):
        file = catalog.examine(path)
        return file.record if file else None
    return None
