"""The states that are saved, and the trainers that hold them."""

import os
import signal
import time

import chainer
import numpy
from measure import MIB

import chainer_ext


def noise(count, nbytes):
    """Returns distinct float32 arrays that compress as little as trained weights do."""
    base = numpy.random.default_rng(0).standard_normal(nbytes // 4, dtype="f4")
    return {f"a{n}": base * numpy.float32(1 + n / count) for n in range(count)}


def large(setting, count=16):
    return noise(count, setting.scaled(16 * MIB, 16 << 10))


def as_link(arrays):
    """Returns a link whose parameters are these very arrays."""
    link = chainer.Link()
    with link.init_scope():
        for name, array in arrays.items():
            setattr(link, name, chainer.Parameter())
            getattr(link, name).array = array
    return link


def resnet():
    model = chainer.links.ResNet50Layers(pretrained_model=None)
    for param in model.params():
        if param.ndim == 4:  # Chainer leaves these for the pretrained weights to fill.
            chainer.initializers.HeNormal()(param.array)
    return model


def resnet_with_adam(setting):
    """Returns Adam on a ResNet-50 after one real step, so that its moments are real."""
    numpy.random.seed(0)
    if setting.rehearsal:
        model, batch = chainer.links.Linear(8, 10), numpy.ones((2, 8), "f4")
        scores = model(batch)
    else:
        model = resnet()
        batch = numpy.random.standard_normal((2, 3, 224, 224)).astype("f4")
        scores = model(batch, layers=["fc6"])["fc6"]
    optimizer = chainer.optimizers.Adam().setup(model)
    model.cleargrads()
    chainer.functions.softmax_cross_entropy(scores, numpy.array([1, 2])).backward()
    optimizer.update()
    return optimizer


def state_of(obj):
    return chainer.serializers.npz.serialize(obj)


class Updater(chainer.training.StandardUpdater):
    """Calls ``step`` with the iteration, in place of training."""

    def __init__(self, optimizer, step):
        super().__init__(chainer.iterators.SerialIterator(range(10), 1), optimizer)
        self.step = step

    def update_core(self):
        self.step(self.iteration)


def trainer_for(optimizer, out, iterations, step=lambda iteration: None):
    return chainer.training.Trainer(Updater(optimizer, step), (iterations, "iteration"), str(out))


def signal_to_saved(optimizer, out, comm=None):
    """Returns the milliseconds from a SIGTERM to the end of Manager's block."""
    sent = []

    def step(iteration):
        if comm is not None:
            comm.Barrier()
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGTERM)

    trainer = trainer_for(optimizer, out, 10, step)
    try:
        with chainer_ext.Manager("bench", trainer, comm=comm, trigger=None):
            trainer.run()
    except InterruptedError:
        return (time.perf_counter() - sent[0]) * 1e3
    raise AssertionError("The signal was not obeyed.")
