"""Opening a model's folder again."""

import json
import os
import shutil
import types

import chainer
import chainer.links as L
import joblib
import numpy
import pandas
import pytest
from chainer import link_hooks
from persist import records

import harness
import rig
from chainer_ext import Checker, Persist, SnapshotError

TRAIN = """
import chainer, numpy, job
from chainer_ext import Persist
class Scripted(job.Net):
    def forward(self, x):
        return 2 * super().forward(x)
job.Net, plain = Scripted, job.Net
trainer = job.build("out", epochs=1, hidden=600)
job.Net = plain
trainer.extend(Persist("m", model_class=Scripted, model_params={"hidden": 600}))
trainer.run()
with chainer.using_config("train", False):
    y = trainer.updater.get_optimizer("main").target.predictor(numpy.ones((1, 6), "f"))
numpy.save("y.npy", y.array)
"""


@pytest.fixture
def folder(tmp_path):
    persist = Persist(tmp_path / "m", model_class=L.Linear, model_params={"in_size": 3})
    records.build(tmp_path / "out", persist, at={1: persist.set_checkpoint}).run()
    return tmp_path / "m"


def test_another_process_rebuilds_the_trained_model_of_a_script(tmp_path):
    harness.start_script(tmp_path, TRAIN).wait(0)
    checker = Checker.load(tmp_path / "m", allow_pickle=True)
    with chainer.using_config("train", False):
        y = checker.model.predictor(numpy.ones((1, 6), "f"))
    assert (y.array == numpy.load(tmp_path / "y.npy")).all()
    assert checker.model_class(**checker.model_params).l1.out_size == 600
    assert (checker.path, checker.model_name) == (str(tmp_path / "m"), "m")
    sizes = [(tmp_path / f"m/{name}.npz").stat().st_size for name in ("model", "final_state")]
    assert sizes[0] < sizes[1], "The model's file holds no weights, gradients or moments."


@pytest.mark.parametrize(
    "make",
    [
        lambda: chainer.Sequential(L.Linear(4), lambda x: x * 2, L.BatchNormalization(axis=0)),
        lambda: chainer.Sequential(L.Linear(3, 3)).repeat(2, mode="share"),
        lambda: L.Linear(4).add_hook(link_hooks.SpectralNormalization()),
        lambda: L.LSTM(None, 4),
    ],
    ids=["lambda", "shared", "hook", "stateful"],
)
def test_the_rebuilt_model_computes_the_same(tmp_path, make):
    model, x = make(), numpy.arange(6, dtype="f").reshape(2, 3)
    persist, trainer = Persist(tmp_path), types.SimpleNamespace(model=model)
    persist.before_proc(trainer)
    chainer.optimizers.Adam().setup(model).update(lambda: chainer.functions.sum(model(x) ** 2))
    persist.after_proc(trainer)
    rebuilt = Checker(tmp_path, allow_pickle=True).model
    with chainer.using_config("train", False):
        assert (rebuilt(x).array == model(x).array).all()
    assert persist.model_structure == str(model)


def test_only_code_needs_allow_pickle_and_the_rest_needs_no_chainer(folder):
    source = """
sys.modules["chainer"] = sys.modules["cloudpickle"] = None
from chainer_ext import Checker, SnapshotError
checker = Checker("m")
refused = []
for name in checker.files:
    try:
        assert getattr(checker, name)
    except SnapshotError as error:
        assert "Checker(path, allow_pickle=True)" in str(error)
        refused.append(name)
assert refused == ["model", "model_class"], refused
assert checker.checkpoints["cp_1"]["model_state"]["predictor/W"].shape == (3, 6)
"""
    harness.start_script(folder.parent, source).wait(0)
    assert Checker(folder).files == [
        *["describe", "final_state", "init_state", "model", "model_class", "model_params"],
        *["model_structure", "training_info"],
    ]


def test_reading_changes_nothing(folder):
    shutil.rmtree(folder / "checkpoints")
    with open(folder / "training_info.jsonl", "a") as file:
        file.write('{"total_iters": 7, "i_ep')
    before = records.stamps(folder.parent)
    checker = Checker(folder, allow_pickle=True)
    assert all(getattr(checker, name) is not None for name in checker.files)
    assert len(checker.training_info) == 6 and checker.checkpoints.files == []
    assert Checker(folder.parent / "absent").describe is None
    assert records.stamps(folder.parent) == before


def test_a_missing_name_is_none_and_is_not_added_to_files(tmp_path):
    checker = Checker(tmp_path)
    names = "model init_state final_state describe training_info model_structure model_class"
    assert [getattr(checker, name) for name in names.split()] == [None] * 7
    assert checker["absent"] is None and checker.files == [] and "absent" not in checker
    with pytest.raises(KeyError):
        checker[0]


def test_a_path_that_is_no_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        Checker.load(tmp_path / "absent")
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="file"):
        Checker(tmp_path / "file")


def test_increment_makes_its_folder_at_once(tmp_path):
    names = [Checker(f"{tmp_path}/m/", increment=True).model_name for _ in range(2)]
    assert names == sorted(os.listdir(tmp_path)) == ["m@1", "m@2"]


def test_values_and_checkpoints_are_stored_by_name(tmp_path):
    checker, model = Checker(tmp_path / "new"), L.Linear(2, 1)
    frame = pandas.DataFrame({"loss": [0.5, 0.25]})
    checker(a=[1, (2,)], table=frame, describe={"b": numpy.int8(1)}, training_info=frame)
    checker.set_checkpoint(link=model, state={"W": model.W, "b": model.b}, other={"x": "y"})
    again = Checker(tmp_path / "new", allow_pickle=True)
    assert again["a"] == [1, (2,)] and again["table"].equals(frame) and "a" in again
    assert again.describe == {"b": 1} and again.training_info == [{"loss": 0.5}, {"loss": 0.25}]
    assert again.checkpoints["other"] == {"x": "y"} and "a, describe, table" in repr(again)
    for id in "link", "state":
        loaded = L.Linear(2, 1)
        chainer.serializers.load_npz(tmp_path / f"new/checkpoints/{id}.npz", loaded)
        harness.assert_identical(rig.arrays_of(loaded), rig.arrays_of(model))


def test_the_model_and_its_states_can_be_set(tmp_path):
    checker, model = Checker(tmp_path, allow_pickle=True), L.Linear(2, 1, initialW=1)
    checker.model = model
    assert checker.model.W.array.tolist() == [[1, 1]] and checker.model_structure == str(model)
    checker.final_state = {**checker.init_state, "W": numpy.zeros((1, 2), "f")}
    assert checker.model.W.array.tolist() == [[0, 0]]
    for name, value in ("model", "text"), ("init_state", {}), ("final_state", {"W": "text"}):
        with pytest.raises(TypeError):
            setattr(checker, name, value)


def test_a_handle_writes_a_file_of_its_own_kind(tmp_path):
    checker = Checker(tmp_path / "m")
    checker((joblib, ".pkl.z"), scaler={"mean": 2})
    assert joblib.load(tmp_path / "m/scaler.pkl.z") == {"mean": 2}
    assert Checker(tmp_path / "m", allow_pickle=True)["scaler"] == {"mean": 2}
    with pytest.raises(SnapshotError, match="allow_pickle"):
        checker["scaler"]
    for handle in joblib, (joblib, ".npz"), (None, ".x"):
        with pytest.raises(TypeError, match="handle must be a pair"):
            checker(handle, x=1)
    with pytest.raises(ValueError, match="cannot name a file"):
        checker((joblib, "./../../x"), x=1)
    with pytest.raises(TypeError, match="name=value"):
        checker({"x": 1})
    assert records.listing(tmp_path) == ["m", "m/scaler.npz", "m/scaler.pkl.z"]


def test_damage_is_named(folder, caplog):
    os.truncate(folder / "final_state.npz", 300)
    os.truncate(folder / "describe.json", 30)
    with open(folder / "training_info.jsonl", "r+b") as file:
        file.write(b"\0\0")
    checker = Checker(folder, allow_pickle=True)
    for name, file in (
        ("final_state", "final_state"),
        ("model", "final_state"),
        ("describe", "json"),
    ):
        with pytest.raises(SnapshotError, match=f"{file}.* is damaged"):
            getattr(checker, name)
    assert len(checker.training_info) == 5 and "1 damaged line" in caplog.text


def test_the_frozen_sample_opens():
    checker = Checker(harness.FROZEN / "persist_v1", allow_pickle=True)
    assert checker.describe["purpose"] == "sample" and checker.describe["finish"] != "N/A"
    assert checker.training_info == [{"total_iters": 1, "i_epoch": 1, "i_batch": 1, "loss": 0.5}]
    assert checker.init_state["W"].tolist() == [[1, 1]]
    assert checker.model.W.array.tolist() == [[2, 2]]
    assert checker.checkpoints["loss_1"]["id"] == "loss_1"


def test_a_newer_format_is_refused(folder):
    (folder / ".chainer_ext.persist").write_text(json.dumps({"format": 2}))
    before = records.stamps(folder)
    with pytest.raises(SnapshotError, match=r"format 2.*Upgrade"):
        Checker(folder)
    with pytest.raises(SnapshotError, match=r"format 2.*Upgrade"):
        records.build(folder.parent / "out", Persist(folder)).run(show_loop_exception_msg=False)
    assert records.stamps(folder) == before
