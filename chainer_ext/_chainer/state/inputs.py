"""What the script gave the iterators, so that a resume can say what differs from the snapshot."""

from __future__ import annotations

from typing import Any, Mapping

import numpy

from chainer_ext._chainer import loaders
from chainer_ext._state import fingerprint
from chainer_ext._state.changes import Changes
from chainer_ext._state.holders import Role
from chainer_ext._state.stateful import Loading, Notes, Stateful
from chainer_ext._store import tree

_SETTINGS = {"batch_size": "batch size", "seed": "seed"}


class Inputs(Stateful):
    """Add each iterator before a restore or a step has changed it and its dataset.

    Attributes:
        iterators: By name. An evaluator's has a slash in it, and may get other examples.
    """

    def __init__(self, changes: Changes) -> None:
        self.iterators: dict[str, Any] = {}
        self._changes, self._baseline = changes, changes.first_values.baseline
        self._others: list[Any] = []
        self._scripted: dict[str, dict[str, int]] = {}
        self._examples: dict[str, tuple[Any, dict[str, str]]] = {}

    def add(self, iterators: Mapping[str, Any], others: list[Any]) -> None:
        """Note new iterators. The ``others`` are only restarted after a restore."""
        self._others = others
        for name, iterator in iterators.items():
            if self.iterators.get(name) is not iterator:
                self.iterators[name], dataset = iterator, getattr(iterator, "dataset", None)
                self._scripted[name] = _settings(iterator)
                self._examples[name] = dataset, fingerprint.of_dataset(dataset)

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        return {
            name: {
                "class": type(iterator).__name__,
                "examples": self._unchanged_examples(name),
                "scripted": self._scripted[name],
                "settings": _settings(iterator),
            }
            for name, iterator in self.iterators.items()
        }

    def check(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        for name, state in (saved or {}).items():
            if name not in self.iterators or loading.live:
                continue
            if fingerprint.differ(state["examples"], self._examples[name][1]):
                if self._is_evaluators(name):
                    loading.warnings.append(f"The dataset of iterator {name!r} has other examples.")
                else:
                    loading.other_data.append(f"iterator {name!r}")
            loading.hyperparams += [
                f"the {_SETTINGS[key]}"
                for key, now in self._scripted[name].items()
                if state["scripted"].get(key, now) != now and not self._is_evaluators(name)
            ]

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        for name, iterator in self.iterators.items():
            state = (saved or {}).get(name)
            if state is None:
                continue
            for key, scripted in self._scripted[name].items():
                was = state["settings"].get(key, scripted)
                if was != state["scripted"].get(key, was):  # The run had changed it.
                    setattr(iterator, key, was)
                    continue
                vars(iterator)[key] = scripted
                if was != scripted:
                    loading.messages.append(
                        f"The {_SETTINGS[key]} of iterator {name!r} is now {scripted}, as the "
                        f"script says; it was {was}."
                    )
        self.restore_again(saved, loading)

    def restore_again(self, saved: Any, notes: Notes) -> None:
        # Workers have a copy of the dataset, and of all that it refers to.
        for iterator in [*self.iterators.values(), *self._others]:
            loaders.restart(iterator)

    def _is_evaluators(self, name: str) -> bool:
        holder = self._baseline.by_id.get(id(self.iterators[name]))
        return "/" in name and not (holder and holder.role is Role.TRACKED)

    def _unchanged_examples(self, name: str) -> dict[str, str]:
        """Return the hashes of the columns that the run leaves alone."""
        dataset, hashes = self._examples[name]
        now, columns = fingerprint.of_dataset(dataset), fingerprint.columns(dataset)
        for path in [path for path in hashes if now.get(path) != hashes[path]]:
            del hashes[path]
            if path in columns and not self._is_saved(columns[path]):
                gap = f"the examples in {name}.dataset{path}"
                self._changes.gaps.add_for_good(gap, "Keep them in a list or an array.")
        return dict(hashes)

    def _is_saved(self, column: Any) -> bool:
        holder = self._baseline.by_id.get(id(column))
        if holder is None:  # The run has made it, unless it is a tuple, whose items have changed.
            return type(column) is not tuple
        is_seen = holder.path in self._changes.written or not holder.is_data
        return holder.role is Role.TRACKED or holder.is_cache or is_seen


def _settings(iterator: Any) -> dict[str, int]:
    attributes = getattr(iterator, "__dict__", {})
    keys = ["batch_size", "seed"] if type(iterator).__name__ == "SeededIterator" else ["batch_size"]
    return {k: attributes[k] for k in keys if isinstance(attributes.get(k), (int, numpy.integer))}
