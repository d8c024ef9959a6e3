"""A ``Run`` or a hooked loop with the flaw that its argument names, for ``test_check.py``."""

import fractions
import random
import sys
import time

import numpy

import chainer_ext

flaw = sys.argv[1]
state = {"w": numpy.zeros(2)}
untracked = numpy.zeros(1)


def plain(run):
    if flaw == "random pickle":
        state["w"] = fractions.Fraction(0)
    run.track(state=state)
    run.resume(allow_pickle=True, accept_changes="accepted" in flaw or "lost" in flaw)
    if flaw.startswith("for from 0"):
        for _ in range(100):
            state["w"] += 1
            run.step()
    if flaw == "for from the iteration":
        for _ in range(run.iteration, 100):
            state["w"] += 1
            run.step()
    while run.iteration < 100:
        state["w"] += random.SystemRandom().randrange(10**9) if flaw == "random pickle" else 1
        if flaw == "timer beside a pickle":
            state.update(lap=time.perf_counter(), share=fractions.Fraction(run.iteration, 7))
        if flaw == "lost beside a timer":
            untracked[0] += 1
            state.update(lap=time.perf_counter(), share=fractions.Fraction(int(untracked[0])))
        run.step()


class Hooked(chainer_ext.PyHookedModelIterator):
    def step_ops(self):
        return {"loss": self.step}

    def step(self, model, x):
        model["w"] += x * numpy.random.rand()
        return model["w"][0]


class Preview(chainer_ext.Hook):
    def after_step(self, step, last_results):
        numpy.random.seed(None if flaw == "hook that reseeds" else step)


if "hook" in flaw:
    numpy.random.seed(0)
    batches = {"train": [{"x": x} for x in range(10**4)], "validation": [{"x": 1}] * 10**4}
    loop = Hooked({}, "result", state, batches, hook_freq=1, num_epochs=3)
    snapshots = chainer_ext.SnapshotHook(loop, "result", {"model": state})
    late = chainer_ext.IntervalHook([Preview()], 5000, start=1)
    loop.hooks += [chainer_ext.ExpandHook(["train/loss"], 1), late, snapshots]
    loop.epoch_hooks += [chainer_ext.ExpandHook(["validation/loss"], 1, default=0)]
    snapshots.resume()
    loop.iterate(batches)
else:
    with chainer_ext.Run("result") as run:
        plain(run)
