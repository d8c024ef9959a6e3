"""Uses Chainer as a script does that knows nothing of chainer_ext, above all its patched parts."""

import multiprocessing

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import testing, training


def train():
    np.random.seed(0)
    x = np.random.randn(64, 1, 4, 4).astype("f")
    data = chainer.datasets.TupleDataset(x, (x.mean(axis=(1, 2, 3)) > 0).astype("i"))
    net = chainer.Sequential(
        L.Convolution2D(1, 4, 3), L.BatchNormalization(4), F.relu, L.Linear(None, 2)
    )
    optimizer = chainer.optimizers.Adam(0.05).setup(L.Classifier(net))
    updater = training.StandardUpdater(chainer.iterators.SerialIterator(data, 16), optimizer)
    trainer = training.Trainer(updater, (10, "epoch"))
    report = training.extensions.LogReport()
    trainer.extend(report)
    trainer.extend(training.extensions.snapshot(), trigger=(10, "epoch"))
    trainer.run()
    assert report.log[-1]["main/loss"] < report.log[0]["main/loss"] / 2
    chainer.serializers.load_npz("result/snapshot_iter_40", trainer)


def as_strided():
    x = chainer.Variable(np.arange(4, dtype="f"))
    y = F.as_strided(x, (3, 2), (1, 1), 0)
    F.sum(y).backward()
    assert y.array.tolist() == [[0, 1], [1, 2], [2, 3]]
    assert x.grad.tolist() == [1, 2, 2, 1]


def resize_images():
    x = np.array([[[[0, 2], [4, 6]]]], "f")
    assert F.resize_images(x, (3, 3)).array[0, 0].tolist() == [[0, 1, 2], [2, 3, 4], [4, 5, 6]]
    for mode in ("bilinear", "nearest"):
        assert F.resize_images(x, (4, 4), mode=mode, align_corners=False).shape == (1, 1, 4, 4)


def requirements():
    def is_skipped(decorator):
        return getattr(decorator(lambda: None), "__unittest_skip__", False)

    assert not is_skipped(testing.with_requires("numpy>=1.10"))
    assert is_skipped(testing.with_requires("numpy<1.10"))
    assert is_skipped(testing.with_requires("numpy", "no-such-distribution"))
    assert is_skipped(testing.without_requires("numpy>=1.10"))


def chainermn_unpacks_half_precision():
    from chainermn.communicators import _memory_utility

    class Buffer:
        def to_device(self, array, size, offset, stream):
            array[...] = 3

    parameter = chainer.Parameter(np.zeros(2, "f"))
    _memory_utility.unpack_params([parameter], "data", Buffer(), np.float16, False)
    assert parameter.array.tolist() == [3, 3]


def spawned_worker():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(F.relu, (np.array([-1, 1], "f"),)).array.tolist() == [0, 1]


if __name__ == "__main__":
    train()
    as_strided()
    requirements()
    spawned_worker()
    resize_images()
    chainermn_unpacks_half_precision()
    print("all used")
