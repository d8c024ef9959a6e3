"""The tutorial's commands work in the order given, and print what it shows."""

import os
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

import harness

DOCS = Path(__file__).parents[1] / "docs"
PYTHON = shlex.quote(sys.executable)
# Slurm and the launcher are stand-ins. tests/cluster has the real ones.
PROGRAMS = {
    "python": f'exec {PYTHON} -u "$@"',
    "chainer-ext": f'exec {PYTHON} -m chainer_ext "$@"',
    "sbatch": 'SLURM_NTASKS=${1#*=} SLURM_JOB_ID=42 exec bash "$2"',
    "mpiexec": 'shift 2; exec "$@"',
    "scontrol": 'echo scontrol "$@"',
}


def pattern(line):
    """Any number or machine's name matches, and so does any text in place of three dots."""
    parts = re.split(r"\.\.\.|node7|\d+", line.strip())
    return ".*".join(map(re.escape, parts))


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    for name, line in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    for name in ("tutorial/train.py", "requeue.sbatch"):
        shutil.copy(DOCS / "examples" / name, tmp_path)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    page = (DOCS / "tutorial.rst").read_text(encoding="utf-8")
    steps = re.findall(r"^   \$ (.*)\n((?:   [^$].*\n)*)", page, re.MULTILINE)
    assert len(steps) >= 9

    iteration = "1200"
    for command, shown in steps:
        line = command.replace("1200", iteration)
        process = harness.Process(["sh", "-c", f"exec {line}"], tmp_path, env)
        if "^C" in shown:
            process.wait_for(r"5 {5,}\d")
            process.signal(signal.SIGINT)
            process.wait(1)
        elif command.startswith("python"):
            training = process
            process.wait_for(r"\d {5,}\d")
        elif command.startswith("sbatch"):
            process.wait_for("Resumed from")
            process.signal(signal.SIGUSR1)
            process.wait(75)
            assert "scontrol requeue 42" in process.output
        else:
            process.wait(0)
            if " status " in command:
                iteration = process.wait_for(r"SUCCESS at iteration (\d+)")[1]
            if " stop " in command:
                training.wait(0)
        for line in shown.replace("^C", "").splitlines():
            process.wait_for(pattern(line))
