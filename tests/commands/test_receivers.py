"""The four default receivers and the user's own, in a real trainer."""

import chainer
import numpy
import pytest
from chainer import optimizers
from chainer.training import extensions, triggers
from commands.rig import Run, Weight, run_with

import chainer_ext
from chainer_ext._store import snapshot_store


def failure(run):
    ((_, status, iteration),) = run.answers()
    assert (status, iteration) == ("FAILURE", 5)
    assert run.iteration == 40
    return run.bodies()[0]["message"]


def test_due_commands_run_in_the_files_order_and_schedules_when_reached_or_passed(tmp_path):
    text = (
        "mark 1 at epoch 2\nmark 2 at iteration 3\nmark 3\nmark 4 at iteration 20\nstop at epoch 3"
    )
    run = run_with(tmp_path, text)
    assert run.marks == [2, 3, 1, 4]
    assert [iteration for _, _, iteration in run.answers()] == [20, 5, 5, 20, 30]
    assert run.iteration == 30


def test_the_file_is_rewritten_as_chainerui_reads_it(tmp_path):
    done, waiting = run_with(tmp_path, "set lr=0.5\nstop at epoch 9").entries()
    assert list(done) == list(waiting) == ["name", "request", "response"]
    assert {"created_at", "status", "body", "schedule"} <= done["request"].keys()
    assert waiting["request"]["schedule"] == {"key": "epoch", "value": 9}
    assert waiting["response"] is None
    response = done["response"]
    assert set(response) == {"executed_at", "epoch", "iteration", "elapsed_time", "status", "body"}
    values = {"lr": 0.5, "momentum": 0.9}
    assert response["body"] == {"optimizer": "MomentumSGD", "hyperparam": values}


def test_a_new_rate_counts_from_the_next_update(tmp_path):
    by_hand = Run(tmp_path / "a")
    by_hand.at(5, setattr, by_hand.optimizers["main"], "lr", 0.003).go()
    assert run_with(tmp_path / "b", "set lr=3e-3").weights == by_hand.weights


def test_null_values_are_skipped_and_unknown_keys_are_listed(tmp_path):
    values = {"LR": " 2e-3", "momentum": None, "colour": 1}
    body = {"optimizer": "momentumSGD", "hyperparam": values}
    run = run_with(tmp_path, {"name": "adjust_hyperparams", "body": body})
    assert run.bodies()[0]["hyperparam"] == {"lr": 0.002, "momentum": 0.9}
    assert run.bodies()[0]["ignored"] == ["colour"]


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        ("set momentum=0.5 lr=NaN", "lr must be a finite number"),
        ("set momentum=0.5 lr=inf", "finite"),
        ("set momentum=0.5 lr=1e39", "finite"),
        ("set momentum=0.5 lr=-0.2", "negative"),
        ("set momentum=0.5 lr=0,2", "'0,2' (write a decimal point"),
        ("set momentum=0.5 lr=5%", "must be a number"),
        ("set momentum=0.5 lr=true", "must be a number"),
        ("set lr=__import__('os')", "must be a number"),
        ('set {"hyperparam": {"momentum": 0.5, "lr": [0.2]}}', "must be a number"),
        ('set {"hyperparam": {"momentum": 0.5, "lr": NaN}}', "finite"),
        ('set {"optimizer": "RMSprop", "hyperparam": {"lr": 0.2}}', "main (MomentumSGD)"),
        ('set {"hyperparams": {"lr": 0.2}}', "did you mean hyperparam?"),
        ('set {"hyperparam": {}}', "lr, momentum"),
        ('set {"lr": 0.2}', "must be like"),
        ('{"name": "adjust_hyperparams"}', "must be like"),
        ("set momentun=0.5", "it has lr, momentum; did you mean momentum?"),
        ("set _parent=1", "no hyperparameter"),
        ("set gen.lr=0.2", "no optimizer is named 'gen'"),
        ("set lr=-1 at epoch 3", "negative"),
        ("snapshto at epoch 3", "snapshto command is not available or supported; did you mean"),
        ("lr=0.2", "did you mean set lr=0.2?"),
        ("lr = 0.2 momentum = 0", "did you mean set lr = 0.2 momentum = 0?"),
        ("stop {epoch: 3}", "looks like a schedule"),
        ("stop 'at epoch 3'", "looks like a schedule"),
        ("snapshot [3, 'epochs']", "looks like a schedule"),
        ('{"name": "stop", "body": 3}', "looks like a schedule"),
        ('{"name": "stop", "epochs": 3}', "did you mean schedule?"),
        ("set {hyperparam: {lr: 0.2}, schedule: {epoch: 3}}", "looks like a schedule"),
        ("until epoch 0", "1 epoch or more"),
        ("stop at month 1", "month"),
    ],
)
def test_a_bad_command_fails_at_once_and_changes_nothing(tmp_path, text, mention):
    run = run_with(tmp_path, text)
    assert mention in failure(run)
    assert run.optimizers["main"].hyperparam.get_dict() == {"lr": 0.1, "momentum": 0.9}


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        ("set lr=0.2", "its rate is alpha"),
        ("set beta1=1", "below 1"),
        ("set eps=1e-60", "too small"),
        ("set amsgrad=true", "cannot change"),
    ],
)
def test_a_value_that_would_crash_adam_is_refused(tmp_path, text, mention):
    assert mention in failure(run_with(tmp_path, text, optimizers={"main": optimizers.Adam()}))


@pytest.mark.parametrize(
    "kind",
    [n for n, v in vars(optimizers).items() if isinstance(v, type) and hasattr(v, "setup")],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_value_of_any_hyperparameter_crashes_an_update(tmp_path, kind):
    optimizer = getattr(optimizers, kind)().setup(Weight())
    run = Run(tmp_path, {"main": optimizer}, stop=(1, "epoch"))
    keys = sorted(optimizer.hyperparam.get_dict())
    for iteration, value in enumerate(["0", "1", "2", "1e-44", "1e38", "0.999999999"], 1):
        run.at(iteration, run.append, "".join(f"set {key}={value}\n" for key in keys))
    assert run.go().iteration == 10
    assert len(run.answers()) == 6 * len(keys)


def test_a_target_picks_among_optimizers(tmp_path):
    pair = {"gen": optimizers.Adam(), "dis": optimizers.Adam()}
    text = "set gen.alpha=1e-4\nset alpha=0.5\nset dis.alpha=0.2 gen.beta1=7\n"
    text += 'set {"target": "dis", "hyperparam": {"beta1": 0.5}}'
    run = run_with(tmp_path, text, optimizers=pair)
    assert [status for _, status, _ in run.answers()] == ["SUCCESS", *["FAILURE"] * 2, "SUCCESS"]
    assert "gen (Adam), dis (Adam)" in run.bodies()[1]["message"]
    assert [(o.alpha, o.beta1) for o in pair.values()] == [(1e-4, 0.9), (0.001, 0.5)]


def test_the_response_says_that_a_shift_goes_on_from_the_value(tmp_path):
    run = Run(tmp_path)
    run.trainer.extend(extensions.ExponentialShift("lr", 0.5), trigger=(1, "epoch"))
    rate, momentum = run.at(5, run.write, "set lr=0.7\nset momentum=0.7").go().bodies()
    assert "ExponentialShift goes on from this value, at 7 times" in rate["note"]
    assert "note" not in momentum


@pytest.mark.parametrize("body", ["{}", "{why: 'diverged at epoch 3'}", "'run 2 is better'"])
def test_a_stop_may_carry_a_remark(tmp_path, body):
    assert run_with(tmp_path, f"stop {body}").iteration == 5


def test_the_log_tells_of_unknown_keys_and_gives_a_bad_line_as_typed(tmp_path, caplog):
    run_with(tmp_path, "set lr=0.2 momentun=0.5\nset lr 0.3")
    assert "has no hyperparameter 'momentun'" in caplog.text
    assert "iteration 5: set lr 0.3: expected KEY=VALUE" in caplog.text


def early_stopping():
    return triggers.EarlyStoppingTrigger(monitor="main/loss", patience=99, max_trigger=(4, "epoch"))


@pytest.mark.parametrize(
    "stop", [lambda: (4, "epoch"), early_stopping, lambda: lambda t: t.updater.iteration == 40]
)
@pytest.mark.parametrize(("text", "end"), [("stop", 5), ("until iteration 17", 17)])
def test_a_run_can_be_ended_whatever_its_stop_trigger(tmp_path, stop, text, end):
    assert run_with(tmp_path, text, stop=stop()).iteration == end


@pytest.mark.parametrize(
    ("text", "end"),
    [
        ("until epoch 6", 60),
        ("until iteration 45", 45),
        ("until iteration 3", 5),
        ("until epoch 5 at epoch 4", 50),
        ('set_length {"key": "epoch", "value": 2}', 20),
    ],
)
def test_until_lengthens_or_shortens_the_run(tmp_path, text, end):
    assert run_with(tmp_path, text).iteration == end


def test_a_snapshot_is_a_file_that_stock_chainer_loads(tmp_path):
    assert run_with(tmp_path, "snapshot").answers() == [("take_snapshot", "SUCCESS", 5)]
    other = Run(tmp_path / "other")
    chainer.serializers.load_npz(tmp_path / "snapshot_iter_5", other.trainer)
    assert other.iteration == 5


def test_a_snapshot_is_answered_only_after_it_is_written(tmp_path, monkeypatch):
    def full(*args, **kwargs):
        assert run.answers() == []
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(snapshot_store, "write_npz", full)
    run = Run(tmp_path)
    assert "No space left" in failure(run.at(5, run.write, "snapshot").go())


@pytest.mark.parametrize("error", [KeyError("no such split"), SystemExit("no such split")])
def test_a_receivers_exception_is_its_response(tmp_path, error):
    def evaluate(trainer, body):
        raise error

    message = failure(run_with(tmp_path, "evaluate", receivers={"evaluate": evaluate}))
    assert type(error).__name__ in message
    assert "no such split" in message


def test_what_a_receiver_returns_becomes_strict_json(tmp_path):
    def measure(trainer, body):
        variable = chainer.Variable(numpy.array(2.0))
        return {1: numpy.float32(0.5), "a": numpy.eye(1), "v": variable, "n": numpy.nan, **body}

    run = run_with(tmp_path, "measure {k: 'é'}", receivers={"measure": measure})
    assert run.bodies() == [{"1": 0.5, "a": [[1.0]], "v": 2.0, "n": "nan", "k": "é"}]


def test_a_default_receiver_can_be_replaced_and_called_by_its_replacement(tmp_path):
    def stop(trainer, body):
        chainer_ext.CommandsExtension.default_receivers["stop"](trainer, body)
        return "goodbye"

    run = run_with(tmp_path, "STOP", receivers={"stop": stop})
    assert (run.iteration, run.bodies()) == (5, ["goodbye"])


def test_the_trigger_and_the_file_name_are_obeyed(tmp_path):
    (tmp_path / "commands").write_text("stop")
    run = run_with(tmp_path, "mark 1", trigger=(1, "epoch"), file_name="orders")
    assert (run.answers(), run.iteration) == ([("mark", "SUCCESS", 10)], 40)
