"""Python runs this as the checked script starts. It guards against a trainer without a Manager.

No code of ours would run in such a script, so it would train to the end and overwrite its results.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _TrainerGuard:
    """A finder that finds nothing. It wraps ``Trainer.run`` as soon as Chainer has defined it."""

    has_wrapped = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        trainer_class = getattr(sys.modules.get("chainer.training.trainer"), "Trainer", None)
        if trainer_class is not None and not self.has_wrapped:
            self.has_wrapped = True
            _wrap_run(trainer_class)


def _wrap_run(trainer_class: Any) -> None:
    run = trainer_class.run

    def guarded_run(trainer: Any, *args: Any, **kwargs: Any) -> None:
        from chainer_ext._engine import probe
        from chainer_ext._fs import scratch

        update = trainer.updater.update

        def guarded_update() -> None:
            if not probe.is_attached:  # The first safe point comes before the first update.
                probe.leave("unmanaged")
            update()

        trainer.out, trainer.updater.update = scratch.redirect(trainer.out), guarded_update
        run(trainer, *args, **kwargs)

    trainer_class.run = guarded_run


def _run_the_file_that_this_one_hides() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _TrainerGuard())
    _run_the_file_that_this_one_hides()
