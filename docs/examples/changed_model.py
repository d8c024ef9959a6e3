"""Start a model that has a new last layer from the weights of an earlier run."""

import chainer
import chainer.links as L

import chainer_ext


class Net(chainer.Chain):
    def __init__(self, classes):
        super().__init__()
        with self.init_scope():
            self.hidden = L.Linear(4, 8)
            self.head = L.Linear(8, classes)


earlier = Net(classes=3)
chainer_ext.save_npz("model.npz", earlier)

# start
model = Net(classes=10)  # The file is from a Net with 3 classes.
chainer_ext.load_npz("model.npz", model, ignore_names=["head/W", "head/b"])
# end
assert (model.hidden.W.array == earlier.hidden.W.array).all()
