"""Prepares the script's process, before the script's first line."""

from __future__ import annotations

from chainer_ext._attach import seeding
from chainer_ext._attach.imports import after_import
from chainer_ext._attach.protector import Protector
from chainer_ext._attach.settings import Settings
from chainer_ext._compat import removed_names


def enter() -> None:
    """Seed the generators, put the removed names back, and protect each trainer that will run."""
    settings = Settings.from_environment()
    seeding.seed_process(settings.seed)
    for module in removed_names.REPLACEMENTS:
        after_import(module, removed_names.put_back)
    protector = Protector(settings)
    after_import("chainer.training.trainer", lambda module: protector.wrap_trainer(module.Trainer))
    after_import("chainer_ext.manager", lambda module: protector.wrap_manager(module.Manager))
