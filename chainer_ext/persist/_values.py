"""The named values in a folder. Each is ``<name>.npz``, in the Snapshotter's params format."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections import OrderedDict
from typing import Any, Mapping

from chainer_ext._chainer import conversion
from chainer_ext._fs import atomic, files
from chainer_ext._npz.errors import DamagedError
from chainer_ext._npz.reader import Archive
from chainer_ext._npz.writer import write_npz
from chainer_ext._store import params, tree
from chainer_ext._store.record import PREFIX, RECORD_KEY, Record, read_record

SUFFIX = ".npz"
_LONGEST_NAME = 200
_REASON = "Persist"


def is_name(name: object) -> bool:
    """Say whether this is the name of a visible file directly inside a folder."""
    return (
        isinstance(name, str)
        and name.isprintable()
        and 0 < len(name.encode()) <= _LONGEST_NAME
        and not name.startswith(".")
        and not {"/", "\\"} & set(name)
    )


def require_name(name: object) -> str:
    if not is_name(name):
        raise ValueError(
            f"{name!r} cannot name a file inside the folder. Use printable text of up to "
            f"{_LONGEST_NAME} bytes, with no slash and no leading dot."
        )
    return str(name)


def path_of(folder: str, name: str) -> str:
    return os.path.join(folder, require_name(name) + SUFFIX)


def names_in(folder: str) -> list[str]:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    stems = [file[: -len(SUFFIX)] for file in names if file.endswith(SUFFIX)]
    return [stem for stem in stems if is_name(stem)]


def write(path: str, value: object, iteration: int = 0, **notes: object) -> None:
    arrays = params.pack(value, conversion.state_of)
    label = Record("params", iteration, reason=_REASON, time=time.time(), notes=notes)
    atomic.make_folder(os.path.dirname(path))
    write_npz(path, {**arrays, RECORD_KEY: tree.to_member(label.to_json())})


def our_files(path: str) -> list[str]:
    """List the files of a stored value. A file that Persist did not write is never listed."""
    record = None
    unreadable = FileNotFoundError, IsADirectoryError, DamagedError
    with contextlib.suppress(*unreadable), Archive(path) as archive:
        record = read_record(archive.container)
    if record is None or record.reason != _REASON:
        return []
    beside = record.notes.get("file", "")
    paths = [os.path.join(os.path.dirname(path), beside), path] if is_name(beside) else [path]
    return list(filter(os.path.exists, paths))


def remove_ours(path: str) -> None:
    for file in our_files(path):
        files.remove(file)


def as_checkpoint(value: object) -> object:
    """Store a checkpoint's arrays with no prefix, so that stock ``load_npz`` can read them."""
    if not (isinstance(value, Mapping) and "model_state" in value):
        return conversion.at_root(value) or value
    return {
        **value,
        "model_state": conversion.at_root(value["model_state"]) or value["model_state"],
    }


def write_with(handle: Any, folder: str, name: str, value: object) -> None:
    """Have the user's own writer make the file, and note beside it how to read that."""
    writer, suffix = handle if isinstance(handle, (tuple, list)) and len(handle) == 2 else (0, "")
    dotted = isinstance(suffix, str) and suffix.startswith(".") and not suffix.endswith(SUFFIX)
    if not (dotted and hasattr(writer, "dump") and hasattr(writer, "load")):
        raise TypeError(
            "handle must be a pair such as (joblib, '.pkl.z'): something with dump(value, path) "
            f"and load(path), and a suffix other than {SUFFIX}; not {handle!r}. Pass the values "
            "to store as name=value."
        )
    file = require_name(name + suffix)
    atomic.make_folder(folder)
    # A writer may go by the file's name, so it gets the true one, somewhere else.
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
        made = os.path.join(scratch, file)
        writer.dump(value, made)
        files.copy(made, os.path.join(folder, file))
    write(path_of(folder, name), writer.load, file=file)


def read(path: str, allow_pickle: bool) -> Any:
    """Return the value in the file, or ``None`` if there is no file."""
    try:
        archive = Archive(path)
    except FileNotFoundError:
        return None
    with archive:
        archive.verify()
        record = read_record(archive.container)
        if record is None or record.kind != "params":
            keys = [key for key in archive.members if not key.startswith(PREFIX)]
            return OrderedDict(params.read_state(archive, "", keys, allow_pickle))
        advice = "open the folder with Checker(path, allow_pickle=True)"
        value = params.unpack(
            archive, allow_pickle=allow_pickle, advice=advice, state_type=OrderedDict
        )
    if "file" in record.notes:
        return value(os.path.join(os.path.dirname(path), require_name(record.notes["file"])))
    if "ranking" in record.notes:  # Its rank changes by a rename, so only its name can tell.
        stem = os.path.basename(path)[: -len(SUFFIX)]
        value["id"] = f"{stem}_1" if stem == record.notes["ranking"] else stem
    return value
