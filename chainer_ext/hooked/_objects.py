"""The ``objects`` of a ``SnapshotHook``, as members of a snapshot."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Iterator, Mapping

import numpy

from chainer_ext._compat import require_chainer
from chainer_ext._npz.arrays import copy_into, is_array, to_host
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._run import generators
from chainer_ext._run.ranks import Ranks
from chainer_ext._store import tree
from chainer_ext._store.record import PREFIX
from chainer_ext.hooked._nesting import walk

if TYPE_CHECKING:
    from chainer_ext.hooked._chainer_objects import ChainerObjects


class Objects:
    """Reads the user's dict anew at each use, as a step may replace an array in it.

    Attributes:
        chainers: Those that have a ``serialize`` method, or ``None`` if there are none.
    """

    def __init__(self, objects: dict[str, Any]) -> None:
        if not isinstance(objects, dict):
            raise TypeError(
                "objects must be a dict such as {'model': model, 'optimizer': optimizer}, and is "
                f"of type {type(objects).__name__}."
            )
        self._objects = objects
        self.chainers: ChainerObjects | None = None
        self._serializable = self._sorted()[2]
        if self._serializable:
            require_chainer()
            from chainer_ext.hooked import _chainer_objects

            self.chainers = _chainer_objects.ChainerObjects(self._serializable)

    def generators(self) -> dict[str, Any]:
        return self._sorted()[1]

    def capture(self) -> tuple[tree.Arrays, dict[str, Any]]:
        """Return the live arrays by key, and what else a resume needs."""
        arrays = self.arrays()
        if self.chainers is None:
            return arrays, {}
        more, state = self.chainers.capture()
        return {**arrays, **more}, state

    def restore(self, ranks: Ranks, source: Any, state: Mapping[str, Any]) -> list[str]:
        """Load into every object of every rank, or into none. Returns lines to tell the user."""
        arrays = ranks.run_on_all(self.arrays)
        ranks.run_on_all(lambda: _check(source, arrays))
        lines = [] if self.chainers is None else self.chainers.restore(ranks, source, state)
        ranks.run_on_all(lambda: source.read_many(arrays))
        return lines

    def unclaimed(self, source: Any) -> list[str]:
        """Return the keys in a snapshot that belong to none of the objects."""
        arrays, taken = self.arrays(), (PREFIX, *(f"{name}/" for name in self._serializable))
        return [key for key in source.members if key not in arrays and not key.startswith(taken)]

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """Undo, when the block ends, whatever it did to the objects."""
        copies = {key: numpy.array(to_host(array)) for key, array in self.arrays().items()}
        with contextlib.ExitStack() as stack:
            if self.chainers is not None:
                stack.enter_context(self.chainers.undoing())
            try:
                yield
            finally:
                for key, array in self.arrays().items():
                    if key in copies:
                        copy_into(array, copies[key])

    def arrays(self) -> tree.Arrays:
        """Return the plain arrays by path."""
        arrays, _, serializable = self._sorted()
        for name in {*serializable, *self._serializable}:
            if serializable.get(name) is not self._serializable.get(name):
                raise ValueError(
                    f"objects[{name!r}] has been added or replaced since the SnapshotHook was "
                    "made, which only an array may be. Make the hook last."
                )
        return arrays

    def _sorted(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """Return the arrays, the generators and the objects that serialize themselves, by path."""
        kinds: tuple[dict[str, Any], dict[str, Any], dict[str, Any]] = {}, {}, {}

        def sort(name: str, value: Any) -> None:
            if not name or f"{name}/".startswith(PREFIX) or any(name in kind for kind in kinds):
                raise ValueError(f"The name {name!r} in objects is empty, reserved or repeated.")
            if is_array(value) and not value.dtype.hasobject:
                kinds[0][name] = value
            elif isinstance(value, generators.KINDS):
                kinds[1][name] = value
            elif hasattr(value, "serialize"):
                kinds[2][name] = value
            else:
                raise TypeError(
                    f"objects[{name!r}] is of type {type(value).__name__}, which cannot be "
                    "restored in place. Pass Chainer links and optimizers, arrays of numbers and "
                    "random generators; keep a single number in an array, as numpy.array(0.1)."
                )

        walk(self._objects, sort, pass_key=True)
        return kinds


def _check(source: Any, arrays: tree.Arrays) -> None:
    for key, array in arrays.items():
        member = source.members.get(key)
        if member is None:
            raise SnapshotError(
                f"{source.name} does not fit: it has no array {key!r}. Resume with the objects "
                "that it was saved with."
            )
        for what in ("shape", "dtype"):
            if getattr(member, what) != getattr(array, what):
                raise SnapshotError(
                    f"{source.name} does not fit: {key} has {what} {getattr(member, what)} in the "
                    f"file and {getattr(array, what)} here."
                )
        if isinstance(array, numpy.ndarray) and not array.flags.writeable:
            raise ValueError(f"objects[{key!r}] is read-only, so it cannot be restored.")
