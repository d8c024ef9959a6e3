"""What a run keeps on, or changes in, the objects of Chainer and of the standard library."""

import copy
import functools
import io
import queue
import threading
import types

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from chainer.training import extensions

import rig
from rig import nudged


def test_attributes_of_the_trainer(assert_exact):
    def read(trainer, n):
        trainer.count = getattr(trainer, "count", 0) + 1
        trainer.history.append(n)
        return trainer.count + sum(trainer.history)

    def build(out):
        trainer = rig.trainer(out)
        trainer.history = []
        return nudged(trainer, read)

    assert_exact(build)


def test_attributes_of_a_parameter(assert_exact):
    def read(trainer, n):
        param = rig.model_of(trainer).predictor[0].W
        param.mask[n % 5] += 1
        if n >= 4:
            param.average = getattr(param, "average", 0) * 0.9 + param.array
        return numpy.sum(getattr(param, "average", 0)) + param.mask.sum()

    def build(out):
        trainer = rig.trainer(out)
        rig.model_of(trainer).predictor[0].W.mask = numpy.ones(5)
        return nudged(trainer, read)

    assert_exact(build)


class Scaled(chainer.dataset.DatasetMixin):
    scale = 1.0

    def __init__(self):
        self.base = rig.examples()

    def __len__(self):
        return len(self.base)

    def get_example(self, index):
        x, label = self.base[index]
        return x * numpy.float32(self.scale), label


def test_a_datasets_number_that_hides_a_class_default(assert_exact):
    def build(out):
        data = Scaled()
        trainer = rig.trainer(out, data=data)
        return nudged(trainer, lambda _, n: setattr(data, "scale", 2.0) if n == 4 else 0)

    assert_exact(build)


@pytest.mark.parametrize("is_scripts", [False, True])
@pytest.mark.parametrize("kind", [io.BytesIO, io.StringIO])
def test_a_file_in_memory(assert_exact, kind, is_scripts):
    def build(out):
        state = {"file": kind()} if is_scripts else {}

        def read(trainer, n):
            file = state.setdefault("file", kind())
            file.write(bytes([n]) if kind is io.BytesIO else f"{n}\r\n")
            file.seek(max(file.tell() - n % 2, 0))
            return len(file.getvalue()) + file.tell()

        return nudged(rig.trainer(out), read)

    assert_exact(build)


def test_a_container_that_is_lost_with_an_open_file_is_named(tmp_path, caplog):
    with (tmp_path / "text").open("w") as file:
        for until in (3, 5):
            state, hidden = {}, rig.Seen()
            hidden.append(file)
            trainer = rig.trainer(tmp_path)
            rig.launch(nudged(trainer, lambda *_, s=state, h=hidden: s.update(f=h[0], n=1)), until)
    assert any("is not restored" in it for it in rig.warnings(caplog))


@pytest.mark.parametrize(
    "make", [lambda: F.identity, lambda: functools.partial(F.dropout, ratio=0.1)]
)
def test_a_function_replaced_in_a_sequential(assert_exact, make):
    def read(trainer, n):
        if n == 4:
            rig.model_of(trainer).predictor[1] = make()

    def build(out):
        numpy.random.seed(0)
        model = L.Classifier(chainer.Sequential(L.Linear(3, 5), F.dropout, L.Linear(5, 3)))
        iterator = chainer.iterators.SerialIterator(rig.examples(), 4)
        updater = chainer.training.StandardUpdater(iterator, chainer.optimizers.SGD().setup(model))
        return nudged(chainer.training.Trainer(updater, (16, "iteration"), str(out)), read)

    assert_exact(build)


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (lambda: extensions.ExponentialShift("lr", 0.9), "_rate", 0.5),
        (lambda: extensions.ExponentialShift("lr", 0.9), "_init", 0.5),
        (lambda: extensions.ExponentialShift("lr", 0.9, init=0.2), "_init", 0.5),
        (lambda: extensions.LinearShift("lr", (0.1, 0.01), (0, 16)), "_time_range", (0, 9)),
    ],
)
def test_a_setting_of_chainers_own_extension(assert_exact, make, name, value):
    def build(out):
        trainer, shift = rig.trainer(out), make()
        trainer.extend(shift)
        return nudged(trainer, lambda _, n: setattr(shift, name, value) if n == 4 else 0)

    assert_exact(build)


@pytest.mark.parametrize(
    ("make", "use", "name"),
    [
        (queue.Queue, lambda it, n: it.put(n), "Queue"),
        (queue.SimpleQueue, lambda it, n: it.put(n), "SimpleQueue"),
        (queue.Queue, lambda it, n: it.put(n) or it.get(), None),
        (lambda: functools.lru_cache(lambda n: numpy.random.rand()), lambda it, n: it(n), "lru"),
        (lambda: functools.lru_cache(lambda n: n * n), lambda it, n: it(n), None),
    ],
)
def test_a_queue_and_a_cache_of_random_numbers_are_named(tmp_path, caplog, make, use, name):
    held = make()
    rig.launch(nudged(rig.trainer(tmp_path), lambda _, n: use(held, n)), 3)
    named = [it for it in rig.warnings(caplog) if "The run changes" in it]
    assert [name in it and ".held" in it for it in named] == ([True] if name else [])


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(chainer.iterators.MultiprocessIterator, n_processes=1, shared_mem=1000),
        chainer.iterators.MultithreadIterator,
    ],
)
@pytest.mark.parametrize("is_in_closure", [False, True])
def test_workers_follow_a_datasets_number(assert_exact, make, is_in_closure):
    def build(out):
        scaled, shift = Scaled(), 0.0
        data = chainer.datasets.TransformDataset(scaled, lambda it: (it[0] + shift, it[1]))

        def read(trainer, n):
            nonlocal shift
            if n in (4, 6) and is_in_closure:
                shift = n / 4
            elif n in (4, 6):
                scaled.scale = n / 2

        optimizer = rig.optimizer(rig.trainer(out))
        updater = chainer.training.StandardUpdater(make(data, 4), optimizer)
        return nudged(chainer.training.Trainer(updater, (16, "iteration"), str(out)), read)

    assert_exact(build)


def test_a_tracked_queue_and_a_trainer_that_a_tracked_object_holds(tmp_path):
    def train(out, until=None):
        trainer = rig.trainer(out)
        state = {"trainer": trainer, "queue": queue.Queue()}

        def read(trainer, n):
            trainer.count = getattr(trainer, "count", 0) + 1
            state["queue"].put(n)
            return trainer.count + (state["queue"].get() if state["queue"].qsize() > 3 else 0)

        def prepare(manager):
            manager.track(state=state)
            manager.resume()

        return rig.weights(rig.launch(nudged(trainer, read), until, prepare))

    train(tmp_path / "broken", 6)
    assert train(tmp_path / "broken") == train(tmp_path / "unbroken")


def test_a_librarys_object_of_plain_data(assert_exact):
    def build(out):
        counter = pytest.importorskip("fsspec").Callback()
        return nudged(rig.trainer(out), lambda *_: counter.relative_update() or counter.value)

    assert_exact(build)


def test_a_librarys_object_is_saved_whole_or_not_at_all(tmp_path, caplog):
    def launch(until):
        helper = rig.Helper(count=0, parts={})

        def read(trainer, n):
            helper.count += 1
            helper.parts[n] = rig.Helper()

        rig.launch(nudged(rig.trainer(tmp_path), read), until)
        return helper

    launch(3)
    helper = launch(5)
    assert (helper.count, list(helper.parts)) == (2, [4, 5])
    assert "helper (Helper), which cannot be saved" in rig.warnings(caplog)[0]


def test_a_librarys_object_that_leads_out_of_the_training_is_left_alone(tmp_path, caplog):
    for until in (3, 5):
        client = rig.Helper(_lock=threading.Lock(), _sent=[])
        rig.launch(nudged(rig.trainer(tmp_path), lambda _, n, c=client: c._sent.append(n)), until)
    assert (client._sent, rig.warnings(caplog)) == ([4, 5], [])


def test_a_table_that_gains_rows_is_named(tmp_path, caplog):
    table = pytest.importorskip("pandas").DataFrame({"n": [0]})
    rig.launch(nudged(rig.trainer(tmp_path), lambda _, n: table.loc.__setitem__(n, [n])), 3)
    (warning,) = rig.warnings(caplog)
    assert "table (DataFrame)" in warning


@pytest.mark.parametrize("place", ["copy", "share", "list"])
def test_a_copy_that_the_run_makes_of_its_model(assert_exact, place):
    def build(out):
        kept = types.SimpleNamespace(best=None, all=[])

        def read(trainer, n):
            if n % 5 == 4 and place == "list":
                kept.all.append(copy.deepcopy(rig.model_of(trainer)))
            elif n % 5 == 4:
                kept.best = rig.model_of(trainer).copy(place)
            models = filter(None, [kept.best, *kept.all])
            return sum(param.array.sum() for model in models for param in model.params())

        return nudged(rig.trainer(out), read)

    assert_exact(build)


def test_a_distribution_that_a_link_keeps(assert_exact):
    def read(trainer, n):
        model = rig.model_of(trainer)
        before = getattr(model, "prior", None)
        model.prior = chainer.distributions.Normal(numpy.full(1, n, "f"), numpy.ones(1, "f"))
        return before and before.mean.array[0]

    assert_exact(lambda out: nudged(rig.trainer(out), read))


def test_a_datasets_fraction_and_its_array_of_zeros_beside_a_cache(assert_exact):
    class Cached(Scaled):
        def __init__(self):
            super().__init__()
            self.cache, self.offset = {}, numpy.zeros(3, numpy.float32)

        def get_example(self, index):
            x, label = self.cache.setdefault(index, self.base[index])
            return x * numpy.float32(self.scale) + self.offset, label

    def build(out):
        data = Cached()

        def read(trainer, n):
            data.scale *= 1.01
            data.offset += 0.01

        return nudged(rig.trainer(out, data=data), read)

    assert_exact(build)


def test_types_of_numbers(assert_exact):
    def read(trainer, n):
        model = rig.model_of(trainer)
        before = getattr(model, "kinds", (numpy.dtype("f"), numpy.float32))
        model.kinds = [(numpy.dtype("e"), numpy.float16), (numpy.dtype("i1"), numpy.int8)][n % 2]
        return before[0].itemsize + float(before[1](1.3))

    assert_exact(lambda out: nudged(rig.trainer(out), read))
