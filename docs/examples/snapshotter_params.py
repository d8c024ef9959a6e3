import chainer.links as L
import numpy

import chainer_ext

model = L.Linear(4, 2)

# start
snapshotter = chainer_ext.Snapshotter("history", "gap_and_last", 5)
for itr in range(12):
    snapshotter.save_itr_params(itr, {"itr": itr, "model": model, "returns": numpy.ones(3)})

assert snapshotter.load("history")["itr"] == 11
assert snapshotter.load("history", 5)["model"]["W"].shape == (2, 4)

first = L.Linear(4, 2)
snapshotter.load("history", "first", into={"model": first})
# end

assert (first.W.array == model.W.array).all()
