"""What users of ChainerUI's classes rely on, unit tests on a stand-in trainer included."""

import json
from types import SimpleNamespace
from unittest import mock

import chainer
import numpy
import pytest
from chainer.training.triggers import IntervalTrigger
from commands.rig import Run

from chainer_ext import CommandItem, CommandsExtension, CommandsState, JobStatus


class StandIn:
    def __init__(self, out, stop_trigger=None):
        self.out = str(out)
        self.stop_trigger = stop_trigger or IntervalTrigger(100, "epoch")
        self.elapsed_time = 1.5
        self.optimizer = mock.MagicMock(spec=chainer.optimizers.MomentumSGD)
        self.optimizer.hyperparam = chainer.optimizer.Hyperparameter()
        self.optimizer.hyperparam.lr = 0.1
        self.updater = mock.MagicMock(epoch=0, iteration=0, epoch_detail=0.0)
        self.updater.previous_epoch_detail = None
        self.updater.get_optimizer.return_value = self.optimizer

    def serialize(self, serializer):
        serializer("weight", numpy.ones(2))


class Unconstructed(chainer.training.Trainer):
    """ChainerUI's own tests use such a subclass, which skips the constructor of ``Trainer``."""

    elapsed_time = 0

    def __init__(self, out, hyperparam):
        self.out, self.stop_trigger = str(out), None
        optimizer = mock.MagicMock(hyperparam=hyperparam)
        optimizer.__class__.__name__ = "MomentumSGD"
        self.updater = mock.MagicMock(epoch=0, iteration=0)
        self.updater.get_optimizer.return_value = optimizer

    def serialize(self, serializer):
        pass


def item(name, body=None, schedule=None):
    made = CommandItem(name=name)
    made.set_request(CommandItem.REQUEST_OPEN, body, schedule)
    return made


@pytest.fixture
def extension():
    made = CommandsExtension()
    yield made
    made.finalize()


def test_direct_calls_mark_the_job_and_clear_an_empty_file(tmp_path, extension):
    (tmp_path / "commands").touch()
    extension.initialize(StandIn(tmp_path))
    assert not (tmp_path / "commands").exists()
    assert json.loads((tmp_path / ".chainerui_commands").read_text()) == {"job_status": "running"}
    extension.finalize()
    assert CommandsState.job_status(tmp_path) is JobStatus.STOPPED


@pytest.mark.parametrize("stop_trigger", [None, lambda trainer: False])
def test_a_direct_call_returns_with_the_responses_in_the_file(tmp_path, extension, stop_trigger):
    trainer = StandIn(tmp_path, stop_trigger)
    extension.initialize(trainer)
    items = [
        item("take_snapshot"),
        item("adjust_hyperparams", {"optimizer": "MomentumSGD", "hyperparam": {"lr": 0.01}}),
        item("zzz"),
        item("stop", schedule={"key": "epoch", "value": 2}),
    ]
    CommandItem.dump_commands(items, tmp_path)
    trainer.updater.iteration = 7
    extension(trainer)
    snapshot, adjust, unknown, stop = CommandItem.load_commands(tmp_path)
    assert snapshot.response["status"] == CommandItem.RESPONSE_SUCCESS
    assert (snapshot.response["iteration"], snapshot.response["elapsed_time"]) == (7, 1.5)
    with numpy.load(tmp_path / "snapshot_iter_7") as saved:
        assert list(saved["weight"]) == [1, 1]
    assert adjust.response_body == {"optimizer": "MomentumSGD", "hyperparam": {"lr": 0.01}}
    assert unknown.response["status"] == CommandItem.RESPONSE_FAILURE
    assert unknown.response_body == {"message": "zzz command is not available or supported"}
    assert stop.response is None
    assert not trainer.stop_trigger(trainer)

    trainer.updater.epoch, trainer.updater.iteration = 2, 8
    extension(trainer)
    assert CommandItem.load_commands(tmp_path)[3].response["epoch"] == 2
    assert trainer.stop_trigger(trainer)


def test_a_direct_call_on_a_subclass_of_trainer_waits_for_the_trigger(tmp_path, extension):
    hyperparam = chainer.optimizer.Hyperparameter()
    hyperparam.lr = 0.005
    trainer = Unconstructed(tmp_path, hyperparam)
    extension.initialize(trainer)
    change = {"optimizer": "MomentumSGD", "hyperparam": {"lr": 0.01, "beta": None, "gamma": 1.0}}
    items = [item("take_snapshot"), item("adjust_hyperparams", change), item("stop")]
    CommandItem.dump_commands(items, tmp_path)
    extension(trainer)
    assert [c.response for c in CommandItem.load_commands(tmp_path)] == [None] * 3
    trainer.updater.iteration = 1
    extension(trainer)
    assert [c.response["status"] for c in CommandItem.load_commands(tmp_path)] == ["SUCCESS"] * 3
    assert (hyperparam.lr, trainer.stop_trigger(trainer)) == (0.01, True)
    assert (tmp_path / "snapshot_iter_1").exists()


def test_an_optimizer_whose_hyperparam_is_none_gets_a_failure_that_says_so(tmp_path, extension):
    trainer = Unconstructed(tmp_path, None)
    extension.initialize(trainer)
    CommandItem.dump_commands([item("adjust_hyperparams", {"hyperparam": {"lr": 1}})], tmp_path)
    trainer.updater.iteration = 1
    extension(trainer)
    (answered,) = CommandItem.load_commands(tmp_path)
    assert answered.response["status"] == "FAILURE"
    assert "its hyperparam is None" in answered.response_body["message"]


def test_each_of_many_direct_calls_is_answered_on_return(tmp_path, extension):
    trainer = StandIn(tmp_path)
    extension.add_receiver("echo", lambda trainer, body: body)
    extension.initialize(trainer)
    for n in range(40):
        CommandItem.dump_commands([*CommandItem.load_commands(tmp_path), item("echo", n)], tmp_path)
        trainer.updater.iteration += 1
        extension(trainer)
        assert [c.response_body for c in CommandItem.load_commands(tmp_path)] == list(range(n + 1))


def test_the_stop_trigger_can_still_be_read_and_set(tmp_path, extension):
    inner = IntervalTrigger(100, "epoch")
    trainer = StandIn(tmp_path, inner)
    extension.initialize(trainer)
    assert isinstance(trainer.stop_trigger, IntervalTrigger)
    trainer.stop_trigger.period += 1
    assert inner.period == 101


def test_receivers_are_checked_and_belong_to_one_extension(extension):
    with pytest.raises(ValueError, match=r"^command name is not given$"):
        extension.add_receiver(None, print)
    with pytest.raises(ValueError, match=r"^receiver is not callable$"):
        extension.add_receiver("a", 1)
    extension.add_receiver("a", print)
    names = {"take_snapshot", "adjust_hyperparams", "stop", "set_length", "rollback"}
    assert set(CommandsExtension.default_receivers) == names
    assert extension.priority == chainer.training.PRIORITY_READER


def test_a_run_is_marked_running_and_then_stopped_even_by_a_crash(tmp_path):
    run = Run(tmp_path)
    run.at(3, lambda: run.marks.append(CommandsState.job_status(tmp_path))).at(4, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.go()
    assert [*run.marks, CommandsState.job_status(tmp_path)] == [
        JobStatus.RUNNING,
        JobStatus.STOPPED,
    ]


def test_job_status_of_an_unmarked_folder(tmp_path):
    assert CommandsState.job_status(tmp_path) is JobStatus.NO_EXTENSION_ERROR
    (tmp_path / "commands").touch()
    assert CommandsState.job_status(tmp_path) is JobStatus.STOPPED
    CommandsState.run(tmp_path / "new")
    assert str(CommandsState.job_status(tmp_path / "new")) == "running"
    CommandsState.run(trainer=Run(tmp_path / "other").trainer)
    assert CommandsState.job_status(tmp_path / "other") is JobStatus.RUNNING


def test_an_item_makes_its_request_and_response():
    trainer = SimpleNamespace(updater=SimpleNamespace(epoch=3, iteration=30), elapsed_time=2.0)
    assert CommandItem().to_dict() == {"name": None, "request": None, "response": None}
    assert not CommandItem(name="stop").should_execute(trainer)
    assert item("a", object(), {"key": "day", "value": 1}).request["schedule"] is None
    assert item("a", object()).request_body is None
    due = [item("a", None, {"key": "epoch", "value": n}).should_execute(trainer) for n in (2, 3, 4)]
    assert due == [True, True, False]
    made = item("a", [1])
    response = made.set_response(trainer, "SUCCESS", {"loss": numpy.float32(0.5)})
    assert (response["epoch"], response["iteration"], response["elapsed_time"]) == (3, 30, 2.0)
    assert (made.request_body, made.response_body) == ([1], {"loss": 0.5})
    assert not made.should_execute(trainer)


def test_items_are_loaded_from_any_form_and_dumped_unchanged(tmp_path):
    assert CommandItem.load_commands(tmp_path) == []
    items = [item("a", {"b": 1}), CommandItem(name="c")]
    CommandItem.dump_commands(items, tmp_path, "orders")
    loaded = CommandItem.load_commands(tmp_path, "orders")
    assert [c.to_dict() for c in loaded] == [c.to_dict() for c in items]
    (tmp_path / "orders").write_text("stop at epoch 2")
    (stop,) = CommandItem.load_commands(tmp_path, "orders")
    assert (stop.name, stop.request["schedule"]) == ("stop", {"key": "epoch", "value": 2})
    CommandItem.remove_commands_file(tmp_path, "orders")
    assert list(tmp_path.iterdir()) == []
