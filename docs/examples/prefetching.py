import chainer
import numpy

import chainer_ext


def add_noise(example):
    x, label = example
    return x + numpy.float32(numpy.random.normal(0, 0.1)), label


def train(out, iterations):
    numpy.random.seed(0)
    x = numpy.random.randn(50, 4).astype(numpy.float32)
    clean = chainer.datasets.TupleDataset(x, x.argmax(axis=1).astype(numpy.int32))
    model = chainer.links.Classifier(chainer.links.Linear(4, 4))
    optimizer = chainer.optimizers.SGD(0.1).setup(model)
    # start
    dataset = chainer.datasets.TransformDataset(clean, add_noise)
    iterator = chainer.iterators.MultiprocessIterator(dataset, batch_size=16, n_processes=2)
    updater = chainer.training.StandardUpdater(iterator, optimizer)
    trainer = chainer.training.Trainer(updater, (iterations, "iteration"), out=out)
    with chainer_ext.Manager("noisy", trainer) as manager:
        manager.resume()
        trainer.run()
    # end
    return model.predictor.W.array


if __name__ == "__main__":
    train("resumed", 5)
    assert numpy.array_equal(train("resumed", 12), train("unbroken", 12))
