"""The files in a mirror. ``docs/formats.rst`` describes them.

No whole file is ever overwritten, as not every file system can do that atomically. A snapshot
counts only once a manifest names it, and the manifest is uploaded after it and its result files.
"""

from __future__ import annotations

import importlib.util
import io
import json
import os
import re
from typing import Mapping, NamedTuple

from chainer_ext._mirror.storage import Storage
from chainer_ext._store.formats import require_known_format
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.record import Record

FORMAT = 2
#: The folder beside a snapshot that holds the result files which its record names.
RESULTS = ".chainer_ext.results"
RESULT_PREFIX = "result-"

_SNAPSHOT = re.compile(r"(\d{20})-([0-9a-f]+)-(finite|nonfinite)\.(?:npz|(\d+)\.json)")
_CLAIM = re.compile(r"claim-(\d+)-([0-9a-f]+)-([0-9a-f]+)")
_RESULT_ID = re.compile(r"[0-9a-f-]+")
_SNAPSHOTS_KEPT = 2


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


class Claim(NamedTuple):
    """Says which launch of which folder may write. The greatest claim is in force."""

    number: int
    owner: str
    launch: str

    def file_name(self) -> str:
        return f"claim-{self.number}-{self.owner}-{self.launch}"


class Manifest(NamedTuple):
    """What comes with a snapshot: the commands files by name, and the ids of its result files."""

    files: Mapping[str, bytes]
    results: list[str]


class Listing:
    """What a mirror held at one moment.

    Attributes:
        sizes: Of every file, by name.
        manifests: Their numbers, highest first, for each snapshot that has any file.
        snapshots: Those whose upload was completed, newest first.
        claims: Greatest first.
    """

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self.manifests: dict[SnapshotId, list[int]] = {}
        for match in filter(None, map(_SNAPSHOT.fullmatch, sizes)):
            snapshot = SnapshotId(int(match[1]), match[2], match[3] == "finite")
            numbers = self.manifests.setdefault(snapshot, [])
            if match[4]:
                numbers.append(int(match[4]))
        for numbers in self.manifests.values():
            numbers.sort(reverse=True)
        self.snapshots = sorted((it for it in self.manifests if self.manifests[it]), reverse=True)
        claims = filter(None, map(_CLAIM.fullmatch, sizes))
        self.claims = sorted((Claim(int(m[1]), m[2], m[3]) for m in claims), reverse=True)

    def of_run(self, run: str) -> list[SnapshotId]:
        return [snapshot for snapshot in self.snapshots if snapshot.run == run]


class RemoteFolder:
    """The mirror at an fsspec URL. A method that reaches for it may raise `MirrorError`.

    Attributes:
        name: The URL without credentials, for messages.
    """

    def __init__(self, url: str | os.PathLike[str], directory: str = "") -> None:
        if not isinstance(url, (str, os.PathLike)) or not os.fspath(url):
            raise TypeError("mirror must be a URL, such as 's3://bucket/run', or a path.")
        if importlib.util.find_spec("fsspec") is None:
            raise ImportError("A mirror needs fsspec. Install chainer-ext with the extra `remote`.")
        self._url = os.fspath(url)
        if ":" not in self._url:  # A new connection must find the path after a `chdir` too.
            self._url = os.path.abspath(os.path.expanduser(self._url))
        self.storage = Storage(self._url, directory)
        self.name = self.storage.name
        self._results: dict[SnapshotId, list[str]] = {}

    def for_folder(self, directory: str) -> RemoteFolder:
        """Return a new connection to this mirror, for the run in ``directory``."""
        return RemoteFolder(self._url, os.path.abspath(directory))

    def snapshots(self) -> list[SnapshotId]:
        """List the snapshots whose upload was completed, newest first."""
        return Listing(self.storage.sizes()).snapshots

    def listing(self) -> Listing:
        """List the mirror, and create it if it is new."""
        sizes = self.storage.sizes()
        if not sizes:
            self.storage.create()
        return Listing(sizes)

    def manifest(self, snapshot: SnapshotId, listing: Listing) -> Manifest | None:
        """Return a snapshot's last readable manifest, or ``None`` if none is."""
        for name in map(snapshot.file_name, listing.manifests[snapshot]):
            data = io.BytesIO()
            self.storage.read(name, data)
            try:
                fields = json.loads(data.getvalue())
                version = int(fields["format"])
                if version <= FORMAT:
                    files = {file: text.encode("latin-1") for file, text in fields["files"].items()}
                    return Manifest(files, list(map(str, fields.get("results", ()))))
            except (ValueError, KeyError, TypeError, AttributeError):
                continue  # Its upload was cut off.
            require_known_format(f"{self.name}/{name} has mirror format", version, FORMAT)
        return None

    def commit(self, snapshot: SnapshotId, manifest: Manifest, listing: Listing, mode: int) -> None:
        """Add a manifest for an uploaded snapshot, then delete what that makes obsolete."""
        texts = {name: data.decode("latin-1") for name, data in manifest.files.items()}
        data = json.dumps({"format": FORMAT, "files": texts, "results": manifest.results}).encode()
        earlier = listing.manifests.get(snapshot, [])
        name = snapshot.file_name(max(earlier, default=0) + 1)
        self.storage.write(name, io.BytesIO(data), mode)
        self._results[snapshot] = manifest.results
        for number in earlier:
            self.storage.remove(snapshot.file_name(number))
        listing = self.listing()
        own = listing.of_run(snapshot.run)
        last_finite = next((it for it in own if it.finite), None)
        obsolete = [it for it in own[_SNAPSHOTS_KEPT:] if it != last_finite]
        for old in obsolete:
            # Manifests first, so that none is left naming a file that has gone.
            for old_name in (*map(old.file_name, listing.manifests[old]), old.file_name()):
                self.storage.remove(old_name)
        self._remove_results([it for it in listing.snapshots if it not in obsolete], listing)

    def remove_unfinished(self, listing: Listing, but: SnapshotId) -> None:
        """Delete the snapshots that never got a manifest, so that they cannot pile up."""
        for snapshot, numbers in listing.manifests.items():
            if not numbers and snapshot != but:
                self.storage.remove(snapshot.file_name())

    def _remove_results(self, kept: list[SnapshotId], listing: Listing) -> None:
        """Delete the result files that none of these snapshots names."""
        unnamed = {
            name
            for name in listing.sizes
            if name.startswith(RESULT_PREFIX) and _RESULT_ID.fullmatch(name, len(RESULT_PREFIX))
        }
        for snapshot in kept:
            if unnamed and snapshot not in self._results:
                manifest = self.manifest(snapshot, listing)
                self._results[snapshot] = manifest.results if manifest else []
            unnamed -= {RESULT_PREFIX + result for result in self._results.get(snapshot, ())}
        for name in unnamed:
            self.storage.remove(name)
        self._results = {it: self._results[it] for it in kept if it in self._results}


def results_of(record: Record) -> list[str]:
    """Return the ids of the result files that a snapshot names. Each is a plain file name."""
    owners = record.notes.get("results")
    if not isinstance(owners, dict):
        return []
    ids = {str(it) for named in owners.values() if isinstance(named, dict) for it in named.values()}
    return sorted(filter(_RESULT_ID.fullmatch, ids))
