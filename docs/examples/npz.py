import chainer
import numpy
from _model import make_trainer

import chainer_ext

trainer = make_trainer()
model = trainer.updater.get_optimizer("main").target

# start: savefun
trainer.extend(chainer.training.extensions.snapshot(savefun=chainer_ext.save_npz))
# end: savefun
trainer.run()
trained = model.predictor.W.array.copy()

# start: link
chainer_ext.save_npz("model.npz", model)
chainer_ext.load_npz("model.npz", model)

# Only the model, out of a trainer's snapshot.
chainer_ext.load_npz("result/snapshot_iter_30", model, path="updater/model:main/")
# end: link
assert numpy.array_equal(model.predictor.W.array, trained)

# start: background
future = chainer_ext.save_npz("model.npz", model, background=True)
model.predictor.W.array *= 2  # The file gets the weights as they were at the call.
future.result()  # Waits until the file is durable, or raises the write's error.
# end: background
assert numpy.array_equal(numpy.load("model.npz")["predictor/W"], trained)

# start: dict
chainer_ext.save_npz("data.npz", {"x": numpy.arange(3.0), "step": 7})

everything = {}  # An empty dict receives new arrays.
chainer_ext.load_npz("data.npz", everything)

wanted = {"x": numpy.empty(3), "step": 0}  # Any other is filled in place.
chainer_ext.load_npz("data.npz", wanted)
# end: dict
assert everything["x"].tolist() == wanted["x"].tolist() == [0, 1, 2]
assert everything["step"] == wanted["step"] == 7
