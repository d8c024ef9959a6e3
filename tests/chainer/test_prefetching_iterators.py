"""Chainer's own prefetching iterators are exact once a run has adopted them."""

import contextlib
import copy
import multiprocessing
import os
import pickle
import random
import runpy
import signal
import sys
import threading
import warnings
from pathlib import Path

import chainer
import numpy
import psutil
import pytest
from chainer.iterators import MultiprocessIterator, MultithreadIterator, SerialIterator

import chainer_ext
import harness
from chainer_ext._chainer.loaders import adopt, restart

JOB = Path(__file__).with_name("loader_job.py")
loader_job = runpy.run_path(str(JOB))


class Processes(MultiprocessIterator):
    """A subclass, as scripts write them."""

    def __init__(self, *args, n_processes=2, **options):
        super().__init__(*args, n_processes=n_processes, n_prefetch=3, **options)

    def __next__(self):
        return super().__next__()

    def serialize(self, serializer):
        super().serialize(serializer)


both_kinds = pytest.mark.parametrize("kind", [Processes, MultithreadIterator])


def noisy(size=7):
    own = numpy.random.default_rng()
    return chainer.datasets.TransformDataset(
        range(size), lambda i: (i, numpy.random.rand(), random.random(), own.random())
    )


def adopted(kind, *args, seed=0, **options):
    numpy.random.seed(seed)
    iterator = kind(*args, **options)
    adopt(iterator)
    adopt(iterator)
    return iterator


def take(iterator, count):
    with iterator:
        return [next(iterator) for _ in range(count)]


def start(tmp_path, method):
    env = {"PYTHONPATH": str(Path(harness.__file__).parent)}
    process = harness.Process([sys.executable, JOB, method, 2], tmp_path, env)
    process.wait_for("^waiting")
    return process, psutil.Process(process.popen.pid).children(recursive=True)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@both_kinds
@pytest.mark.parametrize("repeat", [True, False])
@pytest.mark.parametrize(
    "order",
    [{}, {"shuffle": False}, {"order_sampler": lambda *_: numpy.random.choice(7, 5)}],
    ids=["shuffled", "in order", "own sampler"],
)
def test_it_gives_serial_iterators_batches_through_resets_and_changes(kind, repeat, order):
    def trace(kind):
        rows = []
        with adopted(kind, list(range(7)), 2, repeat, **order) as iterator:
            for step in range(24):
                rows.append([next(iterator, None), numpy.random.rand(), iterator.is_new_epoch])
                rows.append([iterator.epoch_detail, iterator.previous_epoch_detail])
                if step % 6 == 5:
                    iterator.reset()
                if step in (7, 18):
                    iterator.batch_size = step - 4
                if step == 12:
                    iterator.dataset = list(range(10, 17))
        return rows

    assert trace(kind) == trace(SerialIterator)


def test_the_scripts_seed_decides_the_numbers_and_the_workers_do_not():
    expected = take(adopted(Processes, noisy(), 3), 6)
    assert take(adopted(Processes, noisy(), 3, n_processes=1, maxtasksperchild=2), 6) == expected
    assert take(adopted(MultithreadIterator, noisy(), 3, n_threads=3), 6) == expected
    runs = [adopted(Processes, noisy(), 3, shuffle=False, seed=s) for s in (0, 1, None, None)]
    numbers = [n for run in runs for batch in take(run, 4) for row in batch for n in row[1:]]
    assert len(set(numbers)) == len(numbers)


def test_shards_with_the_same_seed_get_other_numbers():
    shards = chainer.datasets.split_dataset(noisy(8), 4)
    first, second = (take(adopted(Processes, shard, 4), 1)[0] for shard in shards)
    assert {row[1] for row in first}.isdisjoint(row[1] for row in second)


def test_threads_load_only_a_dataset_that_draws_no_numbers(caplog):
    def threads_used(draw):
        data = chainer.datasets.TransformDataset(
            range(9), lambda _: (threading.get_ident(), draw())
        )
        return take(adopted(MultithreadIterator, data, 1), 3)[-1][0][0] != threading.get_ident()

    assert threads_used(int) and not caplog.text
    assert not threads_used(random.random)
    assert caplog.text.count("use MultiprocessIterator") == 1


@both_kinds
def test_an_iterator_that_has_given_a_batch_goes_on_from_there(kind):
    iterator = kind(list(range(20)), 2, shuffle=False)
    assert next(iterator) == [0, 1]
    adopt(iterator)
    assert take(iterator, 2) == [[2, 3], [4, 5]]
    assert multiprocessing.active_children() == []


@both_kinds
def test_its_files_and_chainers_load_into_each_other(tmp_path, kind):
    def make():
        return kind(list(range(7)), 3, order_sampler=chainer_ext.ChainedOrderSampler())

    for saved, loaded in [(adopted(make), make()), (make(), adopted(make))]:
        next(saved)
        chainer.serializers.save_npz(tmp_path / "saved.npz", saved)
        chainer_ext.load_npz(tmp_path / "saved.npz", loaded)
        assert take(loaded, 6) == take(saved, 6)


@pytest.mark.parametrize("kind", [MultiprocessIterator, MultithreadIterator])
def test_a_copy_goes_on_from_the_same_place(kind):
    iterator = adopted(kind, list(range(20)), 2)
    next(iterator)
    twins = [copy.deepcopy(iterator), pickle.loads(pickle.dumps(iterator))]
    assert [take(twin, 3) for twin in twins] == [take(iterator, 3)] * 2


def test_a_restart_gives_the_workers_the_dataset_as_it_is_now():
    data = [1] * 8
    iterator = adopted(Processes, data, 2)
    next(iterator)
    data[:] = [2] * 8
    restart(iterator)
    assert take(iterator, 1) == [[2, 2]]


def test_large_and_odd_arrays_come_back_whole_and_writable():
    big = numpy.arange(1 << 20).reshape(1024, -1)
    data = [big[:2], big[::-1], big.T, numpy.broadcast_to(1.0, 3), numpy.array([None]), big[:0]]
    (batch,) = take(adopted(Processes, data, 6, shuffle=False), 1)
    assert all(map(numpy.array_equal, batch, data))
    assert all(array.flags.writeable and array.flags.c_contiguous for array in batch)


def test_a_stalled_dataset_gives_chainers_warning():
    data = chainer.datasets.TransformDataset([0], lambda _: threading.Event().wait())
    with pytest.raises(MultiprocessIterator.TimeoutWarning), warnings.catch_warnings():
        warnings.simplefilter("error", MultiprocessIterator.TimeoutWarning)
        take(adopted(Processes, data, 1, dataset_timeout=0.01), 1)


def test_a_killed_worker_is_replaced(caplog):
    expected = take(adopted(Processes, noisy(40), 3), 9)
    iterator = adopted(Processes, noisy(40), 3)
    first = next(iterator)
    for worker in multiprocessing.active_children():
        os.kill(worker.pid, signal.SIGKILL)
    assert [first, *take(iterator, 8)] == expected
    assert "killed by signal 9" in caplog.text


def test_an_example_that_always_kills_its_worker_raises():
    data = chainer.datasets.TransformDataset([3], os._exit)
    with pytest.raises(RuntimeError, match=r"exited with status 3.* failed 3 times"):
        take(adopted(Processes, data, 1), 1)


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_signal_to_every_process_lets_the_job_save_and_end(tmp_path, method):
    process, children = start(tmp_path, method)
    for child in children:
        child.terminate()
    process.signal(signal.SIGTERM)
    (tmp_path / "go").touch()
    process.wait(75)
    assert "New workers" not in process.output
    assert harness.read_npz(tmp_path / "result/trainer_snapshot.npz")["updater/iteration"] == 2


def test_a_script_that_leaves_its_workers_running_exits(tmp_path):
    source = "import chainer_ext\nkept = chainer_ext.SeededIterator([7], 1, n_processes=1)\n"
    process = harness.start_script(tmp_path, source + "print(next(kept))")
    process.wait(0)
    assert "[7]" in process.output


def test_workers_end_with_a_parent_that_is_killed(tmp_path):
    process, children = start(tmp_path, "fork")
    assert children
    process.signal(signal.SIGKILL)
    harness.wait_until(lambda: all(map(has_ended, children)), "the workers to end", 20)


@both_kinds
def test_a_training_and_its_evaluation_resume_exactly(tmp_path, kind):
    def launch(out, stop=None, **options):
        def interrupt(trainer):
            if trainer.updater.iteration == stop:
                signal.raise_signal(signal.SIGTERM)

        trainer = loader_job["build"](tmp_path / out, kind)
        trainer.extend(interrupt)
        manager = chainer_ext.Manager("job", trainer, **options)
        with contextlib.suppress(InterruptedError), manager:
            manager.resume()
            trainer.run()
        return loader_job["result"](trainer)

    expected = launch("unbroken")
    for stop in (5, 6, 11, 12):
        launch("broken", stop, trigger=(2, "iteration"))
    assert launch("broken") == expected


@pytest.mark.mpi
def test_a_synchronized_iterator_gives_all_ranks_the_same_order(tmp_path):
    source = """
import chainer_ext, chainer, chainermn, numpy
from chainer_ext._chainer.loaders import adopt
from chainermn.iterators import create_synchronized_iterator

comm = chainermn.create_communicator("naive")
data = numpy.arange(7, dtype="f")
seeded = chainer_ext.SeededIterator(data, 3, seed=comm.rank, n_processes=comm.rank)
stock = chainer.iterators.MultiprocessIterator(data, 3, n_processes=1)
for iterator in [create_synchronized_iterator(inner, comm) for inner in (seeded, stock)]:
    adopt(iterator)
    seen = [float(x) for _ in range(7) for x in next(iterator)]
    assert comm.mpi_comm.allgather(seen) == [seen, seen]
    assert sorted(seen[7:14]) == list(data) and seen[:7] != seen[7:14]
"""
    harness.start_script(tmp_path, source, 2).wait(0)


@both_kinds
def test_workers_follow_a_small_array_that_changes_in_place(kind):
    gains = numpy.ones(2)
    iterator = adopted(kind, chainer.datasets.TransformDataset(range(9), lambda _: gains.sum()), 2)
    assert [next(iterator), next(iterator)] == [[2, 2], [2, 2]]
    gains[1] = 5
    assert take(iterator, 1) == [[6, 6]]


def test_threads_give_way_when_a_late_example_draws_a_number(caplog):
    def batches():
        data = chainer.datasets.TransformDataset(range(8), lambda i: i == 5 and numpy.random.rand())
        return take(adopted(MultithreadIterator, data, 2, shuffle=False), 4), numpy.random.rand()

    drawn, next_number = batches()
    assert drawn[2][1] and batches() == (drawn, next_number)
    assert next_number == numpy.random.RandomState(0).rand()
    assert "loaded without threads" in caplog.text
