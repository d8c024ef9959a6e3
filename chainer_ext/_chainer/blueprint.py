"""A model's structure as a small pickle, which opens on a machine with no GPU.

Weights, gradients, optimizer state and the graph of the last step are left out. The pickle names
only Chainer, NumPy and the model's own code.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import chainer
import numpy

from chainer_ext._npz import cuda
from chainer_ext._store import pickling
from chainer_ext._store.params import Pickled


def of(model: Any) -> Pickled:
    """Return what unpickles as a copy of ``model`` on the CPU, with its parameters all zero."""
    return Pickled(_Pickler().dumps(model))


def text_of(model: Any) -> str:
    """Return the model as it prints, or else a line for each of its links."""
    try:
        return str(model)
    except (AttributeError, TypeError):  # BatchNormalization cannot print until it has a size.
        return "\n".join(f"{path} {type(link).__name__}" for path, link in model.namedlinks())


@dataclasses.dataclass(frozen=True)
class _Zeros:
    shape: tuple[int, ...]
    dtype: str

    def __reduce__(self) -> tuple[Any, ...]:
        return numpy.zeros, (self.shape, self.dtype)


class _Pickler(pickling.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is chainer.Parameter:
            start = obj.initializer if obj.raw_array is None else _Zeros(obj.shape, obj.dtype.str)
            return chainer.Parameter, (start, None, obj.name)
        if type(obj) is chainer.Variable:
            return chainer.Variable, (obj.array,)
        if isinstance(obj, chainer.Sequential):  # Its own method refuses a lambda.
            return object.__new__, (type(obj),), vars(obj)
        if isinstance(obj, chainer.UpdateRule):
            return type(None), ()
        if isinstance(obj, chainer.backend.Device):
            return chainer.backend.CpuDevice, ()
        if cuda.is_cuda(obj):
            return numpy.asarray, (cuda.to_host(obj),)
        return super().reducer_override(obj)
