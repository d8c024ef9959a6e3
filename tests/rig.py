"""A tiny trainer, and launches of it within the test's own process."""

import contextlib
import signal

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
from chainer import training

import chainer_ext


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

    def interrupt(trainer):
        if trainer.updater.iteration == until:
            signal.raise_signal(signal.SIGTERM)

    trainer.extend(interrupt)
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
