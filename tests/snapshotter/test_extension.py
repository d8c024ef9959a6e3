"""The Snapshotter on a trainer."""

import os
import shutil

import chainer
import chainer.links as L
import numpy
import pytest

import harness
import job
import rig
from chainer_ext import Manager, SnapshotError, Snapshotter

BEST = ("validation/main/loss", "max", 1)


def build(tmp_path, *arguments, epochs=4, crash_at=None, **options):
    trainer = job.build(tmp_path / "out", epochs=epochs)
    snapshotter = Snapshotter(tmp_path / "history", *arguments, **options)
    # Before the evaluator and the shifts, which the snapshot must hold all the same.
    trainer.extend(snapshotter, priority=500)
    rig.at(trainer, crash_at, rig.crash)
    return trainer, snapshotter


def kept(tmp_path):
    return sorted(path.stem for path in (tmp_path / "history").glob("*.npz"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    trainer = job.build(tmp_path_factory.mktemp("unbroken"))
    trainer.run()
    return job.fingerprint(trainer)


@pytest.mark.parametrize(
    ("arguments", "unit", "files"),
    [
        (("gap", 2), "epoch", ["itr_2"]),
        (("gap_and_last", 8), "iteration", ["itr_16", "itr_8", "params"]),
        (("last",), "epoch", ["params"]),
        (("none",), "epoch", []),
    ],
)
def test_itr_is_counted_in_the_unit(tmp_path, arguments, unit, files):
    trainer, _ = build(tmp_path, *arguments, unit=unit, epochs=2)
    trainer.run()
    assert kept(tmp_path) == files


@pytest.mark.parametrize("in_background", [False, True])
def test_restore_resumes_bit_for_bit_from_any_snapshot(tmp_path, unbroken, in_background):
    options = {"unit": "iteration", "background": in_background}
    trainer, snapshotter = build(tmp_path, "gap", 5, crash_at=27, **options)
    assert snapshotter.restore(trainer) is False
    with pytest.raises(ZeroDivisionError):
        trainer.run(show_loop_exception_msg=False)
    for itr, iteration in ("last", 25), ("first", 5), (20, 20), ("last", 40):
        trainer, snapshotter = build(tmp_path, "gap", 5, **options)
        assert snapshotter.restore(trainer, itr) is True
        assert trainer.updater.iteration == iteration
        numpy.random.rand()
        trainer.run()
        harness.assert_identical(job.fingerprint(trainer), unbroken)


def test_it_may_be_attached_after_its_restore(tmp_path, unbroken):
    for epochs in 1, 4:
        trainer, snapshotter = job.build(tmp_path, epochs=epochs), Snapshotter(tmp_path, "all")
        snapshotter.restore(trainer)
        trainer.extend(snapshotter)
        trainer.run()
    harness.assert_identical(job.fingerprint(trainer), unbroken)
    saved = [snapshotter.load(tmp_path, itr)["updater/iteration"] for itr in range(1, 5)]
    assert saved == [10, 20, 30, 40]


@pytest.mark.parametrize(("iteration", "files"), [(10, ["itr_1", "itr_2"]), (11, ["itr_2"])])
def test_a_resume_from_a_snapshot_just_before_ours_still_writes_ours(tmp_path, iteration, files):
    trainer, _ = build(tmp_path, "all", epochs=2)
    trainer.extend(chainer.training.extensions.snapshot(), trigger=(iteration, "iteration"))
    trainer.run()
    shutil.rmtree(tmp_path / "history")
    trainer, _ = build(tmp_path, "all", epochs=2)
    Manager("tag", trainer).resume(tmp_path / f"out/snapshot_iter_{iteration}")
    trainer.run()
    assert kept(tmp_path) == files


def test_restore_passes_over_damage_but_not_by_number(tmp_path, caplog):
    build(tmp_path, "all", epochs=2)[0].run()
    os.truncate(tmp_path / "history/itr_2.npz", 999)
    trainer, snapshotter = build(tmp_path, "all")
    with pytest.raises(SnapshotError, match="damaged"):
        snapshotter.restore(trainer, 2)
    with pytest.raises(FileNotFoundError):
        snapshotter.restore(trainer, 3)
    assert snapshotter.restore(trainer) and trainer.updater.iteration == 10
    assert "itr_2.npz is damaged" in caplog.text


def test_restore_refuses_plain_params(tmp_path):
    trainer, snapshotter = build(tmp_path, "all")
    snapshotter.save_itr_params(1, {"trainer": trainer})
    for itr in "last", 1:
        with pytest.raises(SnapshotError, match="params"):
            snapshotter.restore(trainer, itr)


def test_a_saved_trainer_is_read_by_stock_chainer_by_load_and_by_a_manager(tmp_path):
    trainer, snapshotter = build(tmp_path, "all", epochs=1)
    trainer.run()
    file, weights = tmp_path / "history/itr_1.npz", job.fingerprint(trainer)
    stock, ours, model = build(tmp_path)[0], build(tmp_path)[0], L.Classifier(job.Net())
    chainer.serializers.load_npz(file, stock)
    Manager("tag", ours).resume(file)
    loaded = snapshotter.load(file.parent, into={"model": model})
    assert stock.updater.iteration == ours.updater.iteration == loaded["updater/iteration"] == 10
    assert (model.predictor.l1.W.array == weights["model/main/predictor/l1/W"]).all()
    with pytest.raises(SnapshotError, match=r"call restore\(trainer\)"):
        snapshotter.load(file.parent, into=stock)


def test_pruning_follows_the_evaluator_and_remembers_across_a_resume(tmp_path):
    options = {"keep_last": 1, "keep_best": BEST}
    trainer, _ = build(tmp_path / "a", "all", **options)
    trainer.run()
    rows = [row for row in trainer.get_extension("LogReport").log if BEST[0] in row]
    worst = max(rows, key=lambda row: row[BEST[0]])["epoch"]
    assert kept(tmp_path / "a") == [f"itr_{worst}", "itr_4"]
    for epochs in 2, 3, 4:
        trainer, snapshotter = build(tmp_path / "b", "all", epochs=epochs, **options)
        snapshotter.restore(trainer)
        trainer.run()
    assert kept(tmp_path / "b") == kept(tmp_path / "a")


def test_a_resume_finishes_a_save_that_a_kill_cut_off(tmp_path):
    build(tmp_path, "gap_and_last", epochs=2)[0].run()
    shutil.copy(tmp_path / "history/itr_1.npz", tmp_path / "history/params.npz")
    trainer, snapshotter = build(tmp_path, "gap_and_last", epochs=2, keep_last=1)
    snapshotter.restore(trainer)
    trainer.run()
    assert kept(tmp_path) == ["itr_2", "params"]
    assert numpy.load(tmp_path / "history/params.npz")["updater/iteration"] == 20


def test_a_metric_that_never_appears_warns_with_those_that_do(tmp_path, caplog):
    build(tmp_path, "all", epochs=2, keep_best=("val/loss", "min", 1))[0].run()
    (message,) = caplog.messages
    assert "'val/loss'" in message and "validation/main/loss" in message
    assert kept(tmp_path) == ["itr_1", "itr_2"]


def test_starting_afresh_in_a_used_folder_warns(tmp_path, caplog):
    for used in False, True:
        build(tmp_path, "all", epochs=1)[0].run()
        assert ("call restore(trainer) before" in caplog.text) == used


def test_resuming_in_a_unit_that_leaves_an_old_file_the_last_warns(tmp_path, caplog):
    for unit in "iteration", "iteration", "epoch":
        trainer, snapshotter = build(tmp_path, "gap", 5, epochs=1, unit=unit)
        snapshotter.restore(trainer)
        trainer.run()
        assert ("is numbered by iteration" in caplog.text) == (unit == "epoch")


def test_an_invalid_mode_is_refused_before_the_first_update(tmp_path):
    trainer, _ = build(tmp_path, "often")
    with pytest.raises(ValueError, match="Invalid snapshot mode often"):
        trainer.run()
    assert trainer.updater.iteration == 0


def test_called_on_an_idle_trainer_it_saves_at_once(tmp_path):
    trainer = job.build(tmp_path / "out", epochs=1)
    trainer.run()
    Snapshotter(tmp_path / "history", "all")(trainer)
    assert kept(tmp_path) == ["itr_1"]


@pytest.mark.mpi
def test_restore_is_exact_on_two_ranks_with_shards_of_different_lengths(tmp_path):
    source = """
import harness, job
from mpi4py import MPI
from chainer_ext import Snapshotter
prints = []
for itr in None, 1:
    trainer = job.build("out{rank}", style="chainermn", epochs=2, uneven=16)
    snapshotter = Snapshotter(f"history{MPI.COMM_WORLD.rank}", "all")
    trainer.extend(snapshotter)
    assert itr is None or snapshotter.restore(trainer, itr)
    trainer.run()
    prints.append(job.fingerprint(trainer))
harness.assert_identical(*prints)
"""
    harness.start_script(tmp_path, source, ranks=2).wait(0)
    assert sorted(str(p.relative_to(tmp_path)) for p in tmp_path.glob("history*/*.npz")) == [
        "history0/itr_1.npz",
        "history0/itr_2.npz",
    ]
    assert not (tmp_path / "history1").exists()


@pytest.mark.gpu
def test_restore_is_exact_on_a_gpu(tmp_path):
    prints = []
    for itr in None, 1:
        trainer = job.build(tmp_path / "out", epochs=2, device=0)
        snapshotter = Snapshotter(tmp_path / "history", "all", keep_last=2, keep_best=BEST)
        trainer.extend(snapshotter)
        assert itr is None or snapshotter.restore(trainer, itr)
        trainer.run()
        prints.append(job.fingerprint(trainer))
    harness.assert_identical(*prints)
