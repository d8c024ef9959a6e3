"""A Chainer model on the digits, with shuffling and dropout, in a hooked loop.

    python digits_job.py '{"hold_at": 20}'

It prints ``pid <rank> <pid>``, and ``tick <n>`` in the middle of the nth step of this launch,
whether of training or of evaluation. At tick ``hold_at`` it waits for a file named ``go``, so that
it cannot outrun a test. Each rank ends by writing its state to ``final.<rank>.npz``.
"""

import json
import os
import sys
import time

import numpy

import chainer_ext
from chainer_ext._compat import require_chainer
from chainer_ext.demo import load_digits

require_chainer()

import chainer  # noqa: E402
import chainer.functions as F  # noqa: E402
import chainer.links as L  # noqa: E402

OPTIONS = {"mpi": False, "epochs": 6, "interval": 7, "config": {}, "hold_at": None}
OPTIONS.update(json.loads(sys.argv[1]))


def say(line):
    os.write(1, f"{line}\n".encode())


class Digits(chainer_ext.PyHookedModelIterator):
    ticks = 0

    def step_ops(self):
        return {"loss": self.loss}

    def loss(self, model, x, t):
        training = self.get_split() == "train"
        with chainer.using_config("train", training):
            loss = model(x, t)
        self.ticks += 1
        if rank == 0:
            say(f"tick {self.ticks}")
        while self.ticks == OPTIONS["hold_at"] and not os.path.exists("go"):
            time.sleep(0.002)
        if training:
            optimizer.update(lambda: loss)
        return loss


class Witness(chainer_ext.Hook):
    def at_exception(self, exception):
        say(f"rank {rank} heard {type(exception).__name__} at step {loop.get_global_step()}")


rank, size, optimizer = 0, 1, chainer.optimizers.MomentumSGD(0.1)
if OPTIONS["mpi"]:
    import chainermn

    comm = chainermn.create_communicator("naive")
    rank, size = comm.rank, comm.size
    optimizer = chainermn.create_multi_node_optimizer(optimizer, comm)
say(f"pid {rank} {os.getpid()}")
numpy.random.seed(rank)
layers = L.Linear(32), L.BatchNormalization(32), F.relu, F.dropout, L.Linear(10)
model = L.Classifier(chainer.Sequential(*layers))
optimizer.setup(model)

images, labels = load_digits()
# The ranks' shards differ in length, for training and for validation.
shards = {"train": slice(rank, 1401, size), "validation": slice(1401 + 200 * rank, None)}
data = {name: chainer.datasets.TupleDataset(images[s], labels[s]) for name, s in shards.items()}
batches = {name: chainer.iterators.SerialIterator(data[name], 100 // size) for name in data}

loop = Digits(OPTIONS["config"], "result", model, data, hook_freq=1, num_epochs=OPTIONS["epochs"])
objects = {"model": model, "optimizer": optimizer}
snapshots = chainer_ext.SnapshotHook(loop, "result", objects, OPTIONS["interval"])
loop.hooks += [chainer_ext.ExpandHook(["train/loss"], 1), snapshots]
loop.hooks.append(chainer_ext.CommandsHook(loop, "result"))
loop.epoch_hooks += [chainer_ext.ExpandHook(["validation/loss"], 1, default=0), Witness()]
snapshots.resume()
loop.iterate(batches)

final = chainer.serializers.DictionarySerializer()
for name, saved in objects.items():
    saved.serialize(final[name])
numpy.savez(f"final.{rank}.npz", step=loop.get_global_step(), lr=optimizer.lr, **final.target)
