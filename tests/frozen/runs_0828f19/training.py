"""The trainings whose folders commit 0828f19 left here. Like the folders, this file never changes.

    python training.py NAME

NAME is that of a folder: the loop, and then the number of ranks or what is special about it. The
training resumes from ``result`` in the working directory. Each folder was written by

    FREEZE=1 python - NAME < training.py

or under ``mpiexec -n 2``. That gives the run ``PLAN``, and ends it at step 14 with a signal. As
they name a machine, the lock and heartbeat files were then deleted, and the paths in the rollback's
response were made relative. ``final.<rank>.npz`` is what an unbroken run of 0828f19 ended with,
whose only command was the first line of ``PLAN``.

The arithmetic is elementwise, so every machine gets the same bits.
"""

import collections
import copy
import os
import random
import signal
import sys
from pathlib import Path

import numpy

import chainer_ext
from chainer_ext._compat import require_chainer

require_chainer()

import chainer  # noqa: E402
import chainer.functions as F  # noqa: E402

PERIOD, STEPS, EPOCHS, LAST_FROZEN_STEP = 3, 20, 4, 14
PLAN = """
set lr=0.02 at iteration 4
set lr=0.04 at iteration 8
rollback to iteration 7 at iteration 10
"""


class Model(chainer.Link):
    def __init__(self):
        super().__init__()
        self.noise = None
        with self.init_scope():
            self.w = chainer.Parameter(numpy.zeros(4, numpy.float32))

    def forward(self, x):
        if self.noise is not None:
            x = x * numpy.float32(self.noise.uniform(0.5, 1))
        error = F.dropout(x, 0.5) * self.w - x
        loss = F.sum(error * error)
        chainer.report({"loss": loss}, self)
        return loss


class NoisyData(chainer.dataset.DatasetMixin):
    def __init__(self, examples):
        self.examples, self.noise = examples, numpy.random.default_rng(1)
        hidden = numpy.random.RandomState(5)
        self.offset = lambda: numpy.float32(hidden.rand() / 8)

    def __len__(self):
        return len(self.examples)

    def get_example(self, i):
        return (self.examples[i][0] * numpy.float32(self.noise.uniform(0.5, 1)) + self.offset(),)


class Smoothing:
    name, timing, call_for_each_param = "Smoothing", "pre", True

    def __init__(self):
        self.mean, self.calls = numpy.zeros(4, numpy.float32), 0

    def __call__(self, rule, param):
        self.calls += 1
        self.mean += (param.grad - self.mean) / (1 + self.calls % 3)
        param.grad[...] = self.mean


class Average:
    def __init__(self, model):
        self.model, self.mean = model, copy.deepcopy(model)

    def __call__(self, trainer=None):
        self.mean.w.array += (self.model.w.array - self.mean.w.array) / 4
        self.model.w.array += (self.mean.w.array - self.model.w.array) / 8


class Agent:
    def __init__(self):
        self.calls, self.memory = 0, numpy.zeros(2)


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def jitter(model):
    noise = random.Random(2)

    def shake(trainer=None):
        model.w.array += numpy.float32(noise.random() / 64)

    return shake


def tracked_objects(model):
    table, rows, recent = {"sum": 0.0}, [], collections.deque(maxlen=5)
    agent, counter = Agent(), Counter()

    def use(trainer=None):
        first = float(model.w.array[0])
        table["sum"] += first
        rows.append((len(rows), model.w.array.copy()))
        recent.append(first)
        agent.calls += 1
        agent.memory += first
        counter.count += 1
        total = table["sum"] + float(rows[len(rows) // 2][1][1]) + recent[0]
        model.w.array += numpy.float32(
            (total + agent.calls + agent.memory[1] + counter.count) / 999
        )

    return {"table": table, "rows": rows, "recent": recent, "agent": agent, "counter": counter}, use


def nested_objects(model):
    state = {"sum": numpy.zeros(4, numpy.float32), "deeper": {"calls": numpy.zeros((), "i8")}}
    state["deeper"]["noise"] = numpy.random.RandomState(3)

    def use():
        state["sum"] += model.w.array
        state["deeper"]["calls"] += 1
        extra = (int(state["deeper"]["calls"]) + state["deeper"]["noise"].rand()) / 999
        model.w.array += state["sum"] / 64 + numpy.float32(extra)

    return {"state": state}, use


class Training:
    """One launch. ``steps`` lists the steps that it has trained."""

    def __init__(self, name):
        self.loop, self.variant = name.split("-")
        self.rank, self.steps, self.tracked, self.actions = 0, [], {}, {}
        self.model, self.optimizer = Model(), chainer.optimizers.MomentumSGD(0.01)
        if self.variant == "2":
            import chainermn

            comm = chainermn.create_communicator("naive")
            self.rank = comm.rank
            self.optimizer = chainermn.create_multi_node_optimizer(self.optimizer, comm)
        self.optimizer.setup(self.model)
        numpy.random.seed(self.rank)
        self.data = chainer.datasets.TupleDataset(numpy.random.rand(10, 4).astype(numpy.float32))
        if self.variant == "state":
            self._add_state()
        self.batches = chainer.iterators.SerialIterator(self.data, 2)

    def _add_state(self):
        """Add all that 0828f19 restores in this loop."""
        model, is_hooked = self.model, self.loop == "hooked"
        examples = chainer.datasets.TupleDataset(numpy.random.rand(14, 4).astype(numpy.float32))
        # A launch that has a snapshot draws another split, as an unseeded script would.
        seed = int(any(Path("result").glob("*.npz")))
        self.data = NoisyData(chainer.datasets.split_dataset_random(examples, 10, seed)[0])
        self.tracked, use = (nested_objects if is_hooked else tracked_objects)(model)
        self.actions = {"use": use, "average": Average(model)}
        model.noise = numpy.random.RandomState(4)
        if self.loop == "manager":
            self.actions["jitter"] = jitter(model)
        else:
            self.tracked["mean"] = self.actions["average"].mean
        if not is_hooked:
            self.optimizer.add_hook(Smoothing())

    def run(self):
        getattr(self, f"_{self.loop}")(reporter(self.steps))
        return self

    def _trainer(self, after_step):
        updater = chainer.training.StandardUpdater(self.batches, self.optimizer)
        trainer = chainer.training.Trainer(updater, (STEPS, "iteration"), "result")
        for name, action in self.actions.items():
            trainer.extend(action, name=name)
        trainer.extend(lambda trainer: after_step(trainer.updater.iteration), name="after_step")
        trainer.extend(chainer_ext.CommandsExtension())
        return trainer

    def _manager(self, after_step):
        trainer, options = self._trainer(after_step), {}
        if self.variant == "persist":
            persist = chainer_ext.Persist("record")
            persist.track_best("main/loss", "min", keep=2)
            trainer.extend(persist)
            options["mirror"] = "mirror"
        period = PERIOD, "iteration"
        with chainer_ext.Manager(
            "job", trainer, trigger=period, exit_code=75, **options
        ) as manager:
            manager.track(**self.tracked)
            manager.resume()
            trainer.run()

    def _snapshotter(self, after_step):
        trainer = self._trainer(after_step)
        snapshotter = chainer_ext.Snapshotter("result", "gap", PERIOD, unit="iteration")
        trainer.extend(snapshotter)
        snapshotter.restore(trainer)
        trainer.run()

    def _plain(self, after_step):
        with chainer_ext.Run("result", trigger=(PERIOD, "iteration"), exit_code=75) as run:
            run.track(model=self.model, optimizer=self.optimizer, batches=self.batches)
            run.track(**self.tracked)
            run.resume()
            while run.iteration < STEPS and not run.stopped:
                batch = chainer.dataset.concat_examples(next(self.batches))
                self.optimizer.update(self.model, *batch)
                for action in self.actions.values():
                    action()
                after_step(run.iteration + 1)
                run.step(w=self.model.w.array[0])

    def _hooked(self, after_step):
        optimizer, actions = self.optimizer, self.actions

        class Loop(chainer_ext.PyHookedModelIterator):
            def step_ops(self):
                return self.step

            def step(self, model, x):
                optimizer.update(model, x)
                for action in actions.values():
                    action()
                after_step(self.get_global_step() + 1)
                return 0

        splits = {"train": self.data, "validation": self.data}
        loop = Loop({"exit_code": 75}, "result", self.model, splits, hook_freq=1, num_epochs=EPOCHS)
        objects = {"model": self.model, "optimizer": optimizer, **self.tracked}
        snapshots = chainer_ext.SnapshotHook(loop, "result", objects, PERIOD)
        loop.hooks.append(chainer_ext.ExpandHook(["train"], 1))
        loop.hooks += [snapshots, chainer_ext.CommandsHook(loop, "result")]
        snapshots.resume()
        loop.iterate({"train": self.batches})


def reporter(steps):
    def after_step(step):
        steps.append(step)
        if step == LAST_FROZEN_STEP and "FREEZE" in os.environ:
            signal.raise_signal(signal.SIGTERM)

    return after_step


if __name__ == "__main__":
    training = Training(sys.argv[1])
    if "FREEZE" in os.environ and training.rank == 0:
        os.mkdir("result")
        Path("result/commands").write_text(PLAN)
    training.run()
    numpy.savez(f"final.{training.rank}.npz", w=training.model.w.array, steps=training.steps)
