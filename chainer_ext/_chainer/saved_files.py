"""Has Chainer's ``save_npz`` and its snapshot extensions report the files that they write."""

from __future__ import annotations

import contextlib
import functools
import os
import types
from typing import IO, Any, Callable

import numpy
from chainer.serializers import npz
from chainer.training import Trainer, extensions

from chainer_ext._chainer import layout
from chainer_ext._chainer.patches import patch_attribute
from chainer_ext._engine.member import Member
from chainer_ext._engine.result_files import note_saved, unlink_if_kept


def watch_save_npz() -> None:
    """Give its module an ``open`` of its own, which works however the script has imported it."""
    npz.open = _open_anew
    # It hands a `pathlib.Path` on to NumPy.
    savers = {name: functools.partial(_save, name) for name in ("savez", "savez_compressed")}
    npz.numpy = types.SimpleNamespace(**{**vars(numpy), **savers})


def _save(name: str, file: Any, /, **arrays: Any) -> None:
    if isinstance(file, os.PathLike):
        path = os.fspath(file)
        with _open_anew(path if path.endswith(".npz") else path + ".npz", "wb") as opened:
            getattr(numpy, name)(opened, **arrays)
    else:
        getattr(numpy, name)(file, **arrays)


def _open_anew(path: str, mode: str) -> IO[Any]:
    note_saved(path)
    unlink_if_kept(path)
    return open(path, mode)


class SnapshotExtensions(Member):
    """Notes each name that ``snapshot`` or ``snapshot_object`` writes to."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._patches = contextlib.ExitStack()

    def begin(self) -> None:
        for entry in layout.extension_entries(self._trainer).values():
            extension = entry.extension
            if isinstance(extension, extensions._snapshot._Snapshot):
                noting = functools.partial(_write, extension, extension._make_snapshot)
                self._patches.enter_context(patch_attribute(extension, "_make_snapshot", noting))

    def leave(self, error: BaseException | None) -> None:
        self._patches.close()


def _write(extension: Any, write: Callable[[Trainer], None], trainer: Trainer) -> None:
    name = extension.filename
    note_saved(os.path.join(trainer.out, name(trainer) if callable(name) else name.format(trainer)))
    write(trainer)
