import chainer
import chainer.links as L
import chainermn
import numpy
from chainer import training

import chainer_ext

numpy.random.seed(0)
x = numpy.random.RandomState(0).randn(200, 4).astype(numpy.float32)
dataset = chainer.datasets.TupleDataset(x, x.argmax(axis=1).astype(numpy.int32))
model = L.Classifier(L.Linear(4, 4))

# start
comm = chainermn.create_communicator("naive")
optimizer = chainermn.create_multi_node_optimizer(chainer.optimizers.Adam(), comm).setup(model)
shard = chainermn.scatter_dataset(dataset, comm, shuffle=True, seed=0)
updater = training.StandardUpdater(chainer.iterators.SerialIterator(shard, 20), optimizer)
trainer = training.Trainer(updater, (3, "epoch"))
if comm.rank == 0:
    trainer.extend(training.extensions.LogReport())

trainer.extend(chainer_ext.CommandsExtension())  # On every rank.
with chainer_ext.Manager("digits", trainer, exit_code=75) as manager:
    manager.resume()
    trainer.run()
# end

assert updater.epoch == 3
