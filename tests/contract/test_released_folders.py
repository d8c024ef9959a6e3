"""Folders that commit 0828f19 wrote resume exactly, and go back as far as they could then.

Each run has seen a ``set``, a rollback and a signal. ``training.py`` beside them has the details.
"""

import runpy
import shutil
import sys

import numpy
import pytest

import harness
import rig
from chainer_ext import Checker

FOLDERS = harness.FROZEN / "runs_0828f19"
SCRIPT = FOLDERS / "training.py"
NAMES = sorted(path.parent.name for path in FOLDERS.glob("*/result"))
ALONE = [name for name in NAMES if not name.endswith("-2")]
OLDEST, STEPS = 3, 20


def names(*marks_on_two_ranks):
    marks = [pytest.mark.mpi, *marks_on_two_ranks]
    return [pytest.param(name, marks=[] if name in ALONE else marks) for name in NAMES]


@pytest.fixture
def copy(tmp_path, monkeypatch, name):
    ignore = shutil.ignore_patterns("final.*")
    shutil.copytree(FOLDERS / name, tmp_path, ignore=ignore, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_finishes(name, folder, first_step):
    if name in ALONE:
        training = runpy.run_path(str(SCRIPT), run_name="frozen")["Training"](name).run()
        numpy.savez("final.0.npz", w=training.model.w.array, steps=training.steps)
    else:
        harness.Process([*harness.mpiexec(2), sys.executable, SCRIPT, name], folder).wait(0)
    expected = harness.finals(FOLDERS / name)
    expected.update({key: a[first_step - 1 :] for key, a in expected.items() if "steps" in key})
    harness.assert_identical(harness.finals(folder), expected)


@pytest.mark.parametrize("name", names())
def test_it_resumes_to_the_unbroken_weights(copy, name, caplog):
    # A Snapshotter does not save on a signal.
    assert_finishes(name, copy, 13 if name.startswith("snapshotter") else 15)
    assert [response["status"] for response in rig.responses("result")] == ["SUCCESS"] * 3
    assert rig.warnings(caplog) == []


@pytest.mark.parametrize("name", names(pytest.mark.slow))
def test_it_rolls_back_to_its_oldest_snapshot(copy, name):
    rig.send("result", "rollback to iteration 4", "set lr=0.02")
    assert_finishes(name, copy, OLDEST + 1)
    assert rig.responses("result")[3]["body"]["dropped"] == ["set lr=0.02 at iteration 4"]


@pytest.mark.parametrize("name", ALONE)
def test_a_rollback_repeats_the_kept_decision_and_not_the_dropped_one(copy, name):
    for path in copy.glob("result/**/*_6.npz"):
        path.unlink()
    rig.send("result", "rollback to iteration 8")
    assert_finishes(name, copy, OLDEST + 1)


@pytest.mark.parametrize("name", ["manager-persist"])
def test_persist_goes_on_with_its_history_and_its_best_checkpoints(copy, name):
    assert_finishes(name, copy, 15)
    checker = Checker("record")
    losses = [row["main/loss"] for row in checker.training_info]
    assert len(losses) == STEPS
    best = [checker.checkpoints[f"loss_{place}"]["iterations"] for place in (1, 2)]
    assert best == (numpy.argsort(losses)[:2] + 1).tolist()


@pytest.mark.parametrize("name", ["manager-persist"])
def test_the_mirror_alone_is_enough_to_resume(copy, name):
    shutil.rmtree("result")
    assert_finishes(name, copy, 15)
    assert len(rig.responses("result")) == 3


@pytest.mark.parametrize("name", ["manager-state", "plain-state", "hooked-state"])
def test_a_snapshot_with_version_2_of_tracked_values_and_of_the_loop_resumes(
    tmp_path, monkeypatch, name
):
    """``frozen/runs_v2`` has the last snapshots of the same trainings. It never changes."""
    shutil.copytree(harness.FROZEN / "runs_v2" / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    # The list of steps is state in this version, where the loop can reach it.
    assert_finishes(name, tmp_path, 15 if name == "plain-state" else 1)
