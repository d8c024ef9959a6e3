"""The files in a mirror. ``docs/formats/mirror.rst`` describes them.

No file is ever overwritten, as not every file system can do that atomically. A snapshot counts
only once a manifest names it, and the manifest is uploaded after it.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import os
import posixpath
import re
import shutil
from typing import Any, BinaryIO, Callable, Iterator, Mapping, NamedTuple

from chainer_ext._fs.urls import redact
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._store.formats import require_known_format
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import Record

FORMAT = 1

_NAME = re.compile(r"(\d{20})-([0-9a-f]+)-(finite|nonfinite)\.(?:npz|(\d+)\.json)")
_MARKER = "chainer_ext.mirror"
_SNAPSHOTS_KEPT = 2
_CHUNK = 8 << 20


class MirrorError(SnapshotError):
    """The mirror cannot be read or written. The message holds no credential."""


class SnapshotId(NamedTuple):
    """Names a snapshot in the mirror. The newer of two is the greater.

    Attributes:
        order: As in its record.
        run: The same for all snapshots that go back to one fresh start.
        finite: Whether its weights are.
    """

    order: int
    run: str
    finite: bool

    @classmethod
    def of(cls, record: Record) -> SnapshotId:
        lineage = Lineage.of(record)
        first_branch = lineage.ancestors[0][0] if lineage.ancestors else lineage.branch
        return cls(record.order, first_branch or "0", record.is_finite)

    def file_name(self, manifest: int | None = None) -> str:
        """Return the name of the snapshot's file, or of its manifest with this number."""
        stem = f"{self.order:020d}-{self.run}-{'finite' if self.finite else 'nonfinite'}"
        return f"{stem}.npz" if manifest is None else f"{stem}.{manifest}.json"


class RemoteFolder:
    """The folder at an fsspec URL. A method that reaches for it may raise `MirrorError`.

    Attributes:
        name: The URL without credentials, for messages.
    """

    def __init__(self, url: str | os.PathLike[str]) -> None:
        if not isinstance(url, (str, os.PathLike)) or not os.fspath(url):
            raise TypeError("mirror must be a URL, such as 's3://bucket/run', or a path.")
        if importlib.util.find_spec("fsspec") is None:
            raise ImportError("A mirror needs fsspec. Install chainer-ext with the extra `remote`.")
        self._url = os.fspath(url)
        self.name = redact(self._url)

    def snapshots(self) -> list[SnapshotId]:
        """List the snapshots whose upload was completed, newest first."""
        with self._reporting("read"):
            files = self._list()
            if not files:
                self._require_reachable()
            return sorted({key for key, manifest in files if manifest is not None}, reverse=True)

    def command_files(self, snapshot: SnapshotId) -> dict[str, bytes] | None:
        """Return the files in a snapshot's last readable manifest, or ``None`` if none is."""
        with self._reporting("read"):
            for number in reversed(self._manifests(snapshot)):
                name = snapshot.file_name(number)
                data = self._fs.cat_file(self._path(name))
                try:
                    manifest = json.loads(data)
                    version, files = int(manifest["format"]), manifest.get("files")
                    if version <= FORMAT:
                        return {file: text.encode("latin-1") for file, text in files.items()}
                except (ValueError, KeyError, TypeError, AttributeError):
                    continue  # Its upload was cut off.
                require_known_format(f"{self.name}/{name} has mirror format", version, FORMAT)
        return None

    def download(self, snapshot: SnapshotId, file: BinaryIO) -> None:
        """Copy a snapshot into ``file``. If it has been deleted, nothing is copied."""
        with self._reporting("read"):
            if (snapshot, None) in self._list():
                with self._fs.open(self._path(snapshot.file_name()), "rb") as source:
                    shutil.copyfileobj(source, file, _CHUNK)

    def upload(self, snapshot: SnapshotId, file: BinaryIO, give_up: Callable[[], bool]) -> bool:
        """Copy ``file`` from its start. Returns ``False`` if ``give_up`` ended that early."""
        with self._reporting("written"):
            files = self._list()
            if not files:
                self._require_reachable()
            self._prune(files, snapshot.run)  # So that failed uploads cannot pile up.
            file.seek(0)
            with self._fs.open(self._path(snapshot.file_name()), "wb") as target:
                while chunk := file.read(_CHUNK):
                    if give_up():
                        return False
                    target.write(chunk)
        return True

    def commit(self, snapshot: SnapshotId, files: Mapping[str, bytes]) -> None:
        """Add a manifest for an uploaded snapshot, then delete what that makes obsolete."""
        texts = {name: data.decode("latin-1") for name, data in files.items()}
        with self._reporting("written"):
            name = snapshot.file_name(max(self._manifests(snapshot), default=0) + 1)
            data = json.dumps({"format": FORMAT, "files": texts}).encode()
            self._fs.pipe_file(self._path(name), data)
            listed = self._list()
            for key, manifest in listed:
                if key == snapshot and manifest is not None and key.file_name(manifest) != name:
                    self._fs.rm_file(self._path(key.file_name(manifest)))
            self._prune(listed, snapshot.run, committed=True)

    def _prune(
        self, files: list[tuple[SnapshotId, int | None]], run: str, committed: bool = False
    ) -> None:
        """Delete a run's unfinished uploads and, after a commit, its older snapshots."""
        own = [(key, manifest) for key, manifest in files if key.run == run]
        kept = sorted({key for key, manifest in own if manifest is not None}, reverse=True)
        if committed:
            kept = [*kept[:_SNAPSHOTS_KEPT], *[key for key in kept if key.finite][:1]]
        # Manifests first, so that none is left naming a file that has gone.
        for key, manifest in sorted(own, key=lambda file: file[1] is None):
            if key not in kept:
                self._fs.rm_file(self._path(key.file_name(manifest)))

    def _require_reachable(self) -> None:
        """Tell an empty mirror from one that is missing: many file systems list both as empty."""
        root = self._path("")
        if not root.startswith("/"):
            self._fs.ls(root.partition("/")[0])  # A misspelt bucket must not be created.
        parent = posixpath.dirname(root.rstrip("/"))
        if getattr(self._fs, "local_file", False) and not self._fs.isdir(parent):
            raise FileNotFoundError(f"{parent} is missing; mount it, or make it for a new mirror")
        self._fs.makedirs(root, exist_ok=True)
        self._fs.pipe_file(self._path(_MARKER), b"")

    def _manifests(self, snapshot: SnapshotId) -> list[int]:
        return sorted(n for key, n in self._list() if key == snapshot and n is not None)

    def _list(self) -> list[tuple[SnapshotId, int | None]]:
        """List our files: each one's snapshot and, if it is a manifest, its number."""
        self._fs.invalidate_cache()
        try:
            paths = self._fs.ls(self._path(""), detail=False)
        except FileNotFoundError:
            return []
        matches = filter(None, (_NAME.fullmatch(posixpath.basename(path)) for path in paths))
        return [
            (SnapshotId(int(m[1]), m[2], m[3] == "finite"), int(m[4]) if m[4] else None)
            for m in matches
        ]

    @functools.cached_property
    def _location(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        fs, root = url_to_fs(self._url)
        return fs, root

    @property
    def _fs(self) -> Any:
        return self._location[0]

    def _path(self, name: str) -> str:
        return posixpath.join(self._location[1], name)

    @contextlib.contextmanager
    def _reporting(self, verb: str) -> Iterator[None]:
        try:
            yield
        except SnapshotError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            cause = redact(f"{type(error).__name__}: {error}", self._url)
            # The original error, and so its traceback, may hold a credential.
            raise MirrorError(f"The mirror {self.name} cannot be {verb} ({cause}).") from None
