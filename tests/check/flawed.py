"""A training with the flaw that its argument names, for ``test_check.py``."""

import contextlib
import itertools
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
    def update_core(self):
        self.began = time.perf_counter()
        if flaw == "hidden counter":
            self.get_optimizer("main").lr = next(self.warmup) / 100
        super().update_core()
        chainer.report({"step_time": time.time()})


def preview(trainer):
    numpy.random.seed()


def needs_a_long_run(trainer):
    return [][trainer.updater.iteration]


if flaw != "unseeded":
    numpy.random.seed(0)
x = numpy.random.RandomState(0).randn(2002, 3).astype(numpy.float32)
if flaw == "unsorted data":
    x = x[numpy.random.default_rng().permutation(len(x))]
data = chainer.datasets.TupleDataset(x, x.argmax(axis=1).astype(numpy.int32))
if flaw == "unseeded split":
    data = chainer.datasets.split_dataset_random(data, 20)[0]
data = chainer.datasets.TransformDataset(data, noisy)
iterator = chainer.iterators.SerialIterator(data, 4)
if flaw == "workers":
    iterator = chainer.iterators.MultiprocessIterator(
        chainer.datasets.TransformDataset(
            data, lambda it: (it[0] + numpy.float32(random.random()), it[1])
        ),
        4,
        n_processes=1,
    )
model = chainer.links.Classifier(chainer.links.Linear(3, 3))
updater = Updater(iterator, chainer.optimizers.SGD().setup(model))
if flaw == "hidden counter":
    updater.warmup = itertools.count()
out = f"result{os.getpid()}" if flaw == "new folder" else "result"
trainer = training.Trainer(updater, (10**9, "iteration"), out)
held_out = chainer.iterators.SerialIterator(data, 8, repeat=False)
trainer.extend(training.extensions.Evaluator(held_out, model))
trainer.extend(training.extensions.LogReport(trigger=(1, "iteration")))
if flaw == "crash":
    trainer.extend(lambda trainer: 1 / 0)
if flaw == "late extension":
    trainer.extend(preview, trigger=(10**5, "iteration"))
if flaw == "early extension":
    trainer.extend(needs_a_long_run, trigger=(10**5, "iteration"))
if flaw == "none":
    trainer.extend(chainer_ext.Persist("model"))
    trainer.extend(chainer_ext.Snapshotter("history", "all"))
    trainer.extend(chainer_ext.CommandsExtension())
    chainer_ext.save_npz("best.npz", model)
with contextlib.suppress(ZeroDivisionError):
    if flaw == "no manager":
        trainer.run()
    with chainer_ext.Manager("flawed", trainer) as manager:
        if flaw != "no resume":
            manager.resume()
        if flaw == "initialised after the resume":
            model.predictor.b.array[...] = 0.5
        trainer.run()
# Only another program could get past the protection of files.
os.system("mkdir after_the_training")
