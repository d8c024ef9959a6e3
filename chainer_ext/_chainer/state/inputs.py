"""What the script gave the iterators, so that a resume can say what differs from the snapshot."""

from __future__ import annotations

from typing import Any, Mapping

import numpy

from chainer_ext._chainer import fingerprint, layout
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_SETTINGS = {"batch_size": "batch size", "seed": "seed"}


class Inputs(Stateful):
    """Make it before a restore or a step has changed the iterators and their datasets.

    Attributes:
        sizes: By iterator, the size of the dataset as the script made it.
    """

    def __init__(self, iterators: Mapping[str, Any]) -> None:
        self._iterators = {name: layout.unwrap_iterator(it) for name, it in iterators.items()}
        self.sizes = layout.dataset_sizes(self._iterators)
        self._scripted = {name: _settings(it) for name, it in self._iterators.items()}
        self._examples = {
            name: fingerprint.of_dataset(self._iterators[name].dataset) for name in self.sizes
        }

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        return {
            name: {
                "class": type(iterator).__name__,
                "examples": self._examples.get(name),
                "scripted": self._scripted[name],
                "settings": _settings(iterator),
            }
            for name, iterator in self._iterators.items()
        }

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        for name, iterator in self._iterators.items():
            state = (saved or {}).get(name)
            if state is None:
                continue
            if state["examples"] != self._examples.get(name):
                loading.warnings.append(
                    f"The dataset of iterator {name!r} has other examples than when the snapshot "
                    "was taken, or has them in another order. If a split is not seeded, test data "
                    "is now leaking into the training."
                )
            for key, scripted in self._scripted[name].items():
                was = state["settings"].get(key, scripted)
                if was != state["scripted"].get(key, was):  # The run had changed it.
                    setattr(iterator, key, was)
                elif was != scripted:
                    loading.messages.append(
                        f"The {_SETTINGS[key]} of iterator {name!r} is now {scripted}, as the "
                        f"script says; it was {was}."
                    )
                else:
                    vars(iterator)[key] = scripted


def _settings(iterator: Any) -> dict[str, int]:
    attributes = getattr(iterator, "__dict__", {})
    keys = ["batch_size", "seed"] if type(iterator).__name__ == "SeededIterator" else ["batch_size"]
    return {k: attributes[k] for k in keys if isinstance(attributes.get(k), (int, numpy.integer))}
