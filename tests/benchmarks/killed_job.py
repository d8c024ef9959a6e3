"""A training with the Manager's defaults, whose iterations mostly sleep. SIGALRM makes it raise.

Arguments: the folder, the number of iterations, the seconds that each takes, and the model: the
width of one dense layer, or "resnet".
"""

import hashlib
import os
import signal
import sys
import time
from pathlib import Path

import chainer
import numpy
import workloads

import chainer_ext

out, iterations, seconds, kind = sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), sys.argv[4]
rank = int(os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or 0)


def step(iteration):
    began = time.monotonic()
    if iteration == 0:  # This gives Adam its moments.
        for param in params:
            param.grad = numpy.sin(param.array)
        optimizer.update()
    for param in params:
        param.array.flat[numpy.random.randint(param.size)] += 1
    time.sleep(max(began + seconds - time.monotonic(), 0))
    if rank == 0:
        print(os.getpid(), iteration, began, time.monotonic(), file=steps, flush=True)


signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
Path(f"{out}.pid{rank}").write_text(str(os.getpid()))
numpy.random.seed(0)
model = workloads.resnet() if kind == "resnet" else chainer.links.Linear(int(kind), int(kind))
params, optimizer = list(model.params()), chainer.optimizers.Adam().setup(model)
trainer = workloads.trainer_for(optimizer, out, iterations, step)
with open(out + ".steps", "a") as steps, chainer_ext.Manager("bench", trainer) as manager:
    manager.resume()
    trainer.run()
if rank == 0:
    digests = [hashlib.sha256(param.array).hexdigest() for param in params]
    Path(out + ".weights").write_text(" ".join(digests))
