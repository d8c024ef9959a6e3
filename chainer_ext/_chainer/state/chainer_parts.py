"""The parts for the Chainer objects that a baseline has found, and what watches them in a run."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import chainer

from chainer_ext._chainer import layout, loaders, saved_files
from chainer_ext._chainer.cuda_random import CudaRandom
from chainer_ext._chainer.state.config import ConfigState
from chainer_ext._chainer.state.data import DataState
from chainer_ext._chainer.state.gradients import Gradients
from chainer_ext._chainer.state.graphs import Graphs
from chainer_ext._chainer.state.held import HeldObjects
from chainer_ext._chainer.state.hooks import HookState
from chainer_ext._chainer.state.inputs import Inputs
from chainer_ext._chainer.state.recipe import Recipe
from chainer_ext._chainer.state.replaced_optimizers import ReplacedOptimizers, optimizers_in
from chainer_ext._chainer.state.tracked import TrackedObjects
from chainer_ext._state.baseline import Baseline
from chainer_ext._state.changes import Changes
from chainer_ext._state.generators import CudaSeeds
from chainer_ext._state.holders import Kind, Role
from chainer_ext._state.stateful import Notes, Stateful, Value


class ChainerParts:
    """Made when the baseline is first noted.

    Args:
        saved_by_loop: Returns the objects whose ``serialize`` the loop's own parts call.
        is_plain_loop: Whether the script may go on setting up after the first safe point.

    Attributes:
        gradients: The watches on the gradients of the loop's own optimizers.
        cuda: What seeds the devices, if there are any to seed.
    """

    def __init__(
        self,
        baseline: Baseline,
        changes: Changes,
        data: DataState,
        saved_by_loop: Callable[[], list[Any]],
        is_plain_loop: bool,
    ) -> None:
        self.tracked = TrackedObjects({}, "", [], False)
        self.inputs = Inputs(changes)
        self.seeds = CudaSeeds()
        self.gradients: list[Gradients] = []
        self.cuda: CudaRandom | None = None
        self.is_yet_to_fork: Callable[[], bool] = bool
        self._baseline, self._changes, self._data = baseline, changes, data
        self._saved_by_loop = saved_by_loop
        self._held = HeldObjects(baseline, changes, self._saved)
        self._graphs = Graphs(baseline, changes.gaps)
        self._watches: list[Gradients | CudaRandom] = []
        self._hooks, self._config = HookState(changes, is_plain_loop), ConfigState(is_plain_loop)
        self._is_noted = self._has_begun = self._is_first_step = False
        saved_files.watch_save_npz()

    def note(
        self,
        prefix: str,
        needs_all: bool,
        iterators: Mapping[str, Any],
        own_optimizers: Callable[[], Mapping[str, Any]],
    ) -> None:
        """Call this whenever the baseline has grown, with what the loop itself holds."""
        if not self._is_noted:
            self._is_noted = True
            objects = self._baseline.of_kind(Kind.SERIALIZABLE, Role.TRACKED)
            self.tracked = TrackedObjects(objects, prefix, self._saved_by_loop(), needs_all)
            self._changes.elsewhere = objects
            self._recipe = Recipe(self._baseline, self._optimizers())
            self._replaced = ReplacedOptimizers(
                lambda: {**own_optimizers(), **optimizers_in(self._baseline)}, self._changes.gaps
            )
        # A hook that is first seen after the start is the run's, and no part of the baseline.
        optimizers = [] if self._has_begun else self._optimizers()
        hooks = {
            f"hook:{number}:{name}": hook
            for number, optimizer in enumerate(optimizers)
            for name, hook in layout.hooks(optimizer).items()
        }
        ours = {"chainer:hooks": self._hooks, "chainer:config": self._config}
        self._baseline.add({Role.OWN: {**hooks, **ours}})
        named = {**iterators, **self.tracked.iterators}
        held = [it for it in self._held.find().values() if isinstance(it, chainer.dataset.Iterator)]
        for iterator in [*named.values(), *held]:
            loaders.adopt(iterator)
        self.inputs.add({name: layout.unwrap_iterator(it) for name, it in named.items()}, held)
        self._data.add_iterators(self.inputs.iterators)

    def parts(self) -> dict[str, Stateful]:
        return {
            "held": self._held,
            "inputs": self.inputs,
            "graphs": self._graphs,
            "recipe": self._recipe,
            "replaced_optimizers": self._replaced,
            "run/cuda_seed": Value.attribute(self.seeds, "base"),
            "run/cuda_devices": Value.attribute(self.seeds, "devices"),
        }

    def parameters(self) -> dict[str, Any]:
        """Return the parameters of the loop's and the tracked links, by name."""
        own = [obj for obj in self._saved_by_loop() if isinstance(obj, chainer.Link)]
        links = {**{f"#{n}": link for n, link in enumerate(own)}, **self.tracked.links}
        return {path + at: it for path, link in links.items() for at, it in link.namedparams()}

    def held_links(self) -> dict[str, Any]:
        """Return the links that the loop holds and does not train, such as a teacher."""
        return {at: it for at, it in self._held.find().items() if isinstance(it, chainer.Link)}

    def parameter_objects(self) -> list[Any]:
        return [it for param in self.parameters().values() for it in (param, param.raw_array)]

    def old_roots(self) -> dict[str, Any]:
        """Return each link and hook under the names that earlier releases gave it."""
        roots: dict[str, Any] = {}
        for path, obj in {**self._held.find(), **self.tracked.objects}.items():
            if isinstance(obj, chainer.Link):
                for start in ("model", "link", "held"):
                    roots.update((f"{start}:{path}{at}", link) for at, link in obj.namedlinks())
            elif isinstance(layout.unwrap(obj), chainer.Optimizer):
                roots.update((f"hook:{path}:{at}", it) for at, it in layout.hooks(obj).items())
        return roots

    def config(self) -> Mapping[str, Any]:
        """Return the values of the configuration that have changed since the start."""
        return self._config.changes().get("values", {}) if self._config.has_started else {}

    def start(self) -> None:
        """Take the hooks and the configuration as they are now for the script's."""
        self._hooks.start()
        self._config.start()

    def begin(self, notes: Notes) -> None:
        """Start to watch, at the first safe point."""
        self._has_begun = self._is_first_step = True
        if self._changes.first_values.caches_are_state:
            for iterator in self.inputs.iterators.values():
                loaders.load_without_threads(iterator)
        links = [*self._saved(), *self._held.find().values()]
        params = (p for link in links if isinstance(link, chainer.Link) for p in link.params())
        cuda = CudaRandom(params, self.seeds, self.is_yet_to_fork)
        notes.warnings.extend(cuda.warnings())
        self.cuda = cuda if cuda.is_active else None
        gradients = [*self.gradients, *self._held.gradients(), *self.tracked.gradients]
        for watch in gradients:
            watch.start()
        self._watches = [*gradients]
        if self.cuda is not None:
            self.cuda.observe()
            self._watches.append(self.cuda)
        self._graphs.search()

    def observe(self) -> bool:
        """Note what the last step did. Returns whether to wait for a graph to be cut."""
        if self._is_first_step:
            self._is_first_step = False
            self._config.after_first_step()
        for watch in self._watches:
            watch.observe()
        return self._graphs.is_active and self._graphs.observe()

    def close(self) -> None:
        if self.cuda is not None:
            self.cuda.close()

    def _saved(self) -> list[Any]:
        return [*self._saved_by_loop(), *self.tracked.objects.values()]

    def _optimizers(self) -> list[Any]:
        return [obj for obj in self._saved() if isinstance(layout.unwrap(obj), chainer.Optimizer)]
