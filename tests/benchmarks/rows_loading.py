"""The row about the exact loaders, on the augmentation of Chainer's ImageNet example."""

import ctypes
import functools
import random

import chainer
import measure
import numpy
from measure import ratio, table
from PIL import Image

import chainer_ext
from chainer_ext._chainer import loaders

OURS, STOCK = "SeededIterator", "MultiprocessIterator"
SELF_SEEDING = "MultiprocessIterator, dataset seeds itself"
EXACT = "MultiprocessIterator, made exact"
IMAGES, BATCH = 64, 32


class Crops(chainer.dataset.DatasetMixin):
    """Crops, flips, centres and scales the image that ``read`` gives as float32."""

    def __init__(self, read, crop):
        self.read, self.crop = read, crop
        self.mean = numpy.mean([read(i) for i in range(IMAGES)], axis=0)

    def __len__(self):
        return 10_000

    def get_example(self, i):
        image = self.read(i % IMAGES)
        top, left = (random.randint(0, image.shape[1] - self.crop - 1) for _ in range(2))
        if random.randint(0, 1):
            image = image[:, :, ::-1]
        window = numpy.s_[:, top : top + self.crop, left : left + self.crop]
        image = image[window]
        image -= self.mean[window]
        image *= 1 / 255
        return image, numpy.int32(i % 10)


class SelfSeedingCrops(Crops):
    """The floor: any loader that is repeatable has to seed both generators for each example."""

    def get_example(self, i):
        numpy.random.seed(numpy.array([i, 1, 2, 3], numpy.uint32))
        random.seed(int(i))
        return super().get_example(i)


def _keep_freed_memory():
    """Without this, a round is twice as slow if glibc happens to give each image's pages back."""
    trim_threshold, mmap_threshold = -1, -3  # From malloc.h.
    ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def loader(setting):
    _keep_freed_memory()
    side, crop = setting.scaled((256, 224), (8, 4))
    # Enlarged noise, because plain noise would take longer to decode than a photograph.
    noise = numpy.random.RandomState(0).randint(0, 256, (IMAGES, 32, 32, 3), numpy.uint8)
    paths = [str(setting.folder / f"{number}.jpg") for number in range(IMAGES)]
    for pixels, path in zip(noise, paths):
        Image.fromarray(pixels).resize((side, side)).save(path)
    files = chainer.datasets.ImageDataset(paths)
    arrays = numpy.array(files[:], numpy.uint8)
    yield _compare(setting, "JPEG files", files.get_example, crop)
    yield _compare(setting, "arrays in memory", lambda i: arrays[i].astype(numpy.float32), crop)


def _made_exact(*args, **kwargs):
    iterator = chainer.iterators.MultiprocessIterator(*args, **kwargs)
    loaders.adopt(iterator)  # As a run does.
    return iterator


def _compare(setting, source, read, crop):
    batches = setting.scaled(30, 2)

    def images_per_second(kind, data):
        with kind(data, BATCH, n_processes=2) as iterator:
            for _ in range(3):  # The workers start.
                next(iterator)
            took = measure.milliseconds(lambda: [len(next(iterator)) for _ in range(batches)])
        return batches * BATCH / took * 1e3

    contenders = {
        OURS: (chainer_ext.SeededIterator, Crops(read, crop)),
        EXACT: (_made_exact, Crops(read, crop)),
        STOCK: (chainer.iterators.MultiprocessIterator, Crops(read, crop)),
        SELF_SEEDING: (chainer.iterators.MultiprocessIterator, SelfSeedingCrops(read, crop)),
    }
    turns = {name: functools.partial(images_per_second, *one) for name, one in contenders.items()}
    return table(
        f"Random 224-pixel crops of {source}, in two workers",
        "images/s",
        setting.interleave(turns, 21),
        ratio(f"{OURS} / {STOCK}", OURS, STOCK, at_least=0.95),
        ratio(f"made exact / {STOCK}", EXACT, STOCK, at_least=0.95),
        ratio(f"a dataset that seeds itself / {STOCK}", SELF_SEEDING, STOCK),
    )
