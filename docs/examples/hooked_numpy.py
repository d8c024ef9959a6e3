import numpy as np

from chainer_ext import CommandsHook, ExpandHook, PyHookedModelIterator, SnapshotHook
from chainer_ext.demo import load_digits


class SGD:
    def __init__(self, lr):
        self.hyperparam = {"lr": lr}  # What `set lr=...` changes.


class Softmax(PyHookedModelIterator):
    def step_ops(self):
        return {"accuracy": self.step}

    def step(self, model, x, t):
        x = x + rng.normal(0, 0.1, x.shape)
        scores = np.exp(x @ model["W"])
        error = scores / scores.sum(axis=1, keepdims=True) - np.eye(10)[t]
        model["W"] -= optimizer.hyperparam["lr"] * x.T @ error / len(x)
        return np.mean(scores.argmax(axis=1) == t)


x, t = load_digits()
batches = [{"x": x[at : at + 100], "t": t[at : at + 100]} for at in range(0, 1500, 100)]
datasets = {"train": batches, "validation": []}
model, optimizer, rng = {"W": np.zeros((64, 10))}, SGD(lr=0.5), np.random.default_rng(0)

loop = Softmax({"num_steps": 200}, "result", model, datasets, hook_freq=1)
snapshots = SnapshotHook(loop, "result", {"model": model, "rng": rng}, interval=50)
loop.hooks += [
    ExpandHook(["train/accuracy"], 1),
    snapshots,
    CommandsHook(loop, "result", optimizer),
]
snapshots.resume()
loop.iterate({"train": batches})
print("accuracy:", np.mean((x[1500:] @ model["W"]).argmax(axis=1) == t[1500:]))
