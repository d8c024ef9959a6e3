"""The randomness around a loop: its generators, its random splits, and its datasets' sizes."""

from __future__ import annotations

import sys
from typing import Any, Callable, Mapping

import numpy

from chainer_ext._chainer.state.made_from_splits import computed_values, find_copy
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state import generators
from chainer_ext._state.baseline import script_generators
from chainer_ext._state.changes import Changes
from chainer_ext._state.holders import Kind, Role
from chainer_ext._state.stateful import Loading, Notes, Stateful
from chainer_ext._store import tree


class DataState(Stateful):
    """They are restored whether or not the run has changed them, as few scripts seed them all.

    Args:
        old_roots: Returns further starts of the paths in snapshots of earlier releases.

    Attributes:
        is_split_again: Whether a resume has given a split another order than the script had.
        may_resize: The names of the iterators whose datasets may get another size.
    """

    def __init__(self, changes: Changes, old_roots: Callable[[], Mapping[str, Any]]) -> None:
        self.is_split_again = False
        self.may_resize: set[str] = set()
        self._changes, self._baseline = changes, changes.first_values.baseline
        self._old_roots = old_roots
        self._iterators: dict[str, Any] = {}
        self._scripted_sizes: dict[str, int] = {}
        self._computed: dict[str, int] | None = None
        self._file = ""

    def note_script(self) -> None:
        """Call this whenever the baseline has grown."""
        if self._computed is None and any(it._order is not None for it in self.splits().values()):
            self._computed = computed_values(self._changes.first_values)

    def add_iterators(self, iterators: Mapping[str, Any]) -> None:
        self._iterators.update(iterators)
        self._scripted_sizes = {**self.sizes(), **self._scripted_sizes}

    def sizes(self) -> dict[str, int]:
        """Return, by name, the size of each iterator's dataset, if it has one."""
        datasets = {name: getattr(it, "dataset", None) for name, it in self._iterators.items()}
        return {name: len(it) for name, it in datasets.items() if hasattr(it, "__len__")}  # type: ignore[arg-type]

    def generators(self, *roles: Role) -> dict[str, Any]:
        """Return the script's global generators and those with these roles, by path."""
        own = (pair for pair in script_generators() if generators.has_own_state(pair[1]))
        return {**self._baseline.of_kind(Kind.GENERATOR, *roles), **dict(own)}

    def splits(self) -> dict[str, Any]:
        """Return what ``scatter_dataset`` and ``split_dataset_random`` have made, by path."""
        kind = getattr(sys.modules.get("chainer.datasets"), "SubDataset", ())
        holders = self._baseline.holders.items()
        return {path: it.obj for path, it in holders if issubclass(type(it.obj), kind)}

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        splits, computed = self.splits().items(), (self._computed or {}).items()
        return {
            "sizes": self.sizes(),
            "scripted_sizes": dict(self._scripted_sizes),
            "computed": {at: it for at, it in computed if at not in self._changes.written},
            "splits": {at: numpy.asarray(it._order) for at, it in splits if it._order is not None},
            **generators.capture(self.generators(Role.OWN, Role.DATA)),
        }

    def check(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        self._file = loading.source.name
        if splits := [] if loading.live else self._other_splits(saved):
            assert saved is not None
            was, now = saved.get("computed", {}), self._computed or {}
            changed = (path for path in now if was.get(path, now[path]) != now[path])
            if name := next(filter(None, map(find_copy, splits)), None) or next(changed, None):
                loading.made_from_split.append(name)
        for name, size in self._other_sizes(saved).items() if saved else []:
            assert saved is not None
            if saved.get("scripted_sizes", {}).get(name) != self._scripted_sizes[name]:
                raise SnapshotError(
                    f"{self._file} does not fit: the dataset size of iterator {name!r} is "
                    f"{saved['sizes'][name]} in the file and {size} here. Resume with the same "
                    "data, or start a new run and load only the model with load_npz."
                )
            # The run itself resized it. `restore_again` will see whether that is restored.
            _make_room_for_order(self._iterators[name], name, loading)

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is not None:
            if self._other_splits(saved):
                self.is_split_again = True
                loading.messages.append(
                    "The data is split as in the snapshot again. What the script has computed "
                    "from its parts, such as a mean, is not: give the split a seed."
                )
            self.restore_splits(saved["splits"])
            self.restore_generators(saved)

    def restore_again(self, saved: Mapping[str, Any] | None, notes: Notes) -> None:
        if saved is None:
            return
        self.restore_splits(saved["splits"])
        if lost := self.restore_generators(saved):
            notes.warnings.append(generators.not_restored(lost))
        for name, size in self._other_sizes(saved).items():
            if saved["sizes"][name] != saved.get("scripted_sizes", saved["sizes"]).get(name):
                raise SnapshotError(
                    f"{self._file} does not fit: the run had changed the dataset size of iterator "
                    f"{name!r} to {saved['sizes'][name]}, and here it is {size}. Resize it again "
                    "in the serialize or initialize method of the extension that did."
                )

    def restore_generators(self, state: Mapping[str, Any]) -> list[str]:
        """Restore what ``generators.capture`` returned. Returns the paths that are not there."""
        found, roots = self.generators(*Role), {}
        if state["generators"].keys() - found.keys():
            roots = {**self._old_roots(), **self._baseline.roots}
        return generators.restore(state, found, {**roots, "__main__": sys.modules["__main__"]})

    def restore_splits(self, orders: Mapping[str, Any]) -> None:
        for path, order in orders.items():
            split = self._baseline.find(path)
            # Resharding gives an order also to a split that the script makes without one.
            if hasattr(split, "_order") and len(split._dataset) == len(order):
                # The other parts of the split, such as the test set, share this array.
                if isinstance(split._order, numpy.ndarray) and split._order.flags.writeable:
                    split._order[...] = order
                else:
                    split._order = order

    def _other_splits(self, saved: Mapping[str, Any] | None) -> list[Any]:
        orders = saved["splits"] if saved else {}
        return [
            split
            for path, split in self.splits().items()
            if path in orders and split._order is not None
            if not numpy.array_equal(split._order, orders[path])
        ]

    def _other_sizes(self, saved: Mapping[str, Any]) -> dict[str, int]:
        return {
            name: size
            for name, size in self.sizes().items()
            if name not in self.may_resize and saved["sizes"].get(name, size) != size
        }


def _make_room_for_order(iterator: Any, name: str, loading: Loading) -> None:
    """Chainer loads an iterator's order into the array that it has, so give that the saved size."""
    state = getattr(iterator, "_state", None)
    keys = (f"updater/iterator:{name}/order", f"{name}/order")
    member = next(filter(None, map(loading.source.members.get, keys)), None)
    if member is not None and state is not None and getattr(state, "order", None) is not None:
        iterator._state = state._replace(order=numpy.zeros(member.shape, state.order.dtype))
        loading.undo.push(lambda kind, *_: setattr(iterator, "_state", state) if kind else None)
