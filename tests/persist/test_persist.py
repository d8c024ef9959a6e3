"""XenonPy's interface, as a Chainer extension and through its four callbacks."""

import collections
import datetime
import json
import math
import os
import pathlib
import threading
import types

import chainer
import chainer.links as L
import numpy
import pandas
import pytest
from chainer import training
from persist import records

import chainer_ext
import harness
import job
import rig
from chainer_ext import Checker, Persist, SnapshotError

Checkpoint = collections.namedtuple("Checkpoint", "id iterations model_state")
BAD_NAMES = ["../escaped", "a/b", "..", ".", "", ".hidden", "a\0", "a\\b", "x" * 300]


pytestmark = pytest.mark.usefixtures("in_tmp_path")


def run(persist, **options):
    trainer = records.build("out", persist, **options)
    trainer.run(show_loop_exception_msg=False)
    return trainer


def begun(*arguments, **options):
    persist, trainer = Persist(*arguments, **options), types.SimpleNamespace(model=L.Linear(2, 1))
    persist.before_proc(trainer)
    return persist, trainer


def test_a_run_is_described_as_json():
    persist, during = Persist("m", author="A", shape=numpy.ones(2), at=pathlib.Path("x")), []
    run(persist, at={1: lambda: during.append(persist.describe)})
    describe = json.loads(pathlib.Path("m/describe.json").read_text())
    assert describe == persist.describe
    assert during == [{**describe, "finish": "N/A", "time_elapsed": "N/A"}]
    start, finish = (
        datetime.datetime.strptime(describe.pop(key), "%Y/%m/%d %H:%M:%S")
        for key in ("start", "finish")
    )
    assert start <= finish and describe.pop("time_elapsed").startswith("0:0")
    assert describe.pop("python").startswith("3.") and describe.pop("system").startswith("Linux")
    assert describe == {
        "numpy": numpy.__version__,
        "chainer": chainer.__version__,
        "chainer_ext": chainer_ext.__version__,
        "device": "@numpy",
        "author": "A",
        "shape": [1, 1],
        "at": "x",
    }


def test_a_describe_key_of_the_user_wins_over_ours():
    entries = {"device": "a laptop", "start": "spring", "finish": "matt", "self": 1, "model": "mlp"}
    run(Persist("m", limit=math.inf, **entries))
    assert Checker("m").describe.items() >= {**entries, "limit": "inf"}.items()


def test_the_default_folder_is_named_after_the_working_directory(tmp_path):
    persist = Persist()
    run(persist)
    assert persist.path == Checker().path == str(tmp_path / tmp_path.name)


def test_increment_takes_the_next_free_number(tmp_path):
    persist = Persist(pathlib.Path("deep/m"), increment=True)
    paths = [run(persist) and persist.path for _ in range(2)]
    assert paths == [str(tmp_path / "deep/m@1"), str(tmp_path / "deep/m@2")]
    assert [len(Checker(path).training_info) for path in paths] == [6, 6]


def test_eight_processes_starting_together_get_eight_folders(tmp_path):
    source = """
import multiprocessing
from chainer_ext import Persist
from persist import records
context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
def train(number):
    trainer = records.build("out", Persist("m", increment=True, number=number), epochs=1)
    barrier.wait()
    trainer.run()
processes = [context.Process(target=train, args=(number,)) for number in range(8)]
[process.start() for process in processes]
[process.join() for process in processes]
assert [process.exitcode for process in processes] == [0] * 8
"""
    harness.start_script(tmp_path, source).wait(0)
    numbers = [Checker(f"m@{n}").describe["number"] for n in range(1, 9)]
    assert sorted(numbers) == list(range(8))


@pytest.mark.slow
def test_a_second_job_is_kept_out_of_a_folder_in_use(tmp_path):
    persist, trainer = begun("m")
    source = """
from chainer_ext import *
from persist import records
records.build("o", Persist("m")).run()
"""
    process = harness.start_script(tmp_path, source)
    process.wait(1)
    assert f"is in use by process {os.getpid()}" in process.output
    persist.after_proc(trainer)


def test_before_training_nothing_is_available_and_after_it_the_path_is_fixed(tmp_path):
    persist = Persist("m")
    for name in "describe", "path", "model_structure":
        with pytest.raises(ValueError, match="before training"):
            getattr(persist, name)
    for call in persist.set_checkpoint, lambda: persist(a=1):
        with pytest.raises(RuntimeError, match="before training"):
            call()
    persist.path = "other"
    assert os.listdir() == []
    run(persist)
    assert persist.path == str(tmp_path / "other")
    with pytest.raises(ValueError, match="cannot be set"):
        persist.path = "third"


def test_stock_chainer_reads_every_state():
    persist, then = Persist("m"), {}
    persist.track_best("val/score")

    def checkpoint():
        persist.set_checkpoint()
        then.update(rig.arrays_of(rig.model_of(trainer)))

    trainer = records.build("out", persist, scores=[3, 1, 2], at={2: checkpoint})
    trainer.run()
    untrained = records.build("out")
    next(untrained.updater.get_iterator("main"))
    rig.model_of(untrained).predictor(numpy.zeros((1, 6), "f"))  # Which draws its weights.
    for name, expected in [
        ("init_state", rig.arrays_of(rig.model_of(untrained))),
        ("checkpoints/cp_2", then),
        ("checkpoints/score_1", then),
        ("final_state", rig.arrays_of(rig.model_of(trainer))),
    ]:
        model = L.Classifier(L.Linear(None, 3))
        chainer.serializers.load_npz(f"m/{name}.npz", model)
        harness.assert_identical(rig.arrays_of(model), expected)
    assert persist.model_structure == str(rig.model_of(records.build("out")))


def test_it_changes_nothing_in_the_training():
    kept = job.build("out", epochs=1)
    kept.extend(Persist("m"))
    kept.run()
    plain = job.build("out", epochs=1)
    plain.run()
    harness.assert_identical(job.fingerprint(kept), job.fingerprint(plain))


def test_training_info_is_a_row_for_each_iteration_that_pandas_takes():
    def report_the_unusual():
        chainer.report({"image": numpy.ones((2, 2)), "weighted": (0.5, 8), "total_iters": -1})

    run(Persist("m"), scores=[None, None, math.nan, numpy.float32(2)], at={1: report_the_unusual})
    rows = Checker("m").training_info
    frame = pandas.DataFrame(rows)
    assert list(frame)[:3] == ["total_iters", "i_epoch", "i_batch"]
    assert frame.total_iters.tolist() == [1, 2, 3, 4, 5, 6]
    assert frame.i_epoch.tolist() == [1, 1, 1, 2, 2, 2]
    assert frame.i_batch.tolist() == [1, 2, 3, 1, 2, 3]
    assert frame["main/loss"].dtype == float and frame["main/loss"].notna().all()
    assert math.isnan(rows[2]["val/score"]) and rows[3]["val/score"] == 2
    assert rows[0]["weighted"] == 0.5 and "image" not in frame


def test_a_trigger_thins_out_the_rows():
    trainer = records.build("out")
    trainer.extend(Persist("m"), trigger=(2, "iteration"), call_before_training=True)
    trainer.run()
    rows = [(row["i_epoch"], row["i_batch"]) for row in Checker("m").training_info]
    assert rows == [(1, 2), (2, 1), (2, 3)]


@pytest.mark.parametrize(("sync", "rows"), [(False, [0, 0, 3, 3, 3, 6]), (True, range(1, 7))])
def test_rows_are_appended_each_epoch_or_each_iteration(sync, rows):
    file, seen = pathlib.Path("m/training_info.jsonl"), []

    def look(trainer):
        seen.append((file.stat().st_ino, len(file.read_bytes().splitlines())))

    trainer = records.build("out", Persist("m", sync_training_step=sync))
    trainer.extend(look, priority=-99)
    trainer.run()
    assert seen == [(seen[0][0], count) for count in rows]


def test_the_history_is_not_rewritten():
    def mark():
        with open("m/training_info.jsonl", "r+b") as file:
            file.write(b'{"TOTAL')

    run(Persist("m"), at={4: mark})
    assert ["TOTAL_iters" in row for row in Checker("m").training_info] == [True] + [False] * 5


def test_set_checkpoint_takes_one_now():
    persist = Persist("m")
    actions = {10: persist.set_checkpoint, 2: persist.set_checkpoint}
    trainer = run(persist, epochs=4, at=actions)
    persist.set_checkpoint("end")
    assert persist.get_checkpoint() == ["cp_2", "cp_10", "end"]
    assert persist.get_checkpoint("absent") is None
    checkpoint = persist.get_checkpoint("end")
    harness.assert_identical(checkpoint.pop("model_state"), rig.arrays_of(rig.model_of(trainer)))
    assert checkpoint == {"id": "end", "iterations": 12}


def test_an_extension_that_runs_before_the_training_can_store():
    persist = Persist("m")
    trainer = records.build("out", persist)
    trainer.extend(
        lambda _: persist.set_checkpoint(), "first", (2, "epoch"), call_before_training=True
    )
    trainer.run()
    assert persist.get_checkpoint() == ["cp_0", "cp_6"]


@pytest.mark.parametrize("has_links", [True, False])
def test_track_best_keeps_ranked_checkpoints(monkeypatch, has_links):
    def refuse(*paths):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    persist = Persist("m")
    persist.track_best("val/score", "min", keep=3)
    persist.track_best("val/score", "max", 2, name="top")
    run(persist, epochs=3, scores=[math.nan, 5, 3, None, 4, 1, 3, 9, math.nan])
    assert records.ranked("m") == {"score_1": 6, "score_2": 3, "score_3": 7, "top_1": 8, "top_2": 2}
    assert all(persist.get_checkpoint(id)["id"] == id for id in persist.get_checkpoint())
    assert len(os.listdir("m/checkpoints")) == 5


def test_only_best_states_keeps_the_first_without_its_suffix():
    persist = Persist("m", only_best_states=True)
    persist.track_best("val/score", "min", keep=3)
    run(persist, scores=[3, 1, 2], at={1: persist.set_checkpoint})
    for id in "mae_1", "mae_2", "mae_11", "plain":
        persist.on_checkpoint(Checkpoint(id, 9, {}))
    assert records.ranked("m") == {"mae": 9, "score": 2}
    assert [persist.get_checkpoint(id)["id"] for id in ("mae", "score")] == ["mae_1", "score_1"]


def test_a_bad_or_clashing_ranking_is_refused():
    persist, _ = begun("m")
    persist.track_best("validation/main/loss")
    for arguments, words in [
        (("main/loss",), "Pass another name="),
        (("a", "best"), "'min' or 'max'"),
        (("a", "min", 0), "at least 1"),
        (("a/..",), "cannot name a file"),
    ]:
        with pytest.raises(ValueError, match=words):
            persist.track_best(*arguments)
    with pytest.raises(ValueError, match="belongs to track_best"):
        persist.set_checkpoint("loss_2")
    persist.finalize()


def test_a_tracked_metric_that_never_appears_warns_with_those_that_do(caplog):
    persist = Persist("m")
    persist.track_best("validation/loss")
    run(persist)
    (message,) = caplog.messages
    assert "'validation/loss'" in message and "main/accuracy, main/loss" in message


def test_no_model_saving_stores_no_model_state_or_checkpoint():
    persist = Persist("m", no_model_saving=True)
    persist.track_best("main/loss")
    run(persist, at={1: persist.set_checkpoint})
    assert persist.no_model_saving and persist.get_checkpoint() == []
    assert Checker("m").files == ["describe", "training_info"] and Checker("m").model is None
    assert not list(pathlib.Path("m").rglob("*.npz"))


def test_anything_is_stored_by_name_and_its_own_pickles_are_trusted():
    persist, trainer = begun("m")
    persist(scaler={"mean": numpy.ones(2)}, span=range(3))
    persist(None, self=1)
    assert persist["scaler"]["mean"].tolist() == [1, 1] and persist["self"] == 1
    assert persist["span"] == range(3) and persist["absent"] is None
    Checker("m")(span=range(4))
    with pytest.raises(SnapshotError, match="allow_pickle=True"):
        persist["span"]
    with pytest.raises(ValueError, match="writes training_info"):
        persist(training_info=[])
    persist.after_proc(trainer)


@pytest.mark.parametrize("name", BAD_NAMES)
def test_no_name_or_id_writes_outside_the_folder(tmp_path, name):
    persist, trainer = begun("deep/m")
    before = records.listing(tmp_path)
    for store in [
        lambda: persist(good=1, **{name: 1}),
        lambda: persist.set_checkpoint(name),
        lambda: persist.set_checkpoint(str(tmp_path / "absolute")),
        lambda: persist.on_checkpoint(Checkpoint(name, 0, {})),
        lambda: persist.track_best("loss", name=name),
        lambda: Checker("deep/m").set_checkpoint(**{name: {}}),
    ]:
        with pytest.raises(ValueError, match="cannot name a file"):
            store()
    assert persist[name] is None and records.listing(tmp_path) == before
    persist.after_proc(trainer)


@pytest.mark.parametrize("sync", [False, True])
def test_the_four_callbacks_serve_a_loop_of_the_users_own(sync):
    persist, trainer = begun(
        "m", sync_training_step=sync, model_class=L.Linear, model_params=(2, 1)
    )
    start, counts = rig.arrays_of(trainer.model), []
    loss = numpy.array(0.0)
    for step in range(4):
        trainer.model.W.array += 1
        loss += 1
        info = {"total_iters": step + 1, "i_epoch": step // 2 + 1, "loss": loss, "note": "text"}
        persist.step_forward(info, trainer)
        counts.append(len(persist["training_info"]))
    persist.on_checkpoint(Checkpoint("mae_2", 4, dict(start)))
    persist.on_checkpoint((None, 4, trainer.model))
    assert persist.describe["finish"] == "N/A"
    persist.after_proc(trainer)

    checker = Checker("m", allow_pickle=True)
    assert counts == ([1, 2, 3, 4] if sync else [1, 1, 3, 3])
    assert [(row["loss"], row["note"]) for row in checker.training_info][:2] == [
        (1, "text"),
        (2, "text"),
    ]
    assert len(checker.training_info) == 4 and checker.describe["finish"] != "N/A"
    assert (checker.model_class, checker.model_params) == (L.Linear, (2, 1))
    assert persist.get_checkpoint() == ["cp_4", "mae_2"]
    harness.assert_identical(checker.init_state, start)
    harness.assert_identical(persist.get_checkpoint("mae_2")["model_state"], start)
    harness.assert_identical(rig.arrays_of(checker.model), rig.arrays_of(trainer.model))


@pytest.mark.parametrize(("row", "ids"), [({}, [1, 2]), ({"total_iters": 7}, [7])])
def test_a_loop_of_the_users_own_has_its_steps_counted_and_its_time_taken(row, ids):
    persist, trainer = begun("m")
    persist.track_best("loss")
    for loss in 2, 1:
        persist.step_forward({**row, "loss": loss}, trainer)
        persist.set_checkpoint()
    persist.after_proc(trainer)
    assert persist.get_checkpoint() == [*(f"cp_{n}" for n in ids), "loss_1"]
    assert persist.get_checkpoint("loss_1")["iterations"] == ids[-1]
    assert persist.describe["time_elapsed"] != "0:00:00"


def test_a_stored_value_cannot_spoil_the_model_or_the_description():
    persist, trainer = begun("m")
    with pytest.raises(TypeError, match="describe must be a dict"):
        persist(describe="a baseline")
    persist.after_proc(trainer)
    checker = Checker("m", allow_pickle=True)
    for store in persist, checker:
        with pytest.raises(ValueError, match="Choose another name"):
            store(model=trainer.model)
    harness.assert_identical(rig.arrays_of(checker["model"]), rig.arrays_of(trainer.model))


def test_a_subclass_gets_the_four_callbacks_from_the_trainer():
    calls = []

    class Noting(Persist):
        def __getattribute__(self, name):
            if name in ("before_proc", "step_forward", "on_checkpoint", "after_proc"):
                calls.append(name)
            return super().__getattribute__(name)

    persist = Noting("m")
    run(persist, epochs=1, at={1: persist.set_checkpoint})
    assert calls == ["before_proc", "on_checkpoint", *["step_forward"] * 3, "after_proc"]


def test_the_extension_can_be_driven_by_hand():
    persist = Persist("m")
    trainer = records.build("out")
    persist.initialize(trainer)
    for _ in range(4):
        trainer.updater.update()
        persist(trainer)
    persist.finalize()
    assert [row["i_batch"] for row in persist["training_info"]] == [1, 2, 3, 1]


def test_trainer_model_chooses_what_is_kept():
    trainer = records.build("out", Persist("m"))
    trainer.model = rig.model_of(trainer).predictor
    trainer.run()
    assert sorted(Checker("m").final_state) == ["W", "b"]


def test_with_no_main_optimizer_every_model_is_kept():
    links = {"gen": L.Linear(2, 1), "dis": L.Linear(1, 1)}
    optimizers = {name: chainer.optimizers.SGD().setup(link) for name, link in links.items()}
    updater = training.StandardUpdater(chainer.iterators.SerialIterator([0], 1), optimizers)
    updater.update_core = lambda: None
    trainer = training.Trainer(updater, (1, "iteration"), out="out")
    trainer.extend(Persist("m"))
    trainer.run()
    model = Checker("m", allow_pickle=True).model
    assert (model.gen.W.array == links["gen"].W.array).all() and model.dis.W.shape == (1, 1)
    assert links["gen"].name is None


@pytest.mark.parametrize("head", [{}, {"model_class": L.Linear, "model_params": {"in_size": 3}}])
def test_a_model_that_cannot_be_pickled_is_rebuilt_from_its_class(caplog, head):
    trainer = records.build("out", Persist("m", **head))
    rig.model_of(trainer).lock = threading.Lock()
    trainer.run()
    model = Checker("m", allow_pickle=True).model
    if head:
        assert (model.W.array == rig.model_of(trainer).predictor.W.array).all()
    else:
        assert model is None and Checker("m").final_state
    assert ["give Persist a model_class" in text for text in caplog.messages] == [True] * (not head)


@pytest.mark.gpu
def test_a_model_trained_on_a_gpu_comes_back_on_the_cpu():
    trainer, persist = job.build("out", epochs=1, device=0), Persist("m")
    persist.track_best("validation/main/loss")
    trainer.extend(persist)
    trainer.run()
    checker = Checker("m", allow_pickle=True)
    assert checker.describe["device"] == "@cupy:0" and checker.model.xp is numpy
    assert type(checker.training_info[0]["main/loss"]) is float
    harness.assert_identical(rig.arrays_of(checker.model), rig.arrays_of(rig.model_of(trainer)))
    assert records.ranked("m") == {"loss_1": 10}
