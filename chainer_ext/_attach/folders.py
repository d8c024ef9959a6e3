"""Gives each of a script's trainers a folder and a mirror of its own."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from chainer_ext._attach.settings import Settings


class Place(NamedTuple):
    """Where one trainer saves.

    Attributes:
        name: ``trainer_N`` for the script's Nth trainer.
        is_shared: Whether an earlier trainer has the same ``out``, so that ``folder`` is inside it.
    """

    name: str
    folder: str
    mirror: str | None
    is_shared: bool


class Places:
    """Numbers the trainers in the order in which they run, which is the same in each launch."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._outs: list[str] = []

    def assign(self, out: str) -> Place:
        """Return the place of the next trainer, whose script gave it this ``out``."""
        folder, mirror = self._settings.out, self._settings.mirror
        name = f"trainer_{len(self._outs) + 1}"
        is_shared = folder is None and os.path.realpath(out) in self._outs
        if folder is None:
            folder = os.path.join(out, name) if is_shared else out
        elif self._outs:
            folder = os.path.join(folder, name)
        if mirror is not None and self._outs:
            mirror = f"{mirror.rstrip('/')}/{name}"
        self._outs.append(os.path.realpath(out))
        return Place(name, folder, mirror, is_shared)


class SwitchOut:
    """An extension that sets ``trainer.out`` for all extensions with a lower priority."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __call__(self, trainer: Any) -> None:
        trainer.out = self._folder

    def initialize(self, trainer: Any) -> None:
        """Do the same for their initializers."""
        self(trainer)
