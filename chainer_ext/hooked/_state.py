"""What a hooked loop adds to the list of parts. Each ``SnapshotHook`` has such a state."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Mapping
from urllib.parse import quote

from chainer_ext._chainer.state.run_state import RunState
from chainer_ext._engine import resuming
from chainer_ext._engine.engine import Engine
from chainer_ext._engine.loop import Restored
from chainer_ext._mpi.ranks import Ranks
from chainer_ext._mpi.shards import Shard
from chainer_ext._state import baseline, stateful, walk
from chainer_ext._state.holders import Kind, Role
from chainer_ext._state.stateful import Loading, Notes, Stateful, Value
from chainer_ext._store import tree
from chainer_ext._store.formats import UPGRADE_TO_LOAD, require_known_format
from chainer_ext.hooked._data_position import DataPosition
from chainer_ext.hooked._epoch_loop import EpochLoop
from chainer_ext.hooked._interface import HookedIterator
from chainer_ext.hooked._interval_hooks import with_children
from chainer_ext.hooked._splits import ChainerSplit

VERSION = 2


class HookedState(RunState):
    """The hook's ``objects`` are tracked as one dict, so a step may replace what is in it.

    The splits come only with ``iterate``, so `restore_position` is the second half of a resume.

    Attributes:
        commands: Returns what the ``CommandsHook`` has to save, if there is one.
    """

    def __init__(self, iterator: HookedIterator, objects: dict[str, Any]) -> None:
        super().__init__(needs_all=True)
        self.tracked[""] = objects
        self.commands: Callable[[], object] = lambda: None
        self._iterator = iterator
        self._epochs: EpochLoop | None = None
        self._position: DataPosition | None = None

    def attach(self, epochs: EpochLoop) -> None:
        """Follow the splits of this call of ``iterate``."""
        if epochs is not self._epochs:
            self._epochs = epochs
            self._position = DataPosition(self._hooks(), self.data, epochs.splits)
            epochs.observers.append(self._position)

    def roots(self) -> dict[Role, dict[str, Any]]:
        iterator = self._iterator
        seen: dict[str, int] = {}
        own: dict[str, Any] = {"loop": iterator, "model": iterator.model}
        for hook in self._hooks():
            kind = type(hook).__name__
            seen[kind] = seen.get(kind, -1) + 1
            own[f"hook:{kind}:{seen[kind]}"] = hook
        data = {f"dataset:{name}": dataset for name, dataset in iterator.datasets.items()}
        for name, split in self._epochs.splits.items() if self._epochs else ():
            if isinstance(split, ChainerSplit):
                own[f"split:{name}"] = vars(split.source).get("actual_iterator", split.source)
            else:  # Its position is restored by drawing batches again.
                data.update(walk.find(split.source, f"split:{name}", baseline.is_random, {}))
        return {Role.OWN: own, Role.DATA: data}

    def iterators(self) -> dict[str, Any]:
        return {
            name if name == "train" else f"split/{name}": split.source
            for name, split in (self._epochs.splits.items() if self._epochs else ())
            if isinstance(split, ChainerSplit)
        }

    def saved_by_loop(self) -> list[Any]:
        tracked = self.chainer.tracked.objects.values() if self.chainer else ()
        return [it for it in self.iterators().values() if all(it is not own for own in tracked)]

    def old_roots(self) -> dict[str, Any]:
        splits = self._epochs.splits.items() if self._epochs else ()
        sources = {f"split:{name}": split.source for name, split in splits}
        return {**super().old_roots(), **sources, "objects": self.tracked[""]}

    def parts(self) -> Mapping[str, Stateful]:
        epochs, position = self._epochs, self._position
        return {
            **super().parts(),
            "counters": Value(self._read_counters, self._write_counters),
            "place": _restored_later(lambda: epochs and dataclasses.asdict(epochs.position)),
            "position": _restored_later(lambda: position and position.capture()),
            "extras/commands": _restored_later(self.commands),
            "version": _Version(),
        }

    def upgrade(self, document: dict[str, Any]) -> None:
        """Version 1 had one entry for all of Chainer's objects, and none for plain arrays."""
        if document.get("version") != 1:
            return
        old, serialized = document.pop("objects"), {}
        for path in self.chainer.tracked.objects if self.chainer and old else ():
            entry = serialized[path] = {"scalar_types": old["scalar_types"], "links": old["links"]}
            if path in old["optimizers"]:
                hooks = [
                    it for it in old["hyperparams"].get("hooks", ()) if it.startswith(path + ":")
                ]
                entry["hyperparams"] = {**old["hyperparams"], "hooks": hooks}
                if "hooks" not in old["hyperparams"]:
                    del entry["hyperparams"]["hooks"]
                entry["optimizers"] = {path: old["optimizers"][path]}
                entry["gradients"] = old.get("gradients", {}).get(quote(path, safe=""))
        arrays = self.baseline.of_kind(Kind.ARRAY, Role.TRACKED)
        outline = {path: [Kind.ARRAY.value, type(it).__name__, None] for path, it in arrays.items()}
        values = {"format": 1, "pickled": "", "outline": outline}
        document["tracked"] = {"chainer": serialized, "values": values}
        document["data"] = {"sizes": {}, "splits": {}, **document["position"]["chance"]}
        document["run"] = {name: old.get(name) for name in ("cuda_seed", "cuda_devices")}

    def begin(self, document: Mapping[str, Any], notes: Notes) -> None:
        self.note_script()
        self.data.may_resize = set(self.iterators())  # `check_data` looks at them.
        self.set_up.before_initializers()
        self.changes.before_initializers()
        super().begin(document, notes)

    def check_data(self, restored: Restored) -> list[str]:
        """Refuse training data of another size. Returns the objections to other examples."""
        assert self._position is not None and self._epochs is not None
        saved = restored.document["position"]
        if "is_resharded" in restored.document:
            self._position.move(saved, self._epochs)
            return []
        self._position.check(saved, restored.path)
        loading = Loading(Shard(restored.path, {}))
        if self.chainer is not None:
            self.chainer.inputs.check(restored.document.get("inputs"), loading)
        return resuming.other_data(restored.path, loading)

    def restore_position(
        self, restored: Restored, engine: Engine, between_steps: Callable[[], None]
    ) -> None:
        """Move the loop and its splits to where the snapshot was taken.

        A hook may hold what no snapshot can, such as an open file. So the start of the current
        pass is replayed, with the random numbers that it drew then. What the replay does to the
        saved state is undone, since in the unbroken run it happened only once.
        """
        epochs, data, saved = self._epochs, self._position, restored.document["position"]
        assert epochs is not None and data is not None
        position = epochs.position
        if position.split is not None and position.split not in epochs.splits:
            position.split, position.batch, position.begun = next(iter(epochs.splits)), 0, False
        if self.chainer is not None:  # The resume came before the splits were known.
            inputs = Loading(Shard(restored.path, {}))
            self.chainer.inputs.restore(restored.document.get("inputs"), inputs)
        data.restore_data(saved)
        parts = RunState.parts(self)
        before = stateful.copy_of(parts)
        if position.begun:
            data.restore_start_of_pass(saved, position.split)
            engine.reseed()
            epochs.replay_pass(between_steps)
        data.restore(saved)
        loading = Loading(before, allow_pickle=True, live=True)
        loading.is_undo = True
        stateful.restore(Ranks(), parts, stateful.read_document(before), loading)
        data.restore_intervals(saved["chance"])

    def _hooks(self) -> list[Any]:
        return with_children([*self._iterator.hooks, *self._iterator.epoch_hooks])

    def _read_counters(self) -> tuple[int, int, str | None]:
        return self._iterator._epoch_step, self._iterator._batch_step, self._iterator._split

    def _write_counters(self, saved: tuple[int, int, str | None]) -> None:
        self._iterator._epoch_step, self._iterator._batch_step, self._iterator._split = saved


def _restored_later(capture: Callable[[], object]) -> Value:
    return Value(capture, lambda saved: None)


class _Version(Stateful):
    """The format of the other parts. As the last part, it is checked first."""

    def capture(self, arrays: tree.Arrays) -> int:
        return VERSION

    def check(self, saved: int, loading: Loading) -> None:
        require_known_format(
            f"{loading.source.name} has loop format", saved, VERSION, UPGRADE_TO_LOAD
        )

    def restore(self, saved: int, loading: Loading) -> None:
        pass
