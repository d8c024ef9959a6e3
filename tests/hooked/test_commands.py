"""``CommandsHook``: the commands file acts on a hooked loop as it does on a Trainer."""

import json

import chainer
import pytest
from hooked.rig import Loop, Recorder, Training, crash, hook, lists, saved_steps

import rig
from chainer_ext import CommandsHook, LambdaCheckpointHook, SnapshotHook
from chainer_ext._steering import heartbeat
from chainer_ext._steering.folder import Folder


def steered(out, lines="", **options):
    training = Training(out, **options)
    training.commands = CommandsHook(training, out, training.optimizer)
    training.hooks.append(training.commands)
    if lines:
        rig.send(out, lines)
    return training


def beat(out):
    return heartbeat.read(Folder(str(out), "commands"))


def test_queued_commands_run_between_the_steps_that_they_name(tmp_path):
    lines = "set lr=0.5 at iteration 2\nsnapshot at iteration 3\nstop at epoch 2"
    training, rates = steered(tmp_path, lines, interval=99), []
    training.hooks.append(
        hook(after_step=lambda *_: rates.append(training.optimizer.hyperparam["lr"]))
    )
    training.go()
    assert rates == [0.1] * 2 + [0.5] * 6
    assert [
        (r["name"], r["status"], r["epoch"], r["iteration"]) for r in rig.responses(tmp_path)
    ] == [
        ("adjust_hyperparams", "SUCCESS", 0, 2),
        ("take_snapshot", "SUCCESS", 0, 3),
        ("stop", "SUCCESS", 2, 8),
    ]
    assert saved_steps(tmp_path) == [3, 8]
    assert json.loads((tmp_path / ".chainerui_commands").read_text())["job_status"] == "stopped"


def test_commands_run_whatever_hook_freq_is(tmp_path):
    training = steered(tmp_path, "stop at iteration 3", hook_freq=100)
    training.go()
    assert training.get_global_step() == 3


@pytest.mark.parametrize(
    ("when", "evaluations"), [("", 0), ("at iteration 6", 2), ("at epoch 1", 1)]
)
def test_stop_ends_the_epoch_as_usual_and_the_run_resumes_bit_for_bit(tmp_path, when, evaluations):
    training, recorder = steered(tmp_path / "out", f"stop {when}"), Recorder()
    training.hooks.append(recorder)
    training.go()
    assert (len(training.scores), recorder.exceptions) == (evaluations, [])
    assert steered(tmp_path / "out").go() == Training(tmp_path / "unbroken").go()


def test_a_command_sent_during_the_evaluation_runs_when_that_is_over(tmp_path):
    training = steered(tmp_path)
    training.actions[7] = lambda: rig.send(tmp_path, "stop")
    training.go()
    assert (training.get_global_step(), len(training.ran), len(training.scores)) == (4, 10, 1)


@pytest.mark.parametrize("end", ["signal", "crash"])
@pytest.mark.parametrize("when", [3, 5])
def test_a_changed_rate_and_length_survive_a_resume(tmp_path, end, when):
    lines = f"set lr=0.5 at iteration {when}\nuntil iteration 14 at iteration {when}"
    whole = steered(tmp_path / "unbroken", lines)
    expected = whole.go()
    assert whole.get_global_step() == 14
    first = steered(tmp_path / "out", lines)
    if end == "signal":
        first.interrupt(13)
    else:
        first.actions[13] = crash
        with pytest.raises(ZeroDivisionError):
            first.go()
    assert steered(tmp_path / "out").go() == expected
    assert [r["iteration"] for r in rig.responses(tmp_path / "out")] == [when, when]


def test_a_rate_set_between_epochs_is_not_decayed_by_a_repeat_of_the_epochs_end(tmp_path):
    def decaying(out):
        training = steered(tmp_path / out, interval=3)
        settings = training.optimizer.hyperparam
        training.hooks.append(hook(after_epoch=lambda _: settings.update(lr=settings["lr"] / 2)))
        return training

    whole = decaying("unbroken")
    whole.actions[7] = lambda: rig.send(tmp_path / "unbroken", "set lr=0.8")
    expected = whole.go()
    first = decaying("out")
    first.actions = {7: lambda: rig.send(tmp_path / "out", "set lr=0.8"), 10: crash}
    with pytest.raises(ZeroDivisionError):
        first.go()
    assert decaying("out").go() == expected


@pytest.mark.parametrize(
    ("lines", "config", "steps"),
    [
        ("until epoch 5", {"num_steps": 2}, 20),
        ("until iteration 6", {}, 6),
        ("until epoch 1 at iteration 6", {}, 6),
    ],
)
def test_until_replaces_num_epochs_and_num_steps(tmp_path, lines, config, steps):
    training = steered(tmp_path, lines, config=config)
    training.go()
    assert training.get_global_step() == steps


def test_until_extends_a_finished_run_and_yields_to_a_new_length_in_the_script(tmp_path, caplog):
    steered(tmp_path / "out", num_epochs=1).go()
    assert (
        steered(tmp_path / "out", "until epoch 3", num_epochs=1).go()
        == Training(tmp_path / "unbroken").go()
    )
    longer = steered(tmp_path / "out", num_epochs=4)
    longer.go()
    assert longer.get_global_step() == 16
    assert "replaces `until epoch 3`" in caplog.text


def test_a_receiver_gets_the_iterator_and_no_command_can_crash_the_loop(tmp_path):
    training = steered(tmp_path / "out", "where at iteration 5\nfail\nstpo\nset lr=-1\nset foo=1")
    training.commands.add_receiver("where", lambda iterator, body: iterator.get_batch_step())
    training.commands.add_receiver("fail", lambda iterator, body: crash())
    with pytest.raises(ValueError, match="receiver is not callable"):
        training.commands.add_receiver("where", None)
    assert training.go() == Training(tmp_path / "unbroken").go()
    answers = rig.responses(tmp_path / "out")
    assert [answer["status"] for answer in answers] == ["SUCCESS"] + ["FAILURE"] * 4
    assert answers[0]["body"] == 0


def test_the_optimizers_are_by_default_the_snapshot_hooks(tmp_path):
    def launch():
        loop, link = Loop(), chainer.links.Linear(1, 1)
        optimizer = chainer.optimizers.SGD(0.1).setup(link)
        saver = SnapshotHook(loop, tmp_path, {"link": link, "sgd": optimizer})
        loop.hooks += [CommandsHook(loop, tmp_path), saver]
        saver.resume()
        loop.iterate(lists())
        return optimizer.lr

    rig.send(tmp_path, "set lr=0.5")
    assert launch() == launch() == 0.5


def test_snapshot_uses_a_lambda_checkpoint_hook_and_fails_clearly_with_nothing(tmp_path):
    saved = []
    for out in (tmp_path / "nothing", tmp_path / "lambda"):
        rig.send(out, "snapshot at iteration 1\nset lr=1")
        loop = Loop()
        loop.hooks.append(CommandsHook(loop, out))
        if out.name == "lambda":
            saver = LambdaCheckpointHook(out, loop.get_global_step, None, saved.append, None, 99)
            loop.hooks.append(saver)
        loop.iterate(lists())
    assert saved == [str(tmp_path / "lambda/model-1.ckpt")]
    snapshot, adjust = (answer["body"]["message"] for answer in rig.responses(tmp_path / "nothing"))
    assert "no SnapshotHook" in snapshot and "no optimizer" in adjust


def test_keep_spares_a_snapshot_that_a_command_asked_for(tmp_path):
    steered(tmp_path, "snapshot at iteration 2", interval=1, keep=1).go()
    assert saved_steps(tmp_path) == [2, 12]


def test_the_heartbeat_tells_progress_settings_and_results(tmp_path):
    training = steered(tmp_path, config={"num_steps": 6})
    training.go()
    last = beat(tmp_path)
    assert (last["state"], last["iteration"], last["error"]) == ("stopped", 6, None)
    assert last["length"] == {"key": "iteration", "value": 6}
    assert last["hyperparams"]["main"]["hyperparam"] == {"lr": 0.1}
    assert last["metrics"]["train/loss"] > 0


def test_the_heartbeat_tells_of_a_crash(tmp_path):
    training = steered(tmp_path)
    training.actions[1] = crash
    with pytest.raises(ZeroDivisionError):
        training.go()
    assert beat(tmp_path)["error"] == "ZeroDivisionError: in mid-step"


def test_test_mode_leaves_the_commands_to_the_training(tmp_path):
    steered(tmp_path, "stop", config={"test_mode": True}).go()
    assert [path.name for path in tmp_path.iterdir()] == ["commands"]
    assert (tmp_path / "commands").read_text() == "stop\n"


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(TypeError, match="'lr' is of type float"):
        CommandsHook(Loop(), tmp_path, {"lr": 0.1})
    training = steered(tmp_path)
    training.hooks.append(CommandsHook(training, tmp_path))
    with pytest.raises(ValueError, match="one CommandsHook"):
        training.go()


@pytest.mark.parametrize("interval", [None, 1, 3])
@pytest.mark.parametrize("target", ["iteration 7", "iteration 4", "epoch 1", "iteration 0"])
def test_a_rollback_takes_the_loop_back_bit_for_bit(tmp_path, interval, target):
    first = "snapshot\nset lr=0.2 at iteration 2\n"
    mistakes = "set lr=9 at iteration 7\nuntil epoch 9 at iteration 9\n"
    last = f"rollback to {target} at iteration 10\nset lr*=0.5 at iteration 10"
    got = steered(tmp_path / "a", first + mistakes + last, interval=interval).go()
    assert [response["status"] for response in rig.responses(tmp_path / "a")] == ["SUCCESS"] * 6
    lines = "" if target == "iteration 0" else first
    if interval is None and target in ("iteration 4", "epoch 1"):
        # That step's snapshot was taken after the evaluation, so that is where the loop arrives.
        unbroken = steered(tmp_path / "b", lines)
        unbroken.actions[7] = lambda: rig.send(tmp_path / "b", "set lr*=0.5")
    else:
        unbroken = steered(tmp_path / "b", f"{lines}set lr*=0.5 at {target}")
    assert got == unbroken.go()


def test_a_loop_that_crashes_after_a_rollback_resumes_on_its_new_course(tmp_path):
    lines = "set lr=9 at iteration 6\nrollback to iteration 6 at iteration 11"
    training, steps = steered(tmp_path / "a", lines), []

    def crash_on_the_way_back(*_):
        steps.append(training.get_global_step())
        if len(steps) > 11:
            crash()

    training.hooks.append(hook(after_step=crash_on_the_way_back))
    with pytest.raises(ZeroDivisionError):
        training.go()
    assert saved_steps(tmp_path / "a") == [4]
    assert steered(tmp_path / "a").go() == Training(tmp_path / "b").go()
