"""A run that is interrupted and resumed ends where the unbroken one does, bit for bit."""

import functools
import os
import random
import signal
import sys

import chainer
import chainer.functions as F
import chainer.link_hooks
import chainer.links as L
import numpy
import pytest
from chainer import training
from chainer.training import extensions

import chainer_ext
import harness
import job
import rig

RUNS = int(os.environ.get("CHAINER_EXT_RESUME_RUNS", "1"))


def run(trainer, interrupt_at=None, trigger=None):
    def interrupt(trainer):
        if trainer.updater.iteration == interrupt_at:
            signal.raise_signal(signal.SIGTERM)

    trainer.extend(interrupt, trigger=lambda trainer: True, call_before_training=True)
    with chainer_ext.Manager("test", trainer, trigger=trigger) as manager:
        manager.resume()
        numpy.random.rand()  # What a script draws here must not count twice.
        trainer.run()
    return job.fingerprint(trainer)


def assert_exact(make, tmp_path, stops=(0, 1, 7, 10, 11, 25)):
    plain = make(tmp_path / "unbroken")
    numpy.random.rand()
    plain.run()
    for stop in stops:
        with pytest.raises(InterruptedError):
            run(make(tmp_path / "broken"), stop, trigger=(4, "iteration"))
    harness.assert_identical(run(make(tmp_path / "broken")), job.fingerprint(plain))
    return plain


def small(out, optimizer=None, data=None, dtype=numpy.float32, first=None, **iterator):
    numpy.random.seed(0)
    with chainer.using_config("dtype", dtype):
        model = L.Classifier(
            chainer.Sequential(first() if first else L.Linear(6, 5), L.Linear(5, 3))
        )
    if data is None:
        data = [(x.astype(dtype), y) for x, y in job.dataset(80, 0)]
    optimizer = (optimizer or chainer.optimizers.MomentumSGD(0.1)).setup(model)
    kind = iterator.pop("kind", chainer.iterators.SerialIterator)
    updater = training.StandardUpdater(kind(data, 8, **iterator), optimizer)
    trainer = training.Trainer(updater, (3, "epoch"), out=str(out))
    trainer.extend(extensions.LogReport(trigger=(3, "iteration")))
    return trainer


@pytest.mark.parametrize("iterator", ["serial", "thread", "process"])
@pytest.mark.slow
def test_each_iterator_resumes_exactly(tmp_path, iterator):
    assert_exact(lambda out: job.build(out, iterator=iterator), tmp_path)


@pytest.mark.parametrize("dtype", [numpy.float16, numpy.float64])
def test_a_parameter_keeps_the_dtype_that_the_first_forward_pass_gave_it(tmp_path, dtype):
    class Lazy(L.Linear):
        def forward(self, x):
            with chainer.using_config("dtype", x.dtype):
                return super().forward(x)

    assert_exact(lambda out: small(out, dtype=dtype, first=lambda: Lazy(None, 5)), tmp_path)


def test_interrupting_every_iteration_changes_nothing(tmp_path):
    assert_exact(lambda out: job.build(out, epochs=2), tmp_path, stops=range(21))


def test_early_stopping_stops_at_the_same_iteration(tmp_path):
    def make(out):
        return job.build(out, early_stopping=True, epochs=50)

    plain = assert_exact(make, tmp_path, stops=range(1, 18))
    assert plain.updater.epoch < 50
    again = make(tmp_path / "broken")
    harness.assert_identical(run(again), job.fingerprint(plain))


@pytest.mark.parametrize(
    "shift",
    [
        lambda: extensions.ExponentialShift("lr", 0.9),
        lambda: extensions.ExponentialShift("lr", 0.9, init=0.3),
        lambda: extensions.InverseShift("lr", 0.1, 0.5),
        lambda: extensions.LinearShift("lr", (0.1, 0.01), (2, 9)),
        lambda: extensions.MultistepShift("lr", 0.5, [2, 6], None),
        lambda: extensions.MultistepShift("lr", 0.5, [2, 6], 0.2),
        lambda: extensions.PolynomialShift("lr", 0.5, 40),
        lambda: extensions.StepShift("lr", 0.7, 2),
        lambda: extensions.WarmupShift("lr", 0.01, 3, 0.1),
    ],
)
@pytest.mark.slow
def test_each_shift_resumes_exactly(tmp_path, shift):
    def make(out):
        trainer = small(out)
        trainer.extend(shift(), trigger=(2, "iteration"))
        return trainer

    assert_exact(make, tmp_path)


def test_two_shifts_of_one_rate_resume_exactly(tmp_path):
    def make(out):
        trainer = small(out)
        warm_up = training.triggers.ManualScheduleTrigger([1, 2, 3], "iteration")
        trainer.extend(extensions.LinearShift("lr", (0.01, 0.1), (0, 3)), trigger=warm_up)
        trainer.extend(extensions.ExponentialShift("lr", 0.5), trigger=(1, "epoch"))
        trainer.extend(extensions.StepShift("lr", 0.9, 1), trigger=(2, "epoch"))
        return trainer

    assert_exact(make, tmp_path)


@pytest.mark.parametrize(
    "extension",
    [
        lambda model: extensions.MicroAverage("main/accuracy", "count", "ratio"),
        lambda model: extensions.ParameterStatistics(model, {"sum": numpy.sum}),
        lambda model: extensions.VariableStatisticsPlot(model, 4, trigger=(99, "epoch")),
        lambda model: extensions.snapshot(autoload=True),
        lambda model: extensions.snapshot_object(model, "snapshot_iter_{.updater.iteration}"),
    ],
)
@pytest.mark.slow
def test_each_stock_extension_resumes_exactly(tmp_path, extension):
    def count(trainer):
        chainer.report({"main/accuracy": trainer.updater.iteration**2, "count": 3})

    def make(out):
        trainer = small(out)
        trainer.extend(count, priority=1000)
        trainer.extend(extension(trainer.updater.get_optimizer("main").target))
        return trainer

    assert_exact(make, tmp_path, stops=(7, 13))


def test_a_plot_has_the_same_points_after_a_resume(tmp_path):
    made = []

    def make(out):
        made.append(extensions.PlotReport("main/loss", trigger=(14, "iteration")))
        trainer = small(out)
        trainer.extend(made[-1])
        return trainer

    assert_exact(make, tmp_path, stops=[17])
    unbroken, *_, resumed = (list(map(tuple, plot._data["main/loss"])) for plot in made)
    assert resumed == unbroken


@pytest.mark.parametrize("cell", [L.LSTM, L.GRU])
def test_a_recurrent_link_keeps_its_state(tmp_path, cell):
    def truncate(trainer):
        link = trainer.updater.get_optimizer("main").target.predictor[0]
        if link.h is not None:
            link.h.unchain_backward()

    def make(out):
        trainer = small(out, first=lambda: cell(6, 5))
        trainer.extend(truncate, trigger=lambda trainer: True)
        return trainer

    assert_exact(make, tmp_path)


@pytest.mark.parametrize("gamma", [False, True])
def test_spectral_normalization_of_a_link_of_unknown_shape_resumes_exactly(tmp_path, gamma):
    class Normalized(chainer.ChainList):
        def __init__(self):
            hook = chainer.link_hooks.SpectralNormalization(use_gamma=gamma)
            super().__init__(L.Linear(None, 5).add_hook(hook))

        def forward(self, x):
            return F.relu(self[0](x))

    assert_exact(lambda out: small(out, first=Normalized), tmp_path, stops=(0, 7))


@pytest.mark.parametrize(
    "name", ["AdaDelta", "AdaGrad", "AMSGrad", "MSVAG", "RMSpropGraves", "SGD"]
)
def test_each_optimizer_resumes_exactly(tmp_path, name):
    assert_exact(lambda out: small(out, getattr(chainer.optimizers, name)()), tmp_path, (0, 13))


@pytest.mark.filterwarnings("ignore")
def test_half_precision_keeps_its_master_weights_and_loss_scale(tmp_path):
    def make(out):
        trainer = small(out, dtype=numpy.float16)
        trainer.updater.get_optimizer("main").use_fp32_update()
        trainer.updater.get_optimizer("main").loss_scaling(interval=5)
        return trainer

    assert_exact(make, tmp_path)


@pytest.mark.parametrize("kind", [numpy.random.RandomState, numpy.random.default_rng])
def test_a_samplers_own_generator_is_restored(tmp_path, kind):
    def make(out):
        return small(out, order_sampler=chainer.iterators.ShuffleOrderSampler(kind(5)))

    assert_exact(make, tmp_path)


class Noise:
    def __init__(self):
        self.generator = random.Random(3)

    def __call__(self, example):
        return add_noise(example, self.generator)


def add_noise(example, generator):
    return example[0] + numpy.float32(generator.random()), example[1]


def noise_from_a_global():
    names = {"add_noise": add_noise, "generator": random.Random(3)}
    return eval("lambda example: add_noise(example, generator)", names)


@pytest.mark.parametrize(
    "transform",
    [
        Noise,
        lambda: Noise().__call__,
        lambda: functools.partial(add_noise, generator=random.Random(3)),
        lambda: (lambda generator: lambda example: add_noise(example, generator))(random.Random(3)),
        noise_from_a_global,
    ],
)
def test_a_datasets_own_generator_is_restored(tmp_path, transform):
    def make(out):
        return small(out, data=chainer.datasets.TransformDataset(job.dataset(80, 0), transform()))

    assert_exact(make, tmp_path, stops=[7])


def test_a_generator_among_the_scripts_globals_is_restored(tmp_path, monkeypatch):
    script = sys.modules["__main__"]

    def report(trainer):
        chainer.report({"drawn": script.noise.random()})

    def make(out):
        monkeypatch.setattr(script, "noise", numpy.random.default_rng(1), raising=False)
        trainer = small(out)
        trainer.extend(report, priority=1000)
        return trainer

    assert_exact(make, tmp_path, stops=[7])


def test_an_unseeded_split_is_the_same_after_a_resume(tmp_path):
    seeds = iter([1, 1, *range(2, 20)])  # Each relaunch splits differently.

    def make(out):
        part, _ = chainer.datasets.split_dataset_random(job.dataset(99, 0), 80, next(seeds))
        return small(out, data=part)

    assert_exact(make, tmp_path)


def test_unshuffled_multiprocess_iterator_can_be_saved(tmp_path):
    kind = chainer.iterators.MultiprocessIterator
    assert_exact(lambda out: small(out, kind=kind, shuffle=False, n_processes=1), tmp_path, [13])


def test_what_an_extension_freezes_and_tunes_stays_so(tmp_path):
    def tune(trainer):
        optimizer = trainer.updater.get_optimizer("main")
        optimizer.momentum = 0.5
        optimizer.target.predictor[0].disable_update()
        optimizer.target.predictor[1].W.update_rule.hyperparam.lr = 0.001

    def make(out):
        trainer = small(out)
        trainer.extend(tune, trigger=training.triggers.ManualScheduleTrigger(5, "iteration"))
        return trainer

    assert_exact(make, tmp_path)


def test_an_extension_called_before_training_is_called_once(tmp_path):
    def make(out):
        trainer = small(out)
        trainer.extend(lambda _: numpy.random.rand(), name="draw", call_before_training=True)
        return trainer

    assert_exact(make, tmp_path, stops=[0])


@pytest.mark.parametrize("early_stopping", [False, True])
def test_a_finished_run_goes_on_as_if_it_had_always_been_longer(tmp_path, early_stopping):
    plain = job.build(tmp_path / "plain", epochs=9, early_stopping=early_stopping)
    numpy.random.rand()
    plain.run()
    run(job.build(tmp_path, epochs=1, early_stopping=early_stopping))
    longer = run(job.build(tmp_path, epochs=9, early_stopping=early_stopping))
    harness.assert_identical(longer, job.fingerprint(plain))


def test_snapshots_do_not_disturb_a_prefetching_iterator_with_the_stock_sampler(tmp_path, caplog):
    plain = small(tmp_path / "plain", kind=chainer.iterators.MultithreadIterator)
    numpy.random.rand()
    plain.run()
    saved = run(small(tmp_path, kind=chainer.iterators.MultithreadIterator), None, (1, "iteration"))
    harness.assert_identical(saved, job.fingerprint(plain))
    assert rig.warnings(caplog) == []


@pytest.mark.parametrize(
    ("ranks", "styles"),
    [
        pytest.param(None, ["alone"], marks=pytest.mark.long),
        pytest.param(2, ["chainermn", "mpi4py"], marks=pytest.mark.mpi),
    ],
)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, max(RUNS, 2)))]
)
@pytest.mark.slow
def test_processes_signalled_at_random_moments_match_the_unbroken_run(
    tmp_path, ranks, styles, seed
):
    chance = random.Random(seed)
    options = {
        "style": styles[seed % len(styles)],
        "iterator": chance.choice(["serial", "thread", "process"]),
        "early_stopping": chance.random() < 0.3,
    }
    # With no Manager, a rank that stops early on its own loss leaves the other waiting for good.
    manager = {} if ranks and options["early_stopping"] else None
    harness.run_job(tmp_path / "unbroken", ranks, manager=manager, **options)
    expected = harness.finals(tmp_path / "unbroken")
    last = int(expected["final.0.npz:iteration"])
    done = 0
    for _ in range(2):
        if done > last - 3:
            break
        moment = chance.randint(done + 1, (done + last) // 2 + 1)
        # The last iteration waits, so that on a busy machine the run cannot outrun the signal.
        process = harness.start_job(
            tmp_path, ranks, delay=0.003, events=[[last, None, "wait"]], **options
        )
        process.wait_for(f"^iteration {moment}$")
        number = chance.choice([signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
        process.signal(number, chance.randrange(ranks or 1))
        (tmp_path / "go").touch()
        process.wait(75)
        (tmp_path / "go").unlink()
        done = int(process.wait_for(rf"interrupted by {number.name} .*iteration (\d+)")[1])
    assert "Resumed from" in harness.run_job(tmp_path, ranks, **options).output
    harness.assert_identical(harness.finals(tmp_path), expected)
