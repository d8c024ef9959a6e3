"""The manual's recipes, with stand-ins for Slurm and MPI. ``slurm_trial.py`` has the real ones."""

import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest
from cluster.stand_in import PRELUDE
from cluster.trial import CHAINER_EXT, need_namespaces

import harness

DOCS = Path(harness.__file__).parents[1] / "docs"


@pytest.fixture
def start(tmp_path):
    programs = {
        "chainer-ext": f'exec {shlex.join(CHAINER_EXT)} "$@"',
        "python": f"exec {shlex.quote(sys.executable)} train.py",
        "mpiexec": '[ "$1" = -n ] && shift 2 && exec "$@"',
        "srun": 'echo srun "$1"; shift; exec "$@"',
        "scontrol": 'echo scontrol "$@"',
    }
    for name, line in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "42", "SLURM_NTASKS": "1"}

    def call(command, source, **more):
        (tmp_path / "train.py").write_text(PRELUDE + source)
        return harness.Process(command, tmp_path, {**env, **more})

    return call


@pytest.mark.parametrize(
    ("sent", "save", "status", "requeued"),
    [
        ("SIGUSR1", "pause", 75, True),
        ("SIGTERM", "pause", 75, False),
        ("SIGUSR1", "lambda: pause() or sys.exit(1)", 1, False),
    ],
)
def test_the_slurm_script_requeues_only_a_saved_run_that_was_not_cancelled(
    start, tmp_path, sent, save, status, requeued
):
    process = start(["bash", DOCS / "examples/requeue.sbatch"], f"train(save={save})")
    process.wait_for("^training")
    process.signal(getattr(signal, sent))
    process.wait_for("^waiting")
    (tmp_path / "go").touch()
    process.wait(status)
    assert ("scontrol requeue 42" in process.output) == requeued


def test_the_slurm_script_requeues_one_task_and_uses_srun_on_several_nodes(start):
    slurm = {"SLURM_ARRAY_JOB_ID": "42", "SLURM_ARRAY_TASK_ID": "0", "SLURM_JOB_NUM_NODES": "2"}
    process = start(["bash", DOCS / "examples/requeue.sbatch"], "train()", **slurm)
    process.wait_for("^training")
    process.signal(signal.SIGUSR1)
    process.wait(75)
    assert process.output.startswith("srun --kill-on-bad-exit=1\n")
    assert process.output.endswith("scontrol requeue 42_0\n")


@pytest.mark.parametrize(
    "page", ["cluster.rst", "examples/kubernetes.yaml", "examples/train.service"]
)
def test_each_command_line_saves_on_sigterm_as_process_1(start, page):
    line = re.search(r"chainer-ext,? run.*train\.py", (DOCS / page).read_text(encoding="utf-8"))[0]
    container = need_namespaces("--pid", "--mount-proc", "--kill-child")
    source = "os.kill(1, signal.SIGTERM); train()"
    start([*container, *shlex.split(line.replace(",", ""))], source).wait(75)
