"""What ``track`` has been given, as parts of a snapshot. Chainer is imported only if needed."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Callable, Mapping

from chainer_ext._run.originals import Kind, Originals
from chainer_ext._run.stateful import Stateful
from chainer_ext._run.tracked_values import TrackedValues

if TYPE_CHECKING:
    from chainer_ext._chainer.state.objects import TrackedChainerObjects


class Tracker:
    """Collects the tracked objects of one run.

    Args:
        prefix: The start of the keys of their arrays.
        saved_elsewhere: Returns Chainer's objects that the snapshot holds in any case.

    Attributes:
        values: The part for all but Chainer's objects.
        chainer_objects: The part for those, once there is one.
    """

    def __init__(self, prefix: str, saved_elsewhere: Callable[[], list[Any]] = list) -> None:
        self._prefix = prefix
        self._saved_elsewhere = saved_elsewhere
        self._originals = Originals()
        self._serializable: dict[str, Any] = {}
        self.values = TrackedValues(self._originals, prefix, self._serializable)
        self.chainer_objects: TrackedChainerObjects | None = None

    @property
    def is_in_use(self) -> bool:
        return bool(self._originals.roots)

    def track(self, objects: Mapping[str, object]) -> None:
        """Add objects by name."""
        self._originals.add(objects)
        if "chainer" not in sys.modules:
            return
        from chainer_ext._chainer.state.objects import TrackedChainerObjects

        for path, (obj, kind) in self._originals.objects.items():
            if kind is Kind.SERIALIZABLE:
                self._serializable[path] = obj
        self.chainer_objects = TrackedChainerObjects(
            self._serializable, self._prefix, self._saved_elsewhere()
        )

    def parts(self) -> dict[str, Stateful]:
        """Return the parts by path, in the order to restore them."""
        if self.chainer_objects is None:
            return {"tracked/values": self.values}
        return {"tracked/chainer": self.chainer_objects, "tracked/values": self.values}
