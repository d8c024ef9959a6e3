"""Random generators, whose state an exact resume needs and no framework saves."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import types
from typing import Any, Iterator, Mapping

import numpy

KINDS = (numpy.random.RandomState, numpy.random.Generator, random.Random)

_DEPTH = 5
_FEW = 16  # A longer list in a dataset is data, not structure.


class Generators:
    """The global generators, and those that the script and some objects hold.

    Args:
        holders: By name, objects whose own attributes are searched, at each use.
        searched: By name, objects such as datasets, which are searched in depth, once.

    Attributes:
        parts: By path, all that the search in depth came across.
    """

    def __init__(self, holders: Mapping[str, Any], searched: Mapping[str, Any]) -> None:
        self.parts: dict[str, Any] = {}
        for name, obj in searched.items():
            self.parts.update(_parts(name, obj, set()))
        self._owners = {
            **holders,
            "__main__": sys.modules["__main__"],
            **{name: part for name, part in self.parts.items() if _holds_one(part)},
        }

    def capture(self, **more: Any) -> dict[str, Any]:
        """Return the states. ``more`` are further holders, which ``restore`` is given too."""
        return {
            "generators": {
                name: (type(generator).__name__, _get_state(generator))
                for name, generator in _held({**self._owners, **more}).items()
            },
            "global": {"numpy": _get_state(numpy.random), "python": _get_state(random)},
        }

    def restore(self, state: Mapping[str, Any], **more: Any) -> None:
        """Restore each one that was saved, unless the script has since changed its kind."""
        for name, generator in _held({**self._owners, **more}).items():
            kind, saved = state["generators"].get(name, (None, None))
            if kind == type(generator).__name__:
                _set_state(generator, saved)
        _set_state(numpy.random, state["global"]["numpy"])
        _set_state(random, state["global"]["python"])


class CudaSeeds:
    """Makes CuPy's numbers a function of the step, as its generator cannot be read.

    Attributes:
        base: All that a snapshot must hold. It is drawn from CuPy's generator at the first
            step, so it follows the user's own seed.
    """

    def __init__(self) -> None:
        self.base: int | None = None

    def reseed(self, step: int, devices: list[int]) -> int:
        """Seed the generator of each CUDA device for this step, and return a seed to spare."""
        cupy = sys.modules["cupy"]
        if self.base is None:
            with cupy.cuda.Device(devices[0]):
                self.base = int(cupy.random.randint(0, 2**31 - 1, size=1).get()[0])
        spare, *seeds = numpy.random.SeedSequence([self.base, step]).generate_state(
            len(devices) + 1
        )
        for device, seed in zip(devices, seeds):
            with cupy.cuda.Device(device):
                cupy.random.get_random_state().seed(int(seed))
        return int(spare)


def _get_state(generator: Any) -> Any:
    """Return the state of one of ``KINDS``, or of the ``random`` or ``numpy.random`` module."""
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return version, numpy.array(words, numpy.uint32), gauss
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    elif state["bit_generator"] != _get_state(generator)["bit_generator"]:
        return
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _holds_one(part: Any) -> bool:
    return any(isinstance(child, KINDS) for child in _children(part).values())


def _held(owners: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"{name}.{key}": value
        for name, owner in owners.items()
        for key, value in (dict(owner) if isinstance(owner, dict) else _children(owner)).items()
        if isinstance(value, KINDS) and not isinstance(value, random.SystemRandom)
    }


def _parts(name: str, obj: Any, seen: set[int], depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > _DEPTH or id(obj) in seen or isinstance(obj, (type, types.ModuleType)):
        return
    seen.add(id(obj))
    yield name, obj
    for key, child in _children(obj).items():
        yield from _parts(f"{name}.{key}", child, seen, depth + 1)


def _children(obj: Any) -> dict[Any, Any]:
    """Return what an object holds; for a function, what it refers to."""
    if isinstance(obj, (list, tuple)):
        return dict(enumerate(obj)) if len(obj) <= _FEW else {}
    if isinstance(obj, dict):
        return dict(obj) if len(obj) <= _FEW else {}
    if isinstance(obj, functools.partial):
        return {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    if isinstance(obj, (types.MethodType, types.BuiltinMethodType)):
        return {"self": obj.__self__}
    if isinstance(obj, types.FunctionType):
        code, known = obj.__code__, obj.__globals__
        found = {name: known[name] for name in code.co_names if name in known}
        for name, cell in zip(code.co_freevars, obj.__closure__ or ()):
            with contextlib.suppress(ValueError):  # It has no value yet.
                found[name] = cell.cell_contents
        return {**found, **dict(enumerate(obj.__defaults__ or ())), **(obj.__kwdefaults__ or {})}
    return dict(getattr(obj, "__dict__", {}))
