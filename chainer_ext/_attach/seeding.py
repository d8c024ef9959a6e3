"""Seeds the global generators of the script's process, and the random splits that ignore those."""

from __future__ import annotations

import functools
import inspect
import os
import random
from pathlib import Path
from typing import Any

from chainer_ext._attach.imports import after_import

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
# Without a seed of their own, these take one from the system.
_SPLITS = [
    ("chainermn.datasets.scatter", "scatter_dataset"),
    ("chainer.datasets.sub_dataset", "split_dataset_random"),
    ("chainer.datasets.sub_dataset", "split_dataset_n_random"),
    ("chainer.datasets.sub_dataset", "get_cross_validation_datasets_random"),
]


def world_rank() -> int:
    """Return the rank that the launcher gave this process, without starting MPI."""
    return next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0)


def seed_process(seed: int) -> None:
    """Seed rank 0 with ``seed``, and each other rank with a number made from it."""
    if _is_worker():
        return
    # With one seed for all, the ranks would draw the same noise and the same dropout masks.
    rank = world_rank()
    own_seed = random.Random(f"rank {rank} of {seed}").getrandbits(32) if rank else seed
    random.seed(own_seed)
    after_import("numpy.random", lambda module: module.seed(own_seed))
    # CuPy reads this when it first needs a generator. cupy.random.seed would start CUDA now.
    os.environ["CUPY_SEED"] = str(own_seed)
    for module, name in _SPLITS:
        after_import(module, functools.partial(_seed_split, seed, name))


def _is_worker() -> bool:
    """Whether multiprocessing spawned this process. Its siblings must draw other numbers."""
    return b"\0from multiprocessing." in Path("/proc/self/cmdline").read_bytes()


def _seed_split(seed: int, name: str, module: Any) -> None:
    split, seeds = getattr(module, name), random.Random(f"{name} {seed}")

    @functools.wraps(split)
    def seeded(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(split).bind(*args, **kwargs)
        if call.arguments.get("seed") is None:
            call.arguments["seed"] = seeds.getrandbits(32)
        return split(*call.args, **call.kwargs)

    setattr(module, name, seeded)
