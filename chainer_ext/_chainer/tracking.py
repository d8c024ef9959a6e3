"""What ``track`` has been given, as parts of a snapshot. Chainer is imported only if needed."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Callable, Mapping

from chainer_ext._chainer.conversion import is_link
from chainer_ext._state.originals import Kind, Originals, may_be_weights
from chainer_ext._state.stateful import Stateful
from chainer_ext._state.tracked_values import TrackedValues

if TYPE_CHECKING:
    from chainer_ext._chainer.state.objects import TrackedChainerObjects


class Tracker:
    """Collects the tracked objects of one run.

    Args:
        prefix: The start of the keys of their arrays.
        saved_elsewhere: Returns Chainer's objects that the snapshot holds in any case.

    Attributes:
        roots: The tracked objects by name.
        values: The part for all but Chainer's objects.
        chainer_objects: The part for those, once there is one.
    """

    def __init__(self, prefix: str, saved_elsewhere: Callable[[], list[Any]] = list) -> None:
        self._prefix = prefix
        self._saved_elsewhere = saved_elsewhere
        self._originals = Originals()
        self.roots = self._originals.roots
        self._serializable: dict[str, Any] = {}
        self._plain_weights: set[str] = set()
        self.values = TrackedValues(self._originals, prefix, self._serializable, self._parameters)
        self.chainer_objects: TrackedChainerObjects | None = None

    def track(self, objects: Mapping[str, object]) -> None:
        """Add objects by name."""
        self._originals.add(objects)
        self._plain_weights = {
            self._prefix + path
            for path, (obj, kind) in self._originals.objects.items()
            if kind is Kind.ARRAY and may_be_weights(obj)
        }
        if sys.modules.get("chainer") is None:
            return
        from chainer_ext._chainer.state.objects import TrackedChainerObjects

        for path, (obj, kind) in self._originals.objects.items():
            if kind is Kind.SERIALIZABLE:
                self._serializable[path] = obj
        self.chainer_objects = TrackedChainerObjects(
            self._serializable, self._prefix, self._saved_elsewhere()
        )

    def holders(self) -> list[tuple[str, Any]]:
        """Return the tracked objects that have attributes, and those inside them, by path."""
        kinds = Kind.SERIALIZABLE, Kind.STATE_DICT, Kind.INSTANCE
        return [
            (path, obj) for path, (obj, kind) in self._originals.objects.items() if kind in kinds
        ]

    def weight_keys(self) -> set[str]:
        """Return the keys of the links' parameters or, with no link, of the plain arrays."""
        objects = self.chainer_objects.objects if self.chainer_objects else {}
        keys = {
            self._prefix + path + name
            for path, obj in objects.items()
            if is_link(obj)
            for name, _ in obj.namedparams()
        }
        return keys or self._plain_weights

    def _parameters(self) -> dict[str, Any]:
        tracked = self.chainer_objects.objects if self.chainer_objects else {}
        links = {f"#{n}": link for n, link in enumerate(filter(is_link, self._saved_elsewhere()))}
        links.update((path, obj) for path, obj in tracked.items() if is_link(obj))
        return {path + at: it for path, link in links.items() for at, it in link.namedparams()}

    def parts(self) -> dict[str, Stateful]:
        """Return the parts by path, in the order to restore them."""
        if self.chainer_objects is None:
            return {"tracked/values": self.values}
        return {"tracked/chainer": self.chainer_objects, "tracked/values": self.values}
