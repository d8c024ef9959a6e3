"""The second half of a resume, which has to wait for ``iterate`` to bring the data."""

from __future__ import annotations

from typing import Callable, NamedTuple

from chainer_ext._chainer.tracked import TrackedObjects
from chainer_ext._engine.engine import Restored
from chainer_ext._log import logger
from chainer_ext._mpi.ranks import Ranks
from chainer_ext.hooked._data_position import DataPosition
from chainer_ext.hooked._epoch_loop import EpochLoop, LoopPosition


class Resumption(NamedTuple):
    """A snapshot whose objects ``SnapshotHook.resume`` has restored."""

    snapshot: Restored
    objects: TrackedObjects

    def complete(
        self,
        ranks: Ranks,
        loop: EpochLoop,
        data: DataPosition,
        reseed_cuda: Callable[[], None],
        between_steps: Callable[[], None],
    ) -> None:
        """Move the loop and its splits to where the snapshot was taken.

        Hooks are new in each process, so the start of the current pass is replayed for them, with
        the random numbers that they drew then. What the replay does to the saved state is undone,
        since in the unbroken run it happened only once.
        """
        path, saved = self.snapshot.path, self.snapshot.document["position"]
        position = loop.position = LoopPosition(**self.snapshot.document["place"])
        ranks.run_on_all(lambda: data.check(saved, path))
        unclaimed = self.objects.unclaimed
        if unclaimed and ranks.rank == 0:
            logger.warning(
                "%s holds %s%s, which objects lacks, so the training goes on without it. To "
                "restore what a step adds to objects, put it there before resume().",
                path,
                unclaimed[0],
                " and more" if len(unclaimed) > 1 else "",
            )
        if position.split is not None and position.split not in loop.splits:
            position.split, position.batch, position.begun = next(iter(loop.splits)), 0, False
        data.restore_data(saved)
        with self.objects.undoing():
            data.restore_rng_state(saved["chance"])
            if position.begun:
                data.restore_start_of_pass(saved, position.split)
                reseed_cuda()
                loop.replay_pass(between_steps)
            data.restore(saved)
        data.restore_rng_state(saved["chance"])  # The undoing has set NumPy's generator too.
