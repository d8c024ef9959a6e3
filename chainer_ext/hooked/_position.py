"""What a loop's next batches and random numbers depend on: its splits, generators and intervals."""

from __future__ import annotations

import collections
import random
import sys
from typing import Any, Mapping

from chainer_ext._control import generators
from chainer_ext._storage.errors import SnapshotError
from chainer_ext.hooked._interval_hooks import IntervalHook
from chainer_ext.hooked._objects import Objects
from chainer_ext.hooked._splits import ChainerSplit, ListSplit, Split


class Position:
    """Captures and restores these for one rank.

    A split that cannot say where it is gets there again the way it first did: by a reset with
    the generators as they were then, and as many draws.
    """

    def __init__(
        self, iterator: Any, hooks: list[Any], objects: Objects, splits: Mapping[str, Split]
    ) -> None:
        self._objects = objects
        self._splits = splits
        self._intervals = [hook for hook in hooks if isinstance(hook, IntervalHook)]
        self._holders = {
            "script": sys.modules["__main__"],
            "loop": iterator,
            "model": iterator.model,
        }
        seen: collections.Counter[str] = collections.Counter()
        for hook in hooks:
            kind = type(hook).__name__
            self._holders[f"hook:{kind}:{seen[kind]}"] = hook
            seen[kind] += 1
        self._holders.update((f"split:{name}", split.source) for name, split in splits.items())
        for name, link in objects.chainers.links.items() if objects.chainers else ():
            self._holders.update((f"link:{name}{at}", part) for at, part in link.namedlinks())
        self._chainers = {n: s.source for n, s in splits.items() if isinstance(s, ChainerSplit)}
        self._data = None
        if self._chainers:
            from chainer_ext._chainer.data_state import DataState

            self._data = DataState(self._chainers, {})
        self._at_reset: dict[str, Any] = {}

    def warn_of_prefetching(self) -> None:
        if self._chainers:
            from chainer_ext._chainer.data_state import warn_of_prefetching

            warn_of_prefetching(self._chainers)

    def note_reset(self, split: Split) -> None:
        chance = self._capture_chance()
        if chance["data"] is not None:
            chance["data"]["splits"] = {}  # They are large, and never change.
        self._at_reset[split.name] = chance

    def capture(self) -> dict[str, Any]:
        splits = {
            name: {
                "length": split.length,
                "examples": _examples(split),
                "draws": split.draws,
                "own": self._own_state(split),
                "at_reset": self._at_reset.get(name),
            }
            for name, split in self._splits.items()
        }
        return {"chance": self._capture_chance(), "splits": splits}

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

    def restore(self, state: Mapping[str, Any], epoch: int) -> None:
        for name, split in self._splits.items():
            saved = state["splits"].get(name)
            if not saved or (saved["length"], saved["examples"]) != (
                split.length,
                _examples(split),
            ):
                continue
            self._at_reset[name] = saved["at_reset"]
            if saved["own"] and isinstance(split, ChainerSplit):
                from chainer_ext.hooked._chainer_objects import restore_iterator

                restore_iterator(split.source, saved["own"])
            elif not isinstance(split, ListSplit):
                if saved["at_reset"] is not None:
                    self.restore_chance(saved["at_reset"])
                    split.reset(epoch)
                split.skip(saved["draws"])
            split.draws = saved["draws"]
        self.restore_chance(state["chance"])

    def restore_chance(self, chance: Mapping[str, Any]) -> None:
        """Restore all but the splits' places."""
        if self._data is not None and chance["data"] is not None:
            self._data.restore(chance["data"])
        for name, generator in self._generators().items():
            kind, saved = chance["generators"].get(name, (None, None))
            if kind == type(generator).__name__:
                generators.set_state(generator, saved)
        generators.set_global_state(chance["global"])
        if len(chance["intervals"]) == len(self._intervals):
            for hook, saved in zip(self._intervals, chance["intervals"]):
                hook._restore(saved)

    def _capture_chance(self) -> dict[str, Any]:
        return {
            "global": generators.get_global_state(),
            "generators": {
                name: (type(generator).__name__, generators.get_state(generator))
                for name, generator in self._generators().items()
            },
            "data": self._data and self._data.capture(),
            "intervals": [hook._capture() for hook in self._intervals],
        }

    def _generators(self) -> dict[str, Any]:
        found = {f"objects:{name}": g for name, g in self._objects.generators().items()}
        for name, holder in self._holders.items():
            attributes = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
            for key, value in attributes.items():
                if isinstance(value, generators.KINDS) and type(value) is not random.SystemRandom:
                    found[f"{name}.{key}"] = value
        return found

    def _own_state(self, split: Split) -> dict[str, Any]:
        if not isinstance(split, ChainerSplit):
            return {}
        from chainer_ext._chainer.saving import collect

        return collect(split.source)


def _examples(split: Split) -> int | None:
    dataset: Any = getattr(split.source, "dataset", None)
    return len(dataset) if hasattr(dataset, "__len__") else None
