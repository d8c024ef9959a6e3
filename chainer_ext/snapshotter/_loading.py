"""Loads the first undamaged file, as plain values or into the user's own objects."""

from __future__ import annotations

import errno
import importlib.util
import os
import pickle
import zlib
from typing import Any, Iterator, Mapping

from chainer_ext._chainer import conversion
from chainer_ext._log import logger
from chainer_ext._npz.errors import DamagedError, SnapshotError
from chainer_ext._npz.reader import Archive
from chainer_ext._store import opening, params
from chainer_ext._store.record import PREFIX
from chainer_ext._store.snapshot_store import wait_for_writer
from chainer_ext.snapshotter import _finding

_IN_A_TRAINER = {
    "model": "updater/model:main/",
    "optimizer": "updater/optimizer:main/",
}


def load(folder: str, itr: int | str, into: Any, allow_pickle: bool) -> Any:
    objects = dict(_targets(into, "")) if into is not None else {}
    wait_for_writer()
    entries = _finding.candidates(folder, itr)
    try:
        while entries and entries[0].path.endswith(".pkl"):
            try:
                return _read_garage(entries.pop(0).path, objects, allow_pickle)
            except DamagedError as error:
                if not entries:
                    raise
                logger.warning("%s It is passed over.", error)
        if isinstance(itr, int):
            choice = opening.open_verified(entries[0].path)
        elif (
            found := opening.open_first_undamaged(e for e in entries if not e.path.endswith(".pkl"))
        ) is not None:
            choice = found
        else:
            raise FileNotFoundError(
                errno.ENOENT, "No params.npz or itr_N.npz in the folder", folder
            )
    except FileNotFoundError as error:
        if error.filename in [e.path for e in entries if not os.path.lexists(e.path)]:
            return load(folder, itr, into, allow_pickle)  # A live run has just pruned it.
        raise
    with choice.archive as archive:
        for entry in choice.damaged:
            logger.warning(
                "%s\nLoading the %s whole snapshot, %s.", entry.problem, itr, archive.name
            )
        return _read(archive, choice.record.kind, objects, allow_pickle)


def _targets(into: Any, key_path: str) -> Iterator[tuple[str, Any]]:
    if hasattr(into, "serialize"):
        yield key_path, into
    elif isinstance(into, (Mapping, list, tuple)):
        for key, item in into.items() if isinstance(into, Mapping) else enumerate(into):
            yield from _targets(item, f"{key_path}/{key}" if key_path else str(key))
    else:
        raise TypeError(
            "into takes links, optimizers and trainers under their keys in params, such as "
            f"{{'model': model}}; {key_path or 'it'} is a {type(into).__name__}."
        )


def _read(archive: Archive, kind: str, objects: Mapping[str, Any], allow_pickle: bool) -> Any:
    if kind == "params":
        targets = _by_prefix(archive, objects, params.prefixes(archive))
        value = params.unpack(archive, allow_pickle=allow_pickle, restored=targets)
    else:
        targets = _by_prefix(archive, objects, {**_parts(archive), **_IN_A_TRAINER})
        keys = [key for key in archive.members if not key.startswith((PREFIX, *targets))]
        value = params.read_state(archive, "", keys, allow_pickle)
    if targets:
        conversion.load_into(archive, targets, allow_pickle)
    return value


def _parts(archive: Archive) -> dict[str, str]:
    keys = [key for key in archive.members if key.startswith(("updater/model:", "updater/optim"))]
    return {key_path: f"{key_path}/" for key_path in ("/".join(key.split("/")[:2]) for key in keys)}


def _by_prefix(
    archive: Archive, objects: Mapping[str, Any], held: Mapping[str, str]
) -> dict[str, Any]:
    for key_path in objects:
        if key_path not in held:
            where = f"under {key_path!r}" if key_path else "at its root"
            is_trainer = "updater/iteration" in archive.members
            advice = " To resume a trainer, call restore(trainer)." if is_trainer else ""
            raise SnapshotError(
                f"{archive.name} holds no link, optimizer or trainer {where}. It has "
                f"{sorted(held) or 'none'} for `into`, which takes {{key: object}}.{advice}"
            )
    return {held[key_path]: obj for key_path, obj in objects.items()}


def _read_garage(path: str, objects: Mapping[str, Any], allow_pickle: bool) -> Any:
    if not allow_pickle:
        raise SnapshotError(
            f"{path} is a pickle from its first key to its last, and unpickling can run any code. "
            "If you trust the file, pass allow_pickle=True."
        )
    if objects:
        raise SnapshotError(f"{path} is a pickle, which makes new objects. Load it without `into`.")
    with open(path, "rb") as file:
        # Early versions of garage wrote with joblib, compressed.
        compressed = file.read(1) == b"x"
        file.seek(0)
        try:
            if not compressed:
                return pickle.load(file)
            if importlib.util.find_spec("joblib") is None:
                raise ImportError(f"{path} was written by joblib. Run `pip install joblib`.")
            import joblib

            return joblib.load(file)
        except (EOFError, pickle.UnpicklingError, zlib.error) as error:
            raise DamagedError(f"{path} is damaged ({error}).") from error
