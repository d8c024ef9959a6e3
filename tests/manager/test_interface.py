"""What a user of HDNNP's Manager relies on, and the faults that it had."""

import datetime
import json
import os
import pickle
import signal
import threading
import time

import chainer
import numpy
import pytest
from chainer.training import extensions, triggers

import harness
import job
import rig
from chainer_ext import Manager
from chainer_ext._store import catalog


def saved(out):
    return [(e.record.iteration, e.record.reason) for e in catalog.scan(out)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_after_the_iteration_and_raises(tmp_path, caplog, capsys, number):
    trainer = rig.signalled(job.build(tmp_path), 13, number)
    result = {"training_time": 2.0, "observation": [{"tag": "earlier"}]}
    message = f"^Chainer training loop is interrupted by {number.name}$"
    with pytest.raises(InterruptedError, match=message):
        rig.managed(trainer, result)
    assert result == {"training_time": 2.0, "observation": [{"tag": "earlier"}]}
    assert saved(tmp_path) == [(13, number.name)]
    assert pickle.loads((tmp_path / "interim_result.pickle").read_bytes()) == result
    assert caplog.messages == [
        f"test was interrupted by {number.name} at epoch 1, iteration 13. "
        f"Saved {tmp_path}/trainer_snapshot.npz."
    ]
    assert "Traceback" not in capsys.readouterr().err


def test_an_uncaught_interruption_prints_two_lines(tmp_path):
    process = harness.run_job(tmp_path, expect=1, manager={}, events=[[2, 0, "SIGTERM"]])
    assert process.output.splitlines()[-2:] == [
        "chainer_ext: job was interrupted by SIGTERM at epoch 0, iteration 2. "
        "Saved result/trainer_snapshot.npz.",
        "InterruptedError: Chainer training loop is interrupted by SIGTERM",
    ]


def test_exit_code_ends_the_block_even_if_the_error_is_caught(tmp_path):
    trainer = rig.signalled(job.build(tmp_path), 2)
    with pytest.raises(SystemExit) as ended, Manager("test", trainer, exit_code=75):  # noqa: SIM117
        with pytest.raises(InterruptedError):
            trainer.run()
    assert ended.value.code == 75


def test_handlers_are_held_only_inside_the_block(tmp_path):
    def mine(number, frame):
        pass

    earlier = signal.signal(signal.SIGTERM, mine)
    try:
        manager = Manager("test", job.build(tmp_path))
        assert signal.getsignal(signal.SIGTERM) is mine
        with manager as entered:
            assert entered is manager
            assert signal.getsignal(signal.SIGTERM) is not mine
        assert signal.getsignal(signal.SIGTERM) is mine
        assert manager.result == {"training_time": 0.0, "observation": []}
    finally:
        signal.signal(signal.SIGTERM, earlier)


def test_a_second_ctrl_c_quits_at_once_but_only_a_second_later(tmp_path):
    options = {"manager": {"trigger": [2, "iteration"]}, "events": [[3, 0, "hang"]]}
    process = harness.start_job(tmp_path, **options)
    process.wait_for("waiting")
    harness.wait_until((tmp_path / "result/trainer_snapshot.npz").exists)
    first = time.monotonic()
    harness.wait_until(lambda: process.signal(signal.SIGINT) or process.popen.poll())
    assert time.monotonic() - first >= 1
    assert process.wait() == -signal.SIGINT
    assert saved(tmp_path / "result") == [(2, "periodic")]


def test_without_snapshots_a_signal_only_stops(tmp_path):
    with pytest.raises(InterruptedError):
        rig.managed(rig.signalled(job.build(tmp_path), 3), None, False, trigger=(1, "iteration"))
    rig.managed(job.build(tmp_path), None, False)
    assert not list(tmp_path.glob("*.npz")) + list(tmp_path.glob("*.pickle"))


def test_a_signal_after_the_last_iteration_keeps_the_next_training_from_starting(tmp_path):
    trainer = job.build(tmp_path, epochs=1)
    with pytest.raises(InterruptedError, match="SIGTERM"), Manager("test", trainer) as manager:
        trainer.run()
        signal.raise_signal(signal.SIGTERM)
    assert len(manager.result["observation"]) == 1


def test_a_normal_end_is_recorded_in_plain_numbers(tmp_path):
    trainer = job.build(tmp_path, epochs=1)
    trainer.out = tmp_path  # A Path works as well as a str.
    result = {"training_time": 5.0, "observation": []}
    assert rig.managed(trainer, result).result is result
    assert result["training_time"] == 5.0 + trainer.elapsed_time
    (row,) = result["observation"]
    assert row["main/loss"] == float(trainer.observation["main/loss"].array)
    assert {key: type(value) for key, value in row.items()} == {
        "tag": str,
        **dict.fromkeys(trainer.observation, float),
    }


def test_a_crash_is_neither_recorded_nor_saved(tmp_path):
    trainer = rig.at(job.build(tmp_path), 3, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError), Manager("test", trainer, exit_code=75) as manager:
        trainer.run()
    assert manager.result == {"training_time": 0.0, "observation": []}
    assert saved(tmp_path) == []


@pytest.mark.parametrize("same_result", [False, True])
def test_a_finished_run_trains_nothing_and_is_recorded_once(tmp_path, same_result):
    first = rig.managed(job.build(tmp_path, epochs=1)).result
    rows = json.dumps(first["observation"])
    file = (tmp_path / "trainer_snapshot.npz").read_bytes()
    trainer = job.build(tmp_path, epochs=1)
    again = rig.managed(trainer, first if same_result else None).result
    assert trainer.updater.iteration == 10
    assert json.dumps(again["observation"]) == rows
    assert trainer.elapsed_time <= again["training_time"]
    assert (tmp_path / "trainer_snapshot.npz").read_bytes() == file


@pytest.mark.parametrize("by_tag", [False, True])
def test_a_loop_of_trainings_records_each_once(tmp_path, by_tag):
    def launch(resume_tag, stop_in=None):
        result, trained = {"training_time": 0.0, "observation": []}, rig.Seen()
        for tag in "abc":
            trainer = job.build(tmp_path / tag, epochs=1)
            rig.at(trainer, 10, lambda tag=tag: trained.append(tag))
            if tag == stop_in:
                rig.signalled(trainer, 4)
            manager = Manager(tag, trainer, result)
            assert manager.allow_to_run
            if not by_tag:
                manager.resume()
            elif resume_tag:
                manager.check_to_resume(resume_tag)
            if manager.allow_to_run:
                with manager:
                    trainer.run()
        return result, trained

    with pytest.raises(InterruptedError):
        launch(None, stop_in="b")
    (tmp_path / "b/interim_result.pickle").write_bytes(b"not read")
    result, trained = launch("b")
    assert trained == ["b", "c"]
    assert [row["tag"] for row in result["observation"]] == ["a", "b", "c"]
    seconds = sum(catalog.scan(tmp_path / tag)[0].record.notes["elapsed_time"] for tag in "abc")
    assert result["training_time"] >= seconds


def test_check_to_resume_never_starts_its_own_tag_afresh(tmp_path):
    with pytest.raises(FileNotFoundError, match="no snapshot to resume 'a'"):
        Manager("a", job.build(tmp_path)).check_to_resume("a")


@pytest.mark.parametrize(
    ("trigger", "before_last"),
    [
        ((7, "iteration"), 35),
        ((3, "epoch"), 30),
        ((1e-9, "hours"), 40),
        (datetime.timedelta(microseconds=1), 40),
        (triggers.ManualScheduleTrigger(9, "iteration"), 9),
        (lambda trainer: trainer.updater.iteration == 3, 3),
    ],
)
def test_the_snapshot_before_the_final_one_is_kept(tmp_path, trigger, before_last):
    rig.managed(job.build(tmp_path), trigger=trigger)
    assert saved(tmp_path) == [(40, "finished"), (before_last, "periodic")]


def test_a_periodic_snapshot_holds_its_own_iteration_though_training_goes_on(tmp_path, monkeypatch):
    moved_on, fsync = threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: moved_on.wait(harness.PATIENCE) and fsync(fd))
    rig.managed(rig.at(job.build(tmp_path), 39, moved_on.set), trigger=(3, "epoch"))
    resumed = job.build(tmp_path)
    Manager("test", resumed).resume(tmp_path / "trainer_snapshot.previous.npz")
    expected = job.build(tmp_path / "short", epochs=3)
    expected.run()
    harness.assert_identical(job.fingerprint(resumed), job.fingerprint(expected))


def test_the_stop_trigger_still_looks_like_itself(tmp_path, capsys):
    trainer = job.build(tmp_path)
    trainer.extend(extensions.ProgressBar(update_interval=1))
    with Manager("test", trainer):
        assert isinstance(trainer.stop_trigger, triggers.IntervalTrigger)
        assert trainer.stop_trigger.get_training_length() == (4, "epoch")
        trainer.stop_trigger.period = 1
        trainer.run()
    assert trainer.updater.iteration == 10


def test_a_replaced_stop_trigger_is_asked_once_an_iteration(tmp_path):
    trainer, asked = job.build(tmp_path), []
    with Manager("test", trainer, trigger=(1, "iteration")):
        inner = trainer.stop_trigger
        trainer.stop_trigger = lambda t: asked.append(t.updater.iteration) or inner(t)
        trainer.run()
    assert asked == list(range(41))
    assert saved(tmp_path)[0] == (40, "finished")


@pytest.mark.parametrize("source", ["seconds", "timedelta", "slurm"])
def test_a_time_limit_stops_early_enough_for_the_longest_iteration(tmp_path, monkeypatch, source):
    clock = [time.monotonic()]
    monkeypatch.setattr("chainer_ext._engine.clocks.time", FakeTime(clock))
    limit = {"seconds": 1000, "timedelta": datetime.timedelta(seconds=1000), "slurm": None}[source]
    monkeypatch.setenv("SLURM_JOB_END_TIME", "6000" if limit is None else "9999")
    trainer = job.build(tmp_path)
    trainer.extend(lambda _: clock.append(clock[-1] + 100), name="slow")
    with pytest.raises(InterruptedError, match="by the time limit"):
        rig.managed(trainer, time_limit=limit, trigger=None)
    assert saved(tmp_path) == [(8, "time limit")]


class FakeTime:
    def __init__(self, clock):
        self.monotonic = lambda: clock[-1]
        self.time = lambda: 5000


@pytest.mark.parametrize("end", ["", "soon", "1"])
def test_an_unusable_slurm_end_time_sets_no_limit(tmp_path, monkeypatch, end):
    monkeypatch.setenv("SLURM_JOB_END_TIME", end)
    assert len(rig.managed(job.build(tmp_path, epochs=1)).result["observation"]) == 1


def test_outside_the_main_thread_it_warns_and_still_saves(tmp_path, caplog):
    thread = threading.Thread(target=rig.managed, args=[job.build(tmp_path, epochs=1)])
    thread.start()
    thread.join()
    assert "main thread" in caplog.text
    assert saved(tmp_path) == [(10, "finished")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trigger": (1, "fortnight")}, "fortnight"),
        ({"trigger": (0, "epoch")}, "positive period"),
        ({"trigger": 600}, r"such as \(10, 'minute'\)"),
        ({"time_limit": "1h"}, "seconds or a timedelta"),
        ({"time_limit": numpy.nan}, "positive"),
        ({"exit_code": 300}, "0 to 255"),
        ({"signals": [signal.SIGKILL]}, "cannot be caught"),
        ({"result": []}, "must be a dict"),
        ({"comm": "world"}, "communicator"),
    ],
)
def test_a_bad_argument_is_named_before_any_training(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):  # noqa: SIM117
        with Manager("test", job.build(tmp_path), **options):
            pytest.fail("The block was entered.")


def test_swapped_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match="a tag and then"):
        Manager(job.build(tmp_path), "test")


def test_stock_chainer_reads_a_snapshot(tmp_path):
    trainer, stock = job.build(tmp_path), job.build(tmp_path)
    rig.managed(trainer)
    chainer.serializers.load_npz(str(tmp_path / "trainer_snapshot.npz"), stock)
    got, expected = job.fingerprint(stock), job.fingerprint(trainer)
    for name in ("hyperparam/main", "hyperparam/side"):  # Stock Chainer does not load these.
        del got[name], expected[name]
    harness.assert_identical(got, expected)


def test_a_run_outside_the_block_warns(tmp_path, caplog):
    rig.managed(job.build(tmp_path / "inside", epochs=1))
    assert "outside" not in caplog.text.replace(str(tmp_path), "")
    trainer = job.build(tmp_path, epochs=1)
    Manager("test", trainer)
    trainer.run()
    assert "outside its `with` block" in caplog.text


def test_one_signal_may_be_given_alone(tmp_path):
    trainer = rig.signalled(job.build(tmp_path), 3, signal.SIGUSR2)
    with pytest.raises(InterruptedError, match="SIGUSR2"):
        rig.managed(trainer, signals=signal.SIGUSR2)
