"""Trains on noisy data with Chainer's own iterators: ``python loader_job.py START_METHOD WAIT_AT``.

At iteration ``WAIT_AT`` it prints "waiting", and goes on once the file ``go`` exists.
"""

import multiprocessing
import os
import sys

import chainer
import numpy

import chainer_ext
import harness


def add_noise(example):
    return example[0] + numpy.float32(numpy.random.randn()), example[1]


def build(out, kind=chainer.iterators.MultiprocessIterator, **options):
    numpy.random.seed(0)
    x = numpy.random.randn(22, 3).astype("f")
    data = chainer.datasets.TupleDataset(x, (x[:, 0] > 0).astype("i"))
    noisy = chainer.datasets.TransformDataset(data, add_noise)
    layers = chainer.Sequential(chainer.functions.dropout, chainer.links.Linear(3, 2))
    model = chainer.links.Classifier(layers)
    optimizer = chainer.optimizers.SGD(0.1).setup(model)
    updater = chainer.training.StandardUpdater(kind(noisy, 4, **options), optimizer)
    trainer = chainer.training.Trainer(updater, (20, "iteration"), out=str(out))
    held_out = kind(noisy, 8, repeat=False, **options)
    trainer.extend(chainer.training.extensions.Evaluator(held_out, model))
    trainer.extend(chainer.training.extensions.LogReport())
    return trainer


def result(trainer):
    """Return the weights and the validation losses."""
    model = trainer.updater.get_optimizer("main").target
    losses = [row["validation/main/loss"] for row in trainer.get_extension("LogReport").log]
    return [param.array.tolist() for param in model.params()], losses


def wait(trainer):
    if trainer.updater.iteration == int(sys.argv[2]):
        print("waiting", flush=True)
        harness.wait_until(lambda: os.path.exists("go"))
        next(trainer.updater.get_iterator("main"))  # The workers are needed after the signal.


if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    trainer = build("result", n_processes=1)
    trainer.extend(wait)
    with chainer_ext.Manager("job", trainer, exit_code=75):
        trainer.run()
