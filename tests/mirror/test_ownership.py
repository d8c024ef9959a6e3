"""A mirror belongs to one run, and a stale folder follows that run."""

import shutil
from pathlib import Path

import pytest

import rig
from chainer_ext import CommandsExtension, Manager, SnapshotError, cli


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def launch(out, until=None, trainer=None, **options):
    trainer = trainer or rig.trainer(out)
    trainer.extend(CommandsExtension())
    return rig.launch(trainer, until, **{"mirror": "mirror", "trigger": None, **options})


def mirrored_iteration():
    shutil.rmtree("empty", ignore_errors=True)
    manager = Manager("test", trainer := rig.trainer("empty"), mirror="mirror")
    with manager:
        manager.resume()
    return trainer.updater.iteration


@pytest.mark.parametrize("has_own_run", [False, True])
def test_another_folders_job_is_refused_before_it_trains(has_own_run):
    launch("a", 9)
    if has_own_run:
        launch("b", 3, mirror=None)
    other = rig.trainer("b")
    with pytest.raises(SnapshotError, match="holds another run than"):
        launch("b", trainer=other, prepare=None if has_own_run else rig.afresh)
    assert other.updater.iteration == 0 and mirrored_iteration() == 9


def test_a_fork_in_another_folder_is_refused():
    launch("a", 9)
    with pytest.raises(SnapshotError, match="holds another run than"):
        launch("b", prepare=lambda manager: manager.resume("a/trainer_snapshot.npz"))


def test_going_back_in_the_own_folder_holds_after_a_lost_disk():
    launch("a", 4)
    launch("a", 9)
    launch("a", 6, prepare=lambda manager: manager.resume("a/trainer_snapshot.previous.npz"))
    assert mirrored_iteration() == 6


def test_a_copy_without_hidden_files_goes_on_with_the_mirror():
    launch("a", 4)
    shutil.copytree("a", "copy", ignore=shutil.ignore_patterns(".*"))
    launch("copy", 6)
    assert mirrored_iteration() == 6


def test_a_job_that_lost_the_mirror_neither_writes_there_nor_is_replaced():
    launch("a", 4)

    def take_over():
        claim = max(Path("mirror").glob("claim-*")).name.split("-")
        Path("mirror", f"claim-99-{claim[2]}-abc").touch()

    with pytest.raises(SnapshotError, match="Another job has taken over the mirror") as raised:
        launch("a", trainer=rig.at(rig.trainer("a"), 6, take_over))
    assert "next launch" not in str(raised.value)
    assert mirrored_iteration() == 4
    launch("empty", 5)
    with pytest.raises(SnapshotError, match="holds another run than"):
        launch("a")
    assert max(rig.snapshots("a")) == 16


def test_a_stale_folder_runs_what_was_queued_in_it_and_not_what_was_cancelled_elsewhere():
    rig.send("old", "stop at iteration 10")
    launch("old", 3)
    launch("new", 5)
    Path("new/commands").write_text("set lr=0.05 at iteration 11\n")
    launch("new", 6)
    cli.main(["stop", "old", "--at", "iteration:13"])
    rig.send("old", "set momentum=0.5")
    trainer = launch("old")
    optimizer = rig.optimizer(trainer)
    assert (trainer.updater.iteration, optimizer.lr, optimizer.momentum) == (13, 0.05, 0.5)


def test_an_empty_disk_can_roll_back_to_the_mirrors_older_snapshot():
    launch("a", 4)
    launch("a", 9)
    shutil.rmtree("a")
    rig.send("a", "rollback")
    assert rig.weights(launch("a")) == rig.weights(rig.launch(rig.trainer("unbroken")))
    assert rig.responses("a")[-1]["iteration"] == 4


def test_a_folder_that_came_further_than_the_mirror_keeps_its_run(caplog):
    launch("a", 4)
    expected = rig.weights(launch("a", mirror=None))
    launch("b", 9)
    assert rig.weights(launch("a")) == expected
    assert "already at its end" in caplog.text


@pytest.mark.parametrize(("steered", "until"), [("a", 6), ("a", None), ("b", None)])
def test_a_folder_and_a_mirror_that_went_different_ways_are_refused(steered, until):
    launch("a", 4)
    shutil.copytree("a", "b")
    rig.send(steered, "set lr=0.01")
    launch("a", until, mirror=None)
    launch("b", 9)
    before = {path: path.read_bytes() for path in Path("a").glob("[ct]*")}
    with pytest.raises(SnapshotError, match="has also gone on elsewhere"):
        launch("a")
    assert {path: path.read_bytes() for path in Path("a").glob("[ct]*")} == before
