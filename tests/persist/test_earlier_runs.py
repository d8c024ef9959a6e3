"""A run that starts in a used folder, or goes back, costs the run there nothing."""

import errno
import os
import shutil
import types

import chainer
import joblib
import pytest
from chainer.training import extensions
from persist import records

from chainer_ext import Checker, Persist


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # The machine stays up.


def train(path, scores, resume=None, **options):
    """Take an iteration for each score, with a checkpoint and a snapshot at the second."""
    persist = Persist(path, **options)
    persist.track_best("val/score", keep=2)
    trainer = records.build("out", persist, scores=scores, at={2: persist.set_checkpoint})
    trainer.stop_trigger = chainer.training.get_trigger((len(scores), "iteration"))
    trainer.extend(extensions.snapshot(filename=f"of_{scores[0]}"), trigger=second)
    if resume:
        chainer.serializers.load_npz(f"out/of_{resume}", trainer)
    trainer.run()


def second(trainer):
    return trainer.updater.iteration == 2


def loop(steps, finish=False):
    persist, trainer = Persist("m"), types.SimpleNamespace(model=chainer.links.Linear(1, 1))
    persist.before_proc(trainer)
    for _ in range(steps):
        persist.step_forward({"loss": 1}, trainer)
    if finish:
        persist.after_proc(trainer)
    persist.finalize()


def but_lock(path):
    contents = records.contents(path)
    return {**contents, "files": [name for name in contents["files"] if "lock" not in name]}


@pytest.mark.parametrize("has_links", [True, False])
def test_a_fresh_run_moves_the_one_in_its_folder_aside(monkeypatch, caplog, has_links):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    train("m", [3, 2, 1], model_params=[1])
    Checker("m")((joblib, ".z"), scaler=1)
    first = but_lock("m")
    train("m", [7, 8])
    assert but_lock("m/earlier_runs/1") == first
    assert records.ranked("m") == {"cp_2": 2, "score_1": 1, "score_2": 2}
    assert len(Checker("m").training_info) == 2 and Checker("m").model_params is None
    assert Checker("m", allow_pickle=True)["scaler"] == 1
    Checker("m")((joblib, ".z"), scaler=2)
    assert Checker("m/earlier_runs/1", allow_pickle=True)["scaler"] == 1
    (message,) = caplog.messages
    assert "m/earlier_runs/1" in message and "holds 1 run(s) in 0.0 MB" in message


def test_a_resume_brings_its_run_back_wherever_the_moves_were_cut_off(monkeypatch):
    train("whole", [3, 2, 4])
    train("m", [3, 2])
    replace, kills = os.replace, []

    def copy_first(path, target):
        if "earlier_runs" in f"{path}{target}":
            kills.append(shutil.copytree("m", f"killed{len(kills)}"))
        replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_first)
        train("m", [0, 0])
        mistake = but_lock("m")
        train("m", [3, 2, 4], resume=3)
    assert records.contents("m") == records.contents("whole") and len(kills) == 30
    assert os.listdir("m/earlier_runs") == ["2"] and but_lock("m/earlier_runs/2") == mistake
    for path in kills[1::4]:
        train(path, [3, 2, 4], resume=3)
        assert records.contents(path) == records.contents("whole"), path
    train(kills[4], [5])
    assert records.ranked(f"{kills[4]}/earlier_runs/1") == {"cp_2": 2, "score_1": 2, "score_2": 1}
    assert len(Checker(f"{kills[4]}/earlier_runs/1").training_info) == 2


def test_a_finished_run_that_goes_back_is_kept_as_it_was(caplog):
    train("m", [3, 2, 1])
    finished = but_lock("m")
    train("m", [3, 2, 9], resume=3)
    assert but_lock("m/earlier_runs/2") == finished
    assert records.ranked("m")["score_1"] == 2 and "goes back to iteration 2" in caplog.text


def test_of_unfinished_runs_only_the_longest_and_the_newest_stay():
    loop(1, finish=True)
    for steps in 9, 2, 0, 3, 3, 3, 1, 0:
        loop(steps)
    rooms = sorted(os.listdir("m/earlier_runs"))
    rows = {room: len(Checker(f"m/earlier_runs/{room}").training_info) for room in rooms}
    assert rows == {"1": 1, "2": 9, "5": 3, "6": 3, "8": 1}


def test_no_file_of_the_users_is_replaced_or_taken_away():
    os.makedirs("m/checkpoints")
    for name in "model", "checkpoints/mine":
        chainer.serializers.save_npz(f"m/{name}.npz", chainer.links.Linear(1, 1))
    train("m", [1], no_model_saving=True)
    assert sorted(Checker("m")["model"]) == ["W", "b"]
    train("m", [1])
    assert sorted(Checker("m/earlier_runs/1")["model"]) == ["W", "b"]
    assert Checker("m").checkpoints.files == ["mine", "score_1"]
