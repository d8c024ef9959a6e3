"""A split that differs in the next launch is noticed, wherever the dataset keeps it."""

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
