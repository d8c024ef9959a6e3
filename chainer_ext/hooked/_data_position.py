"""What a loop's next batches and random numbers depend on: its splits, generators and intervals."""

from __future__ import annotations

from typing import Any, Mapping

from chainer_ext._chainer.state.data import DataState
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state import generators
from chainer_ext._state.holders import Role
from chainer_ext.hooked._epoch_loop import EpochLoop
from chainer_ext.hooked._hook import Hook
from chainer_ext.hooked._interval_hooks import IntervalHook
from chainer_ext.hooked._splits import ChainerSplit, ListSplit, Split


class DataPosition:
    """Captures and restores these for one rank.

    A split with no state to save is restored by replay: it is reset with the generators as they
    were at its last reset, and then as many batches are drawn again.
    """

    def __init__(self, hooks: list[Hook], data: DataState, splits: Mapping[str, Split]) -> None:
        self._data, self._splits = data, splits
        self._intervals = [hook for hook in hooks if isinstance(hook, IntervalHook)]
        self._at_reset: dict[str, Any] = {}
        self._at_training: dict[str, Any] | None = None

    def note_reset(self, split: Split) -> None:
        self._at_reset[split.name] = self._capture_rng_state()

    def note_training(self) -> None:
        self._at_training = self._capture_rng_state()

    def capture(self) -> dict[str, Any]:
        splits = {
            name: {
                "length": split.length,
                "examples": _examples(split),
                "epoch": split.epoch,
                "draws": split.draws,
                "own": self._own_state(split),
                "order": split.order() if isinstance(split, ListSplit) else None,
                "at_reset": self._at_reset.get(name),
            }
            for name, split in self._splits.items()
        }
        intervals = {"intervals": [hook._capture() for hook in self._intervals]}
        return {"chance": intervals, "at_training": self._at_training, "splits": splits}

    def check(self, state: Mapping[str, Any], file: str) -> None:
        """Refuse a snapshot of other training data. Any other split may change."""
        saved, train = state["splits"]["train"], self._splits["train"]
        for what, was, now in [
            ("examples", saved["examples"], _examples(train)),
            ("batches", saved["length"], train.length),
        ]:
            if was != now and None not in (was, now):
                raise SnapshotError(
                    f"{file} does not fit: the split 'train' has {was} {what} in the file and "
                    f"{now} here. Resume with the same data, or call reset_global_step() after "
                    "resume() to start a new run from these weights."
                )

    def move(self, state: dict[str, Any], epochs: EpochLoop) -> None:
        """After a reshard, keep the fraction of the epoch, and start the splits in a new order."""
        position, was = epochs.position, state["splits"]["train"]["length"]
        if position.split is not None:
            position.batch, position.begun = 0, False
        elif position.begun:
            position.batch = min(
                position.batch * self._splits["train"].length // was, epochs.per_epoch
            )
            self._splits["train"].reset(position.epoch)
        state.update(splits={}, at_training=None, subsets={})

    def restore_data(self, state: Mapping[str, Any]) -> None:
        """Give each split the examples that it had. This comes before any batch is drawn."""
        self._data.restore_splits(state.get("subsets", {}))  # Only version 1 has them here.
        self._restore_orders(state)

    def restore_start_of_pass(self, state: Mapping[str, Any], split: str | None) -> None:
        """Set the generators as they were ahead of this split's evaluation, or of the training."""
        rng_state = (
            state.get("at_training") if split is None else state["splits"][split]["at_reset"]
        )
        if rng_state:
            self.restore_rng_state(rng_state)

    def restore(self, state: Mapping[str, Any]) -> None:
        self._at_training = state.get("at_training")
        self._restore_orders(state)
        for name, split in self._splits.items():
            saved = state["splits"].get(name)
            if not saved or (saved["length"], saved["examples"]) != (
                split.length,
                _examples(split),
            ):
                continue
            self._at_reset[name] = saved["at_reset"]
            if saved["own"] and isinstance(split, ChainerSplit):
                from chainer_ext._chainer.state.tracked import restore_iterator

                restore_iterator(split.source, saved["own"])
            elif not isinstance(split, ListSplit):
                if saved["at_reset"] is not None:
                    self.restore_rng_state(saved["at_reset"])
                    split.reset(saved["epoch"])
                split.skip(saved["draws"])
            split.epoch, split.draws = saved["epoch"], saved["draws"]

    def restore_rng_state(self, rng_state: Mapping[str, Any]) -> None:
        """Restore the generators and the intervals."""
        self._data.restore_generators(rng_state)
        self.restore_intervals(rng_state)

    def restore_intervals(self, rng_state: Mapping[str, Any]) -> None:
        if len(rng_state["intervals"]) == len(self._intervals):
            for hook, saved in zip(self._intervals, rng_state["intervals"]):
                hook._restore(saved)

    def _restore_orders(self, state: Mapping[str, Any]) -> None:
        for name, split in self._splits.items():
            order = state["splits"].get(name, {}).get("order")
            if order is not None and isinstance(split, ListSplit):
                split.reorder(order)

    def _capture_rng_state(self) -> dict[str, Any]:
        return {
            **generators.capture(self._data.generators(*Role)),
            "intervals": [hook._capture() for hook in self._intervals],
        }

    def _own_state(self, split: Split) -> dict[str, Any]:
        if not isinstance(split, ChainerSplit):
            return {}
        from chainer_ext._chainer.saving import collect

        return collect(split.source)


def _examples(split: Split) -> int | None:
    dataset: Any = getattr(split.source, "dataset", None)
    return len(dataset) if hasattr(dataset, "__len__") else None
