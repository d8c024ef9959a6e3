"""What every loop gets from the engine and its restore driver."""

import datetime
import fractions
import multiprocessing.pool
import signal

import chainer
import numpy
import pytest
from hooked.rig import Loop, Training, lists, saved_steps

import job
from chainer_ext import (
    CommandsExtension,
    Manager,
    Persist,
    SnapshotError,
    SnapshotHook,
    Snapshotter,
)
from chainer_ext._fs import lock
from chainer_ext._mpi.ranks import Ranks
from chainer_ext._mpi.shards import Shard
from chainer_ext._state import stateful
from chainer_ext._state.stateful import Loading, Value


def test_a_folder_is_held_until_the_last_extension_in_it_is_finalized(tmp_path):
    held = []

    def probe(priority):
        note = lambda: held.append(lock.holder(tmp_path) is not None)  # noqa: E731
        extension = chainer.training.make_extension(priority=priority, finalizer=note)
        trainer.extend(extension(lambda trainer: None), name=f"probe{priority}")

    trainer = job.build(tmp_path, epochs=1)
    trainer.extend(Snapshotter(tmp_path), priority=60)
    trainer.extend(Persist(tmp_path), priority=40)
    trainer.extend(CommandsExtension(), priority=20)
    for priority in (50, 30, 10):
        probe(priority)
    trainer.run()
    assert held == [True, True, False]


@pytest.mark.parametrize("managed", [False, True])
def test_patches_are_undone_when_the_run_ends(tmp_path, managed):
    trainer = job.build(tmp_path, epochs=1)
    trainer.extend(CommandsExtension())

    def patched():
        handler, process = signal.getsignal(signal.SIGTERM), multiprocessing.pool.Pool.Process
        return id(trainer.stop_trigger), "run" in vars(trainer), handler, process

    before = patched()
    if managed:
        with Manager("test", trainer):
            trainer.run()
    else:
        trainer.run()
    assert patched() == before


def restore(parts, captured):
    arrays = stateful.capture(captured)
    source = Shard("the file", arrays)
    loading = Loading(source)
    stateful.restore(Ranks(), parts, stateful.read_document(source), loading)
    return loading


def test_no_part_is_restored_if_any_does_not_fit():
    class Misfit(stateful.Stateful):
        def check(self, saved, loading):
            raise SnapshotError("it does not fit")

    restored = []
    fits = Value(lambda: 1, restored.append)
    with pytest.raises(SnapshotError):
        restore({"a": fits, "b": Misfit(), "c": fits}, dict.fromkeys("abc", fits))
    assert restored == []


def test_saved_state_that_no_part_claims_is_named():
    restored = []
    part = Value(lambda: 1, restored.append)
    loading = restore({"run/a": part, "new": part}, {"run/a": part, "run/b": part})
    assert restored == [1]
    assert ["'run/b'" in message for message in loading.warnings] == [True]


def test_an_extension_that_was_taken_out_of_the_script_is_named(tmp_path, caplog):
    for names in (["Persist"], []):
        trainer = job.build(tmp_path, epochs=1)
        for name in names:
            trainer.extend(Persist(tmp_path / "model"), name=name)
        with Manager("test", trainer) as manager:
            manager.resume()
            trainer.run()
    assert "Extension Persist is in the snapshot but not attached" in caplog.text


@pytest.mark.parametrize("interval", [(1e-9, "second"), datetime.timedelta(microseconds=1)])
def test_a_hooked_loop_saves_by_the_clock_and_resumes_from_any_of_those_files(tmp_path, interval):
    expected = Training(tmp_path / "unbroken").go()
    assert Training(tmp_path / "timed", interval).go() == expected
    assert saved_steps(tmp_path / "timed") == list(range(13))
    branch = Training(tmp_path / "branch")
    assert branch.snapshots.resume(tmp_path / "timed/snapshot_step_6.npz")
    assert branch.get_global_step() == 6
    branch.iterate(lists(4, 3))
    assert branch.weights.tobytes() == expected


@pytest.mark.parametrize("interval", [(1, "epoch"), (0, "second"), datetime.timedelta(0)])
def test_a_hooked_loop_refuses_an_interval_that_is_no_time(tmp_path, interval):
    with pytest.raises(ValueError, match="interval must be a number of steps, or a positive time"):
        Training(tmp_path, interval)


def test_a_hooked_loop_resumes_a_pickled_object_only_when_allowed(tmp_path):
    class Holder:
        value = None

        def serialize(self, serializer):
            self.value = numpy.asarray(serializer("value", self.value)).item()

    def build(value):
        loop, holder = Loop(None, num_epochs=1), Holder()
        holder.value = value
        loop.hooks.append(SnapshotHook(loop, tmp_path, {"holder": holder}))
        return loop, loop.hooks[-1], holder

    build(fractions.Fraction(1, 3))[0].iterate(lists(2))
    _, hook, holder = build(None)
    with pytest.raises(SnapshotError, match="allow_pickle=True"):
        hook.resume()
    assert hook.resume(allow_pickle=True) and holder.value == fractions.Fraction(1, 3)
