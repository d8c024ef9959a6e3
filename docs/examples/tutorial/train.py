import chainer
import chainer.functions as F
import chainer.links as L
import numpy
from chainer.training import extensions

import chainer_ext
from chainer_ext.demo import load_digits

numpy.random.seed(0)
dataset = chainer.datasets.TupleDataset(*load_digits())
network = chainer.Sequential(L.Linear(256), F.relu, F.dropout, L.Linear(256), F.relu, L.Linear(10))
optimizer = chainer.optimizers.MomentumSGD(lr=0.02).setup(L.Classifier(network))
iterator = chainer.iterators.SerialIterator(dataset, batch_size=32)
updater = chainer.training.StandardUpdater(iterator, optimizer)
trainer = chainer.training.Trainer(updater, (5000, "epoch"), out="result")
trainer.extend(extensions.LogReport())
trainer.extend(extensions.PrintReport(["epoch", "main/loss", "main/accuracy"]))

trainer.extend(chainer_ext.CommandsExtension())
with chainer_ext.Manager("digits", trainer) as manager:
    manager.resume()
    trainer.run()
