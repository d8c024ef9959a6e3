"""A very small trainer whose score follows a script, and a view of all that a folder holds."""

import os
from pathlib import Path

import chainer
import chainer.links as L
import numpy
from chainer import training

import job
from chainer_ext import Checker


def build(out, *extensions, epochs=2, scores=(), at=None):
    """Return a seeded trainer of three iterations an epoch. ``at`` has actions by iteration."""
    numpy.random.seed(0)
    optimizer = chainer.optimizers.SGD(0.1).setup(L.Classifier(L.Linear(None, 3)))
    iterator = chainer.iterators.SerialIterator(job.dataset(12, 0), 4)
    trainer = training.Trainer(training.StandardUpdater(iterator, optimizer), (epochs, "epoch"))
    trainer.out = str(out)

    def script(trainer):
        iteration = trainer.updater.iteration
        if iteration <= len(scores) and scores[iteration - 1] is not None:
            chainer.report({"val/score": scores[iteration - 1]})
        (at or {}).get(iteration, lambda: None)()

    for extension in (*extensions, script):
        trainer.extend(extension)
    return trainer


def ranked(path):
    checkpoints = Checker(path).checkpoints
    return {name: checkpoints[name]["iterations"] for name in checkpoints.files}


def listing(folder):
    """Return the names in a folder, but for what it keeps of earlier runs and results."""
    names = [str(path.relative_to(folder)) for path in Path(folder).rglob("*")]
    return sorted(
        name for name in names if not name.startswith(("earlier_", ".chainer_ext.results/"))
    )


def contents(path):
    """Return all that must be the same in a broken and an unbroken run's folder."""

    def bits(state):
        return {key: None if array is None else array.tobytes() for key, array in state.items()}

    checker = Checker(path)
    checkpoints = [checker.checkpoints[name] for name in checker.checkpoints.files]
    return {
        "files": listing(path),
        "history": Path(path, "training_info.jsonl").read_text(),
        "states": [bits(checker.init_state), bits(checker.final_state)],
        "checkpoints": [{**one, "model_state": bits(one["model_state"])} for one in checkpoints],
        "finished": checker.describe["finish"] != "N/A",
    }


def stamps(folder):
    paths = [Path(folder), *Path(folder).rglob("*")]
    return {path: (os.stat(path).st_mtime_ns, os.stat(path).st_ino) for path in paths}
