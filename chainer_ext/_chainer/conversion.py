"""Converts Chainer's objects to and from named arrays. It imports Chainer only if it meets one."""

from __future__ import annotations

import sys
from numbers import Number
from typing import Any, Mapping

import numpy

from chainer_ext._compat import require_chainer
from chainer_ext._mpi.ranks import Ranks
from chainer_ext._npz.arrays import is_array, is_finite
from chainer_ext._npz.reader import Archive
from chainer_ext._state import pytorch, stateful
from chainer_ext._state.stateful import Loading
from chainer_ext._store.params import State


def is_link(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("chainer"), "Link", ()))


def hooks_of(optimizer: object) -> dict[str, object]:
    """Return a Chainer optimizer's hooks by name. Any other kind of optimizer has none."""
    if "_hookable" not in getattr(optimizer, "__dict__", ()):
        return {}
    from chainer_ext._chainer import layout

    return {name: h for name, h in layout.hooks(optimizer).items() if hasattr(h, "__dict__")}


def weights_of(links: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters and batch statistics of some links, given by the start of their keys.

    Other persistent values, such as masks, may well hold infinities.
    """
    weights: dict[str, Any] = {}
    for prefix, link in links.items():
        weights.update((prefix + name[1:], param.array) for name, param in link.namedparams())
        for path, part in link.namedlinks():
            for name in part._persistent.intersection(("avg_mean", "avg_var", "avg_projection")):
                weights[prefix + f"{path}/{name}".lstrip("/")] = getattr(part, name)
    return {key: array for key, array in weights.items() if hasattr(array, "nbytes")}


def is_finite_on_device(array: Any) -> bool:
    """Say whether an array is free of NaN and infinities, without copying it off a GPU."""
    if pytorch.is_tensor(array):
        return bool(array.isfinite().all())
    if isinstance(array, numpy.ndarray) or sys.modules.get("chainer") is None:
        return is_finite(array)
    chainer = sys.modules["chainer"]
    device = chainer.backend.get_device_from_array(array)
    with chainer.using_device(device):
        return bool(device.xp.isfinite(array).all())


def state_of(value: Any) -> State | None:
    """Return the live arrays of a link, optimizer, updater or trainer, and otherwise ``None``."""
    chainer: Any = sys.modules.get("chainer")
    if not hasattr(chainer, "Link"):
        return None
    from chainer_ext._chainer import layout, saving

    kinds = chainer.Link, chainer.Optimizer, chainer.training.Updater, chainer.training.Trainer
    actual = layout.unwrap(value)
    # An optimizer with no link has nothing to lay out, and its `serialize` would crash.
    unset = isinstance(actual, chainer.Optimizer) and actual.target is None
    if unset or not isinstance(actual, kinds):
        return None
    return State(saving.as_arrays(saving.collect(value)))


def at_root(value: Any) -> State | None:
    """Return a link, or a dict of its arrays, as what stock ``load_npz`` reads with no path."""
    if not isinstance(value, Mapping):
        state = value if isinstance(value, State) else state_of(value)
        return state and State(state.arrays, at_root=True)
    held = {key: array_of(item) for key, item in value.items()}
    fits = all(
        isinstance(key, str) and (item is None or is_array(item) or isinstance(item, Number))
        for key, item in held.items()
    )
    if not fits or not any(item is None or is_array(item) for item in held.values()):
        return None
    arrays = {key: item if is_array(item) else numpy.asarray(item) for key, item in held.items()}
    return State(arrays, at_root=True)


def array_of(value: Any) -> Any:
    """Return the array of a ``Variable``, and any other value as it is."""
    variable = isinstance(value, getattr(sys.modules.get("chainer"), "Variable", ()))
    return value.array if variable else value


def load_into(archive: Archive, objects: Mapping[str, Any], allow_pickle: bool) -> None:
    """Load each object from the keys with its prefix. If one does not fit, none is changed."""
    require_chainer()
    from chainer_ext._chainer.state.serialized import Serialized

    stateful.restore(Ranks(), {"objects": Serialized(objects)}, {}, Loading(archive, allow_pickle))
