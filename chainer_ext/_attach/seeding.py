"""Seeds the global generators of the script's process, and ChainerMN's ``scatter_dataset``."""

from __future__ import annotations

import functools
import inspect
import os
import random
from pathlib import Path
from typing import Any

from chainer_ext._attach.imports import after_import

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")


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
    after_import("chainermn.datasets.scatter", functools.partial(_seed_scatter_dataset, seed))


def _is_worker() -> bool:
    """Whether multiprocessing spawned this process. Its siblings must draw other numbers."""
    return b"\0from multiprocessing." in Path("/proc/self/cmdline").read_bytes()


def _seed_scatter_dataset(seed: int, module: Any) -> None:
    scatter_dataset = module.scatter_dataset
    seeds = random.Random(f"scatter_dataset {seed}")

    @functools.wraps(scatter_dataset)
    def seeded(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(scatter_dataset).bind(*args, **kwargs)
        if call.arguments.get("seed") is None:
            call.arguments["seed"] = seeds.getrandbits(32)
        return scatter_dataset(*call.args, **call.kwargs)

    module.scatter_dataset = seeded
