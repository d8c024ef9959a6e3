import chainer
import numpy

import chainer_ext

images = numpy.random.RandomState(0).rand(64, 3, 12, 12).astype(numpy.float32)


# start
def crop(image):
    top, left = numpy.random.randint(5, size=2)
    return image[:, top : top + 8, left : left + 8]


dataset = chainer.datasets.TransformDataset(images, crop)
iterator = chainer_ext.SeededIterator(dataset, batch_size=16, seed=0, n_processes=2)
# end

alone = chainer_ext.SeededIterator(dataset, batch_size=16, seed=0)
for _ in range(6):
    assert numpy.array_equal(next(iterator), next(alone))
iterator.finalize()
