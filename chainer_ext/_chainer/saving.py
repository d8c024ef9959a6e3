"""Lists an object's state under Chainer's keys, without copying an array or leaving its device."""

from __future__ import annotations

from typing import Any, Mapping

import chainer
import numpy

from chainer_ext._chainer.patches import safe_to_serialize
from chainer_ext._npz.arrays import is_array, to_host


class Collector(chainer.Serializer):
    """Notes each value as it is, in ``target``."""

    def __init__(self, target: dict[str, Any], path: str = "") -> None:
        self.target = target
        self.path = path

    def __getitem__(self, key: str) -> Collector:
        return Collector(self.target, f"{self.path}{key.strip('/')}/")

    def __call__(self, key: str, value: Any) -> Any:
        self.target[self.path + key.lstrip("/")] = value
        return value

    def verbatim(self, key: str, value: Any) -> Any:
        """Like a call, for a key that keeps its leading slash."""
        self.target[self.path + key] = value
        return value


def collect(obj: Any, path: str = "") -> dict[str, Any]:
    """Return the values that ``obj`` serializes, by key. Its arrays are live, not copies."""
    values: dict[str, Any] = {}
    with safe_to_serialize(obj):
        obj.serialize(Collector(values, path))
    return values


def as_arrays(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as NumPy or CuPy arrays."""
    return {
        key: value if type(value) is numpy.ndarray else as_array(value)
        for key, value in values.items()
    }


def as_array(value: Any) -> Any:
    if value is None or isinstance(value, (int, float, str, numpy.generic)):
        return numpy.asarray(value)
    if isinstance(value, chainer.Variable):
        return as_array(value.array)
    if is_array(value):
        return value
    if isinstance(value, chainer.get_array_types()):  # ChainerX and iDeep
        return chainer.backend.CpuDevice().send(value)
    if isinstance(value, (list, tuple)) and value and is_array(value[0]):
        return numpy.asarray([to_host(as_array(item)) for item in value])
    return numpy.asarray(value)


def as_plain(value: Any) -> Any:
    """Return a reported value with no graph, and a single number as NumPy's."""
    if isinstance(value, tuple):  # A value and its weight.
        return tuple(map(as_plain, value))
    if isinstance(value, (chainer.Variable, *chainer.get_array_types())):
        value = as_array(value)
    # As a scalar, a number from the GPU can be added to one on either device.
    if is_array(value) and value.shape == () and not value.dtype.hasobject:
        return numpy.asarray(chainer.backend.CpuDevice().send(value))[()]
    return value
