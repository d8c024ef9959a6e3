"""The state around the Chainer objects that a plain loop tracks. A trainer has the same parts."""

from __future__ import annotations

from typing import Any

import chainer

from chainer_ext._chainer import layout
from chainer_ext._chainer.cuda_random import CudaRandom
from chainer_ext._chainer.state.data import DataState, warn_of_prefetching
from chainer_ext._chainer.state.held import HeldObjects
from chainer_ext._chainer.state.inputs import Inputs
from chainer_ext._chainer.state.objects import TrackedChainerObjects
from chainer_ext._engine.engine import Restored
from chainer_ext._state.generators import CudaSeeds
from chainer_ext._state.stateful import Notes, Stateful, Value


class Surroundings:
    """Their datasets' generators and splits, their hooks, and the numbers drawn on CUDA."""

    def __init__(self, tracked: TrackedChainerObjects) -> None:
        objects = tracked.objects
        self._gradients = tracked.gradients
        self._iterators = {
            path: obj
            for path, obj in objects.items()
            if isinstance(layout.unwrap_iterator(obj), chainer.dataset.Iterator)
        }
        self._links = [obj for obj in objects.values() if isinstance(obj, chainer.Link)]
        links: dict[str, Any] = {}
        hooks: dict[str, Any] = {}
        for path, obj in objects.items():
            if isinstance(obj, chainer.Link):
                links.update((f"model:{path}{at}", link) for at, link in obj.namedlinks())
            elif isinstance(layout.unwrap(obj), chainer.Optimizer):
                hooks.update((f"hook:{path}:{at}", hook) for at, hook in layout.hooks(obj).items())
        self._inputs = Inputs(self._iterators)
        self._data = DataState(self._iterators, hooks, links, self._inputs.sizes)
        self._held = HeldObjects(dict, lambda: list(objects.values()))
        self._seeds = CudaSeeds()
        self._cuda = CudaRandom((p for link in self._links for p in link.params()), self._seeds)

    def parts(self) -> dict[str, Stateful]:
        return {
            "held": self._held,
            "inputs": self._inputs,
            "data": self._data,
            "run/cuda_seed": Value.attribute(self._seeds, "base"),
            "run/cuda_devices": Value.attribute(self._seeds, "devices"),
        }

    def begin(self, restored: Restored | None, notes: Notes) -> None:
        """Say what was not restored, and start to watch."""
        if restored is not None:
            self._held.apply(restored.document.get("held", {}), notes)
            notes.warnings.extend(self._data.apply(restored.document["data"]))
            self._data.require_sizes(restored.document["data"], restored.path)
        notes.warnings.extend(self._cuda.warnings())
        for watch in self._gradients:
            watch.start()
        if self._cuda.is_active:
            self._cuda.observe()

    def warn_of_prefetching(self) -> None:
        warn_of_prefetching(self._iterators)

    def observe_step(self) -> None:
        """Call this before each safe point but the first."""
        for watch in self._gradients:
            watch.observe()
        if self._cuda.is_active:
            self._cuda.observe()

    def reseed(self, step: int) -> None:
        if self._cuda.is_active:
            self._cuda.reseed(step)

    def close(self) -> None:
        self._cuda.close()
