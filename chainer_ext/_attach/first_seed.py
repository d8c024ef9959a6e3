"""Gives a launch with a newly drawn seed the one that its run began with, where that matters."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable, Mapping

from chainer_ext._attach import seed_file
from chainer_ext._attach.settings import Settings
from chainer_ext._engine import launcher_events, script_end
from chainer_ext._engine.member import Member
from chainer_ext._engine.resuming import OtherDataError, OtherSplitError
from chainer_ext._log import logger
from chainer_ext._mpi.ranks import Ranks, mark_collective
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._store import catalog


class FirstSeed:
    """The seed that the script's trainings began with, once a resume has found one."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._seed: int | None = None

    def resume(self, trainer: Any, load: Callable[[], bool]) -> bool:
        """Call ``load``, on every rank, and end the launch if it needs the first seed."""
        engine = trainer._chainer_ext_adapter.engine
        engine.join(_SeedNote(trainer.out))
        try:
            resumed = load()
        except OtherDataError as error:
            self._seed = engine.ranks.on_root(lambda: _recorded_seed(trainer.out))
            if self._settings.out is not None or isinstance(error, OtherSplitError):
                self._launch_again(engine.ranks)
            if self._seed not in (None, self._settings.seed):
                error.args = (
                    f"{error} If the script splits or shuffles its data at random, launch it with "
                    f"`--attach --seed {self._seed}`, the seed that this training began with.",
                )
            raise
        if resumed:
            self._seed = engine.ranks.on_root(lambda: _recorded_seed(trainer.out))
        # Before the resume, the script may have made a later model, or used the split.
        if not resumed or any(engine.ranks.allgather(engine.loop.state.data.is_split_again)):
            self._launch_again(engine.ranks)
        return resumed

    def _launch_again(self, ranks: Ranks) -> None:
        seed = self._seed
        if seed is None or seed == self._settings.seed or not self._settings.is_drawn:
            return
        if not ranks.broadcast(launcher_events.is_present()):
            message = f"This run began with another seed. Launch it with `--attach --seed {seed}`."
            raise mark_collective(SnapshotError(message))
        if ranks.rank == 0:
            logger.info("Starting the script again with --seed %d, which the run began with.", seed)
        folder = os.path.dirname(os.environ.get(launcher_events.VARIABLE, ""))
        ranks.on_root(lambda: seed_file.write(folder, seed))
        script_end.note_interruption(True)
        raise mark_collective(SystemExit(os.EX_TEMPFAIL))


class _SeedNote(Member):
    """Puts the recorded seed into each snapshot, which a mirror brings back."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    @functools.cached_property
    def _seed(self) -> int | None:
        return seed_file.read(self._folder)

    def notes(self) -> Mapping[str, Any]:
        return {"seed": self._seed}


def _recorded_seed(folder: str) -> int | None:
    """Return the seed of the newest snapshot's training. A lost disk takes its file with it."""
    recorded = seed_file.read(folder)
    notes = (file.record.notes for file in catalog.scan(folder) if file.record)
    seed = next(notes, {}).get("seed")
    if type(seed) is not int or seed == recorded:
        return recorded
    seed_file.write(folder, seed)
    return seed
