"""A split that differs in the next launch is noticed, wherever the dataset keeps it."""

import functools

import chainer
import numpy
import pytest

import rig
from chainer_ext import SnapshotError

EXAMPLES = rig.examples(30)


def by_closure(order):
    return chainer.datasets.TransformDataset(list(range(20)), lambda i: EXAMPLES[order[i]])


def by_method(order):
    class Split(chainer.dataset.DatasetMixin):
        def __len__(self):
            return 20

        def get_example(self, i):
            return EXAMPLES[order[i]]

    return Split()


def in_a_dict(order):
    return chainer.datasets.TransformDataset({i: EXAMPLES[order[i]] for i in range(20)}, tuple)


def in_a_table(order):
    class Split(chainer.dataset.DatasetMixin):
        def __len__(self):
            return len(self.table)

        def get_example(self, i):
            return EXAMPLES[self.table.number.iloc[i]]

    split = Split()
    split.table = pytest.importorskip("pandas").DataFrame({"number": order[:20]})
    return split


@pytest.mark.parametrize("split", [by_closure, by_method, in_a_dict, in_a_table])
def test_another_split_is_refused_and_the_same_one_is_not(tmp_path, split):
    def trainer(seed):
        return rig.trainer(tmp_path, data=split(numpy.random.RandomState(seed).permutation(30)))

    rig.launch(trainer(0), until=3)
    with pytest.raises(SnapshotError, match="other examples"):
        rig.launch(trainer(1))
    assert rig.launch(trainer(0)).updater.iteration == 16


def scaled(part):
    inputs, labels = chainer.dataset.concat_examples(part)
    return chainer.datasets.TupleDataset(inputs / 2, labels)


@pytest.mark.parametrize("copy", [list, chainer.dataset.concat_examples, scaled, None])
def test_a_copy_of_the_other_part_of_chainers_split_is_refused(tmp_path, copy):
    def launch(seed, until=None):
        train, test = chainer.datasets.split_dataset_random(rig.examples(40), 20, seed)
        held_out = copy(test) if copy else (test, rig.examples(20, seed=2))
        rig.launch(rig.trainer(tmp_path, data=train), until)
        return held_out

    first = launch(0, until=3)
    if copy is None:
        assert first[0][0][0].tobytes() == launch(1)[0][0][0].tobytes()
        return
    del first
    with pytest.raises(SnapshotError, match="the script's held_out"):
        launch(1)
    launch(0)


def folds(seed):
    every = chainer.datasets.get_cross_validation_datasets_random(EXAMPLES, 3, seed)
    return every[0][0], every


def centred(shape):
    def make(seed):
        train, _ = chainer.datasets.split_dataset_random(EXAMPLES, 20, seed)
        mean = numpy.full(shape, numpy.mean([x for x, _ in train]))[()]
        return chainer.datasets.TransformDataset(
            train, lambda it: (it[0] - mean.max(), it[1])
        ), None

    return make


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (folds, "next fold"),
        (centred(3), "mean"),
        (centred(50_000), "mean"),
        (centred(()), "mean"),
    ],
)
def test_what_else_is_made_from_chainers_split_is_refused(tmp_path, make, name):
    def launch(seed, until=None):
        data, others = make(seed)
        return rig.launch(rig.trainer(tmp_path, data=data), until), others

    launch(0, until=3)
    with pytest.raises(SnapshotError, match=f"the script's .*{name}"):
        launch(1)
    launch(0)


def test_weights_for_the_classes_that_are_made_from_chainers_split_are_refused(tmp_path):
    def launch(seed, until=None):
        train, _ = chainer.datasets.split_dataset_random(EXAMPLES, 20, seed)
        trainer = rig.trainer(tmp_path, data=train)
        counts = numpy.bincount([label for _, label in train]).astype(numpy.float32)
        loss = functools.partial(chainer.functions.softmax_cross_entropy, class_weight=1 / counts)
        rig.model_of(trainer).lossfun = loss
        rig.launch(trainer, until)

    launch(0, until=3)
    with pytest.raises(SnapshotError, match=r"the script's .*class_weight"):
        launch(3)
    launch(0)


def weighted_loss(trainer, inputs):
    gain = float(inputs.mean())
    rig.model_of(trainer).lossfun = lambda y, t: chainer.functions.softmax_cross_entropy(
        y * gain, t
    )


def count_in_the_updater(trainer, inputs):
    trainer.updater.count = int(abs(inputs).sum() * 1000) | 1


def spread_in_an_extension(trainer, inputs):
    spread = inputs.std(axis=0)
    trainer.extend(lambda _: chainer.report({"spread": spread[0]}))


def vocabulary(trainer, inputs):
    trainer.updater.words = {str(word): n for n, word in enumerate(inputs[:, 0])}


def edited_and_changed_numbers(trainer, inputs):
    """None of these is both computed and the script's."""
    state = {"gamma": round(float(inputs.std()), 3), "job": id(inputs), "best": float(inputs.sum())}
    trainer.extend(lambda it: state.update(best=it.updater.iteration))


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (weighted_loss, "gain"),
        (count_in_the_updater, "count"),
        (spread_in_an_extension, "spread"),
        (vocabulary, "words"),
        (edited_and_changed_numbers, None),
    ],
)
def test_a_number_that_is_computed_from_chainers_split_is_refused(tmp_path, use, name):
    def launch(seed, until=None):
        train, _ = chainer.datasets.split_dataset_random(EXAMPLES, 20, seed)
        trainer = rig.trainer(tmp_path, data=train)
        use(trainer, chainer.dataset.concat_examples(train)[0])
        return rig.launch(trainer, until).updater.iteration

    launch(0, until=3)
    if name is None:
        assert launch(1) == 16
        return
    with pytest.raises(SnapshotError, match=f"the script's .*{name}"):
        launch(1)
