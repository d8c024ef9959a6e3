import chainer
import chainer.functions as F
import chainer.links as L
import numpy
from chainer.datasets import TupleDataset
from chainer.iterators import SerialIterator

from chainer_ext import (
    CommandsHook,
    ExpandHook,
    Hook,
    PyHookedModelIterator,
    SnapshotHook,
    retrieve,
)
from chainer_ext.demo import load_digits


class Digits(PyHookedModelIterator):
    def step_ops(self):
        return self.step

    def step(self, model, x, t):
        training = self.get_split() == "train"
        with chainer.using_config("train", training):
            loss = model(x, t)
        if training:
            optimizer.update(lambda: loss)
        return {"loss": float(loss.array), "accuracy": float(model.accuracy.array)}


class PrintAccuracy(Hook):
    def before_epoch(self, epoch):
        self.values = []

    def after_step(self, step, last_results):
        if "validation" in last_results:  # There is a pass over each split.
            self.values.append(retrieve(last_results, "validation/accuracy"))

    def after_epoch(self, epoch):
        if self.values:
            print("accuracy:", sum(self.values) / len(self.values))


numpy.random.seed(0)
x, t = load_digits()
datasets = {
    "train": TupleDataset(x[:1500], t[:1500]),
    "validation": TupleDataset(x[1500:], t[1500:]),
}
model = L.Classifier(chainer.Sequential(L.Linear(64), F.relu, F.dropout, L.Linear(10)))
optimizer = chainer.optimizers.Adam(0.01).setup(model)

loop = Digits({}, "result", model, datasets, hook_freq=1, num_epochs=5)
snapshots = SnapshotHook(loop, "result", {"model": model, "optimizer": optimizer}, keep=2)
loop.hooks += [ExpandHook(["train/loss"], 1), snapshots, CommandsHook(loop, "result")]
loop.epoch_hooks.append(PrintAccuracy())
snapshots.resume()
loop.iterate({name: SerialIterator(data, 99, repeat=False) for name, data in datasets.items()})
