"""The snapshot before an iteration that ends in a slow extension."""

import time

import pytest

import harness
import job
from chainer_ext import Manager
from chainer_ext._chainer import slow_extensions


def newest(out):
    path = out / "trainer_snapshot.npz"
    return path.exists() and int(harness.read_npz(path)["updater/iteration"])


@pytest.mark.parametrize(
    ("trigger", "calls"), [((1, "epoch"), [10, 20]), ((7, "iteration"), [7, 14])]
)
def test_each_call_of_a_slow_extension_has_the_last_iteration_saved(
    tmp_path, monkeypatch, trigger, calls
):
    def evaluate(trainer):
        harness.wait_until(lambda: newest(tmp_path) == trainer.updater.iteration - 1)
        seen.append(trainer.updater.iteration)
        time.sleep(0.1)  # So that it is slower than the save.

    monkeypatch.setattr(slow_extensions, "_SLOW_SECONDS", 0.05)
    seen, trainer = [], job.build(tmp_path, epochs=2)
    trainer.extend(evaluate, trigger=trigger)
    with Manager("job", trainer):
        trainer.run()
    assert seen == calls


def test_a_quick_evaluation_causes_no_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(slow_extensions, "_SLOW_SECONDS", 1000)
    trainer = job.build(tmp_path, epochs=2)
    with Manager("job", trainer):
        trainer.run()
    assert [path.name for path in tmp_path.rglob("*.npz")] == ["trainer_snapshot.npz"]
