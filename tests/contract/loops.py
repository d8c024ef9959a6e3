"""One small training, and each kind of loop that can run it.

To add a loop, write a function like those below, under ``@loop()``. That puts it in the matrix and
in the tests on real processes. It resumes from ``out``, takes commands there, saves every
``PERIOD`` steps, and exits with status 75 if it is interrupted. After each update it calls the
training's ``actions``, and then ``after_step``.

The arithmetic is elementwise, so every machine gets the same bits. ``frozen/runs_v1`` holds
snapshots of this very training, so its model and data must not change.
"""

import dataclasses
from typing import Callable

import chainer
import chainer.functions as F
import numpy

import chainer_ext

PERIOD = 3


class Model(chainer.Chain):
    def __init__(self):
        super().__init__()
        self.filters = []  # Functions that the input goes through.
        with self.init_scope():
            self.w = chainer.Parameter(numpy.zeros(4, numpy.float32))

    def forward(self, x):
        for function in self.filters:
            x = function(x)
        error = F.dropout(x, 0.5) * self.w - x
        return F.sum(error * error)


class Training:
    """What one launch builds, with five steps an epoch. A kind of state then changes it.

    Attributes:
        launch: How many launches came before this one.
        update: The function of the step, the optimizer and the batch that trains.
        actions: Functions of the step's number. In a trainer, each is an extension.
        held: What the actions hold. A trainer must find these itself; other loops track them.
        tracked: What every loop must be told of.
        extensions: For a trainer alone, each with its trigger.
    """

    def __init__(self, steps, launch=0, comm=None):
        self.steps, self.launch = steps, launch
        self.model, self.optimizer = Model(), chainer.optimizers.MomentumSGD(0.01)
        if comm is not None:
            import chainermn

            self.optimizer = chainermn.create_multi_node_optimizer(self.optimizer, comm)
        self.optimizer.setup(self.model)
        numpy.random.seed(0 if comm is None else comm.rank)
        self.use(chainer.datasets.TupleDataset(numpy.random.rand(10, 4).astype(numpy.float32)))
        self.update = lambda step, optimizer, x: optimizer.update(optimizer.target, x)
        self.actions, self.held, self.tracked, self.extensions = [], {}, {}, []

    def use(self, data, **options):
        self.data, self.batches = data, chainer.iterators.SerialIterator(data, 2, **options)

    def objects(self):
        """Return all that a loop without a trainer saves, but for the data."""
        return {"model": self.model, "optimizer": self.optimizer, **self.held, **self.tracked}


@dataclasses.dataclass(frozen=True)
class Loop:
    run: Callable
    has_trainer: bool = False
    can_track: bool = True
    can_stop: bool = True  # Whether it saves and stops on a signal, and before a time limit.


LOOPS = {}


def loop(**traits):
    return lambda run: LOOPS.setdefault(run.__name__, Loop(run, **traits))


def make_trainer(training, out, after_step):
    update = training.update

    class Updater(chainer.training.StandardUpdater):
        def update_core(self):
            (x,) = self.converter(next(self.get_iterator("main")))
            update(self.iteration + 1, self.get_optimizer("main"), x)

    def extension(action):
        return lambda trainer: action(trainer.updater.iteration)

    updater = Updater(training.batches, training.optimizer)
    trainer = chainer.training.Trainer(updater, (training.steps, "iteration"), str(out))
    for action in training.actions:
        trainer.extend(extension(action), name=action.__name__)
    for other, trigger in training.extensions:
        trainer.extend(other, trigger=trigger)
    trainer.extend(extension(after_step), name="after_step")
    return trainer


@loop(has_trainer=True)
def manager(training, out, after_step, **limit):
    trainer = make_trainer(training, out, after_step)
    trainer.extend(chainer_ext.CommandsExtension())
    options = {"trigger": (PERIOD, "iteration"), "exit_code": 75, **limit}
    with chainer_ext.Manager("job", trainer, **options) as manager:
        manager.track(**training.tracked)
        manager.resume()
        trainer.run()


@loop(has_trainer=True, can_track=False, can_stop=False)
def snapshotter(training, out, after_step):
    trainer = make_trainer(training, out, after_step)
    trainer.extend(chainer_ext.CommandsExtension())
    snapshotter = chainer_ext.Snapshotter(out, "gap", PERIOD, unit="iteration")
    trainer.extend(snapshotter)
    snapshotter.restore(trainer)
    trainer.run()


@loop()
def plain(training, out, after_step, **limit):
    with chainer_ext.Run(out, trigger=(PERIOD, "iteration"), exit_code=75, **limit) as run:
        run.track(**training.objects(), batches=training.batches)
        run.resume()
        while run.iteration < training.steps and not run.stopped:
            (x,) = chainer.dataset.concat_examples(next(training.batches))
            training.update(run.iteration + 1, training.optimizer, x)
            for action in (*training.actions, after_step):
                action(run.iteration + 1)
            run.step()


@loop()
def hooked(training, out, after_step, **limit):
    update, optimizer, actions = training.update, training.optimizer, training.actions

    class Iterator(chainer_ext.PyHookedModelIterator):
        def step_ops(self):
            return self.step

        def step(self, model, x):
            step = self.get_global_step() + 1
            update(step, optimizer, x)
            for action in (*actions, after_step):
                action(step)
            return 0

    config = {"exit_code": 75, "num_steps": training.steps}
    splits = {"train": training.data, "validation": training.data}
    iterator = Iterator(config, out, training.model, splits, hook_freq=1)
    snapshots = chainer_ext.SnapshotHook(iterator, out, training.objects(), PERIOD, **limit)
    iterator.hooks.append(chainer_ext.ExpandHook(["train"], 1))
    iterator.hooks += [snapshots, chainer_ext.CommandsHook(iterator, out)]
    snapshots.resume()
    iterator.iterate({"train": training.batches})
