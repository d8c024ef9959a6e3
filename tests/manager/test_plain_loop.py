"""``chainer_ext.Run``. The promises that it shares with other loops are in ``tests/contract``."""

import contextlib
import json
import shutil
import signal

import chainer
import numpy
import pytest

import chainer_ext
import harness
import rig
from chainer_ext.cli import main

WITHOUT_CHAINER = """
import collections, random, signal, numpy, chainer_ext
sys.modules["chainer"] = None

class SGD:
    def __init__(self):
        self.hyperparam = {"lr": 0.1}

class Schedule:
    def __init__(self):
        self.calls, self.mean = 0, numpy.zeros(2)
    def serialize(self, serializer):
        self.calls = serializer("calls", self.calls)
        serializer["inner"]("mean", self.mean)

random.seed(0)
rng, optimizer, schedule = numpy.random.default_rng(0), SGD(), Schedule()
state = {"w": numpy.zeros(2), "recent": collections.deque(maxlen=3)}
with chainer_ext.Run("result", exit_code=75) as run:
    run.track(state=state, optimizer=optimizer, schedule=schedule)
    run.resume()
    while run.iteration < 12 and not run.stopped:
        state["recent"].append(rng.random(2) + random.random())
        schedule.calls += 1
        schedule.mean += sum(state["recent"]) / schedule.calls
        state["w"] = state["w"] - optimizer.hyperparam["lr"] * schedule.mean
        if run.iteration == STOP:
            signal.raise_signal(signal.SIGTERM)
        run.step(loss=state["w"][0], note="no number")
numpy.savez("final.0.npz", w=state["w"], lr=optimizer.hyperparam["lr"])
"""


def test_a_loop_without_chainer_is_steered_resumed_and_shown(tmp_path, capsys):
    for name, stops in {"unbroken": [None], "broken": [6, None]}.items():
        (tmp_path / name / "result").mkdir(parents=True)
        (tmp_path / name / "result/commands").write_text("set lr=0.5 at iteration 3\n")
        for stop in stops:
            process = harness.start_script(tmp_path / name, f"STOP = {stop}{WITHOUT_CHAINER}")
            process.wait(0 if stop is None else 75)
    final = harness.finals(tmp_path / "broken")
    harness.assert_identical(final, harness.finals(tmp_path / "unbroken"))
    assert final["final.0.npz:lr"] == 0.5

    out = tmp_path / "broken/result"
    log = json.loads((out / "log").read_text())
    assert [row["iteration"] for row in log] == list(range(1, 13))
    assert log[-1]["loss"] == final["final.0.npz:w"][0]
    assert main(["status", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"] == {"loss": log[-1]["loss"]}
    assert main(["plot", str(out), "-o", str(tmp_path / "plot.svg")]) == 0
    assert "loss" in (tmp_path / "plot.svg").read_text("utf8")


def train(out, until=None, obeys=True, **options):
    """Accumulate gradients over three batches, and return the run and the weights."""
    numpy.random.seed(0)
    model = rig.model()
    optimizer = chainer.optimizers.Adam().setup(model)
    iterator = chainer.iterators.SerialIterator(rig.examples(), 4)
    with contextlib.suppress(InterruptedError), chainer_ext.Run(out, **options) as run:
        run.track(optimizer=optimizer, model=model, iterator=iterator)
        run.resume()
        while iterator.epoch < 3 and not (obeys and run.stopped):
            if run.iteration % 3 == 0:
                model.cleargrads()
            loss = model(*chainer.dataset.concat_examples(next(iterator)))
            loss.backward()
            if run.iteration % 3 == 2:
                optimizer.update()
            if run.iteration + 1 == until:
                signal.raise_signal(signal.SIGTERM)
            run.step(loss=loss)
    return run, rig.weights(model)


def test_accumulated_gradients_are_restored_and_stock_chainer_reads_the_model(tmp_path):
    for until in (1, 5, 9):
        assert train(tmp_path / "broken", until)[0].iteration == until
    expected = train(tmp_path / "unbroken")[1]
    assert train(tmp_path / "broken")[1] == expected
    model = rig.model()
    chainer.serializers.load_npz(tmp_path / "broken/trainer_snapshot.npz", model, "model/")
    assert rig.weights(model) == expected


def test_a_mirror_brings_the_run_and_its_commands_to_an_empty_disk(tmp_path):
    for name in ("broken", "unbroken"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "commands").write_text("set alpha=0.1 at iteration 7\n")
    expected = train(tmp_path / "unbroken")[1]
    for until in (5, 9, None):
        run, weights = train(tmp_path / "broken", until, mirror=tmp_path / "mirror")
        shutil.rmtree(tmp_path / "broken")
    assert weights == expected
    with chainer_ext.Run(tmp_path / "broken", mirror=tmp_path / "mirror") as again:
        assert again.resume() and again.iteration == run.iteration


@pytest.mark.parametrize(
    ("command", "end", "then"), [("stop at iteration 4", 4, 15), ("until epoch 2", 10, 10)]
)
def test_a_command_ends_the_loop(tmp_path, command, end, then):
    (tmp_path / "commands").write_text(command + "\n")
    run, _ = train(tmp_path)
    assert (run.stopped, run.iteration) == (True, end)
    assert train(tmp_path)[0].iteration == then


def test_a_loop_that_ignores_a_stop_is_told_once_and_still_saved(tmp_path, caplog):
    (tmp_path / "commands").write_text("stop at iteration 4\n")
    train(tmp_path, obeys=False)
    assert caplog.text.count("does not test run.stopped") == 1
    assert harness.read_npz(tmp_path / "trainer_snapshot.npz")["iterator/epoch"] == 3


@pytest.mark.parametrize(
    "trigger", [(1, "epoch"), (5, "iteration"), lambda run: run.iteration == 10]
)
def test_each_kind_of_trigger_saves(tmp_path, trigger):
    train(tmp_path, 12, trigger=trigger)
    assert harness.read_npz(tmp_path / "trainer_snapshot.previous.npz")["iterator/epoch"] == 2


def test_a_long_log_stays_short_and_keeps_the_means(tmp_path):
    for end in (2501, 4100):
        with chainer_ext.Run(tmp_path) as run:
            run.resume()
            while run.iteration < end:
                run.step(n=run.iteration + 1)
    log = json.loads((tmp_path / "log").read_text())
    assert [(row["iteration"], row["n"]) for row in log[:-1]] == [
        (n, n - 3.5) for n in range(8, 4100, 8)
    ]


def test_an_error_in_the_loop_saves_nothing_and_frees_the_folder(tmp_path):
    with pytest.raises(ZeroDivisionError), chainer_ext.Run(tmp_path) as run:
        run.step(loss=1)
        run.step(loss=1 / 0)
    assert train(tmp_path, 1)[0].iteration == 1


def test_calls_in_the_wrong_order_are_refused(tmp_path):
    with pytest.raises(ValueError, match="trigger must be"):
        chainer_ext.Run(tmp_path, trigger=(1, "week"))
    run = chainer_ext.Run(tmp_path)
    with pytest.raises(RuntimeError, match="inside the block"):
        run.step()
    with run:
        run.step()
        for call in (run.resume, run.track):
            with pytest.raises(RuntimeError, match="before the first step"):
                call()


def frozen_objects():
    link = chainer.links.Linear(2, 1, initialW=0)
    return {
        "optimizer": chainer.optimizers.SGD().setup(link),
        "link": link,
        "box": {"ema": numpy.zeros(2)},
    }


def test_a_snapshot_of_the_first_format_still_resumes(tmp_path):
    shutil.copy(harness.FROZEN / "run_snapshot_v1.npz", tmp_path / "trainer_snapshot.npz")
    objects = frozen_objects()
    with chainer_ext.Run(tmp_path) as run:
        run.track(**objects)
        assert run.resume() and run.iteration == 1
    box = objects["box"]
    assert (box["ema"].tolist(), objects["optimizer"].lr) == ([1, 1], 0.5)
    assert objects["link"].W.grad.tolist() == [[1, 1]]
    assert (box["recent"].maxlen, box["recent"][0].tolist(), box["seen"]) == (3, [0, 1], {b"a"})
    assert box["recent"][0] is box["recent"][1]
    assert box["rng"].rand() == numpy.random.RandomState(5).rand()
    assert json.loads((tmp_path / "log").read_text())[0]["loss"] == 0.25
