"""The list of a hooked loop's parts: all that one rank needs to go on bit for bit."""

from __future__ import annotations

import dataclasses
from typing import Callable, Mapping

from chainer_ext._chainer.tracked import TrackedObjects
from chainer_ext._state.stateful import Loading, Stateful, Value
from chainer_ext._store import tree
from chainer_ext._store.formats import UPGRADE_TO_LOAD, require_known_format
from chainer_ext._store.record import Record
from chainer_ext.hooked._adapter import HookedAdapter
from chainer_ext.hooked._interface import HookedIterator

VERSION = 1


class HookedState:
    """The ``LoopState`` of a hooked loop.

    Args:
        adapter: That of the running loop. A save needs it, and a resume comes before it exists.
    """

    kind = "loop"
    unit = "step"

    def __init__(
        self,
        iterator: HookedIterator,
        objects: TrackedObjects,
        adapter: HookedAdapter | None = None,
    ) -> None:
        self._iterator = iterator
        self._objects = objects
        self._adapter = adapter

    def parts(self) -> Mapping[str, Stateful]:
        objects = self._objects
        return {
            **objects.parts("objects"),
            "counters": Value(self._read_counters, self._write_counters),
            "place": self._restored_in_iterate(lambda run: dataclasses.asdict(run.loop.position)),
            "position": self._restored_in_iterate(lambda run: run.data_position(objects).capture()),
            "extras": self._restored_in_iterate(
                lambda run: {name: capture() for name, capture in run.extras.items()}
            ),
            "version": _Version(),
        }

    def record(self, reason: str) -> Record:
        adapter = self._running()
        step, epochs = int(self._iterator.get_global_step()), int(adapter.loop.epochs_done)
        return Record(self.kind, step, epochs, reason, notes={"elapsed_time": adapter.elapsed_time})

    def weight_keys(self) -> Callable[[str], bool]:
        return self._objects.weight_keys()

    def _restored_in_iterate(self, capture: Callable[[HookedAdapter], object]) -> Value:
        """Return a part that needs the data, so that a ``Resumption`` restores it later."""
        return Value(lambda: capture(self._running()), lambda saved: None)

    def _running(self) -> HookedAdapter:
        assert self._adapter is not None
        return self._adapter

    def _read_counters(self) -> tuple[int, int, str | None]:
        return self._iterator._epoch_step, self._iterator._batch_step, self._iterator._split

    def _write_counters(self, saved: tuple[int, int, str | None]) -> None:
        self._iterator._epoch_step, self._iterator._batch_step, self._iterator._split = saved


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
