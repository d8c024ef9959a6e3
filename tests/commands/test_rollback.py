"""``rollback`` and ``on_nan`` on a Trainer: the run goes on as if the mistake had not been made."""

import contextlib
import io
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import chainer
import numpy
import pytest
from chainer.training import extensions
from commands.rig import Killed, Run, planned

import chainer_ext
import harness
import job
import rig
from chainer_ext import cli
from chainer_ext._npz import background
from rig import Seen

EVERY_5 = {"trigger": (5, "iteration")}


class Job(Run):
    """The tests' full training, with lazy layers, dropout, shuffling, shifts and a log."""

    def __init__(self, out, text="", **options):
        self.out, self.file, self._actions = Path(out), Path(out, "commands"), {}
        self.out.mkdir(exist_ok=True)
        self.trainer = job.build(out, epochs=3)
        self.optimizers = self.trainer.updater.get_all_optimizers()
        self.trainer.extend(lambda trainer: self._act(trainer), name="actions", priority=1000)
        self.trainer.extend(chainer_ext.CommandsExtension(**options))
        self.append(text + "\n")


def assert_ends_like(run, text):
    got = job.fingerprint(run.trainer)
    expected = job.fingerprint(Job(run.out.with_name("unbroken"), text).go().trainer)
    harness.assert_identical(got, expected)


def iterations_in(folder, pattern="*"):
    return sorted(int(harness.read_npz(path)["updater/iteration"]) for path in folder.glob(pattern))


def poison(run):
    next(run.optimizers["main"].target.params()).array.flat[0] = numpy.nan


@pytest.mark.parametrize(
    ("line", "arrival", "kept"),
    [
        ("rollback to iteration 13", 13, 2),
        ("rollback to iteration 12", 12, 1),
        ("Rollback to epoch 1", 10, 0),
        ("rollback to iteration 0", 0, 0),
        ("rollback", 20, 3),
        ("rollback to iteration 23", 23, 4),
    ],
)
def test_the_run_arrives_as_it_was_and_drops_later_decisions(tmp_path, line, arrival, kept):
    decisions = [
        "set beta1=0.5 at iteration 10",
        "set side.momentum=0.1 at iteration 12",
        "set beta2=0.9 at iteration 13",
        "set eps=0.001 at iteration 20",
        "until epoch 9 at iteration 23",
    ]
    run = Job(tmp_path / "a", "\n".join(["snapshot", *decisions[:4]]))
    run.once(23, run.append, "until epoch 9\n").once(24, run.append, f"set beta1*=0.5\n{line}\n")
    run.managed(**EVERY_5)
    body = run.bodies()[-1]
    assert run.answers()[-2:] == [
        ("adjust_hyperparams", "SUCCESS", arrival),
        ("rollback", "SUCCESS", arrival),
    ]
    assert body["dropped"] == decisions[kept:]
    assert_ends_like(run, "\n".join([*decisions[:kept], f"set beta1*=0.5 at iteration {arrival}"]))
    assert 24 in iterations_in(Path(body["set_aside"]), "snapshot_iter_*")


def test_commands_wait_for_the_arrival_through_a_signal_and_a_kill(tmp_path):
    text = "rollback to iteration 14 at iteration 22\nmark 1 at iteration 22\nmark 3 at epoch 3"
    run = planned(tmp_path, text)
    run.at(
        12,
        lambda: (
            run.entries()[0]["response"] is None and "_" in run.marks and run.append("mark 2\n")
        ),
    )
    run.at(22, run.marks.append, "_").at(13, lambda: run.marks and rig.interrupt())
    assert (run.managed().iteration, run.marks) == (13, ["_"])
    Run(tmp_path).kill_at(14).managed()
    run = Run(tmp_path).managed()
    assert (run.marks, [at for _, _, at in run.answers()]) == ([1, 2, 3], [14, 14, 30, 14])


@pytest.mark.parametrize(
    ("end", "target", "arrival"),
    [
        ("stop", [], 20),
        ("kill", [], 20),
        ("kill", ["--to", "iteration:23"], 23),
        ("finish", ["--to", "epoch:1"], 10),
    ],
)
def test_a_stopped_run_goes_back_at_its_next_launch(tmp_path, end, target, arrival):
    run = planned(
        tmp_path / "a", "set lr=9 at iteration 23\n" + "stop at iteration 25\n" * (end == "stop")
    )
    (run.kill_at(26) if end == "kill" else run).managed()
    assert cli.main(["rollback", str(run.out), *target]) == 0
    run = Run(run.out).managed()
    assert (run.answers()[-1], run.history()) == (("rollback", "SUCCESS", arrival), "")
    assert run.weights == Run(tmp_path / "b").go().weights
    assert iterations_in(run.out, "trainer_snapshot.npz") == [40]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rollback to iteration 26", "has not reached"),
        ("rollback to epoch 3", "has not reached"),
        ("rollback to 5", "unit"),
        ("rollback iteration 20", "rollback to iteration N"),
        ("rollback to iteration -1", "whole number"),
        ("rollback 20", "target"),
    ],
)
def test_a_target_out_of_reach_fails_and_changes_nothing(tmp_path, line, cause):
    run = planned(tmp_path / "a", "set lr=0.2 at iteration 10\n")
    run.once(25, run.append, line + "\n").managed()
    assert cause in run.bodies()[-1]["message"]
    assert run.weights == planned(tmp_path / "b", "set lr=0.2 at iteration 10").go().weights
    assert not (run.out / "earlier_runs").exists()


def test_after_a_kill_a_target_beyond_the_runs_end_fails(tmp_path):
    Run(tmp_path).kill_at(26).managed().append("rollback to epoch 77\n")
    assert Run(tmp_path).managed().answers() == [("rollback", "FAILURE", 20)]


@pytest.mark.parametrize("target", ["iteration 3", "iteration 10", "epoch 0"])
def test_a_rollback_reaches_the_start_and_fails_without_it(tmp_path, target):
    text = f"set lr=0.2 at iteration 10\nrollback to {target} at iteration 25\n"
    assert planned(tmp_path / "a", text).managed().weights == Run(tmp_path / "b").go().weights
    run = planned(tmp_path / "c", text)
    run.once(24, lambda: next(run.out.glob("older/*.start-*")).unlink()).managed()
    assert "as far as iteration 11" in run.bodies()[-1]["message"]


def test_deleting_a_rollback_on_its_way_lets_other_commands_run(tmp_path):
    run = planned(tmp_path, "rollback to iteration 18 at iteration 19\nstop at iteration 19")
    passes = Seen()
    run.at(12, lambda: run.save(run.entries()[1:]) if passes else passes.append(12))
    assert run.managed().answers() == [("stop", "SUCCESS", 12)]


def test_a_damaged_snapshot_is_passed_over_and_with_none_left_the_rollback_fails(tmp_path):
    def damage(iteration):
        with (run.out / f"snapshot_iter_{iteration}").open("r+b") as file:
            file.seek(200)
            file.write(b"damage")

    text = "snapshot at iteration 4\nsnapshot at iteration 8\nrollback to iteration 9 at epoch 1\n"
    run = planned(tmp_path / "a", text + "rollback to iteration 5 at epoch 2")
    run.trainer.extend(chainer_ext.Persist(tmp_path / "model"))
    run.once(10, damage, 8).once(19, damage, 4).go()
    assert [status for _, status, _ in run.answers()[2:]] == ["SUCCESS", "FAILURE"]
    assert run.bodies()[2]["snapshot"].endswith("snapshot_iter_4")
    assert run.weights == Run(tmp_path / "b").go().weights


def test_another_runs_snapshots_in_the_folder_are_out_of_reach(tmp_path):
    planned(tmp_path, "set lr=1\nsnapshot at iteration 3").go().append("rollback at iteration 5\n")
    assert Run(tmp_path).go().answers() == [("rollback", "FAILURE", 5)]


def test_the_log_the_rows_and_the_numbered_files_follow(tmp_path):
    def build(name, text):
        run, printed = Job(tmp_path / name, text), io.StringIO()
        persist = chainer_ext.Persist(run.out / "model")
        persist.track_best("main/loss", keep=2)
        run.trainer.extend(persist)
        numbered = chainer_ext.Snapshotter(
            run.out / "numbered", "gap_and_last", 4, unit="iteration"
        )
        run.trainer.extend(numbered, trigger=(2, "iteration"))
        run.trainer.extend(extensions.PrintReport(["iteration"], out=printed))
        return run, printed

    def files(run):
        log = [{**row, "elapsed_time": 0} for row in json.loads((run.out / "log").read_text())]
        best = [p.name for p in sorted(run.out.glob("model/checkpoints/*"))]
        numbered = {
            p.name: int(harness.read_npz(p)["updater/iteration"])
            for p in run.out.glob("numbered/*.npz")
        }
        return log, (run.out / "model/training_info.jsonl").read_text(), numbered, best

    text = "set alpha=5 at iteration 15\nrollback to iteration 13 at iteration 27\n"
    run, printed = build("a", text + "stop at iteration 27")
    got = files(run.managed(trigger=None))
    assert got == files(build("b", "stop at iteration 13")[0].go())
    assert iterations_in(run.out, "numbered/earlier_runs/1/*") == [16, 20, 24, 26]
    assert (
        len((run.out / "model/earlier_runs/2/training_info.jsonl").read_text().splitlines()) == 27
    )
    run, printed = build("c", text)
    run.go()
    assert [int(n) for n in printed.getvalue().replace("\x1b[J", "").split()[1:]] == [
        5,
        10,
        15,
        20,
        25,
        15,
        20,
        25,
        30,
    ]


def test_the_clock_and_each_parameters_own_settings_go_back(tmp_path):
    def meddle():
        rule.hyperparam.lr, rule.enabled = 3.0, False
        run.trainer._snapshot_elapsed_time += 1000

    run = planned(tmp_path / "a", "rollback to iteration 11 at iteration 15")
    rule = run.optimizers["main"].target.w.update_rule
    run.once(12, meddle).managed()
    assert run.weights == Run(tmp_path / "b").go().weights
    assert run.trainer.elapsed_time < 1000


def test_a_users_receiver_named_rollback_is_left_alone(tmp_path):
    run = planned(tmp_path, "rollback 3", receivers={"rollback": lambda trainer, body: body}).go()
    assert run.bodies() == [3]


def test_commands_of_the_users_own_that_are_not_repeated_are_named(tmp_path):
    text = "mark 1 at iteration 5\nmark 2 at iteration 12\nrollback to iteration 13 at iteration 15"
    run = planned(tmp_path, text).managed()
    assert (run.marks, run.bodies()[-1]["note"].partition(": ")[2]) == (
        [1, 2],
        "mark 2 at iteration 12",
    )


@pytest.mark.long
def test_a_kill_at_any_step_of_a_rollback_loses_nothing(tmp_path, monkeypatch):
    """The folder is copied before each of the rollback's syncs, renames, links and removals."""

    def copying(real):
        def call(*args, **kwargs):
            if is_on and not is_busy:
                is_busy.append(True)
                copies.append(tmp_path / f"killed{len(copies)}")
                shutil.copytree(run.out, copies[-1], ignore=shutil.ignore_patterns("*heartbeat*"))
                is_busy.clear()
            return real(*args, **kwargs)

        return call

    text = "set lr=0.2 at iteration 11\nset lr=9 at iteration 14\n"
    text += "rollback to iteration 13 at iteration 26\nset lr*=0.5 at iteration 26"
    run, copies = planned(tmp_path / "a", text), rig.Seen()
    is_on, is_busy = Seen(), Seen()
    monkeypatch.setattr("chainer_ext._steering.heartbeat.BEAT_SECONDS", 3600)
    for name in ("replace", "link", "remove", "fsync"):
        monkeypatch.setattr(os, name, copying(getattr(os, name)))
    run.at(26, background.wait).at(26, lambda: copies or is_on.append(True))
    run.at(14, is_on.clear).managed(**EVERY_5)
    monkeypatch.undo()
    history = "set lr=0.2 at iteration 11\nset lr=0.1 at iteration 13\n"
    expected = planned(tmp_path / "b", history).go().weights
    assert (run.weights, len(copies) > 20) == (expected, True)
    for copy in copies:
        resumed = Run(copy).managed()
        assert (resumed.weights, resumed.history()) == (expected, history), copy
        assert max(iterations_in(copy, "earlier_runs/*/*snapshot*")) == 26


def test_resuming_from_an_older_file_drops_the_later_decisions(tmp_path, caplog):
    text = "set lr=0.2 at iteration 5\nsnapshot at iteration 10\nset lr=9 at iteration 12\n"
    planned(tmp_path / "a", text).at(20, rig.interrupt).managed()
    run = Run(tmp_path / "a").managed(tmp_path / "a/snapshot_iter_10")
    assert "drops: set lr=9.0 at iteration 12." in caplog.text
    assert run.weights == planned(tmp_path / "b", "set lr=0.2 at iteration 5").go().weights


def test_naming_the_newest_file_after_a_kill_drops_nothing(tmp_path):
    planned(tmp_path, "set lr=0.3 at iteration 12\n").kill_at(14).managed()
    assert Run(tmp_path).managed(tmp_path / "trainer_snapshot.npz").lr == 0.3


def test_a_launch_that_goes_back_and_dies_before_saving_has_gone_back(tmp_path):
    text = "snapshot at iteration 5\nset lr=0.3 at iteration 12\nset lr=0.2 at iteration 22\n"
    planned(tmp_path / "a", text).kill_at(24).managed()
    Run(tmp_path / "a").kill_at(7).managed(tmp_path / "a/snapshot_iter_5")
    assert Run(tmp_path / "a").managed().weights == Run(tmp_path / "b").go().weights


def test_the_abandoned_state_can_be_resumed_with_its_decisions(tmp_path):
    mistake = "set lr=0.3 at iteration 12\n"
    run = planned(tmp_path / "a", mistake + "rollback to epoch 1 at iteration 25").managed()
    run = Run(run.out).managed(run.bodies()[-1]["set_aside"])
    assert (run.history(), run.weights) == (mistake, planned(tmp_path / "b", mistake).go().weights)


@pytest.mark.parametrize("damage", [b"", b"\0" * 99, b'[{"iteration"'])
def test_a_resume_writes_a_damaged_log_again(tmp_path, damage):
    Job(tmp_path).at(12, rig.interrupt).managed()
    log = (tmp_path / "log").read_bytes()
    (tmp_path / "log").write_bytes(damage)
    Job(tmp_path, "stop").managed()
    assert (tmp_path / "log").read_bytes() == log


def test_on_nan_goes_back_and_halves_the_rate_until_the_run_gets_through(tmp_path):
    run = Run(tmp_path / "a", on_nan=["rollback", "set lr*=0.5"])
    run.at(14, lambda: run.lr > 0.02 and poison(run)).at(33, lambda: run.lr > 0.01 and poison(run))
    run.managed()
    assert (run.iteration, run.lr) == (40, 0.1 / 16)
    assert run.weights == planned(tmp_path / "b", run.history()).go().weights


@pytest.mark.parametrize(
    ("lines", "trigger"),
    [(["rollback"], (10, "iteration")), (["rollback"], None), ("mark 1", None)],
)
def test_three_tries_that_get_no_further_end_the_run(tmp_path, lines, trigger):
    run = Run(tmp_path, on_nan=lines, trigger=(1, "epoch"))
    with pytest.raises(RuntimeError, match="3 tries of on_nan"):
        run.at(14, poison, run).managed(trigger=trigger)
    assert len(run.answers()) == 3


@pytest.mark.parametrize("first", ["", "set lr=0.2"])
def test_on_nan_recovers_before_the_first_periodic_save(tmp_path, first):
    run = Run(tmp_path / "a", on_nan=["rollback", "set lr*=0.5"])
    run.append(first + "\n")
    run.at(3, lambda: run.lr > 0.03 and poison(run)).managed(trigger="auto")
    assert (run.iteration, run.lr) == (40, 0.025)
    assert run.weights == planned(tmp_path / "b", run.history()).go().weights


def test_the_start_that_on_nan_saves_is_not_resumed_from(tmp_path):
    Run(tmp_path, on_nan=["rollback"]).kill_at(1).managed()
    assert iterations_in(tmp_path / "older") == [0]
    assert not chainer_ext.Manager("rig", Run(tmp_path).trainer).resume()
    run = Run(tmp_path / "unsaved", on_nan=["rollback"])
    with chainer_ext.Manager("rig", run.trainer, is_snapshot=False):
        run.go()
    assert not list(run.out.rglob("*snapshot*"))


def test_a_rollback_to_a_snapshot_that_records_no_history_warns(tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr("chainer_ext._store.lineage.Lineage.notes", lambda self: {})
        Run(tmp_path).at(22, rig.interrupt).managed()
    for target, warns in [(31, False), (21, True)]:
        run = Run(tmp_path)
        run.append(f"rollback to iteration {target} at iteration 33\n")
        run.managed()
        assert ("did not record its history" in caplog.text) == warns


def test_on_nan_keeps_an_until_and_warns_of_the_commands_that_it_drops(tmp_path, caplog):
    run = Run(tmp_path, on_nan=["rollback"])
    run.append("until epoch 9 at iteration 11\nset lr=0.3 at iteration 12\n")
    run.once(14, poison, run).managed()
    assert "on_nan drops your commands: set lr=0.3 at iteration 12." in caplog.text
    assert run.iteration == 90


def launch_and_edit(run, edit):
    with contextlib.suppress(InterruptedError), chainer_ext.Manager("rig", run.trainer) as manager:
        manager.resume()
        edit(run.optimizers["main"])
        run.go()
    return run


@pytest.mark.parametrize("relaunches", [False, True])
def test_what_the_script_sets_after_a_resume_survives_a_rollback(tmp_path, relaunches):
    def edit(optimizer):
        optimizer.lr = 0.01

    Run(tmp_path / "a").at(22, rig.interrupt).managed()
    if relaunches:
        launch_and_edit(Run(tmp_path / "a").at(24, rig.interrupt), edit)
    run = Run(tmp_path / "a")
    launch_and_edit(run.once(25, run.append, "rollback to iteration 23\n"), edit)
    assert run.weights == planned(tmp_path / "b", "set lr=0.01 at iteration 22\n").go().weights


def test_a_rollback_warns_of_an_edit_or_a_hook_that_it_cannot_undo(tmp_path, caplog):
    Run(tmp_path).at(22, rig.interrupt).managed()
    optimizer = chainer.optimizers.MomentumSGD(0.01)
    run = Run(tmp_path, {"main": optimizer})
    optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(0.1))
    run.once(25, run.append, "rollback to iteration 14\n").managed()
    warned = " ".join(record.message for record in caplog.records if record.levelname == "WARNING")
    assert "has changed main.lr to 0.01 since" in warned
    assert "main:WeightDecay has been added since" in warned


def test_diff_finds_a_run_equal_to_its_repeat_from_history(tmp_path):
    run = Run(tmp_path / "a")
    run.at(3, run.append, "set lr*=0.5\n").managed()
    planned(tmp_path / "b", run.history()).managed()
    assert cli.main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 0


def test_on_nan_may_stop_and_a_rollback_then_passes_over_its_snapshot(tmp_path):
    run = Run(tmp_path / "a", on_nan=["stop"])
    assert run.once(14, poison, run).managed().iteration == 14
    run.append("rollback\n")
    assert Run(run.out).managed().weights == Run(tmp_path / "b").go().weights


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["set lr"], "KEY=VALUE"),
        (["stop at epoch 3"], "leave out"),
        ([3], "list of lines"),
        (True, "list of lines"),
        (["rolback"], "did you mean rollback"),
    ],
)
def test_a_faulty_on_nan_is_refused_before_training(tmp_path, lines, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Run(tmp_path, on_nan=lines).go()


def test_the_last_finite_snapshot_is_reached_after_pruning_and_is_resumed(tmp_path):
    def build():
        run = Run(tmp_path / "a")
        numbered = chainer_ext.Snapshotter(run.out, "all", keep_last=1, unit="iteration")
        run.trainer.extend(numbered, trigger=(5, "iteration"))
        numbered.restore(run.trainer)
        return run

    run = build()
    run.once(12, poison, run).once(27, run.append, "rollback\n")
    with contextlib.suppress(Killed):
        run.at(11, lambda: run.entries() and run.kill_at(11)).go()
    run = build()
    assert run.iteration == 10
    assert run.go().weights == Run(tmp_path / "b").go().weights


@pytest.mark.slow
def test_the_manuals_shell_lines_work(tmp_path):
    page = (Path(__file__).parents[2] / "docs/going_back.rst").read_text(encoding="utf-8")
    (tmp_path / "result").mkdir()
    (tmp_path / "result/commands").write_text("snapshot\nset alpha=0.02 at iteration 4\n")
    live = harness.start_job(tmp_path, commands=True, epochs=10**5)
    live.wait_for("^iteration 5$")
    program = f'ext() {{ {shlex.quote(sys.executable)} -m chainer_ext "$@"; }}'
    lines = [line.replace("chainer-ext", "ext") for line in re.findall(r"   \$ (.+)", page)]
    shell = harness.Process(["sh", "-ec", "\n".join([program, *lines])], tmp_path)
    shell.wait(0)
    assert shell.output.count("set alpha=0.02 at iteration 4") == 2
    live.wait_for("^.*Command at iteration 0: rollback to epoch 0")


@pytest.mark.mpi
def test_two_ranks_go_back_together_while_the_command_line_waits(tmp_path):
    text = "snapshot\nset alpha=0.02 at iteration 3\nset beta1=0.1 at iteration 9\n"
    for name, lines in [("a", text), ("b", text.rpartition("set")[0])]:
        (tmp_path / name / "result").mkdir(parents=True)
        (tmp_path / name / "result/commands").write_text(lines)
    live = harness.start_job(tmp_path / "a", 2, commands=True, epochs=2, events=[[12, 0, "wait"]])
    live.wait_for("^waiting$")
    source = "from chainer_ext.cli import main\nsys.exit(main(%r))"
    arguments = ["rollback", str(tmp_path / "a/result"), "--to", "iteration:7", "--wait"]
    sender = harness.start_script(tmp_path, source % arguments)
    harness.wait_until(lambda: "rollback" in (tmp_path / "a/result/commands").read_text())
    (tmp_path / "a/go").touch()
    sender.wait(0)
    assert json.loads(sender.output)["body"]["dropped"] == ["set beta1=0.1 at iteration 9"]
    live.wait(0)
    harness.run_job(tmp_path / "b", 2, commands=True, epochs=2)
    harness.assert_identical(harness.finals(tmp_path / "a"), harness.finals(tmp_path / "b"))


@pytest.mark.parametrize("target", ["iteration 7", "epoch 1"])
def test_a_plain_loop_goes_back(tmp_path, target):
    def train(out, text):
        out.mkdir()
        (out / "commands").write_text(text)
        numpy.random.seed(0)
        model = chainer.links.Classifier(job.Net())
        optimizer = chainer.optimizers.MomentumSGD(0.1).setup(model)
        iterator = chainer.iterators.SerialIterator(job.dataset(20, 0), 4)
        with chainer_ext.Run(out, trigger=(4, "iteration")) as run:
            run.track(model=model, optimizer=optimizer, iterator=iterator)
            run.resume()
            while iterator.epoch < 4 and not run.stopped:
                optimizer.update(model, *chainer.dataset.concat_examples(next(iterator)))
                run.step(loss=model.loss)
        log = [row["loss"] for row in json.loads((out / "log").read_text())]
        return log, [param.array.tobytes() for _, param in sorted(model.namedparams())]

    text = "set lr=0.2 at iteration 2\nset lr=9 at iteration 8\nuntil iteration 18 at iteration 9\n"
    text += f"rollback to {target} at iteration 14\nset lr*=0.5 at iteration 14"
    expected = train(tmp_path / "b", f"set lr=0.2 at iteration 2\nset lr=0.1 at {target}")
    assert train(tmp_path / "a", text) == expected


@pytest.mark.parametrize(("target", "gamma"), [(3, 0.9), (4, 0.5)])
def test_a_rollback_says_when_it_may_undo_an_edit_of_tracked_state(tmp_path, caplog, target, gamma):
    (tmp_path / "commands").write_text(f"rollback to iteration {target} at iteration 5\n")
    for length in (3, 6):
        state = {"gamma": 0.9}
        with chainer_ext.Run(tmp_path, trigger=(4, "iteration")) as run:
            run.track(state=state)
            if run.resume():
                state["gamma"] = 0.5
            while run.iteration < length:
                run.step()
    assert (state["gamma"], "undoes that too" in caplog.text) == (gamma, gamma == 0.9)


POISON_RANK_1 = """
import numpy, chainer_ext, job
from mpi4py import MPI
trainer = job.build("result", style="chainermn", epochs=2)
optimizer = trainer.updater.get_optimizer("main")

def poison(trainer):
    if MPI.COMM_WORLD.rank == 1 and trainer.updater.iteration == 13 and optimizer.alpha > 0.005:
        optimizer.target.predictor.l2.b.array[0] = numpy.inf

trainer.extend(poison, priority=1000)
trainer.extend(chainer_ext.CommandsExtension(on_nan=["rollback", "set alpha*=0.5"]))
with chainer_ext.Manager("job", trainer, trigger=(5, "iteration")):
    trainer.run()
assert all(numpy.isfinite(param.array).all() for param in optimizer.target.params())
"""


@pytest.mark.mpi
@pytest.mark.slow
def test_on_nan_takes_both_ranks_back_when_only_the_second_diverges(tmp_path):
    process = harness.start_script(tmp_path, POISON_RANK_1, ranks=2)
    process.wait(0)
    assert process.output.count("Rolling back from iteration 13 to iteration 0") == 1
