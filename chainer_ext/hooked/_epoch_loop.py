"""The order of a loop: epochs of lazy steps, each followed by an evaluation pass over every split.

It knows nothing of signals or files. At each safe point it calls ``sync``.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
from functools import partial
from typing import Any, Callable, Protocol

from chainer_ext._log import logger
from chainer_ext._mpi.ranks import Ranks
from chainer_ext._store.retention import require_count
from chainer_ext.hooked._bars import BATCHES, EPOCHS, Bars
from chainer_ext.hooked._interface import HookedIterator
from chainer_ext.hooked._nesting import walk
from chainer_ext.hooked._splits import Split, open_splits, share_lengths


@dataclasses.dataclass
class LoopPosition:
    """Where a loop is. All ranks are always at the same position.

    Attributes:
        split: The split being evaluated, or ``None`` in training.
        batch: The number of steps of this pass that are done.
        begun: Whether the pass has had its reset and its ``before_epoch``.
    """

    epoch: int
    split: str | None = None
    batch: int = 0
    begun: bool = False


class Observer(Protocol):
    def note_reset(self, split: Split) -> None: ...

    def note_training(self) -> None: ...


class EpochLoop:
    """One call of ``iterate``. All ranks make it together.

    Attributes:
        length: The length that a command set. It overrides ``num_epochs`` and ``num_steps``.
        cut_short: Set it to skip the rest of the training. The epoch still ends as usual.
        results: The training step's, until the safe point after it has been passed.
        observers: Each is told before a split is reset, and before a training pass begins.
    """

    def __init__(
        self, iterator: HookedIterator, batches: Any, ranks: Ranks, sync: Callable[[], None]
    ) -> None:
        self._iterator = iterator
        self._ranks = ranks
        self._sync = sync
        self._ops = ranks.run_on_all(lambda: _checked_ops(iterator.step_ops()))
        self.splits = ranks.run_on_all(lambda: open_splits(batches))
        ranks.require_same([f"the split {name}" for name in self.splits])
        share_lengths(self.splits)
        self.test_mode = bool(iterator.config.get("test_mode"))
        # The ranks step together, so a shorter shard starts over.
        (self.per_epoch,) = ranks.allreduce_max([ranks.run_on_all(self._steps_per_epoch)])
        step = 0 if self.test_mode else int(iterator.get_global_step())
        self.position = LoopPosition(step // self.per_epoch, batch=step % self.per_epoch)
        self.length: tuple[int, str] | None = None
        self._require_same_length(step)
        self.cut_short = False
        self.results: dict[str, Any] | None = None
        self.observers: list[Observer] = []
        self.bars = Bars(iterator.desc, iterator.bar_pos, ranks.rank)
        self._was_run: set[str] = set()
        self._pass_goes_on = self._evaluation_ran = self._warned = False

    @property
    def epochs_done(self) -> float:
        """Epochs of training, with the part of the current one."""
        position = self.position
        return position.epoch + (
            min(position.batch / self.per_epoch, 1) if position.split is None else 1
        )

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
        if self.position.epoch >= epochs:
            return True
        return steps != math.inf and self._iterator.get_global_step() >= steps

    def is_finished(self) -> bool:
        """Say whether the training has reached its limit, with a step of this epoch still to go.

        At the end of an epoch, its evaluation comes first.
        """
        position = self.position
        return position.split is None and position.batch < self.per_epoch and self.is_at_limit()

    def run(self) -> None:
        """Go from ``position`` to the end."""
        position, names = self.position, list(self.splits)
        epochs, steps = self.limits()
        total = min(epochs, steps / self.per_epoch)
        self.bars.start(
            EPOCHS, "Epoch", position.epoch, None if total == math.inf else math.ceil(total)
        )
        # A resume in the middle of an evaluation cannot tell what its earlier passes ran.
        self._evaluation_ran = position.split is not None
        self._sync()
        while (
            position.begun
            or position.split is not None
            or not (self.cut_short or self.is_at_limit())
        ):
            self._iterator._epoch_step = position.epoch
            if position.split is None:
                self._train()
                following = names
            else:
                self._evaluate(self.splits[position.split])
                following = names[names.index(position.split) + 1 :]
            position.split, position.batch, position.begun = (
                following[0] if following else None,
                0,
                False,
            )
            if not following:
                position.epoch += 1
                self.bars.advance(EPOCHS)
                self._end_evaluation()
            self._sync()

    def replay_pass(self, between_steps: Callable[[], None]) -> None:
        """Repeat, for new hooks, the current pass's start and its evaluation steps so far."""
        position = self.position
        if position.split is None:
            self._iterator.run_hooks(position.epoch, before=True)
            return
        split = self.splits[position.split]
        self._begin_evaluation(split)
        for index in range(position.batch):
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

    def _require_same_length(self, step: int) -> None:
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
        iterator, position, was_run = self._iterator, self.position, self._was_run
        if not position.begun:
            self._reset(self.splits["train"])
            # Only a step at which the hooks fired can have drawn a batch.
            step = int(iterator.get_global_step())
            fired = sum(n % iterator.hook_freq == 0 for n in range(step - position.batch, step))
            self.splits["train"].skip(fired)
            position.begun = True
            for observer in self.observers:
                observer.note_training()
            iterator.run_hooks(position.epoch, before=True)
        steps = 0 if self.test_mode else self.per_epoch
        self.bars.start(BATCHES, "Batch", position.batch, steps)
        run_step, splits = self._run_step, list(self.splits.items())
        while position.batch < steps and not self.cut_short:
            index = iterator._batch_step = position.batch
            results: dict[str, Any] = {"global_step": iterator.get_global_step()}
            self.results = results
            for name, split in splits:
                results[name] = partial(run_step, split, index, False)
            was_run.clear()
            iterator.run_hooks(index, results=results, before=False)
            if "train" not in was_run and not self._warned:
                self._warn_of_idling(f"Training step {iterator.get_global_step()}", "hooks")
            iterator.increment_global_step()
            position.batch += 1
            if self.bars.shown:
                self.bars.advance(BATCHES)
            self._sync()
            # The results may hold a whole computational graph.
            del results
            self.results = None
        iterator.run_hooks(position.epoch, before=False)

    def _evaluate(self, split: Split) -> None:
        position = self.position
        if not position.begun:
            self._begin_evaluation(split)
            position.begun = True
        self.bars.start(BATCHES, split.name, position.batch, split.length)
        while self._evaluate_one(split, position.batch):
            position.batch += 1
            self.bars.advance(BATCHES)
            self._sync()
        self._iterator.run_hooks(position.epoch, before=False, epoch_hooks=True)

    def _begin_evaluation(self, split: Split) -> None:
        self._reset(split)
        self._pass_goes_on = True
        self._iterator.run_hooks(self.position.epoch, before=True, epoch_hooks=True)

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
        for observer in self.observers:
            observer.note_reset(split)
        split.reset(self.position.epoch)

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
