"""The rows about Manager, CommandsExtension and the hooked loop, in running trainings."""

import functools
import json
import random
import time

import chainer
import contenders as c
import measure
import numpy
import workloads
from contenders import CHAINER, CHAINER_STORED, COPY, DEFLATED, OURS, PLAIN
from measure import ratio, table
from rows_files import compressed_size

import chainer_ext
from chainer_ext._npz import background


def resnet(setting):
    optimizer, out = workloads.resnet_with_adam(setting), setting.folder / "out"
    updater = workloads.trainer_for(optimizer, out, 1).updater
    arrays = {
        k: a for k, a in workloads.state_of(updater).items() if a.dtype.kind == "f" and a.ndim
    }
    path = setting.folder / "state"

    def interrupted():
        took = workloads.signal_to_saved(optimizer, out)
        measure.remove(out)
        return took

    everyone = {**c.everyone(updater, arrays), DEFLATED: c.ours(updater, compression=True)}
    sizes = {name: [] for name in everyone}
    turns = {name: c.saving(one, path, sizes[name]) for name, one in everyone.items()}
    turns[OURS] = interrupted
    peers = [name for name in turns if name not in (OURS, PLAIN, CHAINER, DEFLATED)]
    yield table(
        "ResNet-50 with Adam: from SIGTERM to a durable snapshot",
        "ms",
        setting.interleave(turns, 5, few={CHAINER: 1, **dict.fromkeys([DEFLATED, *peers], 3)}),
        ratio("Manager / plain write", OURS, PLAIN, at_most=1),
        *(ratio(f"{name} / Manager", name, OURS, at_least=1) for name in peers),
        ratio("Chainer's default / Manager", CHAINER, OURS, at_least=50),
        ratio("Chainer's default / ours, both compressed", CHAINER, DEFLATED, at_least=10),
    )
    yield compressed_size("ResNet-50 with Adam: compressed size", sizes)
    turns = {OURS: lambda: _second_pause(optimizer, out), COPY: c.memory_copy(arrays)}
    if c.ASYNC_SAVE in everyone:
        turns[c.ASYNC_SAVE] = c.pausing(everyone[c.ASYNC_SAVE], path)
    yield table(
        "ResNet-50 with Adam: pause for a periodic snapshot",
        "ms",
        setting.interleave(turns, 5),
        ratio("Manager / memory copy", OURS, COPY, at_most=1),
        ratio("torch async_save / Manager", c.ASYNC_SAVE, OURS, at_least=1),
    )

    def resume(folder):
        trainer = workloads.trainer_for(optimizer, folder, 10)
        assert chainer_ext.Manager("bench", trainer).resume()

    manager = c.Contender(lambda folder: workloads.signal_to_saved(optimizer, folder), resume)
    loaders = {OURS: manager, c.READINTO: everyone[PLAIN]}
    loaders.update((n, everyone[n]) for n in (CHAINER_STORED, c.NUMPY, c.TORCH) if n in everyone)
    turns = {name: c.loading(one, setting.folder / name, arrays) for name, one in loaders.items()}
    yield table(
        "ResNet-50 with Adam: resume from the page cache",
        "ms",
        setting.interleave(turns, 5),
        ratio("Manager / readinto", OURS, c.READINTO, at_most=1.3),
        *(ratio(f"{name} / Manager", name, OURS, at_least=1) for name in list(loaders)[2:]),
    )


def _second_pause(optimizer, out):
    """Returns the time between two iterations that have the run's second snapshot between them."""
    began, ended = [], []

    def step(iteration):
        began.append(time.perf_counter())
        background.wait()  # Stands for the training between two snapshots.
        ended.append(time.perf_counter())

    trainer = workloads.trainer_for(optimizer, out, 3, step)
    with chainer_ext.Manager("bench", trainer, trigger=lambda t: t.updater.iteration < 3):
        trainer.run()
    measure.remove(out)
    return (began[2] - ended[1]) * 1e3


def idle(setting, comm=None):
    steps = setting.scaled(10_000, 20)
    optimizer = chainer.optimizers.SGD().setup(chainer.links.Linear(1, 1))
    out, root = setting.folder / "out", comm is None or comm.rank == 0

    def meet():
        # Every rank's trainer makes the folder, so none may run while rank 0 replaces it.
        if comm is not None:
            comm.Barrier()

    def microseconds(attached, answered=0):
        stamps = []
        if root:
            out.mkdir()
            (out / "commands").write_text(json.dumps([_answered(n) for n in range(answered)]))
        meet()

        def step(iteration):
            # The first iterations, which read the file once, are not idle ones.
            if iteration % steps == 10:
                stamps.append(time.perf_counter())

        trainer = workloads.trainer_for(optimizer, out, steps + 11, step)
        if attached:
            trainer.extend(chainer_ext.CommandsExtension())
            with chainer_ext.Manager("bench", trainer, comm=comm):
                trainer.run()
        else:
            trainer.run()
        meet()
        if root:
            measure.remove(out)
        return (stamps[1] - stamps[0]) / steps * 1e6

    turns = {
        "no commands": lambda: microseconds(True) - microseconds(False),
        "10,000 answered commands": lambda: (
            microseconds(True, setting.scaled(10_000, 3)) - microseconds(False)
        ),
    }
    where, limit = ("alone", 10) if comm is None else ("on two ranks", 20)
    yield table(
        f"Manager and CommandsExtension while idle, {where}: added to an iteration",
        "\N{MICRO SIGN}s",
        setting.interleave(turns, 7),
        *(ratio(f"{name}, \N{MICRO SIGN}s", name, at_most=limit) for name in turns),
    )


def _answered(number):
    moment = f"2026-01-05T10:00:00.{number:06d}"
    request = {"created_at": moment, "status": "OPEN", "body": None, "schedule": None}
    response = {"executed_at": moment, "epoch": 0, "iteration": number, "elapsed_time": 1.0}
    response.update(status="SUCCESS", body=None)
    return {"name": "take_snapshot", "request": request, "response": response}


def hooked(setting):
    steps = setting.scaled(20_000, 20)

    class Loop(chainer_ext.PyHookedModelIterator):
        def step_ops(self):
            return {"loss": lambda model, x: done.append(x)}

    done = []
    batches = {"train": [{"x": 0}] * steps, "validation": [{"x": 0}]}

    def microseconds():
        done.clear()
        hooks = [chainer_ext.ExpandHook(["train/loss"], 1)]
        loop = Loop({}, str(setting.folder), None, batches, hook_freq=1, num_epochs=1, hooks=hooks)
        took = measure.milliseconds(loop.iterate, batches)
        assert len(done) == steps
        return took * 1e3 / steps

    name = "a step that does nothing, driven by ExpandHook"
    yield table(
        "The hooked loop's own cost",
        "\N{MICRO SIGN}s",
        setting.interleave({name: microseconds}, 7),
        ratio("a step, \N{MICRO SIGN}s", name, at_most=20),
    )


def throughput(setting):
    period, width = setting.scaled(2, 0.02), setting.scaled(1024, 4)
    layer = chainer.Sequential(chainer.links.Linear(width, width), chainer.functions.relu)
    model = chainer.links.Classifier(layer.repeat(4))
    data = [(numpy.random.rand(width).astype("f4"), numpy.int32(n % 4)) for n in range(1024)]
    start, out = workloads.state_of(model), setting.folder / "out"
    start = {key: array.copy() for key, array in start.items()}

    def iterations_per_second(savefun=None, managed=False):
        chainer.serializers.NpzDeserializer(start).load(model)
        optimizer = chainer.optimizers.Adam(1e-5).setup(model)
        iterator = chainer.iterators.SerialIterator(data, 64)
        updater = chainer.training.StandardUpdater(iterator, optimizer)
        # From the middle of the first period to the middle of the third: two whole periods.
        marks = []

        def stop(trainer):
            if trainer.elapsed_time >= period * (0.5 + 2 * len(marks)):
                marks.append((updater.iteration, time.perf_counter()))
            return len(marks) == 2

        trainer = chainer.training.Trainer(updater, stop, str(out))
        every = chainer.training.triggers.TimeTrigger(period)
        if savefun:
            trainer.extend(chainer.training.extensions.snapshot(savefun=savefun), trigger=every)
        if managed:
            with chainer_ext.Manager("bench", trainer, trigger=(period, "second")):
                trainer.run()
        else:
            trainer.run()
        measure.remove(out)
        (first, began), (last, ended) = marks
        return (last - first) / (ended - began)

    def uncompressed(file, obj):
        chainer.serializers.save_npz(file, obj, compression=False)

    none, stock = "no snapshots", "extensions.snapshot"
    turns = {
        none: iterations_per_second,
        "Manager": lambda: iterations_per_second(managed=True),
        stock: lambda: iterations_per_second(chainer.serializers.save_npz),
        f"{stock}, uncompressed": lambda: iterations_per_second(uncompressed),
    }
    yield table(
        "Training with a 48 MiB snapshot every 2 seconds",
        "iterations/s",
        setting.interleave(turns, 3, few=dict.fromkeys(turns, 3)),
        *(ratio(f"{name} / no snapshots", name, none) for name in list(turns)[1:]),
    )


class _Crops(chainer.dataset.DatasetMixin):
    """Crops, flips, centres and scales an image, as Chainer's ImageNet example does."""

    def __init__(self, side, crop):
        self.images = numpy.random.RandomState(0).randint(0, 256, (64, 3, side, side), numpy.uint8)
        self.mean, self.crop = self.images.mean(axis=0, dtype=numpy.float32), crop

    def __len__(self):
        return 10_000

    def get_example(self, i):
        image = self.images[i % 64].astype(numpy.float32)
        top, left = (random.randint(0, image.shape[1] - self.crop - 1) for _ in range(2))
        if random.randint(0, 1):
            image = image[:, :, ::-1]
        window = numpy.s_[:, top : top + self.crop, left : left + self.crop]
        image = image[window]
        image -= self.mean[window]
        image *= 1 / 255
        return image, numpy.int32(i % 10)


def loader(setting):
    data, batches = _Crops(*setting.scaled((256, 224), (8, 4))), setting.scaled(30, 2)

    def images_per_second(kind):
        with kind(data, 32, n_processes=2) as iterator:
            for _ in range(3):  # The workers start.
                next(iterator)
            took = measure.milliseconds(lambda: [len(next(iterator)) for _ in range(batches)])
        return batches * 32 / took * 1e3

    kinds = chainer_ext.SeededIterator, chainer.iterators.MultiprocessIterator
    ours, stock = (kind.__name__ for kind in kinds)
    turns = {kind.__name__: functools.partial(images_per_second, kind) for kind in kinds}
    yield table(
        "Loading random 224-pixel crops in two workers",
        "images/s",
        setting.interleave(turns, 21),
        ratio(f"{ours} / {stock}", ours, stock, at_least=0.95),
    )
