"""What ``chainer-ext run`` makes of a stalled save, a slow one, a restore and LSF's notice."""

import signal
import sys

import pytest

import harness

RUN = [sys.executable, "-m", "chainer_ext", "run"]
PRELUDE = """
import os, threading, time, numpy
from chainer_ext._engine import progress
from chainer_ext._mpi.ranks import find_ranks
from chainer_ext._npz.writer import write_npz

def write_slowly(rounds):
    with open("file", "wb", buffering=0) as file:
        for _ in range(rounds):
            file.write(b"x")
            time.sleep(0.05)

with progress.reporting(find_ranks(False)):
"""
STALLED = """
    threading.Thread(target=write_slowly, args=[10**6], daemon=True).start()
    os.fsync = lambda descriptor: time.sleep(600)
    write_npz("model.npz", {"a": numpy.zeros(1)})
"""
SLOW = """
    with progress.saving():
        write_slowly(30)
    with progress.excused():
        time.sleep(1.5)
"""


@pytest.mark.parametrize(("source", "status"), [(STALLED, 137), (SLOW, 0)], ids=["stalled", "slow"])
@pytest.mark.long
def test_only_a_save_that_has_stalled_is_a_hang(tmp_path, source, status):
    command = [*RUN, "--hang-timeout", "1", "--", sys.executable, "-c", PRELUDE + source]
    process = harness.Process(command, tmp_path)
    process.wait(status)
    assert ("in write_npz" in process.output) == bool(status)


def test_sigusr2_saves_the_run(tmp_path):
    process = harness.Process([*RUN, "--", *harness.job_command(epochs=10**5)], tmp_path)
    process.wait_for("^iteration 2$")
    process.signal(signal.SIGUSR2)
    process.wait(75)
    assert (tmp_path / "result/trainer_snapshot.npz").exists()
