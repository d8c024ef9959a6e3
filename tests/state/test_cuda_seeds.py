"""The reseeding rule, against a stand-in for CuPy. This proves our logic, not CuPy's."""

import contextlib
import sys
from types import SimpleNamespace

import numpy

from chainer_ext._state.generators import CudaSeeds


def test_seeds_depend_only_on_the_base_the_step_and_the_device(monkeypatch):
    seen = []
    cupy = SimpleNamespace(
        cuda=SimpleNamespace(Device=lambda device: contextlib.nullcontext()),
        random=SimpleNamespace(
            randint=lambda *args, **kwargs: SimpleNamespace(get=lambda: numpy.array([len(seen)])),
            get_random_state=lambda: SimpleNamespace(seed=seen.append),
        ),
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    unbroken, resumed = CudaSeeds(), CudaSeeds()
    unbroken.use([0, 1])
    for step in range(3):
        unbroken.reseed(step)
    resumed.base = unbroken.base
    resumed.use([0, 1])
    resumed.reseed(2)
    assert len(set(seen[:6])) == 6
    assert seen[6:] == seen[4:6]
