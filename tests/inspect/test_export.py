"""``chainer-ext export`` writes a model that stock Chainer loads."""

import os

import chainer
import numpy
import pytest
from commands.rig import Run, Weight

import chainer_ext

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def exported(model=None):
    model = model or Weight()
    chainer.serializers.load_npz("model.npz", model)
    with numpy.load("model.npz") as file:
        assert sorted(file) == sorted(name[1:] for name, _ in model.namedparams())
    return next(model.params()).array.tobytes()


@pytest.mark.parametrize(
    "source", ["run", "run/trainer_snapshot.npz", "history", "record", "params", "stock", "plain"]
)
def test_the_model_comes_out_of_each_kind_of_file(cli, source):
    run = Run("run")
    run.trainer.extend(chainer_ext.Snapshotter("history"))
    run.trainer.extend(chainer_ext.Persist("record"))
    optimizer = run.managed().optimizers["main"]
    chainer_ext.Snapshotter("params").save_itr_params(1, {"net": optimizer.target, "o": optimizer})
    chainer.serializers.save_npz("stock", run.trainer)
    chainer.serializers.save_npz("plain", optimizer.target)
    assert cli("export", source, "-o", "model.npz")[0] == 0
    assert exported() == run.weights


def test_the_model_comes_out_of_a_hooked_loops_snapshot(cli):
    class Loop(chainer_ext.PyHookedModelIterator):
        def step_ops(self):
            return lambda model, x: numpy.add(model.w.array, x, out=model.w.array)

    model, splits = Weight(), dict.fromkeys(["train", "validation"], [{"x": 1}] * 3)
    objects = {"net": model, "optimizer": chainer.optimizers.Adam().setup(model)}
    loop = Loop({}, "run", model, splits, hook_freq=1, num_epochs=1)
    loop.hooks += [
        chainer_ext.ExpandHook(["train"], 1),
        chainer_ext.SnapshotHook(loop, "run", objects),
    ]
    loop.iterate({"train": splits["train"]})
    assert cli("export", "run")[0] == 0
    assert exported() == numpy.float32([4, 4]).tobytes()


def test_one_of_several_models_must_be_chosen(cli):
    run = Run("run", {"gen": chainer.optimizers.SGD(0.1), "dis": chainer.optimizers.SGD(0.2)})
    run.managed()
    for choice in [[], ["--model", "genn"]]:
        status, text = cli("export", "run", *choice)
        assert (status, "dis, gen" in text, os.path.exists("model.npz")) == (1, True, False)
    assert cli("export", "run", "--model", "dis")[0] == 0
    assert exported() == run.optimizers["dis"].target.w.array.tobytes()


def test_the_network_inside_a_classifier_can_be_chosen(cli):
    classifier = chainer.links.Classifier(Weight())
    classifier.predictor.w.array[:] = 7
    chainer_ext.Snapshotter("run").save_itr_params(1, {"main": classifier})
    assert "--model main/predictor" in cli("export", "run")[1]
    assert exported(chainer.links.Classifier(Weight())) == numpy.float32([7, 7]).tobytes()
    assert cli("export", "run", "--model", "main/predictor")[0] == 0
    assert exported() == numpy.float32([7, 7]).tobytes()


def test_no_snapshot_is_overwritten(cli):
    Run("run").managed()
    for name in ("trainer_snapshot.npz", "trainer_snapshot.previous.npz"):
        assert "Give -o another name" in cli("export", "run", "-o", f"run/{name}")[1]


def test_only_an_earlier_export_is_replaced(cli):
    run = Run("run")
    run.trainer.extend(chainer_ext.Persist("model"))
    run.append("stop at iteration 2\n")
    run.managed()
    for name in ("run/commands", "model/final_state.npz"):
        assert "Give -o another name" in cli("export", "run", "-o", name)[1]
    assert [cli("export", "run", "-o", "model.npz")[0] for _ in range(2)] == [0, 0]


def test_export_and_the_table_of_runs_say_that_weights_are_not_finite(cli):
    Run("sweep/good").managed()
    run = Run("sweep/bad")
    run.at(3, run.optimizers["main"].target.w.array.fill, numpy.nan).managed()
    assert "NaN" in cli("export", "sweep/bad", "-o", "model.npz")[1]
    assert "NaN" not in cli("export", "sweep/good", "-o", "model.npz")[1]
    (line,) = [line for line in cli("status", "sweep")[1].splitlines() if "not finite" in line]
    assert line.startswith("! sweep/bad")


def test_a_tracked_link_can_be_chosen(cli):
    run, average = Run("run"), Weight()
    with chainer_ext.Manager("job", run.trainer) as manager:
        manager.track(ema=average)
        run.go()
    assert cli("export", "run", "--model", "tracked/ema")[0] == 0
    assert exported() == average.w.array.tobytes() != run.weights


def test_the_model_comes_out_of_a_plain_loops_snapshot(cli):
    model = Weight()
    with chainer_ext.Run("run") as run:
        run.track(model=model, optimizer=chainer.optimizers.Adam().setup(model))
        model.w.array += 2
        run.step()
    assert cli("export", "run")[0] == 0
    assert exported() == model.w.array.tobytes()
