"""``SnapshotHook`` on Chainer's links, optimizers and iterators."""

import contextlib
import math

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
import pytest
from chainer import iterators
from chainer.link_hooks import SpectralNormalization
from hooked.rig import Loop, evaluate, hook, lists, send

import chainer_ext
import harness
import rig
from chainer_ext import ChainedOrderSampler, SnapshotError, SnapshotHook, retrieve
from chainer_ext._chainer import saving
from chainer_ext._chainer.saving import collect
from chainer_ext._chainer.state import chainer_parts
from chainer_ext._chainer.state.tracked import restore_iterator
from chainer_ext._state.generators import CudaSeeds

DATA = chainer.datasets.TupleDataset(
    numpy.random.RandomState(0).rand(11, 3).astype("f4"), numpy.arange(11, dtype="i4") % 2
)


class WithLength(iterators.MultiprocessIterator):
    """What edflow makes of a dataset."""

    def __len__(self):
        return math.ceil(len(self.dataset) / self.batch_size)

    def __next__(self):
        return dict(zip("xt", chainer.dataset.concat_examples(super().__next__())))


KINDS = {
    "serial": lambda: iterators.SerialIterator(DATA, 4),
    "random split, own sampler, no repeat": lambda: iterators.SerialIterator(
        chainer.datasets.SubDataset(DATA, 0, 10, numpy.random.permutation(11)),
        4,
        repeat=False,
        order_sampler=iterators.ShuffleOrderSampler(numpy.random.RandomState(1)),
    ),
    "threads": lambda: iterators.MultithreadIterator(DATA, 4, order_sampler=ChainedOrderSampler()),
    "edflow": lambda: WithLength(DATA, 4, n_processes=1, order_sampler=ChainedOrderSampler()),
}


class Network(Loop):
    """Its evaluation, carelessly, drops out and updates the batch statistics as well."""

    def __init__(self, out, width=4, spare=False, optimizer=None, num_epochs=2):
        super().__init__(num_epochs=num_epochs)
        numpy.random.seed(0)
        self.model = chainer.Sequential(
            L.Linear(width), L.BatchNormalization(width), F.dropout, L.Linear(2)
        )
        if spare:
            self.model[0].add_param("spare", 1, initializer=0)
        self.optimizer = (optimizer or chainer.optimizers.Adam(0.1)).setup(self.model)
        self.count = numpy.zeros(1)
        self.objects = {"optimizer": self.optimizer, "model": self.model, "count": self.count}
        self.snapshots = SnapshotHook(self, out, self.objects, 99)
        self.hooks += [hook(before_epoch=self.decay), self.snapshots]
        self.epoch_hooks.append(evaluate())
        self.noise = lambda: 0

    def decay(self, epoch):
        self.optimizer.alpha *= 0.5

    def loss(self, model, x, t):
        loss = F.softmax_cross_entropy(model(x + numpy.float32(self.noise())), t)
        super().loss(model, None)
        if self.get_split() == "train":
            self.count += 1
            self.optimizer.update(lambda: loss)
        return loss

    def state(self):
        values = {**saving.collect(self.model), **saving.collect(self.optimizer, "optimizer/")}
        return {key: array.copy() for key, array in saving.as_arrays(values).items()}

    def go(self, kind="serial"):
        self.snapshots.resume()
        batches = {"train": KINDS[kind](), "validation": KINDS[kind]()}
        try:
            self.iterate(batches)
        finally:
            for split in batches.values():
                split.finalize()
        return self.state()

    def interrupt(self, at, kind="serial"):
        self.actions[at] = send
        with pytest.raises(SystemExit):
            self.go(kind)
        return self


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_iterator_resumes_bit_for_bit(tmp_path, caplog, kind):
    expected = Network(tmp_path / "unbroken").go(kind)
    for at in range(12) if kind == "serial" else (1, 4, 7):
        Network(tmp_path / str(at)).interrupt(at, kind)
        harness.assert_identical(Network(tmp_path / str(at)).go(kind), expected)
    assert rig.warnings(caplog) == []


def test_a_split_that_starts_over_after_a_resume_takes_the_unbroken_runs_order(tmp_path):
    def launch(out, at=None):
        loop = Loop(hooks=[])
        loop.loss = lambda model, x: Loop.loss(loop, model, x.tolist())
        snapshots = SnapshotHook(loop, tmp_path / out, {})
        twice = hook(
            after_step=lambda _, results: results["train"]() and retrieve(results, "train")
        )
        loop.hooks += [twice, snapshots]
        loop.actions[at] = send
        train = iterators.SerialIterator(range(8), 4, False, order_sampler=ChainedOrderSampler())
        snapshots.resume()
        with contextlib.suppress(SystemExit):
            loop.iterate({"train": train})
        return loop.ran

    assert launch("out", 4) + launch("out") == launch("unbroken")


def test_a_chainer_iterator_that_cannot_be_reset_or_counted_is_told_what_it_lacks():
    class Endless(chainer.dataset.Iterator):
        pass

    with pytest.raises(TypeError, match=r"Give Endless a reset\(\) method, and either __len__"):
        Loop().iterate({"train": Endless()})


def test_a_signal_before_the_parameters_exist_resumes_bit_for_bit(tmp_path):
    early = Network(tmp_path / "out")
    early.step_ops = lambda: send() or {}
    with pytest.raises(SystemExit):
        early.go()
    assert (tmp_path / "out/snapshot_step_0.npz").exists()
    harness.assert_identical(Network(tmp_path / "out").go(), Network(tmp_path / "unbroken").go())


def test_recurrent_state_and_spectral_normalization_resume_bit_for_bit(tmp_path):
    def launch(out, at=None):
        network = Network(tmp_path / out)
        network.hooks.remove(network.snapshots)
        lstm, last = L.LSTM(None, 3), L.Linear(2).add_hook(SpectralNormalization())
        network.model = chainer.Sequential(lstm, last)
        network.optimizer.setup(network.model)
        objects = {"model": network.model, "optimizer": network.optimizer}
        network.snapshots = SnapshotHook(network, tmp_path / out, objects)
        cut = hook(before_step=lambda *_: lstm.h is not None and lstm.h.unchain_backward())
        network.hooks += [network.snapshots, cut, hook(before_epoch=lambda _: lstm.reset_state())]
        return network.go() if at is None else network.interrupt(at)

    expected = launch("unbroken")
    for at in (1, 4):
        launch(str(at), at)
        harness.assert_identical(launch(str(at)), expected)


def test_stock_chainer_reads_the_model_from_a_snapshot(tmp_path):
    trained = Network(tmp_path)
    trained.go()
    for load in (chainer.serializers.load_npz, chainer_ext.load_npz):
        model = Network(tmp_path).model
        load(str(tmp_path / "snapshot_step_6.npz"), model, path="model/")
        harness.assert_identical(
            saving.as_arrays(saving.collect(model)), saving.as_arrays(saving.collect(trained.model))
        )


def test_an_edit_of_the_script_wins_unless_the_run_had_changed_that_value(tmp_path, caplog):
    Network(tmp_path).interrupt(1)
    edited = Network(tmp_path, optimizer=chainer.optimizers.Adam(0.7, beta1=0.5))
    edited.snapshots.resume()
    assert (edited.optimizer.alpha, edited.optimizer.beta1) == (0.05, 0.5)
    assert "optimizer.beta1 is now 0.5" in caplog.text


@pytest.mark.parametrize(
    ("saved", "now", "message"),
    [
        ({}, lambda: {"width": 5}, "shape"),
        ({}, lambda: {"spare": True}, "it has no model/./spare"),
        ({"spare": True}, dict, "it has model/./spare, which this model lacks"),
        ({}, lambda: {"optimizer": chainer.optimizers.SGD()}, "Adam in the file and SGD here"),
    ],
)
def test_objects_that_do_not_fit_are_refused_and_nothing_changes(tmp_path, saved, now, message):
    Network(tmp_path, **saved).interrupt(1)
    other = Network(tmp_path, **now())
    before = other.state()
    with pytest.raises(SnapshotError, match=message):
        other.snapshots.resume()
    harness.assert_identical(other.state(), before)
    assert (other.count, other.get_global_step()) == (0, 0)


def test_another_number_of_examples_is_refused(tmp_path):
    Network(tmp_path).interrupt(1)
    other = Network(tmp_path)
    other.snapshots.resume()
    with pytest.raises(SnapshotError, match="11 examples in the file and 10 here"):
        other.iterate({"train": iterators.SerialIterator(DATA[:10], 4)})


def test_an_optimizer_needs_a_link_and_brings_it_along(tmp_path):
    optimizer = chainer.optimizers.SGD()
    with pytest.raises(ValueError, match=r"setup\(link\)"):
        SnapshotHook(Loop(), tmp_path, {"optimizer": optimizer}).resume()
    links = L.Linear(1, 1), L.Linear(1, 1)
    for link in links:
        loop = Loop()
        loop.hooks.append(SnapshotHook(loop, tmp_path, {"optimizer": optimizer.setup(link)}))
        loop.hooks[-1].resume()
        loop.iterate(lists())
    assert rig.weights(links[0]) == rig.weights(links[1])


def test_a_generator_that_can_only_be_seeded_resumes_bit_for_bit(tmp_path, monkeypatch):
    """A stand-in for CuPy's: this shows only that we reseed at places that a resume repeats."""
    device, drawn = numpy.random.RandomState(), rig.Seen()

    class Seeded:
        is_active = True

        def __init__(self, params, seeds, is_yet_to_fork):
            assert isinstance(seeds, CudaSeeds)
            self.reseed = device.seed
            self.observe = self.close = self.warnings = list

    def noisy(out):
        device.seed()
        network = Network(tmp_path / out)
        network.noise = lambda: drawn.append(device.rand()) or drawn[-1]
        return network

    monkeypatch.setattr(chainer_parts, "CudaRandom", Seeded)
    expected = noisy("unbroken").go()
    assert len(set(drawn[:6])) == 6
    for at in range(1, 7):
        noisy(str(at)).interrupt(at)
        harness.assert_identical(noisy(str(at)).go(), expected)


def test_an_iterator_is_restored_although_its_dataset_has_grown():
    data = list(range(4))
    fresh, running = (chainer.iterators.SerialIterator(data, 2) for _ in range(2))
    data += [4, 5]
    running.reset()
    restore_iterator(fresh, collect(running))
    assert [next(fresh) for _ in range(2)] == [next(running) for _ in range(2)]
