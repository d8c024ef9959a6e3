"""The row about a tracked replay buffer, beside pickle."""

import collections
import pickle

import measure
import numpy
from measure import ratio, table

import chainer_ext
from chainer_ext._npz import background

OURS, PICKLE = "Run", "pickle"


def transitions(setting):
    count, out = setting.scaled(1_000_000, 300), setting.folder / "out"
    states = [row.copy() for row in numpy.random.rand(count + 1, 4).astype("f4")]
    buffer, title = collections.deque(maxlen=count), "A buffer of a million transitions"
    with chainer_ext.Run(out, trigger=(1, "iteration"), keep=0) as run:
        run.track(buffer=buffer)
        run.resume()
        buffer.extend(
            {"state": states[n], "action": n % 4, "reward": n / 7, "next_state": states[n + 1]}
            for n in range(count)
        )

        def pause():
            took = measure.milliseconds(run.step)
            background.wait()
            return took

        growth = measure.growth_of_peak(pause)
        turns = {OURS: pause, PICKLE: lambda: measure.milliseconds(pickle.dumps, buffer)}
        samples = setting.interleave(turns, 2, few=dict.fromkeys(turns, 2))
    against = ratio("ours / pickle.dumps", OURS, PICKLE, at_most=0.5)
    yield table(f"{title}: pause for a save", "ms", samples, against)

    size = (out / "trainer_snapshot.npz").stat().st_size / measure.MIB
    samples = {"peak extra memory": [growth], "file": [size]}
    against = ratio("peak / file", "peak extra memory", "file", at_most=4)
    yield table(f"{title}: memory for a save", "MiB", samples, against)

    pickled, loaded = pickle.dumps(buffer), []
    buffer.clear()
    states.clear()

    def resume():
        with chainer_ext.Run(out, is_snapshot=False) as run:
            run.track(buffer=buffer)
            took = measure.milliseconds(run.resume)
        assert len(buffer) == count
        buffer.clear()
        return took

    def unpickle():
        took = measure.milliseconds(lambda: loaded.append(pickle.loads(pickled)))
        loaded.clear()
        return took

    samples = setting.interleave({OURS: resume, PICKLE: unpickle}, 2, few={OURS: 2, PICKLE: 2})
    against = ratio("ours / pickle.loads", OURS, PICKLE, at_most=1.5)
    yield table(f"{title}: resume", "ms", samples, against)
