"""ChainerCV, ChainerRL and chainer-chemistry train and resume exactly: `tox -e libraries`."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

import harness
from chainer_ext._compat import library_patches

pytestmark = pytest.mark.skipif(
    not os.environ.get("CHAINER_EXT_LIBRARIES"), reason="`tox -e libraries` runs these"
)

RECIPE = Path(__file__).parents[2] / "docs/examples/_chainerrl.py"
CHAINERCV = """
from chainercv import links, transforms
from chainercv.extensions import SemanticSegmentationEvaluator
images = numpy.random.rand(8, 3, 16, 16).astype("f")
plain = chainer.datasets.TupleDataset(images, images.argmax(axis=1).astype("i"))
data = chainer.datasets.TransformDataset(
    plain, lambda pair: (transforms.pca_lighting(pair[0], 0.1), pair[1])
)
model = links.PixelwiseSoftmaxClassifier(links.SegNetBasic(n_class=3))
once = chainer.iterators.SerialIterator(plain, 8, repeat=False, shuffle=False)
evaluator = SemanticSegmentationEvaluator(once, model.predictor)
"""
CHEMISTRY = """
from chainer_chemistry import models
from chainer_chemistry.training.extensions import ROCAUCEvaluator
atoms = numpy.random.randint(1, 9, (8, 5)).astype("i")
bonds = numpy.random.randint(0, 2, (8, 5, 5)).astype("f")
data = chainer.datasets.TupleDataset(atoms, bonds, numpy.arange(8, dtype="i")[:, None] % 2)
predictor = models.GraphConvPredictor(models.NFP(4, 4, 2), models.MLP(1, 4))
model = models.Classifier(
    predictor,
    lossfun=chainer.functions.sigmoid_cross_entropy,
    metrics_fun=chainer.functions.binary_accuracy,
)
once = chainer.iterators.SerialIterator(data, 8, repeat=False, shuffle=False)
evaluator = ROCAUCEvaluator(once, model, eval_func=predictor, ignore_labels=-1)
"""
TRAINING = """
import os, signal, sys, chainer, numpy
{}
optimizer = chainer.optimizers.Adam().setup(model)
updater = chainer.training.StandardUpdater(chainer.iterators.SerialIterator(data, 3), optimizer)
trainer = chainer.training.Trainer(updater, (8, "iteration"))
trainer.extend(evaluator, trigger=(4, "iteration"))
if "stop" in sys.argv:
    trainer.extend(lambda _: os.kill(os.getpid(), signal.SIGTERM), trigger=(5, "iteration"))
trainer.run()
chainer.serializers.save_npz("final.0.npz", model)
"""


@pytest.mark.parametrize("source", [CHAINERCV, CHEMISTRY], ids=["chainercv", "chemistry"])
def test_a_trainer_resumes_exactly(tmp_path, source):
    script = tmp_path / "train.py"
    script.write_text(TRAINING.format(source))
    run = [sys.executable, "-m", "chainer_ext", "run", "--attach", "--seed", "0", "--"]
    command = [*run, sys.executable, script]
    harness.Process(command, tmp_path / "whole").wait(0)
    harness.Process([*command, "stop"], tmp_path).wait(75)
    resumed = harness.Process(command, tmp_path)
    resumed.wait(0)
    assert "at iteration 5." in resumed.output
    harness.assert_identical(harness.finals(tmp_path), harness.finals(tmp_path / "whole"))


@pytest.mark.parametrize("source", [CHAINERCV, CHEMISTRY], ids=["chainercv", "chemistry"])
def test_the_hook_alone_is_enough_and_leaves_numpy_as_it_is(tmp_path, source):
    check = "assert 'float' not in vars(numpy) and 'asscalar' not in vars(numpy)"
    harness.start_script(tmp_path, TRAINING.format(source) + check).wait(0)


def run_recipe(cwd, action="pass", expect=0):
    """Run the manual's recipe, with `action` once, just before its 250th step ends."""
    step = "        run.step("
    once = f"        if run.iteration == 249 and pending and pending.pop(): {action}\n"
    source = "import os, signal\npending = [True]\n" + RECIPE.read_text().replace(step, once + step)
    process = harness.start_script(cwd, source)
    process.wait(expect)
    return process.output


@pytest.fixture(scope="module")
def unbroken_agent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    harness.Process([sys.executable, RECIPE], folder).wait(0)
    return harness.finals(folder)


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 1), ("SIGKILL", -9)])
def test_the_chainerrl_recipe_resumes_exactly(tmp_path, unbroken_agent, name, status):
    run_recipe(tmp_path, f"os.kill(os.getpid(), signal.{name})", status)
    assert "Resumed from" in run_recipe(tmp_path)
    harness.assert_identical(harness.finals(tmp_path), unbroken_agent)


def test_the_chainerrl_recipe_rolls_back_exactly(tmp_path, unbroken_agent):
    # The damage shows in the final weights unless the rollback undoes it.
    damage = "next(q_function.params()).array[...] = 9; "
    command = "open('result/commands', 'a').write('rollback to iteration 100\\n')"
    run_recipe(tmp_path, damage + command)
    harness.assert_identical(harness.finals(tmp_path), unbroken_agent)


@pytest.mark.parametrize("module", library_patches.SOURCE_PATCHES)
def test_every_patch_finds_its_text(module):
    package, *rest = module.split(".")
    folder = Path(importlib.util.find_spec(package).origin).parent
    source = folder.joinpath(*rest or ["__init__"]).with_suffix(".py").read_text()
    assert [old for old in library_patches.SOURCE_PATCHES[module] if old not in source] == []


@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
@pytest.mark.parametrize("package", library_patches.PACKAGES)
def test_every_patched_file_compiles(package):
    folder = Path(importlib.util.find_spec(package).origin).parent
    compiled = 0
    for path in folder.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        module = ".".join(path.relative_to(folder.parent).with_suffix("").parts)
        if (patched := library_patches.patch(module, source)) != source:
            assert patched.count("\n") == source.count("\n")
            compiled += bool(compile(patched, str(path), "exec"))
    assert compiled
