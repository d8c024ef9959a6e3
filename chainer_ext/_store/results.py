"""Keeps a run's result files, such as its best model, as they were at each snapshot.

A snapshot's record names each file by its content. The folder `FOLDER` beside the snapshot has a
hard link to it under that id, so keeping one writes no data. But a script may overwrite its
``best.npz`` in place, even before it has loaded this package. Such a file is copied instead.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import glob
import os
import re
import urllib.parse
from typing import Iterable, Mapping, NamedTuple

import xxhash

from chainer_ext._fs import atomic, files
from chainer_ext._log import logger
from chainer_ext._store import catalog, earlier_runs

FOLDER, NOTE = ".chainer_ext.results", "results"
_REPLACED, _BEFORE = "replaced", "before"
_REPLACED_KEPT = 10  # Versions of one file.
_END_BYTES = 256 << 10  # The end of an npz file lists the CRC of each array.


class ResultFiles(NamedTuple):
    """Some files of one owner, by their paths inside ``directory``.

    Attributes:
        are_scripts: Whether the script's own code writes and deletes them.
    """

    owner: str
    directory: str
    names: Iterable[str]
    are_scripts: bool = False


def keep(run_folder: str, results: ResultFiles) -> dict[str, str]:
    """Link the files as they are now, and return their ids by name."""
    ids, kept, singles = {}, _ids_in(run_folder), _singles(results, results.names)
    for name in results.names:
        path = os.path.join(results.directory, name)
        with contextlib.suppress(OSError):  # The script may have deleted it.
            if (id := _id_of(path)) not in kept:
                duplicate = files.copy if name in singles else files.link
                duplicate(path, os.path.join(run_folder, FOLDER, id))
                with open(path, "rb") as file:
                    os.fsync(file.fileno())  # Chainer does not.
                atomic.sync_folder(os.path.join(run_folder, FOLDER))
            ids[name] = id
    return ids


def keep_original(run_folder: str, owner: str, name: str, path: str) -> None:
    """Keep what is at ``path``, or that nothing is, before the run first saves there."""
    with contextlib.suppress(OSError):
        files.remove(_original(run_folder, owner, name))
        if os.path.isfile(path):
            files.link(path, _original(run_folder, owner, name))


def put_back(
    snapshot: str, saved: Mapping[str, str], results: ResultFiles, is_back: bool, is_last: bool
) -> None:
    """Make an owner's files what a snapshot has ``saved``.

    Args:
        is_back: Whether the run has gone back. Later files are then removed.
        is_last: Whether the run did nothing after the snapshot. Then it is the user who has
            deleted any files of a series, and they do not return unless all are gone.
    """
    run_folder = earlier_runs.run_folder_of(snapshot)
    paths = {name: os.path.join(results.directory, name) for name in {*saved, *results.names}}
    present = {name for name in paths if os.path.isfile(paths[name])}
    unchanged = {name for name in present if _id_of(paths[name]) == saved.get(name)}
    singles = _singles(results, paths)
    all_return = is_back or not unchanged or (results.are_scripts and not is_last)
    for name, path in sorted(paths.items()):
        kept = os.path.join(run_folder, FOLDER, os.path.basename(saved.get(name, "")))
        if os.path.isabs(name) or os.pardir in name.split(os.sep) or name in unchanged:
            continue
        if name not in saved:
            original = _original(run_folder, results.owner, name)
            if is_back and name in present and os.path.isfile(original):
                if _id_of(original) != _id_of(path):
                    _take_out(path, name, run_folder)
                    files.copy(original, path)
            elif is_back:
                _take_out(path, name, run_folder)
        elif not os.path.isfile(kept) or _id_of(kept) != saved[name]:
            logger.warning("%s cannot be put back as it was in %s.", path, snapshot)
        elif name in present or name in singles or all_return:
            _take_out(path, name, run_folder)
            (files.copy if name in singles else files.link)(kept, path)
            atomic.sync_folder(os.path.dirname(path))


def bring_along(snapshot: str, notes: Mapping[str, Mapping[str, str]], run_folder: str) -> None:
    """Link the results that another folder's snapshot names into this folder."""
    source = os.path.join(earlier_runs.run_folder_of(snapshot), FOLDER)
    for id in _ids_named(notes):
        with contextlib.suppress(OSError):
            files.link(os.path.join(source, id), os.path.join(run_folder, FOLDER, id))


def delete_unnamed(run_folder: str) -> None:
    """Delete the links that no snapshot in the folder names any more."""
    unnamed = _ids_in(run_folder)
    for _, record, _ in earlier_runs.all_snapshots(run_folder) if unnamed else []:
        if record is None:
            return  # It may yet be mended.
        unnamed -= _ids_named(record.notes.get(NOTE, {}))
    for id in unnamed:
        files.remove(os.path.join(run_folder, FOLDER, id))


def _take_out(path: str, name: str, run_folder: str) -> None:
    if not os.path.isfile(path):
        return
    if _id_of(path) in _ids_in(run_folder):
        files.remove(path)
        return
    # No snapshot has this version. The user may have put it there.
    stem = os.path.join(run_folder, FOLDER, _REPLACED, name)
    aside = f"{stem}.{_id_of(path)[-8:]}"
    files.move(path, aside)
    logger.info("%s is newer than the snapshot, and is moved to %s.", path, aside)
    versions = sorted(glob.glob(glob.escape(stem) + "." + "[0-9a-f]" * 8), key=os.path.getctime)
    for old in versions[:-_REPLACED_KEPT]:
        files.remove(old)
        logger.info("Deleted %s.", old)


def _singles(results: ResultFiles, names: Iterable[str]) -> set[str]:
    """Return the script's names that are of no numbered series, and so may be saved to again."""
    stems = {name: re.sub(r"\d+", "", name) for name in names} if results.are_scripts else {}
    counts = collections.Counter(stems.values())
    return {name for name, stem in stems.items() if counts[stem] == 1}


def _original(run_folder: str, owner: str, name: str) -> str:
    return os.path.join(run_folder, FOLDER, _BEFORE, urllib.parse.quote(owner, safe=""), name)


def _ids_named(notes: Mapping[str, Mapping[str, str]]) -> set[str]:
    return {os.path.basename(id) for ids in notes.values() for id in ids.values()}


def _ids_in(run_folder: str) -> set[str]:
    folder = os.path.join(run_folder, FOLDER)
    return set(os.listdir(folder)) - {_REPLACED, _BEFORE} if os.path.isdir(folder) else set()


def _id_of(path: str) -> str:
    return _content_id(path, *_version_of(path))


def _version_of(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@functools.lru_cache(maxsize=1 << 16)
def _content_id(path: str, size: int, *version: int) -> str:
    with open(path, "rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(size - _END_BYTES, 0))
        return f"{size:x}-{xxhash.xxh3_128_hexdigest(start + file.read())}"


def is_snapshot(path: str) -> bool:
    """Say whether one of our snapshots has taken a result file's name."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return _is_snapshot(path, *_version_of(path))
    return False


@functools.lru_cache(maxsize=1 << 16)  # Each save asks of each file.
def _is_snapshot(path: str, *version: int) -> bool:
    found = catalog.examine(path)
    return bool(found and found.record and found.record.order)
