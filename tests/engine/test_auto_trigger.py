"""The "auto" trigger saves as often as is nearly free, and a save disturbs nothing."""

import sys
import types

import chainer
import numpy
import pytest

import chainer_ext
import harness
from chainer_ext._engine import clocks
from chainer_ext._npz import background
from chainer_ext._store.record import Record
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore


@pytest.fixture
def clock(monkeypatch):
    """Replaces the timers' clock with one that the test moves."""
    fake = types.SimpleNamespace(now=0.0, thread_time=lambda: 0.0)
    fake.monotonic = lambda: fake.now
    monkeypatch.setattr(clocks, "time", fake)
    return fake


def times_of_saves(clock, costs, size):
    timer, times = clocks.AutoTimer(), []
    for cost in costs:
        while not timer():
            clock.now += 1
        times.append(clock.now)
        timer.start()
        assert not timer(), "It must not fire while its save is in flight."
        timer.note_save(cost, size)
    return times


@pytest.mark.parametrize(
    ("cost", "size", "interval"),
    [(0.001, 1e3, 5), (0.25, 1e3, 25), (0.25, 300e6, 150), (30, 1e3, 600), (0.1, 1e10, 600)],
)
def test_the_interval_is_the_shortest_within_both_limits(clock, cost, size, interval):
    times = times_of_saves(clock, [cost] * 12, size)
    assert times[-1] - times[-2] == interval


def test_the_first_saves_come_sooner_unless_they_are_slow(clock):
    assert times_of_saves(clock, [0.1] * 8, 300e6) == [5, 10, 20, 40, 80, 160, 310, 460]
    clock.now = 0
    assert times_of_saves(clock, [10] * 3, 300e6) == [5, 105, 210]


def test_one_slow_save_does_not_put_off_the_next(clock):
    assert times_of_saves(clock, [0.01, 0.01, 4, 0.01], 1e3) == [5, 10, 15, 20]


@pytest.mark.parametrize(
    ("save_cost", "pause", "interval"),
    [(0, 0.001, 1), (0, 0.045, 5), (0.6, 0.045, 9), (3, 0.045, 45)],
)
def test_refreshes_take_the_time_that_the_saves_leave(clock, save_cost, pause, interval):
    saves = clocks.AutoTimer()
    saves.note_save(save_cost, 300e6)
    timer = clocks.RefreshTimer(saves)
    for seconds in (10 * pause, pause):
        with timer.measuring():
            clock.now += seconds
        assert timer.interval == pytest.approx(interval)
        assert not timer()
    clock.now += interval * 1.001
    assert timer()


class Updater(chainer.training.StandardUpdater):
    """Each iteration takes a batch, and one second of the clock."""

    def __init__(self, clock, iterator):
        super().__init__(iterator, chainer.optimizers.SGD().setup(chainer.links.Linear(2, 2)))
        self.tick, self.batches = lambda: setattr(clock, "now", clock.now + 1), []

    def update_core(self):
        background.wait()
        self.tick()
        self.batches.append(next(self.get_iterator("main")))


def train(clock, out, iterations, iterator=None, **options):
    updater = Updater(clock, iterator or chainer.iterators.SerialIterator(range(10), 2))
    trainer = chainer.training.Trainer(updater, (iterations, "iteration"), str(out))
    with chainer_ext.Manager("auto", trainer, **options):
        trainer.run()
    return updater.batches


def test_it_is_the_managers_default_and_status_shows_its_cost(clock, tmp_path):
    train(clock, tmp_path, 17)
    kept = [*tmp_path.glob("older/*.npz"), *sorted(tmp_path.glob("*.npz"))]
    assert sorted(int(numpy.load(path)["updater/iteration"]) for path in kept) == [5, 10, 15, 17]
    status = harness.Process([sys.executable, "-m", "chainer_ext", "status", "."], tmp_path)
    status.wait(0)
    assert "every 5 s (auto), which takes 0.00% of the time and writes 0.00 MB/s" in status.output
    assert "a crash would lose up to 1 s, and a lost machine up to 5 s" in status.output


@pytest.mark.parametrize(
    ("refresh_interval", "shown"),
    [(None, "crash would lose up to 9 s"), (60, "crash would lose up to 9 s"), ("1", "damaged")],
)
def test_status_promises_no_more_than_a_snapshots_notes_do(tmp_path, cli, refresh_interval, shown):
    notes = {"auto": {"interval": 9, "cost": 0, "size": 1, "refresh_interval": refresh_interval}}
    options = SaveOptions("trainer_snapshot.npz")
    SnapshotStore(tmp_path).save({}, Record("run", 1, notes=notes), options)
    assert shown in cli("status", tmp_path)[1] + cli("ls", tmp_path)[1]


def test_a_failed_save_is_tried_again(clock, tmp_path, monkeypatch, caplog):
    from chainer_ext._store import snapshot_store

    write, failures = snapshot_store.write_npz, [OSError("no disk")]

    def fail_once(*args, **kwargs):
        if failures:
            raise failures.pop()
        return write(*args, **kwargs)

    monkeypatch.setattr(snapshot_store, "write_npz", fail_once)
    train(clock, tmp_path, 13)
    assert "no disk" in caplog.text
    assert numpy.load(tmp_path / "trainer_snapshot.previous.npz")["updater/iteration"] in (10, 11)


class Counted(chainer.dataset.DatasetMixin):
    """Adds a byte to a file for each example that any process loads."""

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return 100

    def get_example(self, i):
        with open(self.path, "ab") as file:
            file.write(bytes([i]))
        return i


def subclass_of(kind):
    class Own(kind):
        def serialize(self, serializer):
            super().serialize(serializer)

    return Own


THREADS, PROCESSES = chainer.iterators.MultithreadIterator, chainer.iterators.MultiprocessIterator


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (THREADS, {}),
        (subclass_of(THREADS), {}),
        (PROCESSES, {"n_processes": 1, "shared_mem": 100}),
        (subclass_of(PROCESSES), {"n_processes": 1, "shared_mem": 100}),
        (chainer_ext.SeededIterator, {"n_processes": 1}),
    ],
)
def test_a_save_throws_away_no_prefetched_batch(clock, tmp_path, kind, options):
    iterator = kind(Counted(tmp_path / "loaded"), 2, **options)
    batches = train(clock, tmp_path / "out", 10, iterator, trigger=(1, "iteration"))
    loaded = list((tmp_path / "loaded").read_bytes())
    assert len(loaded) == len(set(loaded))
    assert sorted(loaded[:20]) == sorted(i for batch in batches for i in batch)
