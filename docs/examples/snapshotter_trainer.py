import os

from _model import make_trainer

import chainer_ext

trainer = make_trainer(epochs=8)

# start
snapshotter = chainer_ext.Snapshotter(
    "history", "all", keep_last=2, keep_best=("main/loss", "min", 1), background=True
)
trainer.extend(snapshotter)
snapshotter.restore(trainer)
trainer.run()
# end

kept = {name for name in os.listdir("history") if name.endswith(".npz")}
assert {"itr_7.npz", "itr_8.npz"} <= kept and len(kept) <= 3
