"""One small training in each kind of loop, for ``test_contract.py``.

    python loops.py '{"loop": "manager", "wait_at": [4]}'

To add a loop, write a function like those below and give it a row in ``test_contract.py``. It
resumes from ``result``, takes commands there, saves every ``PERIOD`` steps, calls ``after_step``
after each of its ``STEPS`` updates, and exits with status 75 if it is interrupted.

The arithmetic is elementwise, so every machine gets the same bits. ``frozen/runs_v1`` holds
snapshots of this very training, so its model and data must not change.
"""

import json
import os
import sys
import time

import numpy

import chainer_ext
from chainer_ext._compat import require_chainer

require_chainer()

import chainer  # noqa: E402
import chainer.functions as F  # noqa: E402

PERIOD, STEPS, EPOCHS = 3, 20, 4
OPTIONS = {"mpi": False, "wait_at": [], "delay": 0, "limit": {}, **json.loads(sys.argv[1])}


class Model(chainer.Link):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.w = chainer.Parameter(numpy.zeros(4, numpy.float32))

    def forward(self, x):
        error = F.dropout(x, 0.5) * self.w - x
        return F.sum(error * error)


def after_step(step):
    if rank == 0:
        os.write(1, f"step {step}\n".encode())
    time.sleep(OPTIONS["delay"])
    while step in OPTIONS["wait_at"] and not os.path.exists(f"go.{step}"):
        time.sleep(0.002)


def make_trainer():
    updater = chainer.training.StandardUpdater(batches, optimizer)
    trainer = chainer.training.Trainer(updater, (STEPS, "iteration"), "result")
    trainer.extend(lambda trainer: after_step(updater.iteration), name="after_step")
    trainer.extend(chainer_ext.CommandsExtension())
    return trainer


def manager():
    trainer = make_trainer()
    options = {"trigger": (PERIOD, "iteration"), "exit_code": 75, **OPTIONS["limit"]}
    with chainer_ext.Manager("job", trainer, **options) as manager:
        manager.resume()
        trainer.run()


def snapshotter():
    trainer = make_trainer()
    snapshotter = chainer_ext.Snapshotter("result", "gap", PERIOD, unit="iteration")
    trainer.extend(snapshotter)
    snapshotter.restore(trainer)
    trainer.run()


def hooked():
    class Loop(chainer_ext.PyHookedModelIterator):
        def step_ops(self):
            return self.step

        def step(self, model, x):
            optimizer.update(model, x)
            after_step(self.get_global_step() + 1)
            return 0

    splits = {"train": data, "validation": data}
    loop = Loop({"exit_code": 75}, "result", model, splits, hook_freq=1, num_epochs=EPOCHS)
    loop.hooks.append(chainer_ext.ExpandHook(["train"], 1))
    objects = {"model": model, "optimizer": optimizer}
    snapshots = chainer_ext.SnapshotHook(loop, "result", objects, PERIOD, **OPTIONS["limit"])
    loop.hooks += [snapshots, chainer_ext.CommandsHook(loop, "result")]
    snapshots.resume()
    loop.iterate({"train": batches})


def plain():
    options = {"trigger": (PERIOD, "iteration"), "exit_code": 75, **OPTIONS["limit"]}
    with chainer_ext.Run("result", **options) as run:
        run.track(model=model, optimizer=optimizer, batches=batches)
        run.resume()
        while run.iteration < STEPS and not run.stopped:
            optimizer.update(model, *chainer.dataset.concat_examples(next(batches)))
            after_step(run.iteration + 1)
            run.step()


rank, model, optimizer = 0, Model(), chainer.optimizers.MomentumSGD(0.01)
if OPTIONS["mpi"]:
    import chainermn

    comm = chainermn.create_communicator("naive")
    rank, optimizer = comm.rank, chainermn.create_multi_node_optimizer(optimizer, comm)
optimizer.setup(model)
os.write(1, f"pid {rank} {os.getpid()}\n".encode())
numpy.random.seed(rank)
data = chainer.datasets.TupleDataset(numpy.random.rand(10, 4).astype(numpy.float32))
batches = chainer.iterators.SerialIterator(data, 2)
globals()[OPTIONS["loop"]]()
numpy.savez(f"final.{rank}.npz", w=model.w.array, lr=optimizer.lr, t=optimizer.t)
