"""Chainer's updaters for several GPUs, and other state that is only on a GPU."""

import collections
import contextlib
import multiprocessing
import signal
import sys

import chainer
import chainer.functions as F
import numpy
import pytest
from chainer import training
from chainer.backends import cuda

import chainer_ext
import harness
import rig
from rig import clear_first, scripted_updater

pytestmark = pytest.mark.gpu


class Net(rig.Net):
    def forward(self, x):
        return self[1](F.dropout(self[0](x)))


@pytest.fixture(autouse=True)
def with_dropout(monkeypatch):
    monkeypatch.setattr(rig, "Net", Net)
    # Chainer refuses to fork once CUDA is in use, as it is here. With one device it does not fork.
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: "spawn")


@pytest.fixture
def two_devices():
    if cuda.cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two CUDA devices")


def seed(*devices):
    """Leave CuPy's generators as a new process has them after the script's seeding."""
    cuda.cupy.random.reset_states()
    for device in devices:
        with cuda.Device(device):
            cuda.cupy.random.seed(device)


def test_parallel_updater_resumes_exactly_with_dropout_on_both_devices(tmp_path, two_devices):
    def parallel(iterator, main):
        seed(0, 1)
        return training.ParallelUpdater(iterator, main, devices={"main": 0, "other": 1})

    rig.assert_exact(tmp_path, lambda out: rig.trainer(out, parallel), rig.weights)


def multiprocess(devices):
    def make(iterator, main):
        iterators = [iterator] * len(devices)
        with pytest.warns(UserWarning, match="lr is changed"):
            return training.updaters.MultiprocessParallelUpdater(iterators, main, devices=devices)

    return make


@pytest.mark.parametrize("is_seeded_by_script", [True, False])
def test_multiprocess_updater_on_one_device_resumes_exactly_though_its_model_moves_late(
    tmp_path, monkeypatch, caplog, is_seeded_by_script
):
    monkeypatch.setenv("CUPY_SEED", "7")

    def build(out):
        seed(*[0] * is_seeded_by_script)
        return rig.trainer(out, multiprocess([0]))

    rig.assert_exact(tmp_path, build, rig.weights)
    assert "not be exact" not in caplog.text


def test_multiprocess_updater_on_two_devices_says_at_the_start_that_it_is_not_exact(
    tmp_path, caplog, two_devices
):
    seed()
    trainer = rig.trainer(tmp_path, multiprocess([0, 1]))
    with chainer_ext.Manager("t", trainer), pytest.raises(InterruptedError):
        signal.raise_signal(signal.SIGTERM)  # It ends at the first safe point, before the fork.
        trainer.run()
    assert "MultiprocessParallelUpdater's workers keep iterators" in caplog.text
    assert cuda.cupy.random._generator._random_states == {}


def on_gpu(kind):
    def make(iterator, main):
        seed(0)
        updater = kind(iterator, main, device=0)
        updater.converter = lambda batch, _=None: chainer.dataset.concat_examples(batch, 0)
        return updater

    return make


def test_accumulated_gradients_on_a_gpu_are_restored(tmp_path):
    updater = on_gpu(scripted_updater(clear_first))
    rig.assert_exact(tmp_path, lambda out: rig.trainer(out, updater), rig.weights)


def test_a_plain_loop_with_tracked_gpu_arrays_resumes_exactly(tmp_path):
    def train(out, until=None):
        seed(0)
        numpy.random.seed(0)
        model = rig.model().to_device(0)
        optimizer = chainer.optimizers.MomentumSGD().setup(model)
        iterator = chainer_ext.SeededIterator(rig.examples(), 4)
        total, recent = cuda.cupy.zeros(1, "f"), collections.deque(maxlen=3)
        with contextlib.suppress(InterruptedError), chainer_ext.Run(out) as run:
            run.track(optimizer=optimizer, iterator=iterator, total=total, recent=recent)
            run.resume()
            while run.iteration < 8:
                optimizer.update(model, *chainer.dataset.concat_examples(next(iterator), 0))
                recent.append(model.loss.array)
                total += sum(recent)
                if run.iteration == until:
                    signal.raise_signal(signal.SIGTERM)
                run.step(loss=model.loss)
        return rig.weights(model), total.get().tolist()

    train(tmp_path / "broken", 4)
    assert train(tmp_path / "broken") == train(tmp_path / "unbroken")


def test_with_reseeding_off_the_scripts_own_numbers_are_kept_and_a_warning_says_so(
    tmp_path, monkeypatch, caplog
):
    plain = rig.trainer(tmp_path / "plain", on_gpu(training.StandardUpdater))
    plain.run()
    monkeypatch.setenv("CHAINER_EXT_NO_CUDA_RESEED", "1")
    managed = rig.launch(rig.trainer(tmp_path / "managed", on_gpu(training.StandardUpdater)))
    assert rig.weights(managed) == rig.weights(plain)
    assert "CHAINER_EXT_NO_CUDA_RESEED is set, so a resume is not exact" in caplog.text


def test_check_passes_a_training_on_a_gpu(tmp_path):
    words = ["check", "--iterations", "3", "--", *harness.job_command(device=0)]
    harness.Process([sys.executable, "-m", "chainer_ext", *words], tmp_path).wait(0)
