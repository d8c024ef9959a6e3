"""Makes each step's random numbers on CUDA a function of the step, cuDNN's dropout included."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterable

import chainer
from chainer.backends import cuda

from chainer_ext._chainer.patches import patch_attribute
from chainer_ext._run.generators import CudaSeeds


class CudaRandom:
    """Reseeds the devices that ``params`` are on. With none, ``devices`` is empty."""

    def __init__(self, params: Iterable[Any], seeds: CudaSeeds) -> None:
        self.devices: list[int] = sorted(
            {p.device.device.id for p in params if isinstance(p.device, chainer.backend.GpuDevice)}
        )
        self._seeds = seeds
        self._patch = contextlib.ExitStack()

    def reseed(self, step: int) -> None:
        seed = self._seeds.reseed(step, self.devices)
        if cuda.cudnn_enabled:
            # Chainer keeps cuDNN's generator for the life of the process, and cannot reseed it.
            @functools.lru_cache(maxsize=None)
            def states(device: int) -> Any:
                return cuda.cudnn.DropoutStates(None, seed + sum(d < device for d in self.devices))

            self._patch.close()
            self._patch.enter_context(
                patch_attribute(cuda, "get_cudnn_dropout_states", lambda: states(cuda.Device().id))
            )

    def close(self) -> None:
        self._patch.close()
