"""A script's own dict of objects, as parts of a snapshot. Chainer is imported only if needed."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, Callable, Iterator

import numpy

from chainer_ext._compat import require_chainer
from chainer_ext._mpi.shards import ArraySource
from chainer_ext._npz.arrays import copy_into, is_array, to_host
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state import generators
from chainer_ext._state.nesting import walk
from chainer_ext._state.originals import may_be_weights
from chainer_ext._state.stateful import Loading, Stateful, missing_object
from chainer_ext._store import tree
from chainer_ext._store.record import PREFIX

if TYPE_CHECKING:
    from chainer_ext._chainer.state.objects import ChainerObjects


class TrackedObjects(Stateful):
    """The user's dict, which is read again at each use, as a step may replace an array in it.

    It is itself the part for the plain arrays, and `parts` adds those for Chainer's objects.

    Attributes:
        unclaimed: After a restore, the keys in the snapshot that belong to none of the objects.
        chainer_objects: Those that have a ``serialize`` method, or ``None`` if there are none.
    """

    def __init__(self, objects: dict[str, Any]) -> None:
        if not isinstance(objects, dict):
            raise TypeError(
                "objects must be a dict such as {'model': model, 'optimizer': optimizer}, and is "
                f"of type {type(objects).__name__}."
            )
        self._objects = objects
        self.unclaimed: list[str] = []
        self.chainer_objects: ChainerObjects | None = None
        self._serializable = self._sorted()[2]
        self._not_weights = {
            k for k, a in self.arrays().items() if a.size and not may_be_weights(a)
        }
        if self._serializable:
            require_chainer()
            from chainer_ext._chainer.state.objects import ChainerObjects

            self.chainer_objects = ChainerObjects(self._serializable)

    def generators(self) -> dict[str, Any]:
        return self._sorted()[1]

    def parts(self, path: str) -> dict[str, Stateful]:
        """Return all the parts, at and below ``path``."""
        chainer_objects = self.chainer_objects.parts() if self.chainer_objects else {}
        # The plain arrays come last, as no copy is kept to put them back from.
        return {**{f"{path}/{name}": part for name, part in chainer_objects.items()}, path: self}

    def weight_keys(self) -> Callable[[str], bool]:
        """Return a test for the keys of weights: the links' parameters, else the plain arrays."""
        keys = self.chainer_objects.weight_keys() if self.chainer_objects else set()
        keys = keys or {
            k for k, a in self.arrays().items() if a.size > 1 and k not in self._not_weights
        }
        return keys.__contains__

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        arrays.update(self.arrays())
        return {}

    def check(self, saved: object, loading: Loading) -> None:
        _check(loading.source, self.arrays())

    def restore(self, saved: object, loading: Loading) -> None:
        arrays, taken = self.arrays(), (PREFIX, *(f"{name}/" for name in self._serializable))
        loading.source.read_many(arrays)
        members = loading.source.members
        self.unclaimed = [key for key in members if key not in arrays and not key.startswith(taken)]

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """Undo, when the block ends, whatever it did to the objects."""
        copies = {key: numpy.array(to_host(array)) for key, array in self.arrays().items()}
        with contextlib.ExitStack() as stack:
            if self.chainer_objects is not None:
                stack.enter_context(self.chainer_objects.undoing())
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


def _check(source: ArraySource, arrays: tree.Arrays) -> None:
    for key, array in arrays.items():
        member = source.members.get(key)
        if member is None:
            raise missing_object(source.name, key, "array ")
        for what in ("shape", "dtype"):
            if getattr(member, what) != getattr(array, what):
                raise SnapshotError(
                    f"{source.name} does not fit: {key} has {what} {getattr(member, what)} in the "
                    f"file and {getattr(array, what)} here."
                )
        if isinstance(array, numpy.ndarray) and not array.flags.writeable:
            raise ValueError(f"objects[{key!r}] is read-only, so it cannot be restored.")
