"""Each front end, and the demo, training with dropout on a real CUDA device."""

import os
import signal
import sys

import chainer
import numpy
import pytest

import chainer_ext
import harness
import job
import rig
from chainer_ext._engine import clocks
from chainer_ext._npz import background, cuda
from harness import assert_identical

pytestmark = pytest.mark.gpu

GPU = 0
SIGNALS = [[7, None, "SIGTERM"], [20, None, "SIGUSR1"]]


@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.mpi)])
def test_an_interrupted_run_ends_where_the_unbroken_one_does(tmp_path, ranks):
    # Both ranks share one GPU, and their gradients are averaged by hand.
    options = {"device": GPU, "style": "mpi4py" if ranks else "alone"}
    harness.run_job(tmp_path / "unbroken", ranks, **options)
    for status in (75, 75, 0):
        harness.run_job(tmp_path / "broken", ranks, status, events=SIGNALS, **options)
    assert_identical(harness.finals(tmp_path / "broken"), harness.finals(tmp_path / "unbroken"))


def test_a_crash_is_resumed_exactly_from_the_state_in_memory(tmp_path, monkeypatch):
    try:
        with cuda.pinning(numpy.ones(4096, "u1"), chainer.backends.cuda.Device(GPU)):
            pass
    except RuntimeError as error:
        pytest.skip(f"needs cudaHostRegister ({error})")
    monkeypatch.setattr(clocks, "SHORTEST_SECONDS", 600)
    monkeypatch.setattr(clocks.RefreshTimer, "is_due", lambda timer: background.wait() is None)
    unbroken = job.fingerprint(rig.launch(job.build(tmp_path / "unbroken", device=GPU, epochs=1)))
    with pytest.raises(ZeroDivisionError):
        rig.managed(rig.at(job.build(tmp_path / "out", device=GPU, epochs=1), 7, rig.crash))
    assert list(rig.snapshots(tmp_path / "out")) == [6]
    resumed = rig.launch(job.build(tmp_path / "out", device=GPU, epochs=1))
    assert_identical(job.fingerprint(resumed), unbroken)


@pytest.mark.parametrize(("first", "then"), [(GPU, -1), (-1, GPU)])
def test_a_run_is_resumed_on_the_other_kind_of_device(tmp_path, first, then):
    before = job.build(tmp_path, device=first, epochs=1)
    with chainer_ext.Manager("job", before):
        before.run()
    after = job.build(tmp_path, device=then, epochs=2)
    with chainer_ext.Manager("job", after) as manager:
        assert manager.resume()
        assert_identical(rig.arrays_of(after.updater), rig.arrays_of(before.updater))
        after.run()
    assert after.updater.iteration == 20


def test_a_commanded_snapshot_resumes_exactly(tmp_path):
    whole = job.build(tmp_path / "whole", device=GPU)
    (tmp_path / "whole").mkdir()
    (tmp_path / "whole/commands").write_text("snapshot at iteration 13\n")
    whole.extend(chainer_ext.CommandsExtension())
    whole.run()
    resumed = job.build(tmp_path / "resumed", device=GPU)
    with chainer_ext.Manager("job", resumed) as manager:
        assert manager.resume(tmp_path / "whole/snapshot_iter_13")
        resumed.run()
    assert_identical(job.fingerprint(resumed), job.fingerprint(whole))


@pytest.mark.parametrize("background", [False, True])
def test_a_snapshotters_history_resumes_exactly(tmp_path, background):
    def train(resume_at=None):
        trainer = job.build(tmp_path / "out", device=GPU)
        snapshotter = chainer_ext.Snapshotter(tmp_path / "history", "all", background=background)
        trainer.extend(snapshotter)
        assert resume_at is None or snapshotter.restore(trainer, resume_at)
        trainer.run()
        return job.fingerprint(trainer)

    unbroken = train()
    assert_identical(train(resume_at=2), unbroken)


def test_persist_keeps_a_model_that_opens_on_the_cpu(tmp_path):
    trainer = job.build(tmp_path / "out", device=GPU, epochs=1)
    trainer.extend(chainer_ext.Persist(tmp_path / "model"))
    trainer.run()
    checker = chainer_ext.Checker.load(tmp_path / "model", allow_pickle=True)
    assert checker.model.xp is numpy
    assert_identical(
        rig.arrays_of(checker.model), rig.arrays_of(trainer.updater.get_optimizer("main").target)
    )
    assert [type(row["main/loss"]) for row in checker.training_info] == [float] * 10


def test_an_interrupted_hooked_loop_ends_where_the_unbroken_one_does(tmp_path):
    def train(folder, signal_at=None):
        optimizer = job.build(folder, device=GPU).updater.get_optimizer("main")
        model = optimizer.target

        def step(model, x, t):
            optimizer.update(model, model.device.send(x), model.device.send(t))
            if optimizer.t == signal_at:
                os.kill(os.getpid(), signal.SIGTERM)

        class Loop(chainer_ext.PyHookedModelIterator):
            def step_ops(self):
                return {"update": step}

        data = [chainer.dataset.concat_examples(job.dataset(8, seed)[:]) for seed in range(5)]
        batches = {"train": [{"x": x, "t": t} for x, t in data]}
        loop = Loop({}, folder, model, {**batches, "validation": []}, hook_freq=1, num_epochs=3)
        hook = chainer_ext.SnapshotHook(loop, folder, {"model": model, "optimizer": optimizer})
        loop.hooks += [chainer_ext.ExpandHook(["train/update"], 1), hook]
        hook.resume()
        loop.iterate(batches)
        assert optimizer.t == 15
        return rig.arrays_of(model)

    with pytest.raises(SystemExit):
        train(tmp_path / "broken", signal_at=7)
    assert_identical(train(tmp_path / "broken"), train(tmp_path / "unbroken"))


@pytest.mark.timeout(1900)
def test_the_demo_ends_with_identical_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "PATIENCE", 1800)  # An emulated device takes many minutes.
    demo = harness.Process([sys.executable, "-m", "chainer_ext", "demo", "--device", GPU], tmp_path)
    demo.wait(0)
    assert "identical" in demo.output
