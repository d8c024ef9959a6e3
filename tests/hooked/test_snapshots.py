"""``SnapshotHook`` on plain NumPy: exact resumes, when it saves, and what it refuses."""

import errno
import os
import random
import shutil

import numpy
import pytest
from hooked.rig import (
    EdflowSplit,
    Loop,
    Recorder,
    Training,
    crash,
    hook,
    lists,
    saved_steps,
    send,
)

import harness
import rig
from chainer_ext import ShutdownRequest, SnapshotError, SnapshotHook
from chainer_ext._npz import background
from chainer_ext._store import catalog, snapshot_store
from chainer_ext.hooked import _state

KINDS = {
    "lists": lambda: lists(4, 3),
    "own generators": lambda: {
        "validation": EdflowSplit(3, numpy.random.RandomState(5)),
        "train": EdflowSplit(4, numpy.random.default_rng(4)),
    },
    "global generator": lambda: {
        "train": EdflowSplit(4, numpy.random),
        "validation": EdflowSplit(3, numpy.random),
    },
}


def unbroken(tmp_path, **options):
    return Training(tmp_path / "unbroken", **options).go()


def reasons(folder):
    return [(entry.record.iteration, entry.record.reason) for entry in catalog.scan(folder)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_signal_in_any_step_of_training_or_evaluation_resumes_bit_for_bit(tmp_path, kind):
    whole = Training(tmp_path / "unbroken", 99)
    expected = whole.go(KINDS[kind]())
    assert len(whole.ran) > 21
    for at in range(len(whole.ran)):
        first = Training(tmp_path / str(at), 99).interrupt(at, KINDS[kind]())
        resumed = Training(tmp_path / str(at), 99)
        numpy.random.seed(at)
        assert resumed.go(KINDS[kind]()) == expected, at
        assert first.scores + resumed.scores == whole.scores


def test_a_generator_deep_inside_a_split_resumes_bit_for_bit(tmp_path):
    class Augmented:
        def __init__(self, transform):
            self.transform = transform

        def __len__(self):
            return 4

        def __getitem__(self, index):
            return {"x": self.transform(index)}

    def batches():
        noise = random.Random(6)
        return {**lists(), "train": Augmented(lambda x: x + noise.random())}

    Training(tmp_path / "out").interrupt(2, batches())
    assert Training(tmp_path / "out").go(batches()) == Training(tmp_path / "whole").go(batches())


@pytest.mark.parametrize("refill", [False, True])
def test_a_list_that_a_hook_shuffles_or_refills_resumes_bit_for_bit(tmp_path, refill):
    def launch(out):
        training, batches = Training(tmp_path / out, 99), lists(4, 3)

        def shuffle(epoch):
            if refill:
                batches["train"][:] = [{"x": x} for x in training.noise.permutation(4)]
            else:
                training.noise.shuffle(batches["train"])

        training.hooks.append(hook(before_epoch=shuffle))
        return training, batches

    expected = Training.go(*launch("unbroken"))
    for at in 0, 8, 10, 13:
        for again in at, 0:
            training, batches = launch(str(at))
            training.interrupt(again, batches)
        assert Training.go(*launch(str(at))) == expected, at


def test_a_generator_of_another_kind_than_was_saved_is_left_as_it_is(tmp_path):
    Training(tmp_path).interrupt(2)
    edited = Training(tmp_path)
    edited.noise = numpy.random.Generator(numpy.random.MT19937(1))
    edited.objects["stateless"] = random.SystemRandom()
    edited.snapshots.resume()
    assert edited.noise.random() == numpy.random.Generator(numpy.random.MT19937(1)).random()
    edited.iterate(lists(4, 3))


def test_an_array_that_the_run_adds_to_the_objects_comes_back(tmp_path, caplog):
    first, second = Training(tmp_path), Training(tmp_path)
    first.actions[0] = lambda: first.objects["state"].update(momentum=numpy.ones(2))
    first.interrupt(2)
    second.go()
    assert second.objects["state"]["momentum"].tolist() == [1, 1]
    assert rig.warnings(caplog) == []


def test_objects_with_awkward_names_come_back(tmp_path):
    def launch(value):
        arrays, loop = numpy.arange(3.0)[:, None] * value, Loop()
        objects = {"_chainer_ext": {"state": arrays[0]}, "a/b": arrays[1], "a": {"b": arrays[2]}}
        loop.hooks.append(SnapshotHook(loop, tmp_path, objects))
        loop.hooks[-1].resume()
        loop.iterate(lists())
        return arrays.ravel().tolist()

    assert launch(1) == launch(7) == [0, 1, 2]


def test_a_run_that_is_interrupted_again_and_again_resumes_bit_for_bit(tmp_path):
    for _ in range(6):
        Training(tmp_path / "out", 99).interrupt(2, KINDS["own generators"]())
    expected = Training(tmp_path / "unbroken").go(KINDS["own generators"]())
    assert Training(tmp_path / "out").go(KINDS["own generators"]()) == expected


@pytest.mark.parametrize("callback", ["before_epoch", "after_epoch"])
@pytest.mark.parametrize("hooks", ["hooks", "epoch_hooks"])
def test_a_signal_in_an_epoch_callback_resumes_bit_for_bit(tmp_path, hooks, callback):
    training = Training(tmp_path / "out")
    getattr(training, hooks).append(hook(**{callback: lambda epoch: epoch == 1 and send()}))
    with pytest.raises(SystemExit):
        training.go()
    assert Training(tmp_path / "out").go() == unbroken(tmp_path)


def test_a_signal_while_an_evaluation_is_retraced_leaves_the_snapshot_as_it_was(tmp_path):
    last_of_first_evaluation = 9
    first = Training(tmp_path / "out", 99).interrupt(last_of_first_evaluation - 1)
    assert first.ran[-2:] == [("validation", 0), ("validation", 1)]
    before = (tmp_path / "out/snapshot_step_4.npz").read_bytes()
    assert Training(tmp_path / "out", 99).interrupt(0).ran == [("validation", 0)]
    assert (tmp_path / "out/snapshot_step_4.npz").read_bytes() == before
    assert Training(tmp_path / "out").go() == unbroken(tmp_path)


@pytest.mark.parametrize("interval", [None, 1, 3])
def test_a_crash_in_mid_step_keeps_the_last_good_snapshot(tmp_path, interval):
    training = Training(tmp_path / "out", interval)
    training.actions[14] = crash
    with pytest.raises(ZeroDivisionError):
        training.go()
    assert training.get_global_step() == 7
    assert saved_steps(tmp_path / "out") == {None: [4], 1: [*range(1, 8)], 3: [3, 6]}[interval]
    assert Training(tmp_path / "out").go() == unbroken(tmp_path)


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, [4, 8]), ({"interval": 5}, [5, 10]), ({"interval": 5, "hook_freq": 100}, [5, 10])],
)
def test_snapshots_fall_at_each_interval_and_at_the_end(tmp_path, options, steps):
    Training(tmp_path, **options).go()
    assert reasons(tmp_path) == [(12, "finished"), *((n, "periodic") for n in reversed(steps))]
    assert saved_steps(tmp_path) == [*steps, 12]


def test_keep_deletes_only_our_older_snapshots(tmp_path):
    Training(tmp_path, 1).interrupt(0)
    os.rename(tmp_path / "snapshot_step_1.npz", tmp_path / "my_snapshot.npz")
    Training(tmp_path, 1, keep=2).go()
    assert saved_steps(tmp_path) == [11, 12]
    assert (tmp_path / "my_snapshot.npz").exists()


def test_resume_says_whether_there_was_a_snapshot_and_restores_at_once(tmp_path):
    assert Training(tmp_path).snapshots.resume() is False
    first = Training(tmp_path).interrupt(12)
    drawn = numpy.random.rand(), random.random(), first.noise.random()
    resumed = Training(tmp_path)
    assert resumed.snapshots.resume() is True
    assert resumed.weights.tolist() == first.weights.tolist()
    assert (numpy.random.rand(), random.random(), resumed.noise.random()) == drawn
    counters = resumed.get_global_step(), resumed.get_epoch_step(), resumed.get_batch_step()
    assert counters == (6, 1, 1)
    assert reasons(tmp_path)[0] == (6, "SIGTERM")
    assert harness.read_npz(tmp_path / "snapshot_step_6.npz")["state/rate"] == first.rate


def test_an_array_that_a_step_replaces_in_the_dict_is_saved(tmp_path):
    objects, loop = {"count": numpy.zeros(1)}, Loop()
    loop.loss = lambda model, x: objects.update(count=objects["count"] + 1)
    loop.hooks.append(SnapshotHook(loop, tmp_path, objects))
    loop.iterate(lists())
    assert harness.read_npz(tmp_path / "snapshot_step_6.npz")["count"] == 6


def test_a_finished_run_does_nothing_more_unless_it_is_made_longer(tmp_path):
    expected = Training(tmp_path / "out", num_epochs=2).go()
    before = (tmp_path / "out/snapshot_step_8.npz").read_bytes()
    again, recorder = Training(tmp_path / "out", num_epochs=2), Recorder()
    again.hooks.append(recorder)
    assert again.go() == expected
    assert recorder.calls == again.ran == []
    assert (tmp_path / "out/snapshot_step_8.npz").read_bytes() == before
    assert Training(tmp_path / "out").go() == unbroken(tmp_path)


@pytest.mark.parametrize("steps", [6, 8])
def test_a_run_ended_by_num_steps_takes_no_more_and_can_be_extended_bit_for_bit(tmp_path, steps):
    expected = Training(tmp_path / "out", config={"num_steps": steps}).go()
    again = Training(tmp_path / "out", config={"num_steps": steps})
    assert again.go() == expected
    assert "train" not in dict(again.ran)
    assert Training(tmp_path / "out").go() == unbroken(tmp_path)


def test_a_signal_in_the_evaluation_after_num_steps_does_not_lose_that_evaluation(tmp_path):
    whole = Training(tmp_path / "unbroken", config={"num_steps": 6})
    expected = whole.go()
    Training(tmp_path / "out", config={"num_steps": 6}).interrupt(len(whole.ran) - 2)
    resumed = Training(tmp_path / "out", config={"num_steps": 6})
    assert resumed.go() == expected
    assert resumed.scores == whole.scores[-1:]


def test_test_mode_evaluates_a_snapshot_and_writes_nothing(tmp_path):
    Training(tmp_path).interrupt(12)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    tester = Training(tmp_path, config={"test_mode": True})
    tester.go()
    assert (tester.get_global_step(), tester.ran) == (6, [("validation", x) for x in range(3)])
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_resetting_the_step_after_a_resume_starts_a_new_run_from_those_weights(tmp_path):
    Training(tmp_path).interrupt(12)
    retrained = Training(tmp_path, num_epochs=1)
    retrained.snapshots.resume()
    retrained.reset_global_step()
    retrained.iterate(lists(2))
    assert [x for split, x in retrained.ran if split == "train"] == [0, 1]
    assert reasons(tmp_path)[0] == (2, "finished")


def test_starting_afresh_beside_a_snapshot_warns_and_is_then_the_newest(tmp_path, caplog):
    Training(tmp_path).go()
    Training(tmp_path, num_epochs=1).iterate(lists(3))
    (warning,) = rig.warnings(caplog)
    assert "snapshot_step_12.npz" in warning and "resume()" in warning
    resumed = Training(tmp_path)
    resumed.snapshots.resume()
    assert resumed.get_global_step() == 3


@pytest.mark.parametrize("resumed", [False, True])
def test_a_hook_that_is_not_in_the_list_warns_that_it_will_not_save(tmp_path, caplog, resumed):
    if resumed:
        Training(tmp_path / "out").interrupt(12)
    training = Training(tmp_path / "out")
    training.hooks.remove(training.snapshots)
    assert training.go() == unbroken(tmp_path)
    (warning,) = rig.warnings(caplog)
    assert "hooks" in warning and "SnapshotHook" in warning


def test_a_damaged_snapshot_gives_way_to_the_one_before_it(tmp_path, caplog):
    Training(tmp_path / "out").interrupt(12)
    os.truncate(tmp_path / "out/snapshot_step_6.npz", 900)
    assert Training(tmp_path / "out").go() == unbroken(tmp_path)
    assert "snapshot_step_6.npz is damaged" in rig.warnings(caplog)[0]
    for path in (tmp_path / "out").glob("*.npz"):
        os.truncate(path, 900)
    with pytest.raises(SnapshotError, match="No whole snapshot"):
        Training(tmp_path / "out").go()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            {"state": {"rate": numpy.ones(3)}},
            r"state/rate is .* shape \(\) in the file and .*\(3,\)",
        ),
        ({"state": {"rate": numpy.array(1, "f4")}}, "float64 .* in the file and float32"),
        ({"bias": numpy.ones(1)}, "no array 'bias'"),
    ],
)
def test_arrays_that_do_not_fit_are_refused_and_nothing_changes(tmp_path, other, message):
    Training(tmp_path).interrupt(5)
    training = Training(tmp_path)
    training.objects.update(other)
    with pytest.raises(SnapshotError, match=message):
        training.snapshots.resume()
    assert (training.weights.tolist(), training.get_global_step()) == ([1, 1], 0)


def test_other_training_data_is_refused_and_other_validation_data_is_not(tmp_path):
    Training(tmp_path).interrupt(8)
    with pytest.raises(SnapshotError, match="'train' has 4 batches in the file and 5 here"):
        Training(tmp_path).go(lists(5, 3))
    resumed = Training(tmp_path)
    resumed.go(lists(4, 1))
    assert resumed.get_global_step() == 12


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([[numpy.ones(1)]], TypeError, "objects must be a dict"),
        ([{}, 0], ValueError, "interval must be an integer of at least 1"),
    ],
)
def test_bad_arguments_are_refused_at_once(tmp_path, arguments, error, message):
    with pytest.raises(error, match=message):
        SnapshotHook(Loop(), tmp_path, *arguments)
    with pytest.raises(TypeError, match="takes a PyHookedModelIterator first"):
        SnapshotHook(tmp_path, tmp_path, {})


def test_a_full_disk_warns_at_an_interval_and_is_an_error_on_a_signal(
    tmp_path, caplog, monkeypatch
):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    training, recorder = Training(tmp_path, 2), Recorder()
    training.hooks.append(recorder)
    training.actions[5] = lambda: (
        background.wait(),
        monkeypatch.setattr(snapshot_store, "write_npz", full),
    )
    training.actions[12] = send
    with pytest.raises(OSError, match="No space"):
        training.go()
    assert "snapshot_step_4.npz could not be saved" in rig.warnings(caplog)[0]
    assert [type(exception) for exception in recorder.exceptions] == [ShutdownRequest]
    assert saved_steps(tmp_path) == [2]


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_state, "VERSION", 3)
        Training(tmp_path).interrupt(0)
    with pytest.raises(SnapshotError, match=r"loop format 3.*Upgrade"):
        Training(tmp_path).snapshots.resume()


def test_the_frozen_sample_resumes(tmp_path):
    """It is ``Training(out).interrupt(16)``: within the second epoch's evaluation."""
    shutil.copy(harness.FROZEN / "loop_snapshot_v1.npz", tmp_path / "snapshot_step_8.npz")
    resumed = Training(tmp_path)
    # Another machine's sine may differ in the last bit.
    expected = pytest.approx(numpy.frombuffer(unbroken(tmp_path)), rel=1e-9)
    assert numpy.frombuffer(resumed.go()) == expected
    assert len(resumed.scores) == 2
