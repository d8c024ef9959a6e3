import numpy
from _model import make_trainer

import chainer_ext

trainer = make_trainer()
optimizer = trainer.updater.get_optimizer("main")


def diverge(trainer):
    """Stands for a rate that is too high."""
    if trainer.updater.iteration == 14 and optimizer.lr > 0.03:
        optimizer.target.predictor.W.array.fill(numpy.nan)


trainer.extend(diverge, priority=1000)

# start
trainer.extend(chainer_ext.CommandsExtension(on_nan=["rollback", "set lr*=0.5"]))
with chainer_ext.Manager("run", trainer, trigger=(1, "epoch")) as manager:
    manager.resume()
    trainer.run()
# end

assert (trainer.updater.iteration, optimizer.lr) == (30, 0.025)
