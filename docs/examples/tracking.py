import collections

import numpy
from _model import make_trainer

import chainer_ext

trainer = make_trainer()
weights = trainer.updater.get_optimizer("main").target.predictor.W

# start
ema = numpy.zeros_like(weights.array)
losses = collections.deque(maxlen=10)


def follow(trainer):
    ema[...] = 0.9 * ema + 0.1 * weights.array
    losses.append(float(trainer.observation["main/loss"].array))


trainer.extend(follow)
with chainer_ext.Manager("digits", trainer) as manager:
    manager.track(ema=ema, losses=losses)
    manager.resume()
    trainer.run()
# end

assert len(losses) == 10 and ema.any()
