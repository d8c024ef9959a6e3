"""Trains on random crops: ``python image_job.py WORKERS [ITERATION_TO_WAIT_AT]``."""

import os
import random
import sys
import time

import chainer
import chainer.functions as F
import chainer.links as L
import chainermn
import numpy

import chainer_ext


class Crops(chainer.dataset.DatasetMixin):
    def __init__(self):
        self.images = numpy.random.RandomState(0).rand(60, 3, 12, 12).astype(numpy.float32)

    def __len__(self):
        return len(self.images)

    def get_example(self, i):
        top, left = random.randint(0, 4), random.randint(0, 4)
        image = self.images[i, :, top : top + 8, left : left + 8]
        return image[:, :, :: numpy.random.choice([1, -1])], numpy.int32(i % 3)


def pace(trainer):
    os.write(1, b"iteration %d\n" % trainer.updater.iteration)
    while sys.argv[2:] and trainer.updater.iteration >= int(sys.argv[2]):
        if os.path.exists("signalled"):
            break
        time.sleep(0.005)


comm = chainermn.create_communicator("naive")
os.write(1, b"pid %d %d\n" % (comm.rank, os.getpid()))
numpy.random.seed(comm.rank)
layers = L.Convolution2D(3, 4, 3), L.BatchNormalization(4), F.relu, F.dropout, L.Linear(144, 3)
model = L.Classifier(chainer.Sequential(*layers))
optimizer = chainermn.create_multi_node_optimizer(chainer.optimizers.Adam(), comm)
optimizer.setup(model)
shard = chainermn.scatter_dataset(Crops(), comm, shuffle=True, seed=0)
iterator = chainer_ext.SeededIterator(shard, 8, seed=comm.rank, n_processes=int(sys.argv[1]))
updater = chainer.training.StandardUpdater(iterator, optimizer)
trainer = chainer.training.Trainer(updater, (160, "iteration"))
trainer.extend(pace)
with chainer_ext.Manager("images", trainer, trigger=(3, "iteration"), exit_code=75) as manager:
    manager.resume()
    trainer.run()
chainer.serializers.save_npz(f"final.{comm.rank}.npz", model)
