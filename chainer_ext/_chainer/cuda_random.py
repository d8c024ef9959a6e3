"""Makes each step's random numbers on CUDA a function of the step, cuDNN's dropout included."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, Callable, Iterable

import chainer
from chainer.backends import cuda

from chainer_ext._chainer.patches import patch_attribute
from chainer_ext._npz.cuda import device_count
from chainer_ext._state.generators import CudaSeeds

SWITCH = "CHAINER_EXT_NO_CUDA_RESEED"


class CudaRandom:
    """Reseeds the devices that ``params`` are on, and any other that has a generator.

    Attributes:
        is_active: Whether CuPy is installed, and the user has not switched reseeding off.
    """

    def __init__(
        self, params: Iterable[Any], seeds: CudaSeeds, is_yet_to_fork: Callable[[], bool] = bool
    ) -> None:
        self._is_yet_to_fork = is_yet_to_fork
        self.is_active = cuda.available and os.environ.get(SWITCH, "") in ("", "0")
        self._params = list(params) if cuda.available else []
        self._seeds = seeds
        self._situation: object = None
        self._patch = contextlib.ExitStack()

    def warnings(self) -> list[str]:
        """Return what to tell the user at the start of the run."""
        if self.is_active or not cuda.available:
            return []
        return [f"{SWITCH} is set, so a resume is not exact if the run draws numbers on a GPU."]

    def observe(self) -> None:
        """Before the safe point, note the devices that the last step began to use."""
        if self._is_yet_to_fork():  # Workers cannot use CUDA once their parent has.
            return
        generators = cuda.cupy.random._generator._random_states  # CuPy has no public list of them.
        ends = self._params[:1] + self._params[-1:]
        situation = [param.device for param in ends], len(generators), self._seeds.base
        if situation == self._situation:
            return
        on_gpu = [p.device for p in self._params if isinstance(p.device, chainer.backend.GpuDevice)]
        in_use = sorted({device.device.id for device in on_gpu})
        # A resumed model may move to its GPU only in the first update, so the saved devices count
        # too, unless the run has been given other ones.
        devices = self._seeds.devices
        if not set(in_use) <= set(devices) or max(devices, default=0) >= device_count():
            devices = in_use
        self._seeds.use([*devices, *sorted(generators.keys() - devices)])
        self._situation = (*situation[:2], self._seeds.base)

    def reseed(self, step: int) -> None:
        """Seed the devices for the step that follows."""
        devices = self._seeds.devices
        if not devices or self._is_yet_to_fork():
            return
        seed = self._seeds.reseed(step)
        if cuda.cudnn_enabled:
            # Chainer keeps cuDNN's generator for the life of the process, and cannot reseed it.
            @functools.lru_cache(maxsize=None)
            def states(device: int) -> Any:
                return cuda.cudnn.DropoutStates(None, seed + sum(d < device for d in devices))

            self._patch.close()
            self._patch.enter_context(
                patch_attribute(cuda, "get_cudnn_dropout_states", lambda: states(cuda.Device().id))
            )

    def close(self) -> None:
        self._patch.close()
