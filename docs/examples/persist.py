import numpy
import pandas
from _model import make_trainer

import chainer_ext

trainer = make_trainer()

# start training
persist = chainer_ext.Persist("model", increment=True, dataset="toy")
persist.track_best("main/loss", "min", keep=3)
trainer.extend(persist)
trainer.run()
persist(labels=["north", "east", "south", "west"])
# end training

# start reading
checker = chainer_ext.Checker("model@1", allow_pickle=True)
history = pandas.DataFrame(checker.training_info)
model = checker.model
chainer_ext.load_npz("model@1/checkpoints/loss_1.npz", model)
# end reading

assert checker.describe["dataset"] == "toy" and checker["labels"][0] == "north"
assert len(history) == 30 and checker.checkpoints.files == ["loss_1", "loss_2", "loss_3"]
assert model.predictor(numpy.ones((1, 4), numpy.float32)).shape == (1, 4)
