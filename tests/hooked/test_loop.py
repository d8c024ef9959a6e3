"""The order of calls, the counters and laziness: what a subclass written for edflow relies on."""

import contextlib
import fcntl
import gc
import os
import pty
import struct
import sys
import termios
import weakref

import chainer
import numpy
import pytest
from hooked.rig import EdflowSplit, Loop, Recorder, evaluate, hook, lists

import rig
from chainer_ext import ChainedOrderSampler, ExpandHook, PyHookedModelIterator, retrieve


def xs(loop, split="train"):
    return [x for name, x in loop.ran if name == split]


def test_hooks_are_called_in_edflows_order():
    calls = []
    hooks = [Recorder(calls, "a."), ExpandHook(["train/loss"], 1), Recorder(calls, "b.")]
    loop = Loop(hooks=hooks, num_epochs=1)
    loop.epoch_hooks += [evaluate(), Recorder(calls, "e.")]
    loop.iterate(lists(2, 2))
    assert calls == [
        *("a.before_epoch 0", "b.before_epoch 0"),
        *("a.after_step 0", "a.before_step 0", "b.before_step 0", "b.after_step 0"),
        *("a.after_step 1", "a.before_step 1", "b.before_step 1", "b.after_step 1"),
        *("a.after_epoch 0", "b.after_epoch 0"),
        # Nobody calls the train split's thunk, so its pass ends at the first step.
        *("e.before_epoch 0", "e.after_step 0", "e.after_epoch 0"),
        "e.before_epoch 0",
        *("e.before_step 0", "e.after_step 0", "e.before_step 1", "e.after_step 1"),
        "e.after_epoch 0",
    ]


def test_counters_and_results_at_each_step():
    seen = []

    def note(step, results):
        counters = loop.get_epoch_step(), loop.get_batch_step(), loop.get_global_step()
        assert (step, results["global_step"]) == counters[1:]
        seen.append((*counters, loop.get_split(), list(results)[1:]))

    loop = Loop()
    loop.hooks.append(hook(after_step=note))
    loop.epoch_hooks += [evaluate(), hook(after_step=note)]
    assert loop.get_split() is None
    loop.iterate(lists(2, 2))
    assert seen == [
        row
        for epoch, done in [(0, 2), (1, 4)]
        for row in [
            (epoch, 0, done - 2, "train", ["train", "validation"]),
            (epoch, 1, done - 1, "train", ["train", "validation"]),
            (epoch, 0, done, "train", ["train"]),
            (epoch, 0, done, "validation", ["validation"]),
            (epoch, 1, done, "validation", ["validation"]),
        ]
    ]


def test_constructor_has_edflows_attributes_and_defaults():
    datasets = {"train": "t", "validation": "v"}
    loop = PyHookedModelIterator({"a": 1}, "root", "model", datasets)
    assert (loop.config, loop.root, loop.model) == ({"a": 1}, "root", "model")
    assert (loop.datasets, loop.dataset, loop.validation_dataset) == (datasets, "t", "v")
    assert (loop.hook_freq, loop.num_epochs, loop.bar_pos, loop.desc) == (1, 100, 0, "")
    assert loop.hooks == loop.epoch_hooks == []
    assert loop.logger.name == "chainer_ext.PyHookedModelIterator"
    assert loop.initialize() is loop.initialize(checkpoint_path="path") is None
    hooks = [Recorder()]
    loop = PyHookedModelIterator({}, "root", None, datasets, 1, 2, hooks, 3, True, "run")
    assert (loop.hook_freq, loop.num_epochs, loop.bar_pos, loop.desc) == (1, 2, 6, "run")
    assert loop.hooks is hooks


def test_the_default_hooks_are_not_shared():
    one, other = (PyHookedModelIterator({}, "root", None, lists()) for _ in range(2))
    one.hooks.append(Recorder())
    one.epoch_hooks.append(Recorder())
    assert other.hooks == other.epoch_hooks == []


def test_getters_and_the_increment_ignore_their_arguments():
    loop = Loop()
    loop.set_global_step(7)
    assert loop.increment_global_step(5, by=5) == loop.get_global_step(1, a=2) == 8
    assert loop.get_batch_step(1, a=2) == loop.get_epoch_step(1, a=2) == 0
    assert loop.get_split(1, a=2) is None
    loop.reset_global_step()
    assert loop.get_global_step() == 0
    assert Loop({"test_mode": True}).increment_global_step() == 0


def test_step_ops_must_be_defined():
    with pytest.raises(NotImplementedError, match="step_ops"):
        PyHookedModelIterator({}, "root", None, lists()).iterate(lists())


def test_run_keeps_the_nesting_and_make_feeds_copies_it():
    def op(model, x):
        return model, x

    loop = Loop()
    assert loop.run(op, {"x": 1}) == ("model", 1)
    assert loop.run({"a": [op, {"b": op}]}, {"x": 1}) == {"a": [("model", 1), {"b": ("model", 1)}]}
    batch = {"x": [numpy.zeros(1)]}
    feeds = loop.make_feeds(batch)
    assert feeds is not batch and feeds["x"] is not batch["x"] and feeds["x"][0] is batch["x"][0]


def test_a_hook_may_change_the_feeds_but_not_thereby_the_batch():
    loop, batches = Loop(num_epochs=1), lists()
    loop.hooks.append(hook(before_step=lambda step, ops, feeds, batch: feeds.update(x=-step)))
    loop.iterate(batches)
    assert xs(loop) == [0, -1, -2]
    assert batches == lists()


def test_a_step_draws_and_runs_nothing_until_its_thunk_is_called():
    recorder, train = Recorder(), EdflowSplit(5)
    loop = Loop(hooks=[recorder, ExpandHook(["train/loss", "train/loss"], 2)], num_epochs=1)
    loop.iterate({"train": train})
    assert xs(loop) == [0, 1, 2]
    assert [call for call in recorder.calls if "before_step" in call] == [
        f"before_step {step}" for step in (0, 2, 4)
    ]
    assert loop.get_global_step() == 5


def test_hook_freq_holds_back_step_callbacks_and_never_epoch_callbacks():
    recorder = Recorder()
    loop = Loop(hooks=[recorder], hook_freq=4)
    loop.iterate(lists(3))
    assert recorder.calls == [
        *("before_epoch 0", "after_step 0", "after_epoch 0"),
        *("before_epoch 1", "after_step 1", "after_epoch 1"),
    ]


def test_run_hooks_picks_the_callback_from_its_arguments():
    calls = []
    loop = Loop(hooks=[Recorder(calls)])
    loop.epoch_hooks.append(Recorder(calls, "e."))
    loop.run_hooks(1)
    loop.run_hooks(2, before=False)
    loop.run_hooks(3, {}, {}, "batch")
    loop.run_hooks(4, results={}, before=False, epoch_hooks=True)
    assert calls == ["before_epoch 1", "after_epoch 2", "before_step 3", "e.after_step 4"]


def test_num_steps_ends_the_epoch_early_and_still_evaluates():
    recorder = Recorder()
    loop = Loop({"num_steps": 4}, num_epochs=100)
    loop.hooks.append(recorder)
    loop.epoch_hooks.append(evaluate())
    loop.iterate(lists(3, 1))
    assert xs(loop) == [0, 1, 2, 0]
    assert xs(loop, "validation") == [0, 0]
    assert recorder.calls[-1] == "after_epoch 1"


@pytest.mark.parametrize("step", [3, 4, 5])
def test_a_run_resumed_at_num_steps_takes_no_more(step):
    loop = Loop({"num_steps": min(step, 4)})
    loop.set_global_step(step)
    loop.iterate(lists(3))
    assert (loop.ran, loop.get_global_step()) == ([], step)


@pytest.mark.parametrize(("most", "expected"), [(2, [0, 1] * 2), (9, [0, 1, 2] * 2)])
def test_max_batches_per_epoch_caps_training_and_not_evaluation(most, expected):
    loop = Loop({"max_batches_per_epoch": most})
    loop.epoch_hooks.append(evaluate())
    loop.iterate(lists(3, 3))
    assert xs(loop) == expected
    assert xs(loop, "validation") == [0, 1, 2] * 2


def test_test_mode_makes_one_pass_and_no_training():
    recorder = Recorder()
    loop = Loop({"test_mode": True, "num_steps": 5}, num_epochs=9)
    loop.hooks.append(recorder)
    loop.epoch_hooks.append(evaluate())
    loop.set_global_step(7)
    loop.iterate(lists())
    assert loop.ran == [("validation", 0), ("validation", 1)]
    assert recorder.calls == ["before_epoch 0", "after_epoch 0"]
    assert loop.get_global_step() == 7


def test_an_evaluation_pass_ends_at_is_new_epoch():
    class Overstated(EdflowSplit):
        def __len__(self):
            return 9

    loop = Loop(num_epochs=1)
    loop.epoch_hooks.append(evaluate())
    loop.iterate({**lists(), "validation": Overstated(2)})
    assert xs(loop, "validation") == [0, 1]


def chainers(length, **options):
    examples = [{"x": x} for x in range(length)]
    return chainer.iterators.SerialIterator(examples, 1, shuffle=False, **options)


KINDS = {
    "list": lambda length: lists(length)["train"],
    "tuple": lambda length: tuple(lists(length)["train"]),
    "edflow": EdflowSplit,
    "chainer": chainers,
    "chainer, no repeat": lambda length: chainers(length, repeat=False),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_split_gives_the_same_batches_and_starts_over_when_it_runs_out(kind):
    loop = Loop(hooks=[ExpandHook(["train/loss", "validation/loss"], 1)])
    loop.epoch_hooks.append(evaluate())
    loop.iterate({"train": KINDS[kind](3), "validation": KINDS[kind](2)})
    assert xs(loop) == [0, 1, 2] * 2
    assert xs(loop, "validation") == [0, 1, 0, 0, 1] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_start_in_mid_epoch_goes_on_in_the_data(kind):
    recorder = Recorder()
    loop = Loop(num_epochs=3)
    loop.hooks.append(recorder)
    loop.set_global_step(5)
    loop.iterate({"train": KINDS[kind](3)})
    assert xs(loop) == [2, 0, 1, 2]
    assert recorder.calls[:2] == ["before_epoch 1", "before_step 2"]


def test_a_start_in_mid_epoch_skips_only_the_batches_that_hook_freq_let_be_drawn():
    unbroken, resumed = (Loop(num_epochs=1, hook_freq=3) for _ in range(2))
    unbroken.iterate(lists(10))
    resumed.set_global_step(5)
    resumed.iterate(lists(10))
    assert xs(resumed) == xs(unbroken)[2:] == [2, 3]


@pytest.mark.parametrize(
    ("example", "args", "kwargs"),
    [
        (lambda n: (n, -n), [[0, 1], [0, -1]], {}),
        (lambda n: {"x": n}, [], {"x": [0, 1]}),
        (lambda n: n, [[0, 1]], {}),
    ],
)
def test_chainers_examples_reach_the_ops_as_they_reach_a_standard_updaters(example, args, kwargs):
    calls, batches = [], []
    loop = Loop(num_epochs=1)
    loop.loss = lambda model, *args, **kwargs: calls.append((args, kwargs))
    loop.hooks.append(hook(before_step=lambda step, ops, feeds, batch: batches.append(batch)))
    data = [example(n) for n in range(3)]
    loop.iterate({"train": chainer.iterators.SerialIterator(data, 2, False, False)})
    assert [array.tolist() for array in calls[0][0]] == args
    assert {key: array.tolist() for key, array in calls[0][1].items()} == kwargs
    assert batches == [data[:2], data[2:]]


def test_make_feeds_can_take_over_examples_that_cannot_be_stacked():
    data = chainer.iterators.SerialIterator([numpy.ones(1), numpy.ones(2)], 2)
    loop = Loop(num_epochs=1)
    with pytest.raises(ValueError, match=r"'train' cannot be stacked.*make_feeds"):
        loop.iterate({"train": data})
    loop.make_feeds = lambda batch: {"x": sum(map(len, batch))}
    loop.iterate({"train": data})
    assert xs(loop) == [3]


def test_an_epoch_is_as_long_as_the_order_sampler_makes_it():
    data = [{"x": x} for x in range(9)]
    loop = Loop(num_epochs=1)
    sampled = chainer.iterators.SerialIterator(data, 1, order_sampler=lambda *_: numpy.arange(2))
    loop.iterate({"train": sampled})
    assert xs(loop) == [0, 1]


def test_chained_order_sampler_gives_each_epoch_another_order_despite_the_reset():
    data = [{"x": x} for x in range(8)]
    loop = Loop()
    sampler = ChainedOrderSampler()
    loop.iterate({"train": chainer.iterators.SerialIterator(data, 1, order_sampler=sampler)})
    first, second = numpy.reshape(xs(loop), (2, 8)).tolist()
    assert first != second
    assert sorted(first) == sorted(second) == list(range(8))


def test_a_steps_results_are_let_go_before_the_next_step_runs():
    alive = []

    def loss(model, x):
        assert not any(reference() is not None for reference in alive)
        result = numpy.zeros(1)
        alive.append(weakref.ref(result))
        return result

    loop = Loop()
    loop.loss = loss
    loop.epoch_hooks.append(evaluate())
    gc.disable()
    try:
        loop.iterate(lists())
    finally:
        gc.enable()
    assert len(alive) == 10


@pytest.mark.parametrize(
    ("options", "epoch_hooks", "start"),
    [
        ({"hook_freq": 100}, [evaluate()], "Training step 1 "),
        ({"hooks": []}, [], "Training step 0 "),
        ({"hooks": [ExpandHook(["trian/loss"], 1, default=0)]}, [], "Training step 0 "),
        ({}, [Recorder()], "The evaluation at step 3 "),
        ({"config": {"test_mode": True}}, [], "The evaluation at step 0 "),
        ({"config": {"num_steps": 1}, "hook_freq": 100}, [evaluate()], "The evaluation at step 1 "),
    ],
)
def test_idle_steps_or_an_idle_evaluation_warn_once(caplog, options, epoch_hooks, start):
    loop = Loop(**options)
    loop.epoch_hooks += epoch_hooks
    loop.iterate(lists())
    (warning,) = rig.warnings(caplog)
    assert warning.startswith(start) and "hook_freq" in warning and "ExpandHook" in warning


@pytest.mark.parametrize("epoch_hooks", [[], [evaluate()]])
def test_a_loop_that_runs_what_it_was_asked_to_prints_nothing(caplog, capfd, epoch_hooks):
    loop = Loop()
    loop.epoch_hooks += epoch_hooks
    loop.iterate(lists())
    assert (caplog.text, *capfd.readouterr()) == ("", "", "")


def test_bars_show_on_a_terminal(monkeypatch):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        Loop(desc="digits").iterate(lists())
    shown = b""
    with contextlib.suppress(OSError):
        while more := os.read(screen, 4096):
            shown += more
    os.close(screen)
    for label in (b"Epoch", b"Batch", b"validation"):
        assert b"digits - " + label in shown


class Dry(EdflowSplit):
    def __next__(self):
        raise StopIteration


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ({"validation": [1]}, ValueError, r"'train' is missing from batches.*\['validation'\]"),
        (lists(0), ValueError, "'train' is empty"),
        (lists(1, 0), ValueError, "'validation' is empty"),
        ({"train": EdflowSplit(0)}, ValueError, "'train' is empty"),
        ({"train": chainers(0)}, ValueError, "'train' is empty"),
        ({"train": Dry(2)}, ValueError, "'train' gives no batch"),
        ({"train": iter([1])}, TypeError, "'train' is of type list_iterator. Pass a list"),
        ({"train": {"x": 1}}, TypeError, "'train' is of type dict"),
        ({**lists(), "global_step": [1]}, ValueError, "cannot be named 'global_step'"),
        ([{"x": 1}], TypeError, "batches must be a dict"),
    ],
)
def test_bad_splits_are_named(batches, error, message):
    with pytest.raises(error, match=message):
        Loop().iterate(batches)


def test_a_split_that_a_hook_wants_or_that_datasets_lacks_is_named():
    with pytest.raises(ValueError, match="'validation' is missing from datasets"):
        PyHookedModelIterator({}, "root", None, {"train": []})
    loop = Loop(hooks=[hook(after_step=lambda step, results: retrieve(results, "test/loss"))])
    with pytest.raises(KeyError, match=r"'test/loss'.*'train', 'validation'"):
        loop.iterate(lists())


@pytest.mark.parametrize(
    ("ops", "message"), [({"log": [len, 0.5]}, "0.5 at 'log/1'"), (None, "returned None, which")]
)
def test_an_op_that_cannot_be_called_is_named_before_any_step(ops, message):
    recorder = Recorder()
    loop = Loop(hooks=[recorder])
    loop.step_ops = lambda: ops
    with pytest.raises(TypeError, match=message):
        loop.iterate(lists())
    assert recorder.calls == []


@pytest.mark.parametrize(
    "config",
    [{"num_steps": "9"}, {"max_batches_per_epoch": 0}, {"exit_code": 256}, {"exit_code": "75"}],
)
def test_a_bad_setting_is_named_before_any_step(config):
    loop = Loop(config)
    with pytest.raises(ValueError, match=next(iter(config))):
        loop.iterate(lists())
    assert loop.ran == []


def test_hook_freq_must_be_positive():
    with pytest.raises(ValueError, match="hook_freq must be a positive number"):
        Loop(hook_freq=0)


@pytest.mark.parametrize("length", [2, 4])
def test_a_list_whose_length_a_hook_changes_is_refused(length):
    loop, batches = Loop(), lists(3)

    def refill(epoch):
        batches["train"][:] = lists(length)["train"]

    loop.hooks.append(hook(before_epoch=refill))
    with pytest.raises(ValueError, match=f"'train' had 3 batches.*now has {length}"):
        loop.iterate(batches)


@pytest.mark.parametrize("wrong", [Recorder, print, [Recorder()]])
def test_what_is_not_a_hook_is_refused(wrong):
    with pytest.raises(TypeError, match="pass an instance"):
        Loop(hooks=[wrong]).iterate(lists())


def test_a_config_that_is_not_a_dict_is_refused():
    loop = Loop()
    loop.config = None
    with pytest.raises(TypeError, match="config must be a dict"):
        loop.iterate(lists())
