"""Chooses between our newest snapshot and the state that the script has set up."""

from __future__ import annotations

import functools
import os
import tempfile
from typing import TYPE_CHECKING, Any, Callable

from chainer_ext._attach import seed_file
from chainer_ext._attach.first_seed import FirstSeed
from chainer_ext._attach.seeding import world_rank
from chainer_ext._attach.settings import Settings
from chainer_ext._engine.checkpointer import mirror_at
from chainer_ext._log import logger
from chainer_ext._store import catalog

if TYPE_CHECKING:
    from chainer_ext import Manager


def resume(
    manager: Manager, trainer: Any, settings: Settings, mirror: str | None, first_seed: FirstSeed
) -> None:
    """Resume if there is a snapshot of ours to go on from. Otherwise record the seed."""
    seed = settings.seed
    flags: dict[str, Any] = dict.fromkeys(settings.allowed, True)
    load = functools.partial(manager.resume, **flags)
    if _keeps_scripts_state(trainer, mirror):
        load = functools.partial(_decline, load)
    resumed = first_seed.resume(trainer, load)
    if not resumed and world_rank() == 0:
        seed_file.write(trainer.out, seed)
        logger.info("Protecting the training in %s, with --seed %d.", trainer.out, seed)


def _keeps_scripts_state(trainer: Any, mirror: str | None) -> bool:
    """Whether ``Manager.resume`` would load a file that it must not load here.

    That is a snapshot of ours that is older than the one the script has loaded. It is also any of
    stock Chainer's: the script decides whether to load those, and they do not resume exactly.
    """
    files = catalog.scan(trainer.out)
    for file in files:
        if file.record is not None and file.record.reason != "stock":
            return bool(trainer.updater.iteration > file.record.iteration)
    ours_is_damaged = any(os.path.basename(f.path).startswith("trainer_snapshot") for f in files)
    if not files or ours_is_damaged:
        return False
    remote = mirror_at(mirror)
    return remote is None or not remote.snapshots()


def _decline(load: Callable[[str], bool]) -> bool:
    # All ranks must call resume or none, and they may see different files. Rank 0's path decides.
    with tempfile.TemporaryDirectory() as empty:
        try:
            return load(empty)
        except FileNotFoundError:
            return False
