"""A small trainer for the examples."""

import chainer
import chainer.links as L
import numpy
from chainer import training


def make_trainer(out="result", epochs=3):
    numpy.random.seed(0)
    x = numpy.random.RandomState(0).randn(200, 4).astype(numpy.float32)
    data = chainer.datasets.TupleDataset(x, x.argmax(axis=1).astype(numpy.int32))
    optimizer = chainer.optimizers.MomentumSGD(0.1).setup(L.Classifier(L.Linear(4, 4)))
    updater = training.StandardUpdater(chainer.iterators.SerialIterator(data, 20), optimizer)
    trainer = training.Trainer(updater, (epochs, "epoch"), out=out)
    trainer.extend(training.extensions.LogReport())
    return trainer
