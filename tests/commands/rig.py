"""A tiny in-process training, and ways to act on its commands file as people and programs do."""

import contextlib
import io
import json
import os
from pathlib import Path

import chainer
import numpy
from chainer import training

import chainer_ext
from chainer_ext import cli
from rig import Seen


class Weight(chainer.Link):
    def __init__(self, dtype=numpy.float32):
        super().__init__()
        with self.init_scope():
            self.w = chainer.Parameter(numpy.ones(2, dtype))


class Updater(training.StandardUpdater):
    """Ten iterations an epoch. The gradient depends on the weight, so every rate leaves a trace."""

    def update_core(self):
        next(self.get_iterator("main"))
        for optimizer in self.get_all_optimizers().values():
            weight = optimizer.target.w
            weight.grad = (numpy.sin(weight.array) + 0.5).astype(weight.dtype)
            optimizer.update()
            chainer.report({"main/loss": weight.array[0]})


class Killed(BaseException):
    pass


def _kill():
    raise Killed


class Run:
    """A trainer of 40 iterations with a CommandsExtension, and a receiver ``mark`` that counts."""

    def __init__(self, out, optimizers=None, stop=(4, "epoch"), **options):
        self.out = Path(out)
        self.out.mkdir(parents=True, exist_ok=True)
        self.file = self.out / options.get("file_name", "commands")
        self.optimizers = optimizers or {"main": chainer.optimizers.MomentumSGD(0.1)}
        for optimizer in self.optimizers.values():
            if optimizer.target is None:
                optimizer.setup(Weight())
        iterator = chainer.iterators.SerialIterator(range(10), 1, shuffle=False)
        self.trainer = training.Trainer(Updater(iterator, self.optimizers), stop, out=str(out))
        self.marks = Seen()
        self.extension = chainer_ext.CommandsExtension(**options)
        self.extension.add_receiver("mark", lambda trainer, body: self.marks.append(body))
        self._actions = {}
        self.trainer.extend(lambda trainer: self._act(trainer), name="actions", priority=1000)
        self.trainer.extend(self.extension)

    def at(self, iteration, function, *args):
        """Call a function during an iteration."""
        self._actions.setdefault(iteration, []).append(lambda: function(*args))
        return self

    def once(self, iteration, function, *args):
        """The same, but not again after a rollback."""
        pending = Seen([lambda: function(*args)])
        return self.at(iteration, lambda: pending and pending.pop()())

    def _act(self, trainer):
        for action in self._actions.get(trainer.updater.iteration, ()):
            action()

    def go(self):
        self.trainer.run(show_loop_exception_msg=False)
        return self

    def managed(self, path=None, trigger=(10, "iteration")):
        """Resume and run under a Manager. A kill or a signal ends it quietly."""
        manager = chainer_ext.Manager("rig", self.trainer, trigger=trigger)
        with contextlib.suppress(Killed, InterruptedError), manager:
            manager.resume(path)
            self.go()
        return self

    def kill_at(self, iteration):
        """End the run during an iteration, with no snapshot."""
        return self.at(iteration, _kill)

    def write(self, content):
        """As ``>`` does, or an editor that saves in place."""
        self.file.write_bytes(encoded(content))

    def append(self, content):
        with self.file.open("ab") as file:
            file.write(encoded(content))

    def save(self, content):
        """As an editor that saves by rename."""
        temporary = self.out / "buffer~"
        temporary.write_bytes(encoded(content))
        os.replace(temporary, self.file)

    def entries(self):
        return json.loads(self.file.read_text()) if self.file.exists() else []

    def answers(self):
        return [
            (entry["name"], entry["response"]["status"], entry["response"]["iteration"])
            for entry in self.entries()
            if entry["response"]
        ]

    def history(self):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert cli.main(["history", str(self.out)]) == 0
        return output.getvalue()

    def bodies(self):
        return [entry["response"]["body"] for entry in self.entries() if entry["response"]]

    @property
    def iteration(self):
        return self.trainer.updater.iteration

    @property
    def lr(self):
        return self.optimizers["main"].lr

    @property
    def weights(self):
        return self.optimizers["main"].target.w.array.tobytes()


def encoded(content):
    if isinstance(content, (list, dict)):
        content = json.dumps(content)
    return content.encode() if isinstance(content, str) else content


def planned(out, text, **options):
    """A run that starts with this file."""
    run = Run(out, **options)
    run.write(text)
    return run


def run_with(out, content, **options):
    """Finish a run that gets this file during iteration 5."""
    run = Run(out, **options)
    return run.at(5, run.write, content).go()
