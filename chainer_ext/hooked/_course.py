"""The order of a loop: epochs of lazy steps, each followed by an evaluation pass over every split.

It knows nothing of signals or files. Wherever its state is whole it calls ``cross``.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
from functools import partial
from typing import TYPE_CHECKING, Any, Callable

from chainer_ext._log import logger
from chainer_ext._run.ranks import Ranks
from chainer_ext._run.safe_point import require_same
from chainer_ext._store.retention import require_count
from chainer_ext.hooked._bars import BATCHES, EPOCHS, Bars
from chainer_ext.hooked._nesting import walk
from chainer_ext.hooked._splits import Split, open_splits, share_lengths

if TYPE_CHECKING:
    from chainer_ext.hooked._iterator import PyHookedModelIterator


@dataclasses.dataclass
class Place:
    """Where a loop is. All ranks are always at the same place.

    Attributes:
        split: The split being evaluated, or ``None`` in training.
        batch: The number of steps of this pass that are done.
        begun: Whether the pass has had its reset and its ``before_epoch``.
    """

    epoch: int
    split: str | None = None
    batch: int = 0
    begun: bool = False


class Course:
    """One call of ``iterate``. All ranks make it together.

    Attributes:
        length: What a command put in the place of ``num_epochs`` and ``num_steps``.
        cut_short: Set it to skip the rest of the training. The epoch still ends as usual.
        results: The training step's, until the safe point after it has been crossed.
        before_reset: Each is called with a split that is about to be reset.
        before_training: Each is called just ahead of a training pass's ``before_epoch``.
    """

    def __init__(
        self, iterator: PyHookedModelIterator, batches: Any, ranks: Ranks, cross: Callable[[], None]
    ) -> None:
        self._iterator = iterator
        self._ranks = ranks
        self._cross = cross
        self._ops = ranks.run_on_all(lambda: _checked_ops(iterator.step_ops()))
        self.splits = ranks.run_on_all(lambda: open_splits(batches))
        require_same(ranks, [f"the split {name}" for name in self.splits])
        share_lengths(self.splits)
        self.test_mode = bool(iterator.config.get("test_mode"))
        # The ranks step together, so a shorter shard starts over.
        (self.per_epoch,) = ranks.allreduce_max([ranks.run_on_all(self._steps_per_epoch)])
        step = 0 if self.test_mode else int(iterator.get_global_step())
        self.place = Place(step // self.per_epoch, batch=step % self.per_epoch)
        self.length: tuple[int, str] | None = None
        self._require_one_course(step)
        self.cut_short = False
        self.results: dict[str, Any] | None = None
        self.before_reset: list[Callable[[Split], object]] = []
        self.before_training: list[Callable[[], object]] = []
        self.bars = Bars(iterator.desc, iterator.bar_pos, ranks.rank)
        self._was_run: set[str] = set()
        self._pass_goes_on = self._evaluation_ran = self._warned = False

    @property
    def epochs_done(self) -> float:
        """Epochs of training, with the part of the current one."""
        place = self.place
        return place.epoch + (min(place.batch / self.per_epoch, 1) if place.split is None else 1)

    def limits(self) -> tuple[float, float]:
        """Return the numbers of epochs and of steps at which the training ends."""
        if self.test_mode:
            return 1, math.inf
        if self.length is not None:
            count, unit = self.length
            return (count, math.inf) if unit == "epoch" else (math.inf, count)
        steps = self._iterator.config.get("num_steps")
        return self._iterator.num_epochs, math.inf if steps is None else steps

    def is_at_limit(self) -> bool:
        epochs, steps = self.limits()
        return self.place.epoch >= epochs or self._iterator.get_global_step() >= steps

    def follow(self) -> None:
        """Go from ``place`` to the end."""
        place, names = self.place, list(self.splits)
        epochs, steps = self.limits()
        total = min(epochs, steps / self.per_epoch)
        self.bars.start(
            EPOCHS, "Epoch", place.epoch, None if total == math.inf else math.ceil(total)
        )
        self._cross()
        while place.begun or place.split is not None or not (self.cut_short or self.is_at_limit()):
            self._iterator._epoch_step = place.epoch
            if place.split is None:
                self._train()
                following = names
            else:
                self._evaluate(self.splits[place.split])
                following = names[names.index(place.split) + 1 :]
            place.split, place.batch, place.begun = following[0] if following else None, 0, False
            if not following:
                place.epoch += 1
                self.bars.advance(EPOCHS)
                self._end_evaluation()
            self._cross()

    def retrace(self, between_steps: Callable[[], None]) -> None:
        """Show new hooks the pass that ``place`` is within: its start, and its evaluation steps."""
        place = self.place
        if place.split is None:
            self._iterator.run_hooks(place.epoch, before=True)
            return
        split = self.splits[place.split]
        self._begin_evaluation(split)
        for index in range(place.batch):
            if not self._evaluate_one(split, index):
                break
            between_steps()

    def _steps_per_epoch(self) -> int:
        config, length = self._iterator.config, self.splits["train"].length
        steps, most = config.get("num_steps"), config.get("max_batches_per_epoch")
        if steps is not None and not isinstance(steps, numbers.Real):
            raise ValueError(f"config['num_steps'] must be a number, not {steps!r}.")
        if not isinstance(self._iterator.num_epochs, numbers.Real):
            raise ValueError(f"num_epochs must be a number, not {self._iterator.num_epochs!r}.")
        if most is None or (isinstance(most, numbers.Real) and float(most) >= length):
            return length
        require_count("config['max_batches_per_epoch']", most, 1)
        return int(most)

    def _require_one_course(self, step: int) -> None:
        """Raise on every rank, where they would hang, if they would not end together."""
        epochs, steps = self.limits()
        self._ranks.require_equal(
            f"starts at step {step}, and ends at epoch {epochs:g} or step {steps:.0f}",
            lambda first, rank, theirs: ValueError(
                f"Rank 0 {first}, but rank {rank} {theirs}. Restore the checkpoint and set the "
                "length on every rank, or pass comm=MPI.COMM_SELF for independent trainings."
            ),
        )

    def _train(self) -> None:
        iterator, place, was_run = self._iterator, self.place, self._was_run
        if not place.begun:
            self._reset(self.splits["train"])
            # Only a step at which the hooks fired can have drawn a batch.
            step = int(iterator.get_global_step())
            fired = sum(n % iterator.hook_freq == 0 for n in range(step - place.batch, step))
            self.splits["train"].skip(fired)
            place.begun = True
            for callback in self.before_training:
                callback()
            iterator.run_hooks(place.epoch, before=True)
        steps = 0 if self.test_mode else self.per_epoch
        self.bars.start(BATCHES, "Batch", place.batch, steps)
        run_step, splits = self._run_step, list(self.splits.items())
        while place.batch < steps and not self.cut_short:
            index = iterator._batch_step = place.batch
            results: dict[str, Any] = {"global_step": iterator.get_global_step()}
            self.results = results
            for name, split in splits:
                results[name] = partial(run_step, split, index, False)
            was_run.clear()
            iterator.run_hooks(index, results=results, before=False)
            if "train" not in was_run and not self._warned:
                self._warn_of_idling(f"Training step {iterator.get_global_step()}", "hooks")
            iterator.increment_global_step()
            place.batch += 1
            if self.bars.shown:
                self.bars.advance(BATCHES)
            self._cross()
            # The results may hold a whole computational graph.
            del results
            self.results = None
        iterator.run_hooks(place.epoch, before=False)

    def _evaluate(self, split: Split) -> None:
        place = self.place
        if not place.begun:
            self._begin_evaluation(split)
            place.begun = True
        self.bars.start(BATCHES, split.name, place.batch, split.length)
        while self._evaluate_one(split, place.batch):
            place.batch += 1
            self.bars.advance(BATCHES)
            self._cross()
        self._iterator.run_hooks(place.epoch, before=False, epoch_hooks=True)

    def _begin_evaluation(self, split: Split) -> None:
        self._reset(split)
        self._pass_goes_on = True
        self._iterator.run_hooks(self.place.epoch, before=True, epoch_hooks=True)

    def _evaluate_one(self, split: Split, index: int) -> bool:
        """Take a step unless this rank's pass is over. Returns whether any rank's goes on."""
        iterator = self._iterator
        if self._pass_goes_on:
            iterator._batch_step = index
            thunk = partial(self._run_step, split, index, True)
            results = {"global_step": iterator.get_global_step(), split.name: thunk}
            self._was_run.clear()
            iterator.run_hooks(index, results=results, before=False, epoch_hooks=True)
            ran = bool(self._was_run)
            self._evaluation_ran |= ran
            self._pass_goes_on = ran and index + 1 < split.length and not split.is_new_epoch
        return bool(self._ranks.allreduce_max([self._pass_goes_on])[0])

    def _end_evaluation(self) -> None:
        wanted = self._iterator.epoch_hooks or self.test_mode
        if wanted and not self._evaluation_ran and not self._warned:
            step = self._iterator.get_global_step()
            self._warn_of_idling(f"The evaluation at step {step}", "epoch_hooks")
        self._evaluation_ran = False

    def _run_step(self, split: Split, index: int, evaluating: bool) -> Any:
        iterator = self._iterator
        self._was_run.add(split.name)
        iterator._split = split.name
        batch = split.draw()
        feeds = split.arrange(iterator.make_feeds(batch))
        iterator.run_hooks(index, self._ops, feeds, batch, before=True, epoch_hooks=evaluating)
        return iterator.run(self._ops, feed_dict=feeds)

    def _reset(self, split: Split) -> None:
        for callback in self.before_reset:
            callback(split)
        split.reset(self.place.epoch)

    def _warn_of_idling(self, what: str, hooks: str) -> None:
        self._warned = True
        if self._ranks.rank == 0:
            logger.warning(
                "%s ran nothing. A step runs only if a hook retrieves its results, and hooks are "
                "called only when the global step is a multiple of hook_freq, which is %s. To run "
                "every step, set hook_freq=1 and put an ExpandHook with interval=1 in %s.",
                *(what, self._iterator.hook_freq, hooks),
            )


def _checked_ops(ops: Any) -> Any:
    def check(path: str, op: Any) -> None:
        if not callable(op):
            raise TypeError(
                f"step_ops() returned {op!r:.60}{f' at {path!r}' if path else ''}, which cannot be "
                "called. Return a callable, or dicts and lists of them."
            )

    walk(ops, check, pass_key=True)
    return ops
