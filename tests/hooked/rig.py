"""Small loops that run in this process, and hooks and splits that note what happens to them."""

import os
import signal
from pathlib import Path

import numpy
import pytest
from seen import Seen

from chainer_ext import ExpandHook, Hook, IntervalHook, PyHookedModelIterator, SnapshotHook


class Recorder(Hook):
    def __init__(self, calls=None, name=""):
        self.calls = Seen() if calls is None else calls
        self.name = name
        self.exceptions = Seen()

    def before_epoch(self, epoch):
        self.calls.append(f"{self.name}before_epoch {epoch}")

    def before_step(self, step, fetches, feeds, batch):
        self.calls.append(f"{self.name}before_step {step}")

    def after_step(self, step, last_results):
        self.calls.append(f"{self.name}after_step {step}")

    def after_epoch(self, epoch):
        self.calls.append(f"{self.name}after_epoch {epoch}")

    def at_exception(self, exception):
        self.exceptions.append(exception)


def hook(**callbacks):
    """Return a hook with these functions as its callbacks."""
    made = Hook()
    vars(made).update(callbacks)
    return made


class EdflowSplit:
    """edflow's kind of split. It gives ``{"x": index}``, and shuffles with what it is given."""

    def __init__(self, length, shuffle=None):
        self.length, self.shuffle = length, shuffle
        self.reset()

    def __len__(self):
        return self.length

    def reset(self):
        self.order = self.shuffle.permutation(self.length) if self.shuffle else range(self.length)
        self.at, self.is_new_epoch = 0, False

    def __next__(self):
        x = int(self.order[self.at])
        self.at = (self.at + 1) % self.length
        self.is_new_epoch = self.at == 0
        return {"x": x}


def lists(train=3, validation=2):
    return {
        "train": [{"x": x} for x in range(train)],
        "validation": [{"x": x} for x in range(validation)],
    }


def evaluate():
    return ExpandHook(["validation/loss"], 1, default=0)


class Loop(PyHookedModelIterator):
    """Its one op notes ``(split, x)`` in ``ran``. ``actions`` are run in the middle of the nth."""

    def __init__(self, config=None, hooks=None, **options):
        hooks = [ExpandHook(["train/loss"], 1)] if hooks is None else hooks
        options = {"hook_freq": 1, "num_epochs": 2, **options}
        super().__init__(config or {}, "root", "model", lists(), hooks=hooks, **options)
        self.ran = Seen()
        self.actions = {}

    def step_ops(self):
        return {"loss": self.loss}

    def loss(self, model, x):
        self.actions.get(len(self.ran), lambda: None)()
        self.ran.append((self.get_split(), x))
        return x


def send(number=signal.SIGTERM):
    os.kill(os.getpid(), number)


def crash():
    raise ZeroDivisionError("in mid-step")


class Descent:
    """An optimizer that is not Chainer's."""

    def __init__(self, **hyperparam):
        self.hyperparam = hyperparam


class Training(Loop):
    """Three epochs of four steps in plain NumPy, whose end depends on all that a resume restores.

    It draws from each kind of generator, decays a rate before each epoch, validates at growing
    intervals while it trains, and feeds the evaluation's result back into the weights.
    """

    def __init__(self, out, interval=None, config=None, num_epochs=3, keep=None, **options):
        super().__init__(config, num_epochs=num_epochs, **options)
        numpy.random.seed(1)
        self.out = Path(out)
        self.weights, self.rate = numpy.ones(2), numpy.array(1.0)
        self.noise = numpy.random.default_rng(2)
        self.optimizer = Descent(lr=0.1)
        self.objects = {
            "weights": self.weights,
            "state": {"rate": self.rate, "dropout": numpy.random.RandomState(3)},
        }
        self.snapshots = SnapshotHook(self, out, self.objects, interval, keep=keep)
        self.losses, self.scores = None, Seen()
        validate = [ExpandHook(["validation/loss"], 1)]
        self.hooks += [
            IntervalHook(validate, 1, modify_each=2, get_step=self.get_global_step),
            hook(before_epoch=self.decay),
            self.snapshots,
        ]
        self.epoch_hooks += [
            evaluate(),
            hook(before_epoch=self.clear, after_step=self.collect, after_epoch=self.score),
        ]

    def loss(self, model, x):
        chance = numpy.random.rand() + self.objects["state"]["dropout"].rand() + self.noise.random()
        training = self.get_split() == "train"
        step = self.rate * self.optimizer.hyperparam["lr"] * (x + chance) * (1 if training else 0.1)
        self.weights[0] -= step * numpy.sin(self.weights[1]) * training
        super().loss(model, x)
        self.weights[1] += step * numpy.cos(self.weights[0]) * training
        return float(step)

    def decay(self, epoch):
        self.rate *= 0.9 + 0.01 * numpy.random.rand()

    def clear(self, epoch):
        self.losses = []

    def collect(self, step, results):
        if "validation" in results:
            self.losses.append(results["validation"]["loss"])

    def score(self, epoch):
        if self.losses:
            self.scores.append(sum(self.losses))
            self.weights += self.scores[-1]

    def go(self, batches=None):
        """Resume and train. Returns the bits of the weights."""
        self.snapshots.resume()
        self.iterate(batches or lists(4, 3))
        return self.weights.tobytes()

    def interrupt(self, at, batches=None):
        self.actions[at] = send
        with pytest.raises(SystemExit):
            self.go(batches)
        return self


def saved_steps(folder):
    return sorted(int(path.stem.split("_")[-1]) for path in Path(folder).glob("snapshot_step_*"))
