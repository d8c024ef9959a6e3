"""The one training that the tests run: ``build`` makes it, and as a script it is managed and run.

    python job.py '{"out": "result", "style": "chainermn"}'

It has dropout, batch norm, Adam, a second optimizer, shifts, shuffling and an evaluator. It prints
``pid <rank> <pid>`` and then ``iteration <n>`` lines, and each rank ends by writing its weights,
optimizer state and log to ``final.<rank>.npz`` in the working directory. See ``DEFAULTS``.
"""

import json
import os
import random
import runpy
import signal
import sys
import time

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
from chainer import training
from chainer.training import extensions

import chainer_ext

DEFAULTS = {
    "out": "result",  # May hold {rank}, for ranks with no shared folder.
    "style": "alone",  # Or "chainermn", or "mpi4py" for a hand-written updater.
    "iterator": "serial",  # Or "process" or "thread".
    "epochs": 4,  # Of 10 iterations.
    "examples": 80,  # On each rank.
    "uneven": 0,  # Further examples for each higher rank.
    "hidden": 12,
    "early_stopping": False,
    "frozen": False,  # Freeze the first layer.
    "ballast": 0,  # MiB of further state.
    "device": -1,
    "delay": 0,  # Seconds of sleep in each iteration.
    "events": [],  # [iteration, rank or None, "SIGTERM" | "raise" | "exit" | "wait" | "hang"]
    "commands": False,
    "manager": {"exit_code": 75},  # Its keyword arguments, or None for no Manager.
    "plugin": None,  # A script whose attach(trainer, options) is called before the Manager is made.
}


class Net(chainer.Chain):
    def __init__(self, hidden=12):
        super().__init__()
        with self.init_scope():
            self.l1 = L.Linear(None, hidden)
            self.bn = L.BatchNormalization(hidden)
            self.l2 = L.Linear(hidden, 3)

    def forward(self, x):
        return self.l2(F.dropout(F.relu(self.bn(self.l1(x))), 0.3))


class Updater(training.StandardUpdater):
    """Also trains a second model, on numbers from Python's generator."""

    mpi = None

    def update_core(self):
        if self.mpi is None:
            super().update_core()
        else:
            self._update_by_hand()
        side = self.get_optimizer("side")
        x = side.target.xp.full((1, 2), random.gauss(0, 1), numpy.float32)
        side.update(lambda: F.sum(side.target(x) ** 2))

    def _update_by_hand(self):
        optimizer = self.get_optimizer("main")
        loss = optimizer.target(*self.converter(next(self.get_iterator("main")), self.device))
        optimizer.target.cleargrads()
        loss.backward()
        for _, param in sorted(optimizer.target.namedparams()):
            param.grad = sum(self.mpi.allgather(param.grad)) / self.mpi.size
        optimizer.update()


def dataset(size, seed):
    generator = numpy.random.RandomState(seed)
    x = generator.randn(size, 6).astype(numpy.float32)
    return chainer.datasets.TupleDataset(x, x[:, :3].argmax(axis=1).astype(numpy.int32))


def iterator(kind, data, seed):
    if kind == "serial":
        return chainer.iterators.SerialIterator(data, 8)
    sampler = chainer_ext.ChainedOrderSampler(seed)
    if kind == "thread":
        return chainer.iterators.MultithreadIterator(data, 8, order_sampler=sampler)
    return chainer.iterators.MultiprocessIterator(data, 8, n_processes=2, order_sampler=sampler)


def build(out, **changes):
    """Return a seeded trainer."""
    options = {**DEFAULTS, **changes}
    world, rank = None, 0
    if options["style"] != "alone":
        from mpi4py import MPI

        world, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
    numpy.random.seed(0)
    model, side = L.Classifier(Net(options["hidden"])), L.Linear(2, 2)
    if options["style"] == "mpi4py":  # Nothing will broadcast the weights.
        model.predictor.l1.W.initialize((options["hidden"], 6))
    if options["ballast"]:
        side.add_persistent("ballast", numpy.arange(options["ballast"] << 18, dtype=numpy.int32))
    numpy.random.seed(rank + 1)
    random.seed(rank)
    if options["device"] >= 0:
        chainer.get_device(options["device"]).use()
        chainer.backends.cuda.cupy.random.seed(rank)

    main = chainer.optimizers.Adam(0.01)
    if options["style"] == "chainermn":
        import chainermn

        main = chainermn.create_multi_node_optimizer(main, chainermn.create_communicator("naive"))
    main.setup(model)
    if options["frozen"]:
        model.predictor.l1.disable_update()
    optimizers = {"main": main, "side": chainer.optimizers.MomentumSGD(0.05).setup(side)}
    data = dataset(options["examples"] + rank * options["uneven"], rank)
    updater = Updater(
        iterator(options["iterator"], data, rank), optimizers, device=options["device"]
    )
    updater.mpi = world if options["style"] == "mpi4py" else None

    stop = (options["epochs"], "epoch")
    if options["early_stopping"]:
        stop = training.triggers.EarlyStoppingTrigger(
            (3, "iteration"), "main/loss", patience=4, max_trigger=stop
        )
    trainer = training.Trainer(updater, stop, out=str(out).format(rank=rank))
    held_out = chainer.iterators.SerialIterator(dataset(16, 99), 8, repeat=False)
    trainer.extend(extensions.Evaluator(held_out, model, device=options["device"]))
    trainer.extend(extensions.ExponentialShift("alpha", 0.9), trigger=(1, "epoch"))
    trainer.extend(extensions.StepShift("lr", 0.7, 6, optimizer=optimizers["side"]))
    if rank == 0:
        trainer.extend(extensions.LogReport(trigger=(5, "iteration")))
    return trainer


def fingerprint(trainer):
    """Return all that must match an unbroken run, read with stock Chainer alone."""
    serializer = chainer.serializers.DictionarySerializer()
    for name, optimizer in trainer.updater.get_all_optimizers().items():
        optimizer.serialize(serializer["optimizer"][name])
        optimizer.target.serialize(serializer["model"][name])
        serializer(f"hyperparam/{name}", repr(optimizer.hyperparam))
    serializer("iteration", trainer.updater.iteration)
    if "LogReport" in trainer._extensions:
        log = trainer.get_extension("LogReport").log
        serializer("log", json.dumps([{**row, "elapsed_time": 0} for row in log], sort_keys=True))
    return {key: numpy.array(value) for key, value in serializer.target.items()}


def say(line):
    os.write(1, f"{line}\n".encode())


def perform(action):
    if action == "raise":
        raise ZeroDivisionError("the job's own bug")
    if action == "exit":
        sys.exit(3)
    if action in ("wait", "hang"):  # Until the test makes the file "go", or for good.
        say("waiting")
        while action == "hang" or not os.path.exists("go"):
            time.sleep(0.005)
    else:
        os.kill(os.getpid(), getattr(signal, action))


def main():
    options = {**DEFAULTS, **json.loads(sys.argv[1])}
    trainer = build(**options)
    rank = 0 if options["style"] == "alone" else sys.modules["mpi4py.MPI"].COMM_WORLD.rank
    say(f"pid {rank} {os.getpid()}")

    def pace(trainer):
        if rank == 0:
            say(f"iteration {trainer.updater.iteration}")
        time.sleep(options["delay"])
        for iteration, who, action in options["events"]:
            if iteration == trainer.updater.iteration and who in (None, rank):
                perform(action)

    trainer.extend(pace, priority=1000)
    if options["commands"]:
        trainer.extend(chainer_ext.CommandsExtension())
    if options["plugin"]:
        runpy.run_path(options["plugin"])["attach"](trainer, options)
    if options["manager"] is None:
        trainer.run()
    else:
        with chainer_ext.Manager("job", trainer, **options["manager"]) as manager:
            manager.resume()
            trainer.run()
    if options["ballast"]:
        side = trainer.updater.get_optimizer("side").target
        side.ballast = side.ballast.sum()
    numpy.savez(f"final.{rank}.npz", **fingerprint(trainer))


if __name__ == "__main__":
    main()
