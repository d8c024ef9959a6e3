"""Hooks, iterators, lengths and configuration that the run changes come back."""

import contextlib
import operator

import chainer
import pytest
from chainer.iterators import MultithreadIterator, SerialIterator
from chainer.optimizer_hooks import GradientClipping, WeightDecay

import chainer_ext
import rig


@pytest.fixture(autouse=True)
def fresh_config():
    """Yield a function that gives Chainer the configuration of a new process."""
    scopes = [(it, dict(it)) for it in map(vars, (chainer.global_config, chainer.config._local))]

    def reset():
        for scope, values in scopes:
            scope.clear()
            scope.update(values)

    yield reset
    reset()


def remove_hook(trainer):
    return lambda: rig.optimizer(trainer).remove_hook("WeightDecay")


def add_hook(trainer):
    return lambda: rig.optimizer(trainer).add_hook(GradientClipping(0.1))


def replace_hook(trainer):
    return lambda: (remove_hook(trainer)(), rig.optimizer(trainer).add_hook(WeightDecay(0.5)))


def add_own_hook_to_a_parameter(trainer):
    def halve(rule, param):
        param.grad /= 2

    return lambda: rig.model_of(trainer).predictor[0].W.update_rule.add_hook(halve)


def add_hook_and_keep_changing_it(trainer):
    hooks = []
    trainer.extend(lambda _: [setattr(it, "threshold", it.threshold * 0.9) for it in hooks])

    def add():
        hooks.append(GradientClipping(0.1))
        rig.optimizer(trainer).add_hook(hooks[0])

    return add


class Fading:
    name, timing, call_for_each_param = "Fading", "pre", True

    def __init__(self, rate=0.9):
        self.rate, self.factor = rate, 1.0

    def __call__(self, rule, param):
        self.factor *= self.rate
        param.grad *= self.factor


def add_new_hook_of_its_own(trainer):
    return lambda: rig.optimizer(trainer).add_hook(Fading())


def new_iterator(trainer):
    data = trainer.updater.get_iterator("main").dataset
    return lambda: trainer.updater._iterators.update(main=SerialIterator(data, 7))


def new_iterator_of_other_data(trainer):
    data = rig.examples(30, seed=2)
    return lambda: trainer.updater._iterators.update(main=SerialIterator(data, 7, shuffle=False))


def prepared_iterator(trainer):
    iterator = MultithreadIterator(rig.examples(30, seed=2), 7)
    return lambda: trainer.updater._iterators.update(main=iterator)


def lengthen(trainer):
    return lambda: setattr(trainer.stop_trigger, "period", trainer.stop_trigger.period + 3)


def shorten_to_a_period_that_has_passed(trainer):
    return lambda: setattr(trainer.stop_trigger, "period", 4)


def global_config(trainer):
    return lambda: setattr(chainer.global_config, "train", False)


def local_config(trainer):
    return lambda: setattr(chainer.config, "train", False)


def with_dropout(y, t):
    return chainer.functions.softmax_cross_entropy(chainer.functions.dropout(y), t)


@pytest.mark.parametrize(
    "change",
    [
        *(replace_hook, add_hook_and_keep_changing_it, new_iterator, lengthen, global_config),
        *(
            pytest.param(change, marks=pytest.mark.long)
            for change in (
                *(remove_hook, add_hook, add_own_hook_to_a_parameter, add_new_hook_of_its_own),
                *(new_iterator_of_other_data, prepared_iterator),
                *(shorten_to_a_period_that_has_passed, local_config),
            )
        ),
    ],
)
def test_a_resume_and_a_rollback_are_exact_and_quiet(tmp_path, caplog, fresh_config, change):
    def build(out):
        fresh_config()
        trainer = rig.trainer(out)
        rig.model_of(trainer).lossfun = with_dropout
        rig.optimizer(trainer).add_hook(WeightDecay(0.1))
        action = change(trainer)
        trainer.extend(lambda it: it.updater.iteration == 5 and action(), name="change")
        trainer.extend(chainer_ext.CommandsExtension())
        return trainer

    rig.assert_exact(tmp_path, build)
    expected = rig.weights(rig.launch(build(tmp_path / "unbroken")))
    for target, stop in (2, None), (6, None), (2, 6):
        out = tmp_path / f"back to {target} after {stop}"
        rig.send(out, f"rollback to iteration {target} at iteration 7")
        if stop:
            rig.launch(build(out), stop)
        assert rig.weights(rig.launch(build(out), trigger=(2, "iteration"))) == expected
    assert rig.warnings(caplog) == []
    assert "hook" not in caplog.text.replace(str(tmp_path), "")


def new_own_hook(trainer):
    return lambda: rig.optimizer(trainer).add_hook(operator.attrgetter("t"), "mine")


def new_optimizer(trainer):
    model = rig.model_of(trainer)
    return lambda: trainer.updater._optimizers.update(
        main=chainer.optimizers.MomentumSGD().setup(model)
    )


def late_set_up(trainer):
    second = chainer.optimizers.Adam()
    return lambda: second.setup(chainer.links.Linear(1, 1))


def new_threads(trainer):
    return lambda: trainer.updater._iterators.update(main=MultithreadIterator(rig.examples(), 7))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (new_own_hook, "the hook mine"),
        (new_threads, "iterator 'main'"),
        (new_optimizer, "the optimizer 'main'"),
        (late_set_up, "link of the optimizer"),
    ],
)
def test_what_cannot_come_back_is_refused(tmp_path, caplog, change, words):
    def build():
        trainer = rig.trainer(tmp_path)
        return rig.at(trainer, 5, change(trainer))

    rig.launch(build(), 7)
    assert words in rig.warnings(caplog)[0]
    with pytest.raises(chainer_ext.SnapshotError, match=words):
        rig.launch(trainer := build())
    assert trainer.updater.iteration in (0, 7)


def test_a_script_may_add_the_runs_hook_again_after_the_resume(tmp_path):
    def train(out, until=None):
        trainer = rig.trainer(out)
        add = new_own_hook(trainer)

        def prepare(manager):
            if manager.resume():
                add()
                rig.optimizer(trainer).add_hook(Fading())

        rig.at(trainer, 5, lambda: (add(), add_new_hook_of_its_own(trainer)()))
        return rig.weights(rig.launch(trainer, until, prepare))

    train(tmp_path / "broken", 7)
    assert train(tmp_path / "broken") == train(tmp_path / "unbroken")


def plain(out, set_up, steps=12):
    """Train in a plain loop, in a block that ``set_up(optimizer)`` gives after the resume."""
    trainer = rig.trainer(out)
    optimizer, batches = rig.optimizer(trainer), trainer.updater.get_iterator("main")
    optimizer.target.lossfun = with_dropout
    optimizer.add_hook(WeightDecay(0.1))
    with chainer_ext.Run(out, trigger=(2, "iteration")) as run:
        run.track(optimizer=optimizer, batches=batches)
        run.resume()
        with set_up(optimizer) or contextlib.nullcontext():
            while run.iteration < steps:
                optimizer.update(optimizer.target, *chainer.dataset.concat_examples(next(batches)))
                run.step()
    return rig.weights(optimizer.target)


@pytest.mark.parametrize(
    "set_up",
    [
        lambda it: it.add_hook(GradientClipping(0.1)),
        lambda it: it.add_hook(Fading()),
        lambda it: it.add_hook(lambda _: setattr(it, "lr", it.lr * 0.9), "decay"),
        lambda _: setattr(chainer.global_config, "train", False),
        lambda _: chainer.using_config("train", False),
    ],
)
def test_a_plain_loop_may_go_on_setting_up_after_its_resume(tmp_path, fresh_config, set_up):
    def train(name, *args):
        fresh_config()
        return plain(tmp_path / name, set_up, *args)

    expected = train("unbroken")
    assert "train" not in vars(chainer.config._local)
    assert expected != (fresh_config() or plain(tmp_path / "without", lambda _: None))
    for name, target in [("resumed", None), ("to the start", 0), ("to the middle", 4)]:
        train(name, 6)
        if target is not None:
            rig.send(tmp_path / name, f"rollback to iteration {target} at iteration 9")
        assert train(name) == expected
        assert target is None or rig.responses(tmp_path / name)[0]["status"] == "SUCCESS"
        assert "train" not in vars(chainer.config._local)


def test_a_hook_that_is_added_again_keeps_its_edits_and_gets_the_runs_changes(tmp_path):
    first, second = Fading(0.5), Fading(1)
    plain(tmp_path, lambda it: it.add_hook(first), 1)
    plain(tmp_path, lambda it: it.add_hook(second), 2)
    assert (second.rate, second.factor) == (1, 0.5**4)


def test_a_plain_loop_may_remove_a_hook_again_but_not_a_third_time(tmp_path):
    def remove(optimizer):
        optimizer.remove_hook("WeightDecay")
        with pytest.raises(KeyError):
            optimizer.remove_hook("WeightDecay")

    plain(tmp_path / "broken", remove, 6)
    assert plain(tmp_path / "broken", remove) == plain(tmp_path / "unbroken", remove)


def test_the_scripts_new_length_replaces_the_runs(tmp_path):
    for length, until in (16, 7), (10, None):
        trainer = rig.trainer(tmp_path, length=length)
        rig.launch(rig.at(trainer, 5, lengthen(trainer)), until)
    assert trainer.updater.iteration == 10


def test_an_interval_that_the_run_lengthens_comes_back(tmp_path):
    def build(out):
        def decay(trainer):
            rig.optimizer(trainer).lr *= 0.9
            interval.period += 1

        trainer, interval = (
            rig.trainer(out),
            chainer.training.triggers.IntervalTrigger(2, "iteration"),
        )
        trainer.extend(decay, trigger=interval)
        return trainer

    rig.assert_exact(tmp_path, build)
