"""Lists, reads, writes and deletes the files at an fsspec URL. Each call has a deadline."""

from __future__ import annotations

import contextlib
import io
import os
import posixpath
import stat
from typing import Any, BinaryIO, Callable, Iterator, TypeVar

from chainer_ext._fs import atomic
from chainer_ext._fs.urls import redact
from chainer_ext._log import logger
from chainer_ext._mirror.deadlines import Beat, DeadlineError, Deadlines
from chainer_ext._npz.errors import SnapshotError

T = TypeVar("T")

_MARKER = "chainer_ext.mirror"
_CHUNK = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000.


class MirrorError(SnapshotError):
    """The mirror cannot be read or written. The message holds no credential."""


class MirrorTimeoutError(MirrorError):
    """The mirror did not answer in time."""


class _CancelledError(Exception):
    """The caller of `Storage.write` no longer wants the file."""


class Storage:
    """One flat folder. A method that reaches for it may raise `MirrorError`.

    Args:
        directory: The run's folder. Files at a path are no more readable than those in there.

    Attributes:
        name: The URL without credentials, for messages.
    """

    def __init__(self, url: str, directory: str) -> None:
        self.name, self.deadlines = redact(url), Deadlines()
        self._url, self._directory = url, directory
        self._connection: tuple[Any, str] | None = None
        self._may_delete = True

    def sizes(self) -> dict[str, int]:
        """Return the size of each file by its name. A missing folder has none."""

        def list_files(fs: Any, root: str, beat: Beat) -> dict[str, int]:
            fs.invalidate_cache()
            try:
                return {
                    posixpath.basename(it["name"]): it["size"] for it in fs.ls(root, detail=True)
                }
            except FileNotFoundError:
                # A file that is deleted while a path is being listed raises this too.
                if _is_local(fs) and os.path.isdir(root):
                    return list_files(fs, root, beat)
                return {}

        return self._call("read", "listing its files", list_files)

    def create(self) -> None:
        """Show that an empty mirror is there: many file systems list a missing one as empty."""

        def create(fs: Any, root: str, beat: Beat) -> None:
            parent, marker = posixpath.dirname(root), posixpath.join(root, _MARKER)
            if _is_local(fs):
                if not os.path.isdir(parent):
                    raise FileNotFoundError(
                        f"{parent} is missing; mount it, or make it for a new mirror"
                    )
                with contextlib.suppress(FileExistsError):
                    os.mkdir(root, 0o700 | _allowed_mode(self._directory, os.stat(parent).st_gid))
                    atomic.sync_folder(parent)
            try:
                # This needs no right outside the prefix, and does not create a misspelt bucket.
                with self._writing(fs, marker, 0, 0o666):
                    pass
            except FileNotFoundError:
                if not (root.startswith("/") or (parent and fs.isdir(parent))):
                    raise
                fs.makedirs(root, exist_ok=True)
                fs.pipe_file(marker, b"")

        self._call("read", "writing to its empty folder", create)

    def read(self, name: str, target: BinaryIO) -> bool:
        """Copy a file into ``target``. Returns ``False`` if there is no such file."""

        def read(fs: Any, root: str, beat: Beat) -> bool:
            path = posixpath.join(root, name)
            with contextlib.suppress(FileNotFoundError), fs.open(path, block_size=_CHUNK) as source:
                while chunk := source.read(_CHUNK):
                    beat()
                    target.write(chunk)
                return True
            return False

        return self._call("read", f"downloading {name}", read)

    def write(
        self, name: str, source: BinaryIO, mode: int = 0o666, give_up: Callable[[], bool] = bool
    ) -> bool:
        """Copy all of ``source`` into a file. Returns ``False`` if ``give_up`` ended that early.

        Args:
            mode: At a path, the file gets no permission beyond these.
        """

        def write(fs: Any, root: str, beat: Beat) -> bool:
            size, path = source.seek(0, io.SEEK_END), posixpath.join(root, name)
            with contextlib.suppress(_CancelledError), self._writing(
                fs, path, size, mode
            ) as target:
                for offset in range(0, size, _CHUNK):
                    beat()
                    if offset and give_up():
                        raise _CancelledError
                    source.seek(offset)
                    target.write(source.read(_CHUNK))
                    if offset and _is_local(fs):  # One sync at the end could outlast the deadline.
                        os.fsync(target.fileno())
                beat()
                return True
            return False

        return self._call("written", f"uploading {name}", write)

    def remove(self, name: str) -> None:
        """Delete a file. Without the right to do so, warn once and delete nothing more."""

        def remove(fs: Any, root: str, beat: Beat) -> None:
            try:
                fs.rm_file(posixpath.join(root, name))
            except FileNotFoundError:
                pass
            except PermissionError:
                self._may_delete = False
                logger.warning(
                    "Deleting in the mirror %s is not permitted, so its old files stay. Remove "
                    "them yourself.",
                    self.name,
                )

        if self._may_delete:
            self._call("written", f"deleting {name}", remove)

    @contextlib.contextmanager
    def _writing(self, fs: Any, path: str, size: int, mode: int) -> Iterator[BinaryIO]:
        if _is_local(fs):  # fsspec would not sync the file.
            atomic.sweep(os.path.dirname(path))
            with atomic.commit(path) as file:
                status = os.fstat(file.fileno())
                allowed = 0o600 | mode & _allowed_mode(self._directory, status.st_gid)
                with contextlib.suppress(OSError):  # Some file systems have no permissions.
                    os.fchmod(file.fileno(), status.st_mode & allowed)
                yield file
            return
        # Small parts, as the deadline is for each of them.
        target = fs.open(path, "wb", block_size=max(_CHUNK, size // _MOST_PARTS))
        try:
            yield target
            target.close()
        except BaseException:
            _discard(target)
            raise

    def _call(self, verb: str, doing: str, operation: Callable[[Any, str, Beat], T]) -> T:
        def connect_and_run(beat: Beat) -> T:
            from fsspec.core import url_to_fs

            # fsspec's cache would hand out an SFTP connection that has dropped.
            fs, root = self._connection or url_to_fs(self._url, skip_instance_cache=True)
            beat()
            self._connection = fs, root
            return operation(fs, root.rstrip("/") or root, beat)

        try:
            return self.deadlines.run(connect_and_run)
        except DeadlineError as error:
            kind: type[MirrorError] = MirrorTimeoutError
            cause = f"{error}, while {doing}"
        except Exception as error:  # Each file system has errors of its own.
            kind, cause = MirrorError, redact(f"{type(error).__name__}: {error}", self._url)
        self._connection = None
        # Outside the `except`, because the original error may hold a credential.
        raise kind(f"The mirror {self.name} cannot be {verb} ({cause}).")


def _is_local(fs: Any) -> bool:
    return "file" in ([fs.protocol] if isinstance(fs.protocol, str) else fs.protocol)


def _allowed_mode(directory: str, group: int) -> int:
    """Return the permissions that show a file of this group to nobody whom the folder keeps out."""
    try:
        folder = os.stat(directory)
    except FileNotFoundError:
        return 0o777
    mode = folder.st_mode & 0o777
    if not mode & stat.S_IXOTH:
        mode &= ~stat.S_IRWXO
    if not mode & stat.S_IXGRP:
        mode &= ~stat.S_IRWXG
    if group != folder.st_gid:  # To the folder, that group's members are others.
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    return mode


def _discard(file: Any) -> None:
    """Abort an upload. Its parts would otherwise stay on the server, and be billed."""
    from fsspec.spec import AbstractBufferedFile

    with contextlib.suppress(Exception):
        if isinstance(file, AbstractBufferedFile):
            file.closed = True  # Or collecting the object would complete the upload.
            file.discard()
        else:
            file.close()
