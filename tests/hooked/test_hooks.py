"""``ExpandHook``, ``IntervalHook`` and ``LambdaCheckpointHook``."""

import os
from pathlib import Path

import pytest
from hooked.rig import Loop, Recorder, crash, lists, send

from chainer_ext import ExpandHook, IntervalHook, LambdaCheckpointHook


def test_expand_hook_retrieves_its_paths_at_multiples_of_the_batch_index():
    loop = Loop(hooks=[ExpandHook(["train/loss", "validation/loss"], 2)])
    loop.iterate(lists(3, 9))
    assert loop.ran == [(split, x) for x in (0, 1) for split in ("train", "validation")] * 2


def test_expand_hook_needs_a_default_to_pass_over_a_missing_path():
    results = {"train": lambda: 1}
    ExpandHook(["absent", "train"], 1, default=0).after_step(0, results)
    assert results == {"train": 1}
    with pytest.raises(KeyError, match="absent"):
        ExpandHook("absent", 1).after_step(0, results)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"interval": 1}, [0, 2, 4, 8, 16]),
        ({"interval": 2}, [0, 2, 4, 8, 16]),
        ({"interval": 3}, [0, 3, 6, 12, 18]),
        ({"interval": 5, "max_interval": 5}, [0, 5, 10, 15, 20]),
        ({"interval": 2, "modify_each": 1, "max_interval": 6}, [0, 4, 6, 12, 18]),
        ({"interval": 2, "modify_each": 3, "modifier": lambda n: n + 5}, [0, 2, 4, 7, 14]),
        ({"interval": 2, "modify_each": float("inf"), "start": 4, "stop": 10}, [6, 8, 10]),
    ],
)
def test_interval_hook_passes_on_the_steps_that_are_due(options, steps):
    child = Recorder()
    loop = Loop(num_epochs=1)
    loop.hooks.append(IntervalHook([child], **options))
    loop.iterate(lists(21))
    expected = [f"{when}_step {step}" for step in steps for when in ("before", "after")]
    assert child.calls == ["before_epoch 0", *expected, "after_epoch 0"]


@pytest.mark.parametrize("paths", [[], ["train/loss", "validation/loss"]])
def test_interval_hook_counts_its_firings_however_many_splits_run(paths):
    child = Recorder()
    interval = IntervalHook([child], 1, modify_each=3)
    Loop(hooks=[ExpandHook(paths, 1), interval], num_epochs=1).iterate(lists(13))
    fired = [int(call.split()[1]) for call in child.calls if call.startswith("after_step")]
    assert fired == [0, 1, 2, 4, 6, 8, 12]


def test_interval_hook_can_follow_the_global_step():
    child, loop = Recorder(), Loop()
    loop.hooks.append(IntervalHook([child], 4, get_step=loop.get_global_step))
    loop.iterate(lists(3))
    assert [call for call in child.calls if "after_step" in call] == [
        "after_step 0",
        "after_step 1",
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ExpandHook([], 0),
        lambda: IntervalHook([], None),
        lambda: IntervalHook([], 1, max_interval=0),
        lambda: LambdaCheckpointHook("unused", *[None] * 4, interval=-1),
    ],
)
def test_an_interval_must_be_positive(make):
    with pytest.raises(ValueError, match="interval must be a positive number"):
        make()


class Checkpointed(Loop):
    """Each checkpoint holds the number of steps that had really run."""

    def __init__(self, folder, first=False, config=None, **options):
        super().__init__(config)
        self.folder = folder
        self.checkpoints = LambdaCheckpointHook(
            folder, self.get_global_step, self.set_global_step, self.save, self.restore, **options
        )
        self.hooks.insert(0 if first else 1, self.checkpoints)

    def save(self, path):
        Path(path).write_text(str(len(self.ran)))

    def restore(self, path):
        self.ran = [None] * int(Path(path).read_text())

    def files(self):
        return {path.name: int(path.read_text()) for path in self.folder.iterdir()}


def test_checkpoints_fall_after_each_epoch_by_default(tmp_path):
    loop = Checkpointed(tmp_path / "new")
    loop.iterate(lists(3))
    assert loop.files() == {"model-3.ckpt": 3, "model-6.ckpt": 6}


def test_ckpt_zero_and_modelname(tmp_path):
    loop = Checkpointed(tmp_path, config={"num_steps": 1}, ckpt_zero=True, modelname="net{}")
    loop.iterate(lists(3))
    assert loop.files() == {"net{}-0.ckpt": 0, "net{}-1.ckpt": 1}


@pytest.mark.parametrize("first", [False, True])
def test_an_interval_checkpoint_holds_as_many_steps_as_its_name_says(tmp_path, first):
    loop = Checkpointed(tmp_path, first, interval=2)
    loop.iterate(lists(3))
    assert loop.files() == {"model-2.ckpt": 2, "model-4.ckpt": 4, "model-6.ckpt": 6}

    resumed = Checkpointed(tmp_path, first, interval=2)
    resumed.checkpoints(os.path.join(tmp_path, "model-4.ckpt"))
    assert resumed.get_global_step() == 4
    resumed.iterate(lists(3))
    assert resumed.ran == [None] * 4 + loop.ran[4:]


def test_a_checkpoint_inside_an_interval_hook_follows_that_interval(tmp_path):
    loop = Checkpointed(tmp_path, interval=1)
    loop.hooks[1] = IntervalHook([loop.checkpoints], 4, get_step=loop.get_global_step)
    loop.num_epochs = 1
    loop.iterate(lists(9))
    assert loop.files() == {"model-4.ckpt": 4, "model-8.ckpt": 8, "model-9.ckpt": 9}


def test_a_signal_saves_a_checkpoint_of_whole_steps(tmp_path):
    loop = Checkpointed(tmp_path)
    loop.actions[0] = send
    with pytest.raises(SystemExit):
        loop.iterate(lists(3))
    assert loop.files() == {"model-1.ckpt": 1}


def test_an_exception_saves_once_training_has_begun(tmp_path):
    loop = Checkpointed(tmp_path)
    with pytest.raises(ValueError, match="empty"):
        loop.iterate(lists(0))
    assert loop.files() == {}
    loop.actions[2] = crash
    with pytest.raises(ZeroDivisionError):
        loop.iterate(lists(3))
    assert loop.files() == {"model-2.ckpt": 2}


def test_a_crash_does_not_replace_the_whole_checkpoint_of_its_step(tmp_path):
    loop = Checkpointed(tmp_path, interval=2)
    loop.actions[2] = lambda: loop.ran.append("half a step") or crash()
    with pytest.raises(ZeroDivisionError):
        loop.iterate(lists(3))
    assert loop.files() == {"model-2.ckpt": 2}


@pytest.mark.parametrize("name", ["run-1/net-2-30.ckpt", Path("model-30.ckpt.index"), "model-30"])
def test_the_step_is_read_from_the_checkpoints_name(tmp_path, name):
    restored, steps = [], []
    LambdaCheckpointHook(tmp_path, None, steps.append, None, restored.append)(name)
    assert (restored, steps) == ([name], [30])


def test_a_name_without_a_step_is_refused_before_anything_is_restored(tmp_path):
    with pytest.raises(ValueError, match=r"not named like model-<step>\.ckpt"):
        LambdaCheckpointHook(tmp_path, None, None, None, pytest.fail)("run-1/best.ckpt")


def test_an_interval_hooks_two_steps_can_be_called_and_overridden():
    hook = IntervalHook([], 2, modify_each=2)
    for step, interval in [(0, 2), (2, 4)]:
        assert hook.run_condition(step, is_before=True)
        hook.maybe_modify(step)
        assert hook.base_interval == interval
    assert (hook.run_condition(2), hook.counter) == (False, 2)

    class OnlyAtThree(IntervalHook):
        def run_condition(self, step, is_before=False):
            return step == 3

    results = {"train": lambda: "ran"}
    hook = OnlyAtThree([ExpandHook(["train"], 1)], 2)
    hook.after_step(2, results)
    assert results["train"] != "ran"
    hook.after_step(3, results)
    assert results["train"] == "ran"
