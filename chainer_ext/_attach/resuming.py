"""Chooses between our newest snapshot and the state that the script has set up."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping

import chainer_ext
from chainer_ext._attach import seed_file
from chainer_ext._attach.seeding import world_rank
from chainer_ext._attach.settings import Settings
from chainer_ext._engine.checkpointer import mirror_at
from chainer_ext._engine.member import Member
from chainer_ext._log import logger
from chainer_ext._store import catalog

if TYPE_CHECKING:
    from chainer_ext import Manager


class _SeedNote(Member):
    """Puts the recorded seed into each snapshot, which a mirror brings back."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    @functools.cached_property
    def _seed(self) -> int | None:
        return seed_file.read(self._folder)

    def notes(self) -> Mapping[str, Any]:
        return {"seed": self._seed}


def resume(manager: Manager, trainer: Any, settings: Settings, mirror: str | None) -> None:
    """Resume if there is a snapshot of ours to go on from. Otherwise record the seed."""
    seed = settings.seed
    flags: dict[str, Any] = dict.fromkeys(settings.allowed, True)
    load = functools.partial(manager.resume, **flags)
    with naming_the_first_seed(trainer, seed):
        resumed = _decline(load) if _keeps_scripts_state(trainer, mirror) else load()
    if not resumed and world_rank() == 0:
        seed_file.write(trainer.out, seed)
        logger.info("Protecting the training in %s, with --seed %d.", trainer.out, seed)


@contextlib.contextmanager
def naming_the_first_seed(trainer: Any, seed: int) -> Iterator[None]:
    """Add the recorded seed to the message of a resume that is refused for its examples."""
    trainer._chainer_ext_adapter.engine.join(_SeedNote(trainer.out))
    try:
        yield
        _recorded_seed(trainer.out)
    except chainer_ext.SnapshotError as error:
        recorded = _recorded_seed(trainer.out) if "other examples" in str(error) else None
        if recorded not in (None, seed):
            error.args = (
                f"{error} If the script splits or shuffles its data at random, launch it with "
                f"`--attach --seed {recorded}`, the seed that this training began with.",
            )
        raise


def _recorded_seed(folder: str) -> int | None:
    """Return the seed of the newest snapshot's training. A lost disk takes its file with it."""
    recorded = seed_file.read(folder)
    notes = (file.record.notes for file in catalog.scan(folder) if file.record)
    seed = next(notes, {}).get("seed")
    if type(seed) is not int or seed == recorded:
        return recorded
    if world_rank() == 0:
        seed_file.write(folder, seed)
    return seed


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
