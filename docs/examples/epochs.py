import chainer
import chainer.links as L
import numpy

import chainer_ext

numpy.random.seed(0)
x = numpy.random.randn(100, 4).astype(numpy.float32)
labels = x.argmax(axis=1).astype(numpy.int32)
model = L.Classifier(L.Linear(4, 4))
optimizer = chainer.optimizers.MomentumSGD(0.1).setup(model)

# start
state = {"order": None}
with chainer_ext.Run("result") as run:
    run.track(model=model, optimizer=optimizer, state=state)
    run.resume()
    while run.iteration < 100 and not run.stopped:
        batch = run.iteration % 5
        if batch == 0:  # An epoch begins.
            state["order"] = numpy.random.permutation(100)
            optimizer.lr *= 0.9
        rows = state["order"][batch * 20 : batch * 20 + 20]
        optimizer.update(model, x[rows], labels[rows])
        run.step()
# end

assert run.iteration == 100
