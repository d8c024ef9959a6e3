"""State that a snapshot holds with no help from the script."""

import copy
import functools
import signal

import chainer
import chainer.functions as F
import numpy
import pytest
from chainer import training
from chainer.training import extensions, triggers

import chainer_ext
import harness
import rig
from chainer_ext import cli
from rig import clear_first, scripted_updater


def clear_last(n, optimizer, backward, clear="cleargrads"):
    n or optimizer.target.cleargrads()
    backward()
    if n % 3 == 2:
        optimizer.update()
        getattr(optimizer.target, clear)()


def update_always(n, optimizer, backward):
    n % 4 or optimizer.target.cleargrads()
    backward()
    optimizer.update()


def accumulate_one_layer(n, optimizer, backward, layer=1, phase=2):
    slow, quick = optimizer.target.predictor[layer], optimizer.target.predictor[1 - layer]
    n or slow.cleargrads()
    quick.cleargrads()
    backward()
    optimizer.update()
    n % 3 == phase and slow.cleargrads()


def ordinary(n, optimizer, backward):
    optimizer.target.cleargrads()
    backward()
    optimizer.update()


@pytest.mark.filterwarnings("ignore:Link.zerograds")
@pytest.mark.parametrize(
    "step",
    [clear_first, clear_last, functools.partial(clear_last, clear="zerograds"), update_always]
    + [
        functools.partial(accumulate_one_layer, layer=layer, phase=phase)
        for layer in (0, 1)
        for phase in (0, 2)
    ],
)
def test_gradients_that_live_across_iterations_are_restored(tmp_path, step):
    rig.assert_exact(
        tmp_path, lambda out: rig.trainer(out, scripted_updater(step)), stops=(1, 2, 6, 7)
    )


@pytest.mark.parametrize("updater", [training.StandardUpdater, scripted_updater(ordinary)])
def test_an_ordinary_snapshot_holds_no_copy_of_the_gradients_or_the_model(tmp_path, updater):
    for stop in (5, None):
        trainer = rig.trainer(tmp_path, updater, width=1000)
        wrapper = chainer.links.Classifier(rig.optimizer(trainer).target.predictor)
        held_out = chainer.iterators.SerialIterator(rig.examples(), 10, repeat=False)
        trainer.extend(extensions.Evaluator(held_out, wrapper))
        rig.launch(trainer, stop)
        arrays = harness.read_npz(tmp_path / "trainer_snapshot.npz")
        assert sum(array.shape == (1000, 3) for array in arrays.values()) == 2  # W, and momentum.


def test_the_replicas_of_a_parallel_updater_are_restored(tmp_path):
    def parallel(iterator, main):
        models = {"main": main.target, "other": rig.model()}
        return training.ParallelUpdater(
            iterator, main, models=models, devices=dict.fromkeys(models, -1)
        )

    rig.assert_exact(tmp_path, lambda out: rig.trainer(out, parallel))


class Average(training.Extension):
    def initialize(self, trainer):
        self.models = {"slow": copy.deepcopy(rig.optimizer(trainer).target)}

    def __call__(self, trainer):
        for mean, now in zip(self.models["slow"].params(), rig.optimizer(trainer).target.params()):
            mean.array += 0.1 * (now.array - mean.array)


def test_a_model_that_an_extension_makes_in_initialize_is_restored(tmp_path, caplog):
    def build(out):
        trainer = rig.trainer(out)
        trainer.extend(Average())
        return trainer

    rig.assert_exact(
        tmp_path, build, lambda t: rig.weights(t.get_extension("Average").models["slow"])
    )
    assert "not restored" not in caplog.text


def test_an_optimizer_an_iterator_and_a_generator_in_a_closure_are_restored(tmp_path):
    def build(out):
        trainer = rig.trainer(out)
        side = chainer.optimizers.Adam().setup(chainer.links.Linear(None, 3))
        batches, noises = (
            chainer_ext.SeededIterator(rig.examples(), 3),
            [numpy.random.default_rng(0)],
        )

        def probe(trainer):
            x, t = chainer.dataset.concat_examples(next(batches))
            side.alpha *= noises[0].uniform(0.9, 1)
            side.update(lambda: F.softmax_cross_entropy(side.target(x), t))

        trainer.extend(probe)
        trainer.side = side.target
        return trainer

    rig.assert_exact(tmp_path, build, lambda trainer: rig.weights(trainer.side))


@pytest.mark.parametrize(
    ("later", "reason"), [(None, "has not made it"), (4, "has shape"), ("other", "Classifier in")]
)
def test_a_held_model_that_is_absent_or_does_not_fit_is_named(tmp_path, caplog, later, reason):
    first, second = rig.trainer(tmp_path), rig.trainer(tmp_path)
    first.updater.teacher = rig.model(2)
    second.updater.teacher = chainer.Link() if later == "other" else later and rig.model(later)
    rig.launch(first, 3)
    assert rig.launch(second).updater.iteration == 16
    (line,) = [line for line in caplog.messages if "updater.teacher is not restored" in line]
    assert reason in line


class Lookahead:
    name, timing, call_for_each_param = "Lookahead", "post", False

    def __init__(self):
        self.calls, self.slow = 0, {}

    def __call__(self, optimizer):
        self.calls += 1
        for path, param in optimizer.target.namedparams():
            slow = self.slow.setdefault(path, param.array.copy())
            if self.calls % 4 == 0:
                slow += 0.5 * (param.array - slow)
                param.array[...] = slow


def test_the_state_and_the_changed_rates_of_optimizer_hooks_are_restored(tmp_path):
    def build(out):
        trainer, decay = rig.trainer(out), chainer.optimizer_hooks.WeightDecay(0.1)
        rig.optimizer(trainer).add_hook(decay)
        rig.optimizer(trainer).add_hook(Lookahead())
        trainer.extend(lambda trainer: setattr(decay, "rate", decay.rate * 0.9))
        return trainer

    rig.assert_exact(tmp_path, build)


class Growing(training.Extension):
    """Doubles the data and the batch, and keeps only the data's size itself."""

    def __init__(self, iterator):
        self.iterator, self.size = iterator, len(iterator.dataset)

    def __call__(self, trainer):
        if trainer.updater.iteration == 5:
            self.size, self.iterator.batch_size = 40, 8
            self.iterator.dataset = rig.examples(40)
            self.iterator.reset()

    def serialize(self, serializer):
        self.size = serializer("size", self.size)
        self.iterator.dataset = rig.examples(self.size)


def growing(out, kind=Growing):
    trainer = rig.trainer(out)
    trainer.extend(kind(trainer.updater.get_iterator("main")), name="growing")
    return trainer


def test_a_shuffled_dataset_and_a_batch_that_an_extension_resizes_are_restored(tmp_path, caplog):
    rig.assert_exact(tmp_path, growing)
    assert [line for line in caplog.messages if "iterator" in line] == []


def test_a_dataset_that_the_run_replaces_needs_no_serialize_method(tmp_path):
    class Forgetful(Growing):
        def serialize(self, serializer):
            pass

    rig.assert_exact(tmp_path, functools.partial(growing, kind=Forgetful))


def test_a_resized_dataset_that_nothing_restores_is_refused(tmp_path):
    class Hidden(rig.Seen):
        def __len__(self):
            return 40 if self.grown else 20

        def __getitem__(self, index):
            return rig.examples(40)[index]

    def build():
        data = Hidden()
        data.grown = False
        trainer = rig.trainer(tmp_path, data=data)
        reset = trainer.updater.get_iterator("main").reset
        return rig.at(trainer, 5, lambda: (setattr(data, "grown", True), reset()))

    rig.launch(build(), 7)
    with pytest.raises(chainer_ext.SnapshotError, match="'main' to 40, and here it is 20"):
        rig.launch(build())


def test_a_stop_trigger_that_is_set_after_the_resume_gets_its_state(tmp_path):
    def train(out, until=None):
        trainer = rig.trainer(out, length=100)
        trainer.extend(lambda t: chainer.report({"worse": t.updater.iteration}), priority=300)

        def prepare(manager):
            manager.resume()
            trainer.stop_trigger = triggers.EarlyStoppingTrigger((2, "iteration"), "worse", 4)

        return rig.launch(trainer, until, prepare).updater.iteration

    train(tmp_path / "broken", until=7)
    assert train(tmp_path / "broken") == train(tmp_path / "unbroken") == 10


@pytest.mark.parametrize("is_inner", [False, True])
def test_a_trigger_that_the_manager_shares_with_an_extension_fires_for_both(tmp_path, is_inner):
    trainer, shared = rig.trainer(tmp_path), triggers.IntervalTrigger(1, "epoch")
    report = extensions.LogReport(trigger=shared if is_inner else (1, "iteration"))
    trainer.extend(report, trigger=None if is_inner else shared)
    rig.launch(trainer, 12, trigger=shared)
    assert [row["iteration"] for row in report.log] == [5, 10]
    assert harness.read_npz(tmp_path / "trainer_snapshot.previous.npz")["updater/iteration"] == 10


def test_an_unseeded_split_is_restored_for_the_test_set_too(tmp_path, caplog):
    def split(seed):
        train, test = chainer.datasets.split_dataset_random(rig.examples(30), 20, seed)
        rig.launch(rig.trainer(tmp_path, data=train), 3)
        return [x.tolist() for x, _ in test]

    assert split(seed=1) == split(seed=2)
    assert "other examples" not in caplog.text


def test_a_hooked_loop_keeps_its_accumulated_gradients_too(tmp_path):
    def train(out, until=None):
        main = rig.optimizer(rig.trainer(out))

        class Loop(chainer_ext.PyHookedModelIterator):
            def step_ops(self):
                return self.step

            def step(self, model, x, t):
                clear_first(self.get_global_step(), main, model(x, t).backward)
                if self.get_global_step() == until:
                    signal.raise_signal(signal.SIGTERM)
                return 0

        batches = [dict(zip("xt", chainer.dataset.concat_examples([it]))) for it in rig.examples()]
        loop = Loop(
            {"num_steps": 12}, out, main.target, {"train": batches, "validation": []}, hook_freq=1
        )
        hook = chainer_ext.SnapshotHook(loop, out, {"model": main.target, "optimizer": main})
        loop.hooks += [chainer_ext.ExpandHook(["train"], 1), hook]
        hook.resume()
        loop.iterate({"train": batches})
        return rig.weights(main.target)

    with pytest.raises(SystemExit):
        train(tmp_path / "broken", until=5)
    assert train(tmp_path / "broken") == train(tmp_path / "unbroken")


@pytest.mark.parametrize("place", ["list", "replaced", "loss", "class", "trigger"])
def test_a_generator_inside_a_link_or_a_trigger_is_restored(tmp_path, place):
    def build(out):
        trainer, rng = rig.trainer(out), numpy.random.RandomState(0)
        optimizer = rig.optimizer(trainer)
        model = optimizer.target
        if place == "trigger":
            trainer.extend(
                extensions.ExponentialShift("lr", 0.9), trigger=lambda _: rng.rand() < 0.5
            )
        elif place == "loss":
            model.lossfun = lambda y, t: F.softmax_cross_entropy(y * rng.rand(), t)
        else:

            class Noisy(rig.Net):
                def forward(self, x):
                    return super().forward(x * self.rngs[0].rand())

            model.predictor.__class__ = Noisy
            (Noisy if place == "class" else model.predictor).rngs = [rng]
            if place == "replaced":
                trainer.extend(
                    lambda _: setattr(model.predictor, "rngs", [numpy.random.RandomState(5)]),
                    trigger=(1, "epoch"),
                )
        return trainer

    rig.assert_exact(tmp_path, build)


def test_a_hidden_state_keeps_its_rank_which_orders_the_sums_of_gradients(tmp_path):
    def build():
        trainer = rig.trainer(tmp_path, length=1)
        model = rig.optimizer(trainer).target
        with model.init_scope():
            model.cell = chainer.links.StatefulGRU(2, 2)
        return trainer, model.cell

    trainer, cell = build()
    cell(numpy.ones((1, 2), "f")).unchain_backward()
    rig.launch(trainer)
    trainer, restored = build()
    rig.launch(trainer)
    assert restored.h.rank == cell.h.rank > 0


def test_a_held_iterator_that_cannot_be_saved_is_named_and_ends_no_run(tmp_path, caplog):
    class Endless(chainer.dataset.Iterator):
        def serialize(self, serializer):
            raise NotImplementedError

    for stop in (3, None):
        trainer, held = rig.trainer(tmp_path), Endless()
        trainer.extend(lambda _, held=held: None, name="viewer")
        rig.launch(trainer, stop)
    assert "its serialize method raised NotImplementedError" in caplog.text


def test_a_resumed_run_saves_the_same_gradients_as_the_unbroken_one(tmp_path):
    def every_second(n, optimizer, backward):
        optimizer.target.cleargrads()
        backward()
        n % 2 and optimizer.update()

    for out, stop in [("a", None), ("b", 9), ("b", None)]:
        rig.launch(rig.trainer(tmp_path / out, scripted_updater(every_second), length=10), stop)
    assert cli.main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
