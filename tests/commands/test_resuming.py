"""Commands across launches: queued, remembered, applied again, or moved aside."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import chainer
import numpy
import pytest
from chainer.training import extensions
from commands.rig import Killed, Run, run_with
from commands.rig import planned as with_plan

import chainer_ext
import harness
import rig
from chainer_ext._engine import script_end

PLAN = "set lr=0.3 at iteration 13\nuntil epoch 5 at iteration 17\nset momentum=0.2 at epoch 3\n"
FROZEN = harness.FROZEN / "commands_v1"


def planned(out, text=PLAN, **options):
    return with_plan(out, text, **options)


def test_commands_queued_before_the_start_run_before_the_first_update(tmp_path):
    run = planned(tmp_path, "set lr=0.5\nsnapshot\nstop", trigger=(1, "epoch")).go()
    assert [iteration for _, _, iteration in run.answers()] == [0, 0, 0]
    assert (run.iteration, (tmp_path / "snapshot_iter_0").exists()) == (0, True)


def test_the_readmes_commands_work(tmp_path):
    page = (Path(__file__).parents[2] / "README.rst").read_text(encoding="utf-8")
    run = planned(tmp_path, re.search(r"code-block:: text\n\n((?: +.*\n)+)", page)[1]).go()
    assert (run.iteration, run.optimizers["main"].lr) == (500, 0.01)
    assert (tmp_path / "snapshot_iter_0").exists()


def test_an_answered_stop_does_not_stop_the_resumed_run_and_schedules_stay(tmp_path):
    assert planned(tmp_path, "mark 1\nstop at iteration 7\nmark 2 at epoch 2").managed().marks == [
        1
    ]
    run = Run(tmp_path).managed()
    assert (run.iteration, run.marks) == (40, [2])
    assert [iteration for _, _, iteration in run.answers()] == [0, 7, 20]


def test_a_signal_beside_a_stop_interrupts_and_the_next_launch_stops(tmp_path):
    run = planned(tmp_path, "stop at iteration 7").at(7, rig.interrupt)
    with pytest.raises(InterruptedError), chainer_ext.Manager("rig", run.trainer):
        run.go()
    assert run.answers() == [("stop", "SUCCESS", 7)]
    assert [Run(tmp_path).managed().iteration for _ in "12"] == [7, 40]


@pytest.mark.parametrize("kills", [[5], [15], [19, 12, 19], [21], [35, 45]])
def test_a_crash_loses_no_decision(tmp_path, kills):
    unbroken = planned(tmp_path / "a").managed()
    planned(tmp_path / "b")
    for iteration in kills:
        Run(tmp_path / "b").kill_at(iteration).managed()
    run = Run(tmp_path / "b").managed()
    assert (run.iteration, run.weights, run.answers()) == (50, unbroken.weights, unbroken.answers())


def test_a_decision_still_to_be_applied_again_outlasts_a_second_snapshot(tmp_path):
    unbroken = run_with(tmp_path / "a", "set lr=0.3 at iteration 18")
    first = Run(tmp_path / "b")
    first.at(18, first.append, "set lr=0.3\n").kill_at(19).managed()
    Run(tmp_path / "b").at(14, rig.interrupt).managed()
    assert Run(tmp_path / "b").managed().weights == unbroken.weights


def test_a_decision_in_the_snapshot_is_not_applied_over_a_later_shift(tmp_path):
    def shifted(out):
        run = Run(out)
        run.trainer.extend(extensions.ExponentialShift("lr", 0.5), trigger=(3, "iteration"))
        return run

    for name in "ab":
        planned(tmp_path / name, "set lr=0.3 at iteration 8\nset lr=0.4 at iteration 20")
    for iteration in (11, 21):
        shifted(tmp_path / "b").kill_at(iteration).managed()
    assert shifted(tmp_path / "b").managed().weights == shifted(tmp_path / "a").managed().weights


def test_a_resume_leaves_a_schedule_to_the_extensions_own_trigger(tmp_path):
    options = {"trigger": (1, "epoch")}
    unbroken = planned(tmp_path / "a", **options).managed()
    planned(tmp_path / "b", **options).at(15, rig.interrupt).managed()
    run = Run(tmp_path / "b", **options).managed()
    assert (run.weights, run.answers()) == (unbroken.weights, unbroken.answers())


@pytest.mark.parametrize("text", ["snapshot\nset lr=0.3", "set lr=0.3\nsnapshot"])
def test_a_commands_snapshot_resumes_exactly_with_an_extension_added_later(tmp_path, text):
    def build():
        run = Run(tmp_path)
        shift = extensions.ExponentialShift("momentum", 0.9)
        run.trainer.extend(shift, trigger=(5, "iteration"), priority=-5)
        return run

    unbroken = build()
    unbroken.at(5, unbroken.write, text).go()
    assert build().managed(tmp_path / "snapshot_iter_5").weights == unbroken.weights


def test_changes_survive_a_load_by_stock_chainer_with_no_manager(tmp_path):
    unbroken = planned(tmp_path, PLAN + "snapshot at epoch 2").go()
    run = Run(tmp_path)
    chainer.serializers.load_npz(tmp_path / "snapshot_iter_20", run.trainer)
    assert (run.go().iteration, run.weights) == (50, unbroken.weights)


def test_until_gives_a_finished_run_more_to_do(tmp_path):
    Run(tmp_path).managed().append("until epoch 6\n")
    assert Run(tmp_path).managed().iteration == 60
    assert Run(tmp_path).managed().iteration == 60


def test_a_receiver_that_was_killed_at_work_is_not_run_again(tmp_path):
    def die(trainer, body):
        raise Killed

    planned(tmp_path, "upload at iteration 12\nmark 1 at iteration 12", receivers={"upload": die})
    Run(tmp_path, receivers={"upload": die}).managed()
    run = Run(tmp_path, receivers={"upload": die}).managed()
    assert run.answers() == [("upload", "FAILURE", 10), ("mark", "SUCCESS", 12)]
    assert "killed" in run.bodies()[0]["message"]


def test_the_journal_keeps_a_buffer_saved_between_launches_from_running_again(tmp_path):
    planned(tmp_path, "mark 1\nstop at epoch 1\n").managed().save("mark 1\nstop at epoch 1\nmark 2")
    run = Run(tmp_path).managed()
    assert (run.marks, run.iteration) == ([2], 40)


@pytest.mark.parametrize(
    "damage", [lambda text: text + text[:9], lambda text: "", lambda text: None]
)
def test_a_cut_or_lost_journal_repeats_nothing(tmp_path, damage):
    planned(tmp_path, "mark 1\nstop at epoch 1\nmark 2 at epoch 2").managed()
    path = tmp_path / "commands.journal"
    script_end.run_now(str(path))
    text = damage(path.read_text())
    path.unlink() if text is None else path.write_text(text)
    assert Run(tmp_path).managed().marks == [2]


def test_a_fresh_start_moves_an_earlier_runs_commands_aside(tmp_path, caplog):
    planned(tmp_path, "set lr=0.5\nstop at epoch 1\nstop at epoch 2").go().append("mark 1\n")
    run = Run(tmp_path).go()
    assert (run.iteration, run.lr, run.answers()) == (40, 0.1, [("mark", "SUCCESS", 0)])
    assert len(json.loads((tmp_path / "commands.1").read_text())) == 3
    assert f"moved to {tmp_path / 'commands.1'}" in caplog.text
    assert Run(tmp_path).go().entries() == []
    assert (tmp_path / "commands.2").exists()


def after_a_kill(run, iteration):
    """Resume a copy of the folder as it stands during an iteration, hidden files and all."""
    copy = run.out.with_name("killed")
    run.at(iteration, lambda: shutil.copytree(run.out, copy, copy_function=copy_if_there))
    run.managed()
    return Run(copy).managed()


def copy_if_there(source, target):
    with contextlib.suppress(FileNotFoundError):  # The heartbeat's temporary file.
        shutil.copy(source, target)


def test_a_kill_soon_after_a_fresh_start_brings_back_none_of_the_earlier_run(tmp_path):
    planned(tmp_path / "a", "stop at epoch 1\nstop at epoch 2\n").go()
    run = after_a_kill(Run(tmp_path / "a"), 3)
    assert (run.iteration, run.entries()) == (40, [])


@pytest.mark.parametrize(
    "texts",
    [
        [f"mark {n}\n" for n in range(12)],
        ["mark 1\nmark 2\n", "mark 2\nmark 3\n", "mark 3\nmark 4"],
    ],
    ids=["many files", "one buffer"],
)
def test_a_kill_soon_after_many_saves_repeats_none_of_them(tmp_path, texts):
    run = Run(tmp_path / "a")
    for iteration, text in enumerate(texts, 1):
        run.at(iteration, run.write, text)
    assert after_a_kill(run, 14).marks == []


def frozen(out, newer=None):
    """A run that has loaded its snapshot of iteration 10, in a folder of version 1."""
    saved = chainer.serializers.DictionarySerializer()
    saved.save(Run(out / "scratch", stop=(1, "epoch")).go().trainer)
    texts = {
        name: (FROZEN / name).read_text()
        for name in ("commands", "commands.journal", "in_snapshot.json")
    }
    if newer:
        texts[newer] = texts[newer].replace('"version": 1', '"version": 2')
    key = "extensions/CommandsExtension/commands"
    assert key in saved.target
    saved.target[key] = numpy.array(texts.pop("in_snapshot.json"))
    for name, text in texts.items():
        (out / name).write_text(text)
    run = Run(out)
    chainer.serializers.NpzDeserializer(saved.target).load(run.trainer)
    return run


def test_a_frozen_folder_of_version_1_resumes(tmp_path):
    run = frozen(tmp_path).go()
    assert (run.iteration, run.lr, run.optimizers["main"].momentum) == (30, 0.3, 0.5)
    assert run.marks == []
    assert [iteration for _, _, iteration in run.answers()] == [0, 0, 10, 13, 30]


@pytest.mark.parametrize("name", ["commands.journal", "in_snapshot.json"])
def test_a_later_version_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        frozen(tmp_path, newer=name).go()
