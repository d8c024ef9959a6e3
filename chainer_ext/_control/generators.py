"""Random generators, whose state an exact resume needs and no framework saves."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy

KINDS = (numpy.random.RandomState, numpy.random.Generator, random.Random)


def get_state(generator: Any) -> Any:
    """Return the state of one of ``KINDS``, or of the ``random`` or ``numpy.random`` module."""
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return version, numpy.array(words, numpy.uint32), gauss
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    elif isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def get_global_state() -> dict[str, Any]:
    return {"numpy": get_state(numpy.random), "python": get_state(random)}


def set_global_state(state: dict[str, Any]) -> None:
    set_state(numpy.random, state["numpy"])
    set_state(random, state["python"])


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
