"""What the run changes in a dataset comes back, and what the dataset only caches is left out."""

import functools
import itertools
import multiprocessing
import random

import chainer
import numpy
import pytest

import chainer_ext
import rig
from rig import nudged

long = pytest.mark.long
LOADERS = [
    chainer.iterators.SerialIterator,
    functools.partial(chainer.iterators.MultiprocessIterator, n_processes=1, shared_mem=1000),
]


@pytest.fixture(autouse=True)
def with_a_lower_limit(monkeypatch):
    monkeypatch.setattr("chainer_ext._state.caches.SAVED_BYTES", 100_000)


class Data(chainer.dataset.DatasetMixin):
    """Each of its attributes moves the inputs. It also keeps a cache."""

    def __init__(self):
        self.x, self.labels = rig.examples()._datasets
        self.table = numpy.zeros((30_000, 3), numpy.float32)
        self.counts = numpy.zeros(7, int)
        self.order = list(range(20)) * 6
        self.rows = [(numpy.zeros(3, "f"), object()) for _ in range(120)]
        self.names = dict.fromkeys(range(120), 0)
        self.subset, self.level, self.is_flipped = None, 0, False
        self.transform = rig.Helper(_offset=0.0)
        self.cache, self.loaded = {}, 0

    def __len__(self):
        return 20

    def get_example(self, i):
        i = self.order[i] if self.subset is None else self.subset[i]
        if i not in self.cache:
            self.cache[i] = numpy.ones(10_000, "f")
            self.loaded += 1
        assert self.loaded == len(self.cache)
        x = self.x[i] + self.table[i] + self.rows[i][0] + self.transform._offset
        x = x + (self.counts[i % 7] + self.names[i] + self.level) / 8
        return (-x if self.is_flipped else x).astype("f"), self.labels[i]


CHANGES = {
    "labels": lambda data, n: numpy.copyto(data.labels, (data.labels + 1) % 3),
    "large array": lambda data, n: data.table[:20].fill(n / 8),
    "zeros": lambda data, n: data.counts.put(n % 7, n),
    "long list": lambda data, n: random.Random(n).shuffle(data.order),
    "long dict": lambda data, n: data.names.update(dict.fromkeys(range(9), n)),
    "new list": lambda data, n: setattr(data, "subset", [(i * n) % 20 for i in range(20)]),
    "integer": lambda data, n: setattr(data, "level", n),
    "flag": lambda data, n: setattr(data, "is_flipped", not data.is_flipped),
    "library's transform": lambda data, n: setattr(data.transform, "_offset", n / 8),
}


def with_loader(out, data, loader=LOADERS[0]):
    def updater(_, optimizer):
        return chainer.training.StandardUpdater(loader(data, 4), optimizer)

    return rig.trainer(out, updater)


def changing(out, change, loader=LOADERS[0]):
    data = Data()
    return nudged(with_loader(out, data, loader), lambda _, n: change(data, n) if n % 5 == 4 else 0)


@pytest.mark.parametrize(
    "name",
    [pytest.param(it, marks=() if it in ("long list", "large array") else long) for it in CHANGES],
)
@pytest.mark.parametrize("loader", [LOADERS[0], pytest.param(LOADERS[1], marks=long)])
def test_a_change_beside_a_cache_comes_back_without_the_cache(tmp_path, assert_exact, name, loader):
    assert_exact(lambda out: changing(out, CHANGES[name], loader))
    untouched = rig.launch(changing(tmp_path / "untouched", lambda *_: None, loader))
    assert rig.weights(untouched) != rig.weights(
        rig.launch(changing(tmp_path / "plain", CHANGES[name], loader))
    )
    assert (tmp_path / "plain/trainer_snapshot.npz").stat().st_size < 500_000


@long
def test_examples_that_cannot_be_saved_are_stored_by_their_positions(assert_exact):
    def shuffle(data, n):
        random.Random(n).shuffle(data.rows)
        data.rows[0] = numpy.ones(3, "f"), None

    assert_exact(lambda out: changing(out, shuffle))


def test_a_transform_that_changes_the_examples_in_place_resumes_exactly(tmp_path):
    def shift(example):
        example[0][...] += 0.125
        return example

    def build(out):
        rows = [(x.copy(), label) for x, label in rig.examples(120)]
        return rig.trainer(out, data=chainer.datasets.TransformDataset(rows, shift), length=40)

    rig.assert_exact(tmp_path, build, stops=[7, 32])


@long
def test_an_array_too_large_to_copy_resumes_but_cannot_go_back_to_before_its_change(tmp_path):
    def build(out):
        data = Data()
        data.table = numpy.zeros((1 << 20, 3), "f")
        return nudged(rig.trainer(out, data=data), lambda _, n: n == 4 and data.table.fill(1))

    rig.assert_exact(tmp_path, build, stops=[6])
    rig.send(tmp_path / "back", "rollback to iteration 0 at iteration 6")
    rig.launch(build(tmp_path / "back"))
    (response,) = rig.responses(tmp_path / "back")
    assert response["status"] == "FAILURE"
    assert "too large to keep a copy" in str(response)


STORE = {}


def load_by_a_global(dataset, i):
    if i not in STORE:
        STORE[i] = dataset.load(i)
    return STORE[i]


def load_by_an_alias(dataset, i):
    slots = dataset.slots
    if slots[i] is None:
        slots[i] = dataset.load(i)
    return slots[i]


def load_into_an_array(dataset, i):
    if not dataset.has[i]:
        dataset.block[i], dataset.has[i] = dataset.load(i), True
    return dataset.block[i]


def load_all_at_once(dataset, i):
    if not dataset.is_loaded:
        dataset.every, dataset.is_loaded = list(map(dataset.load, range(20))), True
    return dataset.every[i]


class Images(chainer.dataset.DatasetMixin):
    """It caches a large image that depends on ``size``, and then augments it."""

    def __init__(self, fetch):
        self.fetch, self.base = fetch, rig.examples()
        self.resize(1)

    def __len__(self):
        return 20

    def resize(self, size):
        STORE.clear()
        self.size, self.slots, self.every, self.is_loaded = size, [None] * 20, None, False
        if self.fetch is load_into_an_array:
            self.block, self.has = numpy.zeros((20, 30_000), "f"), numpy.zeros(20, bool)

    def load(self, i):
        return numpy.full(30_000, self.size / 8, "f")

    def get_example(self, i):
        x, label = self.base[i]
        return x + self.fetch(self, i)[:3] * numpy.float32(random.random()), label


@pytest.mark.parametrize(
    "fetch", [load_by_a_global, load_by_an_alias, load_into_an_array, load_all_at_once]
)
def test_a_cache_is_left_out_and_starts_empty_after_a_rollback(tmp_path, assert_exact, fetch):
    def build(out):
        random.seed(0)
        data = Images(fetch)
        return nudged(rig.trainer(out, data=data), lambda _, n: n % 5 == 4 and data.resize(n))

    assert_exact(build)
    assert (tmp_path / "plain/trainer_snapshot.npz").stat().st_size < 100_000


class Counting(Data):
    calls = 0

    def get_example(self, i):
        self.calls += 1
        self.counts[i % 7] += 1
        x, label = super().get_example(i)
        return x / self.calls, label


@long
def test_what_every_load_counts_is_state(assert_exact):
    assert_exact(lambda out: nudged(rig.trainer(out, data=Counting()), lambda *_: 0))


class Remembering(chainer.dataset.DatasetMixin):
    """What it fills in as it loads is no cache: a vocabulary, and the last few examples."""

    def __init__(self):
        self.base, self.words, self.recent, self.labels = rig.examples(), {}, [], None

    def __len__(self):
        return 20

    def get_example(self, i):
        if self.labels is None:
            self.labels = numpy.array([label for _, label in self.base])
        if i % 7 not in self.words:
            self.words[i % 7] = len(self.words)
        self.recent.append(self.base[i][0])
        return sum(self.recent[-3:]) / (3 + self.words[i % 7]), self.labels[i]


def test_a_small_cache_is_saved_as_it_may_be_state(assert_exact):
    def build(out):
        data = Remembering()
        return nudged(rig.trainer(out, data=data), lambda _, n: data.labels.put(n, n % 3))

    assert_exact(build)


def test_a_rollback_empties_an_lru_cache(assert_exact):
    def build(out):
        data, scale = rig.examples(), [1]
        load = functools.lru_cache(lambda i: (data[i][0] / scale[0], data[i][1]))

        def resize(trainer, n):
            if n == 9:
                scale[0] = 2
                load.cache_clear()

        cached = chainer.datasets.TransformDataset(list(range(20)), load)
        return nudged(rig.trainer(out, data=cached), resize)

    assert_exact(build)


def test_the_test_for_a_random_cache_leaves_no_trace(tmp_path):
    def build():
        random.seed(0)
        return rig.trainer(tmp_path, data=Images(load_into_an_array))

    stock = build()
    stock.run()
    assert rig.weights(rig.launch(build())) == rig.weights(stock)


class RandomCache(Data):
    def get_example(self, i):
        if i not in self.cache:
            self.cache[i] = self.x[i] * numpy.float32(numpy.random.rand())
        return self.cache[i], self.labels[i]


@long
def test_threads_keep_a_cache_of_random_results_but_processes_refuse_it(tmp_path):
    threads = chainer.iterators.MultithreadIterator
    rig.assert_exact(tmp_path, lambda out: with_loader(out, RandomCache(), threads))
    with pytest.raises(ValueError, match="caches a random result"):
        rig.launch(trainer := with_loader(tmp_path / "processes", RandomCache(), LOADERS[1]))
    assert trainer.updater.iteration == 0


@pytest.mark.parametrize("ramps_up", [True, False])
def test_processes_refuse_a_transform_whose_count_changes_the_examples(tmp_path, ramps_up):
    class Noise:
        def __init__(self):
            self.calls = 0

        def __call__(self, example):
            self.calls += 1
            return example[0] + random.random() * (self.calls if ramps_up else 1), example[1]

    data = chainer.datasets.TransformDataset(rig.examples(), Noise())
    trainer = with_loader(tmp_path, data, LOADERS[1])
    if ramps_up:
        with pytest.raises(ValueError, match=r"changes Noise\.calls"):
            rig.launch(trainer)
    else:
        assert rig.launch(trainer, 2).updater.iteration == 2


def gets_a_new_librarys_transform(data, n):
    data.transform = rig.Helper(_offset=n)


def gains_a_librarys_model(data, n):
    data.teacher = rig.Helper()


def sets_a_shared_number(data, n):
    data.strength.value = n


def reads_a_stream(data, n):
    next(data.stream)


def changes_a_table(data, n):
    data.frame["n"] += 1


@pytest.mark.parametrize(
    "change",
    [
        gets_a_new_librarys_transform,
        gains_a_librarys_model,
        sets_a_shared_number,
        reads_a_stream,
        changes_a_table,
    ],
)
def test_a_change_that_cannot_be_saved_is_refused(tmp_path, change):
    def build():
        data = Data()
        data.stream, data.strength = itertools.count(), multiprocessing.Value("i")
        if change is changes_a_table:
            data.frame = pytest.importorskip("pandas").DataFrame({"n": range(5)})
        return rig.at(rig.trainer(tmp_path, data=data), 4, lambda: change(data, 4))

    rig.launch(build(), 6)
    with pytest.raises(chainer_ext.SnapshotError, match=r"cannot give back main\.dataset\."):
        rig.launch(build())


def test_a_table_that_an_extension_and_a_transform_share_is_refused(tmp_path):
    def build():
        table = pytest.importorskip("pandas").DataFrame({"n": range(5)})
        data = chainer.datasets.TransformDataset(rig.examples(), lambda it: (it, table)[0])
        return rig.at(rig.trainer(tmp_path, data=data), 4, lambda: table.__iadd__(1))

    rig.launch(build(), 6)
    with pytest.raises(chainer_ext.SnapshotError, match=r"cannot give back .*table"):
        rig.launch(build())


class Cached(chainer.dataset.DatasetMixin):
    """Its cache is too large to be saved for its size alone."""

    def __init__(self):
        self.x, self.labels = rig.examples()._datasets
        self.cache = {}

    def __len__(self):
        return 20

    def get_example(self, i):
        if i not in self.cache:
            self.cache[i] = numpy.resize(self.load(i), 10_000)
        return self.cache[i][:3].copy(), self.labels[i]

    def load(self, i):
        return self.x[i]

    def blank(self, i):
        self.cache[i] = numpy.zeros(10_000, "f")


class Taught(Cached):
    def load(self, i):
        return self.predict(self.x[i : i + 1]).array[0]


class Mixed(Cached):
    def get_example(self, i):
        self.cache[len(self.cache)] = numpy.resize(self.x[i], 10_000)
        return self.x[i] + self.cache[numpy.random.randint(len(self.cache))][:3], self.labels[i]


class Worn(Cached):
    def get_example(self, i):
        super().get_example(i)
        image = self.cache[i]
        image += numpy.random.rand()
        return image[:3].copy(), self.labels[i]


class Normalised(Cached):
    def get_example(self, i):
        super().get_example(i)
        image = self.cache[i]
        image -= 0.1
        return image[:3].copy(), self.labels[i]


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (Cached, lambda data, n: data.blank(n)),
        (Taught, lambda data, n: None),
        (Mixed, lambda data, n: None),
        (Worn, lambda data, n: None),
        (Normalised, lambda data, n: None),
    ],
)
def test_a_large_cache_that_would_be_filled_otherwise_is_saved(assert_exact, kind, change):
    def build(out):
        trainer = rig.trainer(out, data=(data := kind()))
        if kind is Taught:
            data.predict = rig.model_of(trainer).predictor.forward
        return nudged(trainer, lambda _, n: change(data, n))

    assert_exact(build)


class Large(Cached):
    def __init__(self):
        super().__init__()
        self.table = numpy.zeros((200_000, 3), "f")
        self.records = [{"shift": 0} for _ in range(1000)]

    def get_example(self, i):
        return self.x[i] + self.table[12_347] + self.records[777]["shift"], self.labels[i]


def write_one_row(data, n):
    data.table[12_347] = n / 8


def write_one_record(data, n):
    data.records[777]["shift"] = n // 2


@pytest.mark.parametrize("write", [write_one_row, write_one_record])
def test_one_item_of_a_large_array_or_list_comes_back(tmp_path, write):
    def build(out):
        return nudged(rig.trainer(out, data=(data := Large())), lambda _, n: write(data, n))

    rig.assert_exact(tmp_path, build)


def test_one_item_that_a_plain_loop_writes_comes_back(tmp_path):
    for end in 3, 4:
        data = Large()
        with chainer_ext.Run(tmp_path) as run:
            run.track(batches=chainer.iterators.SerialIterator(data, 4))
            run.resume()
            while run.iteration < end:
                data.table[12_347] += 1
                run.step()
    assert data.table[12_347, 0] == 4


class Streamed(Cached):
    def __init__(self, path, read):
        super().__init__()
        path.write_text("".join(f"{n}\n" for n in range(7)))
        self.file, self.read = path.open(), read

    def get_example(self, i):
        if not (line := self.read(self.file)):
            self.file.seek(0)
        return self.x[i] + int(line or 0), self.labels[i]


def test_a_dataset_reads_on_in_its_file(tmp_path, assert_exact):
    def build(out):
        data = Streamed(tmp_path / "lines.txt", lambda file: file.readline())
        return nudged(rig.trainer(out, data=data), lambda *_: 0)

    assert_exact(build)


def test_a_file_that_cannot_tell_its_position_is_refused(tmp_path):
    def build():
        return rig.trainer(tmp_path, data=Streamed(tmp_path / "lines", lambda it: next(it, "")))

    rig.launch(build(), 7)
    with pytest.raises(chainer_ext.SnapshotError, match="position in the file"):
        rig.launch(build())


def test_an_lru_cache_of_the_models_outputs_is_refused(tmp_path):
    def build():
        model = rig.model_of(trainer := rig.trainer(tmp_path))
        label = functools.lru_cache(lambda i: model(*rig.examples()._datasets).array)
        return nudged(trainer, lambda _, n: label(n % 3))

    rig.launch(build(), 7)
    with pytest.raises(chainer_ext.SnapshotError, match="label"):
        rig.launch(build())
