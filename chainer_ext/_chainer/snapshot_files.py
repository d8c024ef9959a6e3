"""Has the files of Chainer's ``snapshot`` and ``snapshot_object`` follow the run's history."""

from __future__ import annotations

import contextlib
import functools
import os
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
        self.after_rollback()

    def results(self) -> ResultFiles:
        out = self._trainer.out
        names = [name for name in self._names if not results.is_snapshot(os.path.join(out, name))]
        return ResultFiles(_OWNER, out, sorted(names))

    def after_rollback(self) -> None:
        self._names.update(self._engine.result_names(_OWNER))
        self._engine.put_back(self.results(), spare=results.is_snapshot)

    def leave(self, error: BaseException | None) -> None:
        self._patches.close()

    def _write(self, extension: Any, write: Callable[[Trainer], None], trainer: Trainer) -> None:
        write(trainer)
        name = extension.filename
        self._names.add(name(trainer) if callable(name) else name.format(trainer))
