"""A tiny trainer, and launches of it within the test's own process."""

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

import chainer_ext
from chainer_ext import cli


def examples(size=20, seed=1):
    x = numpy.random.RandomState(seed).randn(size, 3).astype(numpy.float32)
    return chainer.datasets.TupleDataset(x, x.argmax(axis=1).astype(numpy.int32))


class Net(chainer.ChainList):
    def forward(self, x):
        return self[1](F.tanh(self[0](x)))


def model(width=5):
    return L.Classifier(Net(L.Linear(3, width), L.Linear(width, 3)))


def trainer(out, updater=training.StandardUpdater, data=None, batch=4, length=16, width=5):
    numpy.random.seed(0)
    optimizer = chainer.optimizers.MomentumSGD(0.1).setup(model(width))
    iterator = chainer.iterators.SerialIterator(examples() if data is None else data, batch)
    return training.Trainer(updater(iterator, optimizer), (length, "iteration"), str(out))


def optimizer(trainer):
    return trainer.updater.get_optimizer("main")


def weights(owner):
    link = owner if isinstance(owner, chainer.Link) else optimizer(owner).target
    return {path: param.array.tobytes() for path, param in link.namedparams()}


def launch(trainer, until=None, prepare=None, **options):
    """Resume and train to the end, or to a signal at iteration ``until``."""

    def interrupt_once(trainer):
        if trainer.updater.iteration == until:
            signal.raise_signal(signal.SIGTERM)

    trainer.extend(interrupt_once)
    with contextlib.suppress(InterruptedError), chainer_ext.Manager("t", trainer, **options) as it:
        (prepare or chainer_ext.Manager.resume)(it)
        trainer.run()
    return trainer


def assert_exact(folder, build, result=weights, stops=(1, 6, 7)):
    expected = result(launch(build(folder / "unbroken")))
    for stop in stops:
        launch(build(folder / "broken"), stop)
    assert result(launch(build(folder / "broken"))) == expected


def scripted_updater(step):
    class Updater(training.StandardUpdater):
        def update_core(self):
            main = self.get_optimizer("main")
            loss = main.target(*self.converter(next(self.get_iterator("main"))))
            step(self.iteration, main, loss.backward)

    return Updater


def clear_first(n, optimizer, backward):
    n % 4 or optimizer.target.cleargrads()
    backward()
    n % 4 == 3 and optimizer.update()


def interrupt(number=signal.SIGTERM):
    """Send a real signal to this process."""
    signal.raise_signal(number)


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


def send(out, *lines):
    """Append lines to a folder's commands file."""
    Path(out).mkdir(parents=True, exist_ok=True)
    with Path(out, "commands").open("a") as file:
        file.write("".join(f"{line}\n" for line in lines))


def responses(out):
    """Return the response to each command in a folder's file; ``None`` for one that waits."""
    return [entry["response"] for entry in json.loads(Path(out, "commands").read_text())]


def snapshots(out):
    """Return the paths that ``chainer-ext ls`` lists, by iteration."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        cli.main(["ls", str(out), "--json"])
    return {row["iteration"]: Path(row["path"]) for row in json.loads(output.getvalue())}


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
