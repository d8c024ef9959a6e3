import chainer
import chainer.links as L
import numpy

import chainer_ext

numpy.random.seed(0)
x = numpy.random.randn(100, 4).astype(numpy.float32)
dataset = chainer.datasets.TupleDataset(x, x.argmax(axis=1).astype(numpy.int32))
model = L.Classifier(L.Linear(4, 4))
optimizer = chainer.optimizers.Adam().setup(model)
iterator = chainer_ext.SeededIterator(dataset, 20)

# start
with chainer_ext.Run("result") as run:
    run.track(model=model, optimizer=optimizer, iterator=iterator)
    run.resume()
    while iterator.epoch < 20 and not run.stopped:
        loss = model(*chainer.dataset.concat_examples(next(iterator)))
        model.cleargrads()
        loss.backward()
        optimizer.update()
        run.step(loss=loss)
# end

assert run.iteration == 100
