"""No mistake overwrites a good snapshot: NaN, a forgotten resume, going back, a full disk."""

import errno
import json
import os
import shutil
import signal

import numpy
import pytest
from chainer.serializers import save_npz
from hooked.rig import Training, lists

import harness
import job
import rig
from chainer_ext import Manager, Persist, Run, Snapshotter
from chainer_ext._npz import background
from chainer_ext._store import catalog, snapshot_store
from chainer_ext._store.older import OlderLimit
from chainer_ext._store.retention import least_missed
from chainer_ext.cli import main

EVERY_5 = 5, "iteration"


def launch(trainer, until=None, prepare=None, every=5, **options):
    return rig.launch(trainer, until, prepare, trigger=(every, "iteration"), **options)


def saved(folder):
    return [(file.record.iteration, file.record.reason) for file in catalog.scan(folder)]


def iterations(folder):
    return sorted(iteration for iteration, _ in saved(folder))


def poisoned(trainer, iteration, value=numpy.nan):
    weights = rig.model_of(trainer).predictor.l1
    return rig.at(trainer, iteration, lambda: weights.W.array.fill(value))


def assert_unbroken(trainer, tmp_path):
    unbroken = launch(job.build(tmp_path / "unbroken"))
    harness.assert_identical(job.fingerprint(trainer), job.fingerprint(unbroken))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [numpy.nan, numpy.inf])
def test_the_last_finite_snapshot_stays_and_the_first_bad_one_warns(
    tmp_path, caplog, capsys, value
):
    out = tmp_path / "out"
    launch(poisoned(job.build(out), 12, value), keep=0)
    kept = out / "older/snapshot_iter_10.npz"
    assert os.listdir(out / "older") == [kept.name]
    (warning,) = [line for line in caplog.messages if "not finite" in line]
    assert "trainer_snapshot.npz, at iteration 15" in warning and str(kept) in warning
    assert (main(["ls", str(out)]), main(["status", str(out)])) == (0, 0)
    shown = capsys.readouterr().out
    assert shown.count("NOT FINITE") == 2 and "its weights are not finite" in shown
    caplog.clear()
    Manager("test", job.build(out)).resume()
    assert str(kept) in caplog.messages[-1]
    assert_unbroken(launch(job.build(out), prepare=lambda manager: manager.resume(kept)), tmp_path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_snapshotter_and_a_hook_keep_their_last_finite_snapshot_too(tmp_path):
    trainer = poisoned(job.build(tmp_path / "out"), 22)
    trainer.extend(Snapshotter(tmp_path / "last"))
    trainer.run()
    assert iterations(tmp_path / "last/older") == [20]
    training = Training(tmp_path / "loop", interval=2, keep=1)
    training.actions[12] = lambda: training.weights.fill(numpy.nan)
    training.go()
    (kept,) = catalog.scan(tmp_path / "loop/older")
    assert kept.record.iteration == 4
    assert numpy.isfinite(harness.read_npz(kept.path)["weights"]).all()


def test_a_mask_of_infinities_is_not_a_weight(tmp_path):
    trainer = job.build(tmp_path, epochs=1)
    model = rig.model_of(trainer)
    model.add_persistent("mask", numpy.full(3, -numpy.inf))
    model.predictor.l1.add_persistent("mask", numpy.full(3, -numpy.inf))
    launch(trainer)
    assert catalog.scan(tmp_path)[0].record.notes["finite"] is True


@pytest.mark.parametrize("keep", [3, 8])
@pytest.mark.parametrize("saves", [50, 1000, 4321])
def test_older_snapshots_are_spaced_ever_wider_into_the_past(keep, saves):
    kept = []
    for iteration in range(1, saves + 1):
        kept.append(iteration)
        if len(kept) > keep:
            kept.remove(least_missed(kept, iteration + 2))
    gaps = numpy.diff([*kept, saves + 2])
    assert kept[0] == 1 and gaps[:2].sum() > gaps[-2:].sum()
    if keep == 8:
        assert gaps[-1] <= 8 and gaps[:2].sum() > saves / 2


@pytest.mark.parametrize(("keep", "count"), [(None, 8), (3, 3), (0, 0)])
def test_keep_limits_the_older_snapshots(tmp_path, keep, count):
    launch(job.build(tmp_path), until=20, every=1, keep=keep)
    older = iterations(tmp_path / "older")
    assert iterations(tmp_path) == [19, 20] and len(older) == count
    assert older[:1] == [1][:count]


def test_by_default_older_snapshots_stay_within_a_size(tmp_path, monkeypatch):
    monkeypatch.setattr("chainer_ext.manager._latest.DEFAULT_LIMIT", OlderLimit(8, 150_000))
    launch(job.build(tmp_path), until=20, every=1)
    sizes = [path.stat().st_size for path in (tmp_path / "older").iterdir()]
    assert sum(sizes) <= 150_000 < sum(sizes) + max(sizes)


def test_older_snapshots_make_room_on_a_full_disk(tmp_path, monkeypatch):
    launch(job.build(tmp_path), until=20, every=2)
    write = snapshot_store.write_npz

    def on_a_small_disk(*args, **kwargs):
        if len(os.listdir(tmp_path / "older")) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*args, **kwargs)

    monkeypatch.setattr(snapshot_store, "write_npz", on_a_small_disk)
    launch(job.build(tmp_path), until=21)
    assert iterations(tmp_path) == [20, 21] and len(iterations(tmp_path / "older")) == 2


def test_a_forgotten_resume_sets_the_old_run_aside_and_says_how_to_get_it_back(tmp_path, caplog):
    out, aside = tmp_path / "out", tmp_path / "out/earlier_runs/1"
    launch(job.build(out), until=23)
    launch(job.build(out), until=2, prepare=rig.afresh)
    assert f"call manager.resume('{aside}')" in caplog.text
    assert (iterations(out), iterations(out / "older")) == ([2], [])
    assert (iterations(aside), iterations(aside / "older")) == ([20, 23], [5, 10, 15])
    assert_unbroken(launch(job.build(out), prepare=lambda manager: manager.resume(aside)), tmp_path)
    assert iterations(out / "earlier_runs/2") == [2]


def test_until_the_new_run_has_saved_a_resume_finds_the_old_one(tmp_path):
    out = tmp_path / "out"
    launch(job.build(out), until=23)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            launch(rig.at(job.build(out), 2, lambda: 1 / 0), prepare=rig.afresh)
    assert os.listdir(out / "earlier_runs") == ["1"]
    trainer = job.build(out)
    assert Manager("test", trainer).resume() and trainer.updater.iteration == 23


def test_a_fresh_start_keeps_the_snapshots_of_a_later_release(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("chainer_ext._store.record.FORMAT", 2)
        launch(job.build(tmp_path), until=7)
    content = (tmp_path / "trainer_snapshot.npz").read_bytes()
    launch(job.build(tmp_path), until=12, prepare=rig.afresh)
    assert (tmp_path / "earlier_runs/1/trainer_snapshot.npz").read_bytes() == content


def test_earlier_runs_are_bounded_and_the_furthest_stays(tmp_path):
    for length in [9, 1, 2, 4, 3, 1, 1, 2]:
        launch(job.build(tmp_path), until=length, prepare=rig.afresh)
    kept = {run.name: iterations(run)[-1] for run in (tmp_path / "earlier_runs").iterdir()}
    assert kept == {"1": 9, "4": 4, "5": 3, "7": 1}


def test_going_back_sets_aside_only_what_lies_ahead(tmp_path):
    launch(job.build(tmp_path), until=23)
    back = tmp_path / "older/snapshot_iter_10.npz"
    launch(job.build(tmp_path), until=12, prepare=lambda manager: manager.resume(back))
    assert (iterations(tmp_path), iterations(tmp_path / "older")) == ([10, 12], [5, 10])
    aside = tmp_path / "earlier_runs/1"
    assert (iterations(aside), iterations(aside / "older")) == ([20, 23], [15])


def test_an_ordinary_resume_sets_nothing_aside(tmp_path):
    def build():
        trainer = job.build(tmp_path / "out")
        trainer.extend(Snapshotter(tmp_path / "epochs", "all"))
        return trainer

    with pytest.raises(ZeroDivisionError):  # The Snapshotter's folder ends up ahead.
        launch(rig.at(build(), 11, lambda: 1 / 0), every=7)
    launch(build(), until=25)
    os.truncate(tmp_path / "out/trainer_snapshot.npz", 100)
    launch(build())
    assert not list(tmp_path.rglob("earlier_runs"))


def test_a_snapshotter_and_a_hook_set_their_earlier_run_aside_too(tmp_path):
    for epochs in (2, 1):
        trainer = job.build(tmp_path / "out", epochs=epochs)
        trainer.extend(Snapshotter(tmp_path / "last"))
        trainer.run()
        Training(tmp_path / "loop", num_epochs=epochs).iterate(lists(4, 3))
    assert iterations(tmp_path / "last/earlier_runs/1") == [20]
    assert iterations(tmp_path / "loop/earlier_runs/1") == [4, 8]


def test_a_persist_in_the_same_folder_leaves_the_snapshots_that_were_set_aside(tmp_path):
    def build():
        trainer = job.build(tmp_path)
        trainer.extend(Persist(tmp_path))
        return trainer

    launch(build(), until=13)
    launch(build(), until=2, prepare=rig.afresh)
    launch(build(), until=4)
    assert iterations(tmp_path) == [2, 4]
    assert [10, 13] in [iterations(run) for run in (tmp_path / "earlier_runs").iterdir()]
    rows = (tmp_path / "training_info.jsonl").read_text().splitlines()
    assert [json.loads(row)["total_iters"] for row in rows] == [1, 2, 3, 4]


def test_a_fallback_is_taken_only_while_the_folder_has_no_snapshot(tmp_path):
    launch(job.build(tmp_path / "parent"), until=8)
    starts = []

    def resume(manager):
        assert manager.resume(fallback=tmp_path / "parent/trainer_snapshot.npz")
        starts.append(trainer.updater.iteration)

    for until in (14, None):
        launch(trainer := job.build(tmp_path / "branch"), until, resume)
    assert starts == [8, 14]
    assert_unbroken(trainer, tmp_path)
    with pytest.raises(ValueError, match="a path or a fallback, not both"):
        Manager("test", job.build(tmp_path)).resume(tmp_path / "parent", fallback=tmp_path)


def series(folder, resume_tag=None, interrupt=None, shared=False):
    """HDNNP's loop. Returns the start of each training that ran, and the result's tags."""
    result, starts = {}, {}
    for tag in "abc":
        trainer = job.build(folder if shared else folder / tag, epochs=1)
        if tag == interrupt:
            rig.signalled(trainer, 4, signal.SIGUSR1)
        manager = Manager(tag, trainer, result)
        if resume_tag is not None:
            manager.check_to_resume(resume_tag)
        if manager.allow_to_run:
            starts[tag] = trainer.updater.iteration
            try:
                with manager:
                    trainer.run()
            except InterruptedError:
                break
    background.wait()
    return starts, "".join(row["tag"] for row in result["observation"])


def test_a_requeue_with_the_same_resume_tag_goes_on_from_each_trainings_own_snapshot(tmp_path):
    series(tmp_path, interrupt="a")
    assert series(tmp_path, "a", interrupt="c") == ({"a": 4, "b": 0, "c": 0}, "ab")
    assert series(tmp_path, "a") == ({"a": 10, "b": 10, "c": 4}, "abc")


def test_a_second_series_in_the_same_folders_skips_nothing_that_only_the_first_finished(tmp_path):
    series(tmp_path)
    series(tmp_path, interrupt="b")
    assert series(tmp_path, "b") == ({"b": 4, "c": 0}, "abc")


def test_trainings_that_share_a_folder_do_not_resume_from_each_other(tmp_path):
    series(tmp_path, interrupt="b", shared=True)
    assert series(tmp_path, "b", shared=True) == ({"b": 4, "c": 0}, "abc")


def test_after_a_stock_snapshot_no_later_training_is_taken_as_finished(tmp_path):
    series(tmp_path)
    shutil.rmtree(tmp_path / "b")
    stock = job.build(tmp_path / "b", epochs=1)
    rig.at(stock, 4, lambda: save_npz(tmp_path / "b/trainer_snapshot.npz", stock)).run()
    assert series(tmp_path, "b")[0] == {"b": 4, "c": 0}


def test_a_snapshot_copied_into_the_folder_costs_none_of_those_that_were_there(tmp_path):
    out, aside = tmp_path / "out", tmp_path / "out/earlier_runs/1"
    launch(job.build(out), until=23)
    launch(job.build(tmp_path / "other"), until=2)
    shutil.copy(tmp_path / "other/trainer_snapshot.npz", out)
    launch(job.build(out), until=12)
    assert (iterations(aside), iterations(aside / "older")) == ([20], [5, 10, 15])


def test_copying_an_older_snapshot_over_the_newest_is_going_back(tmp_path):
    launch(job.build(tmp_path), until=23)
    os.remove(tmp_path / "trainer_snapshot.previous.npz")
    shutil.copy(tmp_path / "older/snapshot_iter_5.npz", tmp_path / "trainer_snapshot.npz")
    launch(job.build(tmp_path), until=7)
    assert iterations(tmp_path / "older") == [5]
    assert iterations(tmp_path / "earlier_runs/1/older") == [10, 15]


def test_a_second_run_of_a_trainer_is_exact_and_spares_the_run_in_its_new_folder(tmp_path, caplog):
    launch(job.build(tmp_path / "other"), until=23)
    trainer = launch(job.build(tmp_path / "out"), until=7)
    trainer.out = str(tmp_path / "other")
    launch(trainer, prepare=rig.afresh)
    assert "not exact" not in caplog.text
    assert iterations(tmp_path / "other/earlier_runs/1") == [20, 23]
    assert_unbroken(trainer, tmp_path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_damaged_snapshot_is_not_kept_as_the_last_finite_one(tmp_path):
    launch(job.build(tmp_path), until=13, keep=0)
    newest = tmp_path / "trainer_snapshot.npz"
    weights = harness.read_npz(newest)["updater/model:main/predictor/l1/W"].tobytes()
    newest.write_bytes(newest.read_bytes().replace(weights, weights[::-1]))
    launch(poisoned(job.build(tmp_path), 12), keep=0)
    assert iterations(tmp_path / "older") == [10]


def test_after_going_back_a_hook_keeps_only_its_own_historys_snapshots(tmp_path):
    Training(tmp_path, interval=2, keep=3, num_epochs=2).iterate(lists(4, 3))
    training = Training(tmp_path, interval=2, keep=3, num_epochs=2)
    training.snapshots.resume(tmp_path / "snapshot_step_4.npz")
    training.actions[3] = lambda: signal.raise_signal(signal.SIGTERM)  # After the evaluation.
    with pytest.raises(SystemExit):
        training.iterate(lists(4, 3))
    assert [iteration for iteration, _ in saved(tmp_path)] == [5, 4]


@pytest.mark.parametrize("other_run_ends_at", [7, 27])
def test_a_run_that_is_brought_back_gets_its_numbered_files_back(tmp_path, other_run_ends_at):
    def start(rate=None):
        trainer = job.build(tmp_path, epochs=3)
        trainer.extend(Snapshotter(tmp_path / "series", "all", unit="iteration"), trigger=EVERY_5)
        if rate is not None:
            trainer.updater.get_optimizer("main").beta1 = rate
        return trainer

    def series():
        return {
            n: (tmp_path / f"series/itr_{n}.npz").read_bytes()
            for n in (5, 10, 15, 20)
            if (tmp_path / f"series/itr_{n}.npz").exists()
        }

    launch(start(), until=23)
    own = series()
    launch(start(rate=0.5), until=other_run_ends_at, prepare=rig.afresh)
    assert series() != own
    launch(start(), until=24, prepare=lambda manager: manager.resume(tmp_path / "earlier_runs/1"))
    assert series() == own
    assert (tmp_path / "series/earlier_runs/2/itr_5.npz").exists()


def test_a_series_that_two_runs_share_holds_only_the_present_ones_files(tmp_path):
    def start(name):
        trainer = job.build(tmp_path / name)
        trainer.extend(Snapshotter(tmp_path / "series", "all", unit="iteration"), trigger=EVERY_5)
        return trainer

    launch(start("ours"), until=12)
    launch(start("ours"), until=13)
    launch(start("other"), until=7)
    launch(start("ours"), until=14)
    assert not (tmp_path / "series/itr_5.npz").exists()
    assert (tmp_path / "series/earlier_runs/2/itr_5.npz").exists()


def test_an_array_that_starts_as_nan_is_not_a_weight(tmp_path):
    objects = {"weights": numpy.ones(2), "results": numpy.full(3, numpy.nan)}
    with Run(tmp_path) as run:
        run.track(**objects)
        run.step()
    assert catalog.scan(tmp_path)[0].record.is_finite
    with Run(tmp_path) as run:
        run.track(**objects)
        objects["weights"][0] = numpy.inf
        run.step()
    assert not catalog.scan(tmp_path)[0].record.is_finite
