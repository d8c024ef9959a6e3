"""SeededIterator's batches depend on the seed and the position, and on nothing else."""

import copy
import multiprocessing
import pickle
import random
import signal
import sys
import time
from pathlib import Path

import chainer
import numpy
import pytest

import chainer_ext
import harness
from chainer_ext import SeededIterator


class Noisy(chainer.dataset.DatasetMixin):
    def __init__(self, size=7):
        self.size, self.own, self.late = size, numpy.random.default_rng(), None

    def __len__(self):
        return self.size

    def get_example(self, i):
        self.late = self.late or random.Random()
        drawn = numpy.random.rand(), random.random(), self.own.random(), self.late.random()
        return int(i), *drawn, numpy.random.randn()


def take(iterator, count):
    with iterator:
        return [next(iterator) for _ in range(count)]


@pytest.mark.parametrize("options", [{"n_processes": 1}, {"n_processes": 3, "n_prefetch": 4}])
def test_the_batches_are_the_same_with_any_number_of_workers(options):
    assert take(SeededIterator(Noisy(), 3, **options), 9) == take(SeededIterator(Noisy(), 3), 9)


def test_each_example_gets_fresh_numbers_in_each_epoch_and_for_each_seed():
    epochs = [b for seed in (0, 1) for b in take(SeededIterator(Noisy(20), 20, seed=seed), 3)]
    orders = [tuple(example[0] for example in epoch) for epoch in epochs]
    assert len(set(orders)) == 6
    assert all(sorted(order) == list(range(20)) for order in orders)
    numbers = [number for epoch in epochs for example in epoch for number in example[1:]]
    assert len(set(numbers)) == len(numbers)


@pytest.mark.parametrize("n_processes", [0, 2])
def test_the_trainings_own_numbers_are_not_disturbed(n_processes):
    numpy.random.seed(1), random.seed(1)
    expected = numpy.random.rand(), random.random()
    numpy.random.seed(1), random.seed(1)
    take(SeededIterator(Noisy(), 3, n_processes=n_processes), 4)
    assert (numpy.random.rand(), random.random()) == expected


@pytest.mark.parametrize("n_processes", [0, 2])
@pytest.mark.parametrize(("repeat", "batch"), [(True, 3), (True, 16), (False, 3), (False, 7)])
def test_it_counts_as_chainers_iterator_does(repeat, batch, n_processes):
    def trace(iterator):
        names = "epoch", "epoch_detail", "previous_epoch_detail", "is_new_epoch", "current_position"
        rows = []
        with iterator:
            for _ in range(2):
                rows += [
                    [next(iterator, None), *(getattr(iterator, n) for n in names)] for _ in "12345"
                ]
                iterator.reset()
        return rows

    data = list(range(7))
    ours = SeededIterator(data, batch, repeat, False, n_processes=n_processes)
    assert trace(ours) == trace(chainer.iterators.SerialIterator(data, batch, repeat, False))


@pytest.mark.parametrize("n_processes", [0, 2])
def test_a_load_goes_on_after_the_last_batch_given_out(tmp_path, n_processes):
    with SeededIterator(Noisy(), 3, n_processes=n_processes, n_prefetch=3) as iterator:
        first = next(iterator)
        iterator.reset()
        assert next(iterator) != first
        chainer.serializers.save_npz(tmp_path / "saved.npz", iterator)
        twins = [copy.copy(iterator), pickle.loads(pickle.dumps(iterator))]
        expected = [next(iterator) for _ in range(4)]
        for loaded in (iterator, SeededIterator(Noisy(), 3)):
            chainer_ext.load_npz(tmp_path / "saved.npz", loaded)
            twins.append(loaded)
        assert [take(twin, 4) for twin in twins] == [expected] * 4


def test_the_numbers_are_those_that_earlier_releases_drew():
    example = take(SeededIterator(Noisy(), 2, seed=3, n_processes=1), 5)[-1][-1]
    assert example[:3] == (0, 0.8891275678039923, 0.3473522989607205)


def test_the_workers_follow_a_dataset_that_is_replaced():
    with SeededIterator([1] * 8, 2, n_processes=1) as iterator:
        assert [next(iterator), next(iterator)] == [[1, 1]] * 2
        iterator.dataset = [2] * 8
        assert [next(iterator), next(iterator)] == [[2, 2]] * 2
    assert multiprocessing.active_children() == []


def test_an_error_in_a_worker_is_raised_with_its_traceback():
    data = chainer.datasets.TransformDataset([1, 1, 1, 0], lambda x: 1 / x)
    with pytest.raises(ZeroDivisionError) as error:
        take(SeededIterator(data, 2, shuffle=False, n_processes=2), 2)
    assert "1 / x" in str(error.value.__cause__)


@pytest.mark.parametrize(
    "options", [{"batch_size": 0}, {"seed": None}, {"n_processes": -1}, {"n_prefetch": 0.5}]
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be an integer"):
        SeededIterator([1], **{"batch_size": 1, **options})


def test_a_generator_for_each_example_is_refused():
    with pytest.raises(ValueError, match="holds 101 random generators"):
        next(SeededIterator([random.Random(n) for n in range(101)], 1))


@pytest.mark.long
@pytest.mark.parametrize("ranks", [None, pytest.param(2, marks=pytest.mark.mpi)])
def test_an_image_job_that_is_signalled_and_killed_ten_times_matches_the_unbroken_one(
    tmp_path, ranks
):
    command = [*harness.mpiexec(ranks), sys.executable, Path(__file__).with_name("image_job.py")]
    harness.Process([*command, 0], tmp_path / "unbroken").wait(0)
    draw = random.Random(ranks or 0)
    moments = sorted(draw.sample(range(3, 140), 10))
    for number, moment in zip([signal.SIGTERM, signal.SIGKILL] * 5, moments):
        process = harness.Process([*command, 2, moment + 8], tmp_path / "broken")
        # The job waits a few iterations further on, so it cannot finish before the signal comes.
        process.wait_for(rf"^iteration ({'|'.join(map(str, range(moment, 200)))})$")
        time.sleep(draw.uniform(0, 0.02))
        process.signal(number, draw.randrange(ranks or 1))
        (process.cwd / "signalled").touch()
        assert (process.wait() == 75) == (number == signal.SIGTERM), process.output
        (process.cwd / "signalled").unlink()
    last = harness.Process([*command, 2], tmp_path / "broken")
    last.wait(0)
    assert "Resumed from" in last.output
    harness.assert_identical(*(harness.finals(tmp_path / name) for name in ("broken", "unbroken")))
