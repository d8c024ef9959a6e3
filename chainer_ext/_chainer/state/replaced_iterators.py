"""The iterators that the run has put in the place of the updater's, as for a growing batch size."""

from __future__ import annotations

from typing import Any, Mapping

import numpy
from chainer.iterators import SerialIterator, ShuffleOrderSampler

from chainer_ext._chainer import layout, loaders
from chainer_ext._state.changes import Changes
from chainer_ext._state.gaps import BY_START
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_ADVICE = "Set the iterator's batch_size instead, or make the new iterator before the resume."


class ReplacedIterators(Stateful):
    """One comes back if the script has made it, or if it is a ``SerialIterator`` of its data.

    Its position is in the updater's own keys. So it is put in place by `check`, which must come
    before the check of those keys.

    Args:
        scripted: Filled, by name, with the script's iterators, once another may be in their place.
    """

    def __init__(self, updater: Any, changes: Changes, scripted: dict[str, Any]) -> None:
        self._updater, self._gaps, self._scripted = updater, changes.gaps, scripted
        self._baseline = changes.first_values.baseline

    def start(self) -> None:
        """Call this when the script has handed over to ``trainer.run()``."""
        for name, iterator in layout.iterators(self._updater).items():
            self._scripted.setdefault(name, iterator)

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        states = {
            name: self._describe(iterator, self._scripted[name])
            for name, iterator in layout.iterators(self._updater).items()
            if self._scripted.get(name, iterator) is not iterator
        }
        for name, state in states.items():
            if "path" not in state and "dataset" not in state:
                self._gaps.add(f"iterator {name!r} (a new {state['class']})", _ADVICE, BY_START)
        return states

    def check(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        before, noted = layout.iterators(self._updater), dict(self._scripted)
        if saved is None or not before:
            return

        def undo(kind: object, *_: object) -> None:
            if kind is not None:
                self._updater._iterators.update(before)
                self._scripted.clear()
                self._scripted.update(noted)

        loading.undo.push(undo)
        for name, present in before.items():
            wanted = self._scripted.get(name, present)
            if name in saved:
                wanted = self._make(saved[name], self._scripted.setdefault(name, present))
            if wanted is not None:
                self._updater._iterators[name] = wanted
            elif "path" in saved[name] or "dataset" in saved[name]:  # Else it is a gap.
                loading.warnings.append(
                    f"The script no longer makes the iterator that the run had put in the place of "
                    f"{name!r}, so it goes on with its own."
                )

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        for name, iterator in layout.iterators(self._updater).items():
            if saved and name in saved and iterator is not self._scripted[name]:
                if saved[name]["batch_size"] is not None:
                    iterator.batch_size = saved[name]["batch_size"]
                loaders.restart(iterator)

    def _describe(self, iterator: Any, scripted: Any) -> dict[str, Any]:
        known, size = self._baseline.by_id, getattr(iterator, "__dict__", {}).get("batch_size")
        state = {"class": type(iterator).__name__, "batch_size": size}
        if id(iterator) in known:
            return {**state, "path": known[id(iterator)].path}
        if type(iterator) is not SerialIterator:
            return state
        dataset, sampler = iterator.dataset, iterator.order_sampler
        is_same = dataset is getattr(scripted, "dataset", None)
        shuffles = type(sampler) is ShuffleOrderSampler and sampler._random is _global_generator()
        if (is_same or id(dataset) in known) and (shuffles or sampler is None):
            state["dataset"] = None if is_same else known[id(dataset)].path
            state.update(repeat=iterator.repeat, shuffle=shuffles)
        return state

    def _make(self, state: Mapping[str, Any], scripted: Any) -> Any:
        if "path" in state:
            found = self._baseline.find(state["path"])
            return found if type(found).__name__ == state["class"] else None
        if "dataset" not in state:
            return None
        path = state["dataset"]
        dataset = self._baseline.find(path) if path else getattr(scripted, "dataset", None)
        if dataset is None:
            return None
        arguments = dataset, state["batch_size"], state["repeat"]
        if not state["shuffle"]:
            return SerialIterator(*arguments, shuffle=False)
        # A check must draw no random numbers.
        iterator = SerialIterator(*arguments, order_sampler=lambda order, _: order)
        iterator.order_sampler = ShuffleOrderSampler()
        return iterator


def _global_generator() -> Any:
    return numpy.random.mtrand._rand
