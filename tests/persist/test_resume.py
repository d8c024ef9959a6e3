"""However a run is broken, its folder ends as the unbroken run's."""

import errno
import functools
import os
import shutil

import chainer
import pytest
from chainer.training import extensions
from persist import records

import harness
import rig
from chainer_ext import Checker, Persist, SnapshotError, Snapshotter
from chainer_ext.persist import _history

SCORES = [5, 4, 6, 3, 7, 1, 8, 2, 9]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_history, "_ROWS_PER_SYNC", 4)


managed = functools.partial(rig.managed, trigger=None)


def build(root, *more, epochs=3, at=None, scores=SCORES, keep=3, **options):
    persist = Persist(f"{root}/m", increment=True, **options)
    persist.track_best("val/score", "min", keep)
    return records.build(f"{root}/out", persist, *more, epochs=epochs, scores=scores, at=at)


def unbroken(**options):
    build("unbroken", **options).run()
    return records.contents("unbroken/m@1")


def assert_unfinished(path):
    checker = Checker(path)
    assert (checker.describe["finish"], checker.describe["time_elapsed"]) == ("N/A", "N/A")
    assert checker.final_state is None


@pytest.mark.parametrize("sync", [False, True])
def test_interrupted_runs_are_unfinished_and_end_as_the_unbroken_one(sync):
    for stop in 1, 3, 4, 8:
        with pytest.raises(InterruptedError):
            managed(build("a", at={stop: rig.interrupt}, sync_training_step=sync))
        assert_unfinished("a/m@1")
        assert len(Checker("a/m@1").training_info) == stop
        Checker("a/m@1")(describe={**Checker("a/m@1").describe, "start": "then"})
    managed(build("a", sync_training_step=sync))
    assert records.contents("a/m@1") == unbroken()
    assert sorted(os.listdir("a")) == ["m@1", "out"]
    assert Checker("a/m@1").describe["start"] == "then"


def test_a_crashed_run_is_unfinished_and_its_model_says_so():
    with pytest.raises(ZeroDivisionError):
        build("a", at={5: rig.crash}).run(show_loop_exception_msg=False)
    assert_unfinished("a/m@1")
    assert len(Checker("a/m@1").training_info) == 4
    with pytest.raises(SnapshotError, match=r"has not finished.*score_1, score_2, score_3"):
        Checker("a/m@1", allow_pickle=True)["model"]


def test_a_resumed_run_keeps_its_number_while_others_take_theirs():
    with pytest.raises(InterruptedError):
        managed(build("a", at={2: rig.interrupt}))
    assert Checker("a/m", increment=True).model_name == "m@2"
    os.rename("a", "moved")
    managed(build("moved"))
    assert records.contents("moved/m@1") == unbroken() and os.listdir("moved/m@2") == []


def test_a_run_that_died_before_its_first_snapshot_keeps_its_number():
    with pytest.raises(ZeroDivisionError):
        managed(build("a", at={5: rig.crash}))
    managed(build("a"))
    assert records.contents("a/m@1") == unbroken()
    shutil.rmtree("a/out")
    managed(build("a"))
    assert sorted(os.listdir("a")) == ["m@1", "m@2", "out"]


def test_a_run_killed_as_it_lost_a_number_leaves_that_folder_to_the_winner(monkeypatch):
    mkdir = os.mkdir

    def lose(path, *mode):
        mkdir(path, *mode)
        if str(path).endswith("m@1"):
            mkdir(f"{path}/checkpoints")
            rig.crash()

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(os, "mkdir", lose)
        managed(build("a"))
    managed(build("a"))
    assert records.contents("a/m@2") == unbroken() and "describe" not in Checker("a/m@1")


def test_a_finished_run_launched_again_is_left_alone_until_it_is_longer():
    managed(build("a", epochs=2))
    before = records.stamps("a/m@1")
    managed(build("a", epochs=2))
    changed = {path.name for path, _ in records.stamps("a/m@1").items() - before.items()}
    assert changed <= {".chainer_ext.lock", "m@1"}
    with pytest.raises(ZeroDivisionError):
        managed(build("a", at={7: rig.crash}))
    assert_unfinished("a/m@1")
    managed(build("a"))
    assert records.contents("a/m@1") == unbroken()


@pytest.mark.parametrize("autoload", [False, True])
def test_stock_snapshots_resume_it_too(autoload):
    def stock(**options):
        trainer = build("a", **options)
        trainer.extend(extensions.snapshot(autoload=autoload), trigger=(5, "iteration"))
        return trainer

    with pytest.raises(ZeroDivisionError):
        stock(at={8: rig.crash}).run(show_loop_exception_msg=False)
    trainer = stock()
    if not autoload:
        chainer.serializers.load_npz("a/out/snapshot_iter_5", trainer)
    trainer.run()
    rows = Checker("a/m@1").training_info
    assert [(row["total_iters"], row["i_batch"]) for row in rows] == [
        (n + 1, n % 3 + 1) for n in range(9)
    ]
    assert records.ranked("a/m@1") == {"score_1": 6, "score_2": 8, "score_3": 4}


def test_a_run_that_goes_back_and_differs_keeps_nothing_of_the_abandoned_one():
    build("a", Snapshotter("a/s", "all")).run()
    snapshotter = Snapshotter("a/s", "all")
    trainer = build("a", snapshotter, scores=[*SCORES[:6], 0, 9, 9], keep=2)
    snapshotter.restore(trainer, 2)
    trainer.run()
    assert records.ranked("a/m@1") == {"score_1": 7, "score_2": 6}
    assert [row["val/score"] for row in Checker("a/m@1").training_info][5:] == [1, 0, 9, 9]


def test_only_best_states_can_be_turned_on_at_a_resume():
    managed(build("a", epochs=2))
    managed(build("a", only_best_states=True))
    assert records.ranked("a/m@1") == {"score": 6}


def test_a_damaged_checkpoint_loses_its_rank_and_the_run_goes_on(caplog):
    managed(build("a", epochs=2))
    os.truncate("a/m@1/checkpoints/score_1.npz", 50)
    managed(build("a"))
    assert records.ranked("a/m@1") == {"score_1": 8, "score_2": 4, "score_3": 2}
    assert "score_1.npz is damaged" in caplog.text


def test_added_at_a_resume_it_records_from_there():
    managed(records.build("a/out", epochs=2))
    managed(build("a"))
    assert [row["total_iters"] for row in Checker("a/m@1").training_info] == [7, 8, 9]
    assert Checker("a/m@1", allow_pickle=True).model.predictor.W.shape == (3, 6)


def test_rows_that_a_power_cut_lost_come_back_from_the_snapshot(caplog):
    with pytest.raises(InterruptedError):
        managed(build("a", at={7: rig.interrupt}))
    with open("a/m@1/training_info.jsonl", "r+b") as file:
        file.seek(sum(map(len, file.readlines()[:4])) + 10)
        file.write(b"\0" * 900)
    managed(build("a"))
    assert records.contents("a/m@1") == unbroken() and "lacks" not in caplog.text


def test_a_lost_folder_is_reported(caplog):
    managed(build("a", epochs=2))
    shutil.rmtree("a/m@1")
    managed(build("a"))
    assert "lacks the rows from iteration 1 to 4" in caplog.text
    assert [row["total_iters"] for row in Checker("a/m@1").training_info] == [5, 6, 7, 8, 9]


def test_a_full_disk_ends_the_run_and_costs_no_checkpoint(monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        managed(build("a", at={6: lambda: patch.setattr(os, "fsync", full)}))
    assert records.ranked("a/m@1") == {"score_1": 4, "score_2": 2, "score_3": 1}
    assert_unfinished("a/m@1")


@pytest.mark.parametrize(
    "resumer", ["Manager", pytest.param("Snapshotter", marks=pytest.mark.slow)]
)
@pytest.mark.long
def test_a_kill_between_any_two_changes_of_the_disk_is_made_good(monkeypatch, resumer):
    """A copy of the folders, taken as a call is about to change them, is what kill -9 leaves."""

    def launch(root):
        options = {"keep_last": 1, "keep_best": ("val/score", "min", 1), "unit": "iteration"}
        snapshotter = Snapshotter(f"{root}/s", "gap_and_last", 2, **options)
        trainer = build(root, snapshotter, epochs=2, scores=[4, 1, 5, 3, 2, 6], keep=2)
        if resumer == "Manager":
            managed(trainer, trigger=(3, "iteration"))
        else:
            snapshotter.restore(trainer)
            trainer.run()
        files = [name for name in records.listing(f"{root}/s") if not name.startswith(".")]
        return (
            files,
            records.contents(f"{root}/m@1"),
            snapshotter.load(f"{root}/s")["updater/iteration"],
        )

    kills = []

    def copying(call):
        def copy_first(*arguments):
            kills.append(f"killed{len(kills)}")
            shutil.copytree("whole", kills[-1], ignore=shutil.ignore_patterns("*.tmp*"))
            return call(*arguments)

        return copy_first

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # The machine stays up.
    with monkeypatch.context() as patch:
        for name in "replace", "remove", "truncate":
            patch.setattr(os, name, copying(getattr(os, name)))
        expected = launch("whole")
    assert expected[0] == ["itr_2.npz", "itr_6.npz", "params.npz"] and len(kills) > 30
    for root in kills:
        assert launch(root) == expected, root


@pytest.mark.mpi
def test_an_error_on_rank_0_is_raised_on_both_ranks(tmp_path):
    source = """
import os, job, pytest
from mpi4py import MPI
from chainer_ext import Persist
persist = Persist(f"m{MPI.COMM_WORLD.rank}", increment=True)
persist.track_best("main/loss")
trainer = job.build("out", style="chainermn")
trainer.extend(persist)
def spoil(trainer):
    persist(note=1)
    if MPI.COMM_WORLD.rank == 0:
        os.symlink("nowhere", "m0@1/checkpoints")
trainer.extend(spoil)
with pytest.raises(FileExistsError):
    trainer.run(show_loop_exception_msg=False)
assert persist.path == os.path.abspath("m0@1") and trainer.updater.iteration == 1
"""
    harness.start_script(tmp_path, source, ranks=2).wait(0)
    assert [path.name for path in tmp_path.glob("m*")] == ["m0@1"]
    assert_unfinished("m0@1")


def test_it_starts_and_rewinds_on_a_file_system_that_cannot_truncate(monkeypatch):
    def refuse(*args):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "truncate", refuse)
    with pytest.raises(ZeroDivisionError):
        managed(build("a", at={8: rig.crash}))
    managed(build("a"))
    assert records.contents("a/m@1") == unbroken()
