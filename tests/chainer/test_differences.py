"""A resume names in one line what the script has changed, and says nothing if it has not."""

import random

import chainer
import numpy
import pytest
from chainer.datasets import (
    ConcatenatedDataset,
    LabeledImageDataset,
    TransformDataset,
    TupleDataset,
)
from chainer.optimizer_hooks import WeightDecay
from chainer.training import extensions

import chainer_ext
import rig
from chainer_ext._state.fingerprint import of_dataset


def said_by_resume(caplog, first, second, prepare=None):
    rig.launch(first, 6)
    caplog.clear()
    rig.launch(second, prepare=prepare)
    return [line for line in caplog.messages if not line.startswith(("Resumed", "test finished"))]


def build(out, rate=0.1, shift=None, lr=0.1, **options):
    trainer = rig.trainer(out, **options)
    rig.optimizer(trainer).lr = lr
    if rate:
        rig.optimizer(trainer).add_hook(WeightDecay(rate))
    if shift:
        trainer.extend(extensions.LinearShift("lr", shift, (0, 4)))
    return trainer


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ({}, {"batch": 5}, "batch size of iterator 'main' is now 5"),
        ({}, {"rate": 0.5}, "main:WeightDecay.rate is now 0.5"),
        ({}, {"rate": None}, "hook main:WeightDecay has been removed"),
        ({"rate": None}, {}, "hook main:WeightDecay is new"),
        ({"shift": (0.1, 0.0)}, {}, "LinearShift is in the snapshot but not attached"),
        ({"shift": (0.1, 0.0)}, {}, "main.lr stays 0.0"),
    ],
)
def test_a_change_is_named_in_one_line(tmp_path, caplog, before, after, words):
    (line,) = said_by_resume(caplog, build(tmp_path, **before), build(tmp_path, **after))
    assert words in line


def test_a_schedule_that_will_overwrite_a_value_just_set_is_named(tmp_path, caplog):
    first, second = (build(tmp_path, shift=(0.1, 0.05)) for _ in range(2))

    def prepare(manager):
        manager.resume()
        rig.optimizer(second).lr = 0.5

    assert said_by_resume(caplog, first, second, prepare) == [
        "LinearShift will overwrite main.lr, which the script has just set to 0.5."
    ]


class Caching(chainer.dataset.DatasetMixin):
    def __init__(self):
        self.base, self.cache, self.made = rig.examples(), [None] * 20, random.random()

    def __len__(self):
        return 20

    def get_example(self, i):
        x, t = self.cache[i] = self.base[i]
        return x + numpy.random.rand(3).astype(numpy.float32), t


def test_augmentation_and_a_cache_raise_no_alarm(tmp_path, caplog):
    first, second = (build(tmp_path, shift=(0.1, 0.05), data=Caching()) for _ in range(2))
    assert said_by_resume(caplog, first, second) == []


@pytest.mark.parametrize("skips_first", [False, True])
def test_a_second_training_with_the_same_optimizer_is_not_told_of_an_edit(
    tmp_path, caplog, skips_first
):
    def script(folder, until=None, skip=False):
        first = rig.trainer(folder / "first")
        first.extend(extensions.ExponentialShift("lr", 0.9))
        if not skip:
            rig.launch(first)
        second = rig.trainer(
            folder / "second",
            lambda it, _: chainer.training.StandardUpdater(it, rig.optimizer(first)),
        )
        second.extend(extensions.ExponentialShift("lr", 0.8))
        return rig.weights(rig.launch(second, until))

    script(tmp_path / "broken", until=5)
    assert script(tmp_path / "broken", skip=skips_first) == script(tmp_path / "unbroken")
    assert "script" not in caplog.text.replace(str(tmp_path), "")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        list,
        lambda x: [(row, 0) for row in x],
        lambda x: TransformDataset(TupleDataset(x, x), print),
        lambda x: chainer.datasets.DictDataset(x=x),
        lambda x: ConcatenatedDataset(TupleDataset(x[:30]), x[30:]),
        lambda x: ConcatenatedDataset(TupleDataset(x[:1]), TupleDataset(x[1:])),
        lambda x: chainer.datasets.split_dataset_random(TupleDataset(x), 10)[0],
        lambda x: LabeledImageDataset([(f"/tmp{random.random()}/{row[0]}.png", 0) for row in x]),
    ],
)
def test_a_fingerprint_follows_the_examples_and_their_order(wrap):
    x = numpy.arange(400.0).reshape(200, 2)
    assert of_dataset(wrap(x)) == of_dataset(wrap(x.copy())) != of_dataset(wrap(x[::-1]))


def test_a_models_file_given_for_a_trainer_is_called_that(tmp_path):
    chainer_ext.save_npz(tmp_path / "model.npz", rig.model())
    with pytest.raises(
        chainer_ext.SnapshotError, match="not a trainer's snapshot, but the file of"
    ):
        chainer_ext.load_npz(tmp_path / "model.npz", rig.trainer(tmp_path))


def test_a_fingerprint_survives_odd_attributes_and_ignores_caches():
    class Unopened:
        __getitem__ = None

        def __len__(self):
            return self.handle.size

    def dataset(values, fill):
        graph = [{} for _ in range(40)]
        for node in graph:
            node.update(enumerate(graph))
        data = chainer.datasets.TransformDataset(values, None)
        vars(data).update(reader=Unopened(), graph=graph[0], _cache=[fill] * 3, huge=[9**9999] * 3)
        return of_dataset(data)

    assert dataset([1, 2, 3], None) == dataset([1, 2, 3], 5) != dataset([1, 2, 4], None)
