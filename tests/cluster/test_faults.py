"""The fault harness. After each fault the run must end with the unbroken run's weights.

By default a few faults are tried. ``CHAINER_EXT_FAULTS=long`` tries the whole catalogue, on one
process and under this environment's MPI, and ``CHAINER_EXT_FAULT_SEED`` draws other moments.
A trial is repeated by its id: ``-k`` and the same two variables.
"""

import os
import random

import pytest
from cluster.faults import CATALOGUE, SEVERAL_RANKS
from cluster.trial import Trial

SEED = os.environ.get("CHAINER_EXT_FAULT_SEED", "0")
QUICK = [
    ("kill_in_commit.5", None),
    ("periodic_save_fails.full", None),
    ("newest_is_damaged.flip_weight", None),
    ("kill_one_rank", 2),
    ("rank_hangs.sleep", 2),
    ("sigterm_to_every_process", 2),
    ("restart_with_state_in_memory.kill", None),
]
# These depend most on the moment, or the bit, that is drawn.
REPEATS = {
    "kill_all": 6,
    "crashes_at_random": 10,  # Each has five, alone and on two ranks: 100 in all.
    "rank_dies_with_state_in_memory.kill": 2,
    "kill_one_rank": 6,
    "bit_flips_anywhere": 6,
    "two_signals_at_once": 4,
    "sigterm_with_256_mib": 10,
}
ON_TWO_RANKS = {"sigterm_with_256_mib", "crashes_at_random"}


def long_setting():
    draw = random.Random(SEED)
    for name in CATALOGUE:
        for repeat in range(REPEATS.get(name, 1)):
            if name not in SEVERAL_RANKS | {"other_world_size"}:
                yield name, None, repeat
            sizes = [2, 2, 2, 2, 3, 4] + [1] * (name not in SEVERAL_RANKS)
            yield name, 2 if name in ON_TWO_RANKS else draw.choice(sizes), repeat


def trials():
    setting = os.environ.get("CHAINER_EXT_FAULTS", "quick")
    assert setting in ("quick", "long"), "CHAINER_EXT_FAULTS must be quick or long."
    chosen = long_setting() if setting == "long" else [(*trial, 0) for trial in QUICK]
    for name, ranks, repeat in chosen:
        label = f"{name}-{f'n{ranks}' if ranks else 'alone'}-{repeat}"
        mark = pytest.mark.mpi if ranks else pytest.mark.slow
        yield pytest.param(name, ranks, f"{SEED} {label}", id=label, marks=mark)


@pytest.fixture(scope="module")
def shared():
    return {}


@pytest.mark.parametrize(("name", "ranks", "seed"), list(trials()))
def test_run_ends_with_the_unbroken_weights(tmp_path, shared, name, ranks, seed):
    trial = Trial(tmp_path, shared, ranks, seed)
    try:
        CATALOGUE[name](trial)
    finally:
        trial.close()
