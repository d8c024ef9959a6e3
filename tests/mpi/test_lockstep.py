"""The tests' own check that all ranks are in the same collective call can fail."""

import sys

import pytest

import harness

pytestmark = pytest.mark.mpi

PRELUDE = """
from chainer_ext._mpi.ranks import find_ranks

ranks = find_ranks()

def save():
    ranks.allgather(1)

def load():
    ranks.allgather(1)

def tell():
    ranks.on_root(int)

save()
print("in step so far", flush=True)
"""


@pytest.mark.parametrize(("other", "method"), [("load", "allgather"), ("tell", "on_root")])
def test_ranks_in_different_calls_abort_the_job_and_are_named(tmp_path, other, method):
    process = harness.start_script(tmp_path, f"{PRELUDE}{other}() if ranks.rank else save()", 2)
    assert process.wait() != 0
    assert "in step so far" in process.output
    assert (
        "The ranks are in different collective calls:\n"
        "  rank 0: allgather() from __main__.save\n"
        f"  rank 1: {method}() from __main__.{other}\n"
    ) in process.output


def test_a_launch_can_do_without_the_check_as_the_benchmarks_do(tmp_path):
    source = f"{PRELUDE}load() if ranks.rank else save()"
    command = [*harness.mpiexec(2, lockstep=False), sys.executable, "-c", source]
    assert harness.Process(command, tmp_path).wait() == 0
