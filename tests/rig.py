"""Tiny trainers, and what tests do to a training within their own process.

``harness.py`` starts real processes, and ``job.py`` has the training with every kind of layer.
"""

import contextlib
import io
import json
import os
import signal
import traceback
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
from chainer import training
from seen import Seen as Seen

import chainer_ext
from chainer_ext import cli

# Building a trainer


def examples(size=20, seed=1):
    x = numpy.random.RandomState(seed).randn(size, 3).astype(numpy.float32)
    return chainer.datasets.TupleDataset(x, x.argmax(axis=1).astype(numpy.int32))


class Net(chainer.ChainList):
    def forward(self, x):
        return self[1](F.tanh(self[0](x)))


def model(width=5):
    return L.Classifier(Net(L.Linear(3, width), L.Linear(width, 3)))


def trainer(out, updater=training.StandardUpdater, data=None, batch=4, length=16, width=5):
    """Return a seeded trainer of five iterations an epoch."""
    numpy.random.seed(0)
    optimizer = chainer.optimizers.MomentumSGD(0.1).setup(model(width))
    iterator = chainer.iterators.SerialIterator(examples() if data is None else data, batch)
    return training.Trainer(updater(iterator, optimizer), (length, "iteration"), str(out))


class Helper:
    """Passes for a class of an installed library."""

    __module__ = "pytest"

    def __init__(self, **attributes):
        vars(self).update(attributes)


def scripted_updater(step):
    """Return an updater class that calls ``step(iteration, optimizer, backward)``."""

    class Updater(training.StandardUpdater):
        def update_core(self):
            main = self.get_optimizer("main")
            loss = main.target(*self.converter(next(self.get_iterator("main"))))
            step(self.iteration, main, loss.backward)

    return Updater


def clear_first(n, optimizer, backward):
    """A step for ``scripted_updater`` that accumulates the gradients of four iterations."""
    if n % 4 == 0:
        optimizer.target.cleargrads()
    backward()
    if n % 4 == 3:
        optimizer.update()


# Acting on it


def at(trainer, iteration, action):
    """Call ``action()`` after this iteration's update. Returns the trainer."""
    trainer.extend(
        lambda _: action(),
        name="at",
        priority=1000,
        trigger=lambda trainer: trainer.updater.iteration == iteration,
    )
    return trainer


def nudged(trainer, read):
    """Add a little of ``read(trainer, iteration)`` to the weights after each update."""

    def nudge(trainer):
        value = read(trainer, trainer.updater.iteration) or 0
        model_of(trainer).predictor[0].b.array[0] += numpy.float32(numpy.sin(value) / 64)

    trainer.extend(nudge)
    trainer.extend(chainer_ext.CommandsExtension())
    return trainer


def interrupt(number=signal.SIGTERM):
    """Send a real signal to this process."""
    signal.raise_signal(number)


def crash():
    raise ZeroDivisionError


def signalled(trainer, iteration, number=signal.SIGTERM):
    return at(trainer, iteration, lambda: interrupt(number))


def send(out, *lines):
    """Append lines to a folder's commands file."""
    Path(out).mkdir(parents=True, exist_ok=True)
    with Path(out, "commands").open("a") as file:
        file.write("".join(f"{line}\n" for line in lines))


# Running it


def managed(trainer, *args, tag="test", prepare=None, **options):
    """Run under a Manager, which is returned. ``prepare(manager)`` replaces the call to resume."""
    with chainer_ext.Manager(tag, trainer, *args, **options) as manager:
        (prepare or chainer_ext.Manager.resume)(manager)
        trainer.run()
    return manager


def afresh(manager):
    """The ``prepare`` of a script that does not resume."""


def launch(trainer, until=None, prepare=None, **options):
    """Resume and train to the end, or to a signal at iteration ``until``. Returns the trainer."""
    if until is not None:
        signalled(trainer, until)
    with contextlib.suppress(InterruptedError):
        managed(trainer, prepare=prepare, **options)
    return trainer


def dies_of(number, function):
    """Call a function in a forked child, which must die of this signal."""
    if (pid := os.fork()) == 0:
        try:
            function()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    try:
        status = os.waitpid(pid, 0)[1]
    except BaseException:  # The test has timed out.
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise
    assert os.WIFSIGNALED(status) and os.WTERMSIG(status) == number, f"Wait status {status}."


# Looking at the result


def optimizer(trainer):
    return trainer.updater.get_optimizer("main")


def model_of(trainer):
    return optimizer(trainer).target


def weights(owner):
    """Return the bits of a link's or a trainer's parameters, from any device."""
    link = owner if isinstance(owner, chainer.Link) else model_of(owner)
    to_cpu = chainer.backends.cuda.to_cpu
    return {path: to_cpu(param.array).tobytes() for path, param in link.namedparams()}


def arrays_of(obj):
    """Return copies of all that stock Chainer would save of an object."""
    return {key: numpy.array(a) for key, a in chainer.serializers.npz.serialize(obj).items()}


def responses(out):
    """Return the name and the response of each command in a folder's file, in one dict each."""
    entries = json.loads(Path(out, "commands").read_text())
    return [{"name": entry["name"], **(entry["response"] or {})} for entry in entries]


def listed(out):
    """Return the rows that ``chainer-ext ls`` prints."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        cli.main(["ls", str(out), "--json"])
    return json.loads(output.getvalue())


def snapshots(out):
    """Return the paths of a folder's snapshots, by iteration."""
    return {row["iteration"]: Path(row["path"]) for row in listed(out)}


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def assert_exact(folder, build, result=weights, stops=(1, 6, 7)):
    """Check that ``build(out)``, signalled at each stop and resumed, ends as if unbroken."""
    expected = result(launch(build(folder / "unbroken")))
    for stop in stops:
        launch(build(folder / "broken"), stop)
    assert result(launch(build(folder / "broken"))) == expected
