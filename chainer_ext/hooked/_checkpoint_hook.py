"""Checkpoints through the user's own functions, for a framework that we cannot save."""

from __future__ import annotations

import os
import re
from typing import Any, Callable

from chainer_ext._fs import scratch
from chainer_ext._log import logger
from chainer_ext.hooked._hook import Hook, ShutdownRequest
from chainer_ext.hooked._interval_hooks import require_positive


class LambdaCheckpointHook(Hook):
    """Calls ``save`` with ``<root_path>/<modelname>-<step>.ckpt``, when that many steps are done.

    It saves after each epoch or at each interval, and at an exception once training has begun.
    Call the hook with such a path to restore it.

    Args:
        root_path: The folder, which is created.
        global_step_getter: Such as ``iterator.get_global_step``.
        global_step_setter: Such as ``iterator.set_global_step``, or ``None``.
        save: Writes the model to the path that it is given. Under MPI every rank calls it.
        restore: Reads the model from the path that it is given.
        interval: Save every so many steps, rather than after each epoch.
        ckpt_zero: Also save before the first step.
        modelname: The start of the files' names.
    """

    def __init__(
        self,
        root_path: str | os.PathLike[str],
        global_step_getter: Callable[[], int],
        global_step_setter: Callable[[int], object] | None,
        save: Callable[[str], object],
        restore: Callable[[Any], object],
        interval: int | None = None,
        ckpt_zero: bool = False,
        modelname: str = "model",
    ) -> None:
        if interval is not None:
            require_positive("interval", interval)
        self.root = scratch.redirect(root_path) if scratch.is_in_use() else root_path
        self.global_step_getter = global_step_getter
        self.global_step_setter = global_step_setter
        self.interval = interval
        self.ckpt_zero = ckpt_zero
        self._save = save
        self._restore = restore
        self._modelname = modelname
        self._active = False
        self._step_on_disk: int | None = None
        os.makedirs(self.root, exist_ok=True)

    def __call__(self, checkpoint: str | os.PathLike[str]) -> None:
        """Restore a checkpoint, and set the global step to the one in its name."""
        step = self.parse_global_step(checkpoint)
        self._restore(checkpoint)
        self._step_on_disk = step
        if self.global_step_setter is not None:
            self.global_step_setter(step)
        logger.info("Restored %s, at step %d.", os.fspath(checkpoint), step)

    @staticmethod
    def parse_global_step(checkpoint: str | os.PathLike[str]) -> int:
        """Return the step in a checkpoint's name."""
        name = os.path.basename(os.path.normpath(checkpoint))
        steps = re.findall(r"-(\d+)(?:\.ckpt|$)", name)
        if not steps:
            raise ValueError(f"{os.fspath(checkpoint)} is not named like model-<step>.ckpt.")
        return int(steps[-1])

    def save(self, force_active: bool = False) -> None:
        """Save now, if training has begun or ``force_active`` is set."""
        if self._active or force_active:
            step = self.global_step_getter()
            path = os.path.join(self.root, f"{self._modelname}-{step}.ckpt")
            self._save(path)
            self._step_on_disk = step
            logger.info("Saved %s.", path)

    def before_epoch(self, epoch: int) -> None:
        if self.ckpt_zero and self.global_step_getter() == 0:
            self.save(force_active=True)

    # Whichever step callback comes first finds the ops not yet run, wherever this hook is in the
    # list. So the model holds just as many steps as the counter says.
    def before_step(self, step: int, fetches: Any, feeds: Any, batch: Any) -> None:
        self._save_if_due()

    def after_step(self, step: int, last_results: Any) -> None:
        self._save_if_due()

    def after_epoch(self, epoch: int) -> None:
        self._save_if_due()
        if self.interval is None:
            self.save()

    def at_exception(self, exception: BaseException) -> None:
        # A crash may have left half a step, which must not replace a whole checkpoint.
        whole = isinstance(exception, ShutdownRequest)
        if whole or self.global_step_getter() != self._step_on_disk:
            self.save()

    def _save_if_due(self) -> None:
        self._active = True
        if self.interval is not None:
            step = self.global_step_getter()
            if step % self.interval == 0 and step not in (0, self._step_on_disk):
                self.save()
