"""Decisions outlast kills, lost journals and forgotten resumes, and ``history`` repeats them."""

import os
import shutil

import chainer
import pytest
from commands.rig import Killed, Run, planned, run_with

import chainer_ext
import rig
from chainer_ext import cli
from chainer_ext._fs import inodes


def repeats(run, **options):
    """Whether an unbroken run with the history's lines ends as this one has."""
    again = planned(run.out.with_name("again"), run.history(), **options).go()
    return (again.iteration, again.weights) == (run.iteration, run.weights)


@pytest.mark.parametrize(
    "line", ["set lr*=0.5", "set main.lr *= .5", 'set {hyperparam: {"lr*": "0.5"}}']
)
def test_a_value_is_scaled(tmp_path, line):
    assert run_with(tmp_path, line).lr == 0.05


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("set lr*=nan", "finite"),
        ("set lr*=half", "finite"),
        ("set lr*=-1", "negative"),
        ("set lr*=1e400", "finite"),
        ("set lr=1 lr*=2", "twice"),
        ("set rl*=2", "no hyperparameter"),
    ],
)
def test_a_bad_factor_fails(tmp_path, line, cause):
    run = run_with(tmp_path, line)
    assert run.lr == 0.1
    assert cause in run.bodies()[0]["message"]


def test_a_value_is_scaled_once_however_often_that_is_replayed(tmp_path):
    planned(tmp_path / "a", "set lr*=0.5 at iteration 12\nset lr*=0.5 at iteration 20")
    for iteration in (14, 15, 22):
        Run(tmp_path / "a").kill_at(iteration).managed()
    run = Run(tmp_path / "a").managed()
    assert run.history() == "set lr=0.05 at iteration 12\nset lr=0.025 at iteration 20\n"
    assert repeats(run)


@pytest.mark.parametrize("kills", [[], [11], [13, 21]])
def test_a_newer_decision_wins_over_the_replay_of_an_older_one(tmp_path, kills):
    text = "set lr=9 momentum=0.5 at iteration 12\nuntil epoch 9 at iteration 13\n"
    planned(tmp_path / "a", text).kill_at(14).managed().append("set lr=0.01\nuntil epoch 3\n")
    for iteration in kills:
        Run(tmp_path / "a").kill_at(iteration).managed()
    run = Run(tmp_path / "a").managed()
    assert (run.lr, run.optimizers["main"].momentum, run.iteration) == (0.01, 0.5, 30)
    assert repeats(run)


def test_a_stop_holds_through_a_kill_before_its_snapshot(tmp_path):
    def die(serializer):
        raise Killed

    run = planned(tmp_path / "a", "stop at iteration 12")
    run.at(12, setattr, run.trainer.updater, "serialize", die).managed()
    Run(tmp_path / "a").at(11, rig.interrupt).managed()
    run = Run(tmp_path / "a").managed()
    assert (run.iteration, run.history()) == (12, "stop at iteration 12\n")
    run = Run(tmp_path / "a").managed()
    assert (run.iteration, run.history()) == (40, "")


def test_a_kill_in_the_first_rewrite_of_the_file_repeats_no_command(tmp_path, monkeypatch):
    def copy_first(*args):
        monkeypatch.undo()
        shutil.copytree(
            tmp_path / "a", tmp_path / "killed", ignore=shutil.ignore_patterns("*beat*")
        )
        inodes.exchange(*args)

    monkeypatch.setattr(inodes, "exchange", copy_first)
    planned(tmp_path / "a", "mark 1\n").managed()
    assert Run(tmp_path / "killed").managed().marks == [1]


@pytest.mark.parametrize("text", ["mark 1\n", "mark 1\nmark 2\n"])
def test_a_journal_torn_before_any_command_has_run_repeats_none(tmp_path, text):
    marks = planned(tmp_path / "a", text).go().marks
    lines = (tmp_path / "a/commands.journal").read_text().splitlines(keepends=True)
    for count in range(1, 5):
        run = planned(tmp_path / str(count), text)
        (run.out / "commands.journal").write_text("".join(lines[:count]))
        assert run.managed().marks == marks


def test_a_snapshot_copied_alone_keeps_its_decisions_and_waiting_commands(tmp_path):
    text = "set lr=0.3 at iteration 5\nset lr*=2 at iteration 25\nset momentum=0.5 at iteration 13"
    unbroken = planned(tmp_path / "unbroken", text).go()
    planned(tmp_path / "a", text).kill_at(14).managed()
    Run(tmp_path / "a").at(11, rig.interrupt).managed()
    os.mkdir(tmp_path / "copy")
    shutil.copy(tmp_path / "a/trainer_snapshot.npz", tmp_path / "copy")
    planned(tmp_path / "copy", "set lr*=2 at iteration 25\nmark 1").kill_at(15).managed()
    run = Run(tmp_path / "copy").managed()
    assert (run.weights, run.history()) == (unbroken.weights, unbroken.history())


def test_decisions_that_went_with_the_journal_are_named(tmp_path, caplog):
    planned(tmp_path, "set lr=0.3 at iteration 12\n").kill_at(14).managed()
    (tmp_path / "commands.journal").unlink()
    assert Run(tmp_path).managed().lr == 0.1
    assert "not applied again: set lr=0.3 at iteration 12" in caplog.text


def test_a_decision_in_the_snapshot_does_not_run_again_if_its_answer_is_lost(tmp_path):
    planned(tmp_path, "set lr*=0.5 at iteration 5\n").at(6, rig.interrupt).managed()
    journal = tmp_path / "commands.journal"
    journal.write_text(journal.read_text().partition('{"event": "answered"')[0])
    assert Run(tmp_path).managed().lr == 0.05


def test_a_resume_brings_back_the_commands_that_a_forgetful_launch_moved_aside(tmp_path):
    text = "set lr=0.3 at iteration 12\nmark 1 at iteration 30\n"
    planned(tmp_path / "a", text).kill_at(14).managed()
    forgetful = Run(tmp_path / "a")
    forgetful.at(1, forgetful.append, "set lr=5\nstop at epoch 2\n").kill_at(3)
    with pytest.raises(Killed), chainer_ext.Manager("rig", forgetful.trainer):
        forgetful.go()
    forgetful.append("mark 0\n")
    run = Run(tmp_path / "a").managed()
    assert (run.marks, run.history()) == ([0, 1], "set lr=0.3 at iteration 12\n")
    assert [name for name, _, _ in run.answers()] == ["adjust_hyperparams", "mark", "mark"]
    assert repeats(run)


def test_history_repeats_a_run_with_several_optimizers_of_any_name(tmp_path):
    def optimizers():
        return {"main": chainer.optimizers.SGD(), "the critic": chainer.optimizers.Adam()}

    text = 'set {target: "the critic", hyperparam: {"alpha*": 3}}\nset lr=1e-7\nsnapshot\nset x=1'
    run = run_with(tmp_path / "a", text + "\nstop at epoch 3", optimizers=optimizers())
    again = planned(tmp_path / "b", run.history(), optimizers=optimizers()).go()
    assert (again.optimizers["the critic"].alpha, again.history()) == (0.003, run.history())
    assert (len(run.history().splitlines()), again.weights) == (3, run.weights)


def test_history_of_a_folder_with_no_journal_is_an_error(tmp_path, capsys):
    assert cli.main(["history", str(tmp_path)]) == 1
    assert capsys.readouterr().out == ""
