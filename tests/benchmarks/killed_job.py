"""A training with 10 MB of state and the Manager's defaults, whose iterations mostly sleep.

Arguments: the folder, the number of iterations, the seconds that each takes, and the model's width.
"""

import hashlib
import os
import sys
import time

import chainer
import numpy

import chainer_ext

out, iterations, seconds, width = sys.argv[1], int(sys.argv[2]), *map(float, sys.argv[3:])


class Updater(chainer.training.StandardUpdater):
    def update_core(self):
        began = time.monotonic()
        if self.iteration % 10 == 0:
            super().update_core()
        time.sleep(max(began + seconds - time.monotonic(), 0))
        print(os.getpid(), self.iteration, began, time.monotonic(), file=steps, flush=True)


numpy.random.seed(0)
model = chainer.links.Classifier(chainer.links.Linear(int(width), int(width)))
data = [(numpy.random.rand(int(width)).astype("f4"), numpy.int32(n % 4)) for n in range(64)]
updater = Updater(chainer.iterators.SerialIterator(data, 8), chainer.optimizers.Adam().setup(model))
trainer = chainer.training.Trainer(updater, (iterations, "iteration"), out)
with open(out + ".steps", "a") as steps, chainer_ext.Manager("bench", trainer) as manager:
    manager.resume()
    trainer.run()
with open(out + ".weights", "w") as file:
    file.write(hashlib.sha256(model.predictor.W.array).hexdigest())
