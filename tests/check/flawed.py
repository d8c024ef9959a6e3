"""A training with the flaw that its argument names, for ``test_check.py``."""

import os
import random
import sys
import time

import chainer
import numpy
from chainer import training

import chainer_ext

flaw = sys.argv[1]


def noisy(example):
    draw = random.random if flaw == "python's generator" else numpy.random.rand
    return example[0] + numpy.float32(draw()), example[1]


class Updater(training.StandardUpdater):
    warmup = 0.0

    def update_core(self):
        if flaw == "counter":
            self.warmup += 0.01
            self.get_optimizer("main").lr = self.warmup
        super().update_core()
        chainer.report({"step_time": time.time()})


if flaw != "unseeded":
    numpy.random.seed(0)
x = numpy.random.RandomState(0).randn(24, 3).astype(numpy.float32)
if flaw == "unsorted data":
    x = x[numpy.random.default_rng().permutation(24)]
data = chainer.datasets.TupleDataset(x, x.argmax(axis=1).astype(numpy.int32))
if flaw == "unseeded split":
    data = chainer.datasets.split_dataset_random(data, 20)[0]
data = chainer.datasets.TransformDataset(data, noisy)
iterator = chainer.iterators.SerialIterator(data, 4)
if flaw == "workers":
    iterator = chainer.iterators.MultiprocessIterator(
        chainer.datasets.TransformDataset(data, lambda it: (it[0] + random.random(), it[1])),
        4,
        n_processes=1,
    )
model = chainer.links.Classifier(chainer.links.Linear(3, 3))
updater = Updater(iterator, chainer.optimizers.SGD().setup(model))
out = f"result{os.getpid()}" if flaw == "new folder" else "result"
trainer = training.Trainer(updater, (10**9, "iteration"), out)
held_out = chainer.iterators.SerialIterator(data, 8, repeat=False)
trainer.extend(training.extensions.Evaluator(held_out, model))
trainer.extend(training.extensions.LogReport(trigger=(1, "iteration")))
if flaw == "crash":
    trainer.extend(lambda trainer: 1 / 0)
if flaw == "none":
    trainer.extend(chainer_ext.Persist("model"))
    trainer.extend(chainer_ext.Snapshotter("history", "all"))
    trainer.extend(chainer_ext.CommandsExtension())
try:
    if flaw == "no manager":
        trainer.run()
    with chainer_ext.Manager("flawed", trainer) as manager:
        if flaw != "no resume":
            manager.resume()
        if flaw == "initialised after the resume":
            model.predictor.b.array[...] = 0.5
        trainer.run()
finally:
    if flaw != "crash":
        os.mkdir("after the training")
