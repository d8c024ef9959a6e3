"""Has the files of Chainer's ``snapshot`` and ``snapshot_object`` follow the run's history."""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
from typing import Any, Callable

from chainer.training import Trainer, extensions

from chainer_ext._chainer import layout
from chainer_ext._chainer.patches import patch_attribute
from chainer_ext._engine.engine import Engine
from chainer_ext._engine.member import Member
from chainer_ext._store import results
from chainer_ext._store.results import ResultFiles

_OWNER = "trainer"


class SnapshotFiles(Member):
    """Notes each name that such an extension writes to."""

    def __init__(self, engine: Engine, trainer: Trainer) -> None:
        self._engine, self._trainer = engine, trainer
        self._names: set[str] = set()
        self._patches = contextlib.ExitStack()

    def begin(self) -> None:
        for entry in layout.extension_entries(self._trainer).values():
            extension = entry.extension
            if isinstance(extension, extensions._snapshot._Snapshot):
                noting = functools.partial(self._write, extension, extension._make_snapshot)
                self._patches.enter_context(patch_attribute(extension, "_make_snapshot", noting))
        self._put_back()

    def results(self) -> ResultFiles:
        # Under `--attach`, a trainer's extensions may write to a folder above its own.
        out = getattr(self._trainer, "_chainer_ext_extensions_out", self._trainer.out)
        names = [name for name in self._names if not results.is_snapshot(os.path.join(out, name))]
        return ResultFiles(_OWNER, out, sorted(names))

    def after_rollback(self) -> None:
        self._put_back()
        restored, out = self._engine.restored, self.results().directory
        # A script's own `save_npz` writes in place, so a link cannot keep the earlier contents.
        with contextlib.suppress(OSError):
            for path in pathlib.Path(out).glob("*.npz") if restored else ():
                is_later = restored is not None and path.stat().st_mtime > restored.record.time
                if is_later and path.name not in self._names and not results.is_snapshot(str(path)):
                    self._engine.warn(
                        "%s was written after the snapshot, and does not go back with the run. "
                        "A file from extensions.snapshot_object or Persist would.",
                        path,
                    )

    def leave(self, error: BaseException | None) -> None:
        self._patches.close()

    def _put_back(self) -> None:
        self._names.update(self._engine.result_names(_OWNER))
        self._engine.put_back(self.results(), spare=results.is_snapshot)

    def _write(self, extension: Any, write: Callable[[Trainer], None], trainer: Trainer) -> None:
        write(trainer)
        name = extension.filename
        self._names.add(name(trainer) if callable(name) else name.format(trainer))
