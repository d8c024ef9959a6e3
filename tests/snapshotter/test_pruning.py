"""keep_last and keep_best."""

import math
import os
import random
import shutil
import sys

import chainer
import numpy
import pytest

from chainer_ext import Snapshotter
from chainer_ext._store.retention import Best, Retention

LOSSES = [5, 1, math.nan, 4, 2, 2, 9, 8, 7, 6]


def save(folder, losses=LOSSES, start=0, mode="all", **options):
    snapshotter = Snapshotter(folder, mode, **options)
    for itr in range(start, len(losses)):
        snapshotter.save_itr_params(itr, {"val": {"loss": losses[itr]}, "step": itr})
    return snapshotter


def kept(folder):
    return sorted(int(path.stem[4:]) for path in folder.glob("itr_*.npz"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"keep_last": 3}, [7, 8, 9]),
        ({"keep_last": 3, "keep_best": ("val/loss", "min", 2)}, [1, 4, 7, 8, 9]),
        ({"keep_last": 3, "keep_best": ("val/loss", "max", 2)}, [6, 7, 8, 9]),
        ({"keep_best": ("val/loss", "min", 1)}, [1, 9]),
        ({"keep_last": 0, "keep_best": ("val/loss", "min", 3)}, [1, 4, 5]),
        ({"keep_last": 1, "mode": "gap_and_last", "snapshot_gap": 4}, [8]),
    ],
)
def test_the_union_is_kept_also_across_a_restart_at_any_point(tmp_path, options, expected):
    for stop in 0, 3, 6, 9:
        save(tmp_path / str(stop), LOSSES[:stop], **options)
        save(tmp_path / str(stop), start=stop, **options)
        assert kept(tmp_path / str(stop)) == expected


@pytest.mark.parametrize("mode", ["min", "max"])
def test_nan_is_never_best(tmp_path, mode):
    save(tmp_path, [math.nan, 1, math.nan, math.nan], keep_last=1, keep_best=("val/loss", mode, 3))
    assert kept(tmp_path) == [1, 3]


def test_a_metric_may_be_a_variable_or_numpys(tmp_path):
    losses = [numpy.float32(2), chainer.Variable(numpy.array(1.0)), numpy.array([math.inf]), 4]
    save(tmp_path, losses, keep_last=0, keep_best=("val/loss", "min", 2))
    assert kept(tmp_path) == [0, 1]


@pytest.mark.parametrize("keep_last", [None, 0])
def test_a_metric_that_never_appears_warns_once_and_costs_no_file(tmp_path, caplog, keep_last):
    save(tmp_path, keep_last=keep_last, keep_best=("val/los", "min", 1))
    (message,) = caplog.messages
    assert "'val/los'" in message and "These have: step, val/loss." in message
    assert kept(tmp_path) == list(range(10))


def test_only_its_own_files_are_pruned(tmp_path):
    save(tmp_path, [1])
    shutil.copy(tmp_path / "itr_0.npz", tmp_path / "itr_1.npz")
    shutil.copy(tmp_path / "itr_0.npz", tmp_path / "my_snapshot.npz")
    numpy.savez(tmp_path / "itr_2.npz", a=1)
    for name in "itr_3.npz", "itr_4.pkl", "itr_05.npz", "notes.txt":
        (tmp_path / name).write_text("mine")
    others = set(os.listdir(tmp_path)) - {"itr_0.npz"}
    save(tmp_path, start=6, keep_last=1)
    assert set(os.listdir(tmp_path)) == others | {"itr_9.npz"}


def test_the_old_file_goes_only_after_the_new_one_is_durable(tmp_path, monkeypatch):
    snapshotter, calls = save(tmp_path, [1], keep_last=1), []
    for name in "fsync", "replace", "remove":
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, n=name, real=real: calls.append(n) or real(*a))
    snapshotter.save_itr_params(1, {})
    assert calls == ["fsync", "replace", "fsync", "remove"]


def test_the_cost_of_a_save_does_not_grow_with_the_files_kept(tmp_path):
    def calls_in_a_save(keep):
        options = {"keep_last": keep, "keep_best": ("val/loss", "min", keep)}
        snapshotter = save(tmp_path / str(keep), range(3 * keep), **options)
        events = []
        sys.setprofile(lambda *event: events.append(None))
        try:
            snapshotter.save_itr_params(3 * keep, {"val": {"loss": -1}})
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls_in_a_save(40) <= 1.1 * calls_in_a_save(4)


def test_going_back_at_random_ends_with_the_files_of_the_unbroken_run():
    for seed in range(300):
        generator = random.Random(seed)
        scores = [generator.choice([None, *range(6)]) for _ in range(20)]
        last, best = generator.randint(1, 3), Best("loss", "min", generator.randint(1, 3))
        files, itr = {}, 0
        retention = Retention(last, best, files)
        while itr < len(scores):
            files[itr] = scores[itr]
            if generator.random() < 0.1:  # Killed before it could prune.
                itr, retention = generator.randint(0, itr), Retention(last, best, files)
                continue
            for number in retention.admit(itr, scores[itr]):
                del files[number]
            itr += 1
        ranked = sorted((score, n) for n, score in enumerate(scores) if score is not None)
        assert set(files) == {n for _, n in ranked[: best.keep]} | set(range(20 - last, 20)), seed
