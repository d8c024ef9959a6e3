"""Hooks, iterators, lengths and configuration that the run changes come back."""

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
        *(remove_hook, add_hook, replace_hook, add_own_hook_to_a_parameter),
        *(new_iterator, new_iterator_of_other_data, prepared_iterator),
        *(lengthen, shorten_to_a_period_that_has_passed, global_config, local_config),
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
    return lambda: rig.optimizer(trainer).add_hook(lambda _: None, "mine")


def new_threads(trainer):
    return lambda: trainer.updater._iterators.update(main=MultithreadIterator(rig.examples(), 7))


def new_list(trainer):
    return lambda: setattr(chainer.global_config, "mine", [1])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (new_own_hook, "had made the hook mine"),
        (add_hook_and_keep_changing_it, "does not hold extension:<lambda>.hooks/0"),
        (new_threads, "had replaced iterator 'main'"),
        (new_list, "chainer.global_config.mine (list)"),
    ],
)
def test_what_cannot_come_back_is_named(tmp_path, caplog, change, words):
    for until in 7, None:
        trainer = rig.trainer(tmp_path)
        rig.launch(rig.at(trainer, 5, change(trainer)), until)
    assert any(words in line for line in rig.warnings(caplog))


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
