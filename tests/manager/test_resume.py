"""Which snapshot a resume takes, and what it makes of a script that has changed."""

import json
import os
import pickle
import shutil

import chainer
import chainer.links as L
import numpy
import pytest
from chainer.training import extensions, triggers

import chainer_ext
import harness
import job
import rig
from chainer_ext import Manager, SnapshotError

NEWEST, PREVIOUS = "trainer_snapshot.npz", "trainer_snapshot.previous.npz"


def resumed(out, path=None, **changes):
    trainer = job.build(out, **changes)
    assert Manager("test", trainer).resume(path)
    return trainer


def flip(path, marker=None):
    """Flip a bit in the last ``marker``, by default in a layer's weights."""
    data = bytearray(path.read_bytes())
    marker = marker or harness.read_npz(path)["updater/model:main/predictor/l2/W"].tobytes()
    data[data.rindex(marker)] ^= 1
    path.write_bytes(data)


@pytest.fixture
def out(tmp_path):
    """A folder with snapshots of iterations 15 and 20."""
    rig.launch(job.build(tmp_path, epochs=2), trigger=(15, "iteration"))
    return tmp_path


def test_there_is_nothing_to_resume_in_a_new_folder(tmp_path):
    assert Manager("test", job.build(tmp_path / "new")).resume() is False
    with pytest.raises(FileNotFoundError, match="typo"):
        Manager("test", job.build(tmp_path)).resume(tmp_path / "typo")


def test_newest_is_what_the_files_record(out):
    (out / NEWEST).rename(out / "snapshot_iter_1")
    os.utime(out / "snapshot_iter_1", (0, 0))
    assert resumed(out).updater.iteration == 20
    assert resumed(out, out / PREVIOUS).updater.iteration == 15
    assert (out / "earlier_runs/1/snapshot_iter_1").exists()


def test_a_fresh_start_warns_and_its_snapshots_are_then_the_newest(out, caplog):
    shutil.copy(out / NEWEST, out / "snapshot_iter_20")
    rig.launch(job.build(out, epochs=1), prepare=rig.afresh)
    assert "Starting afresh" in caplog.text
    assert resumed(out).updater.iteration == 10


@pytest.mark.parametrize(
    "damage",
    [flip, lambda path: flip(path, b"_chainer_ext/record"), lambda path: path.write_bytes(b"")],
)
def test_a_damaged_snapshot_is_reported_and_never_replaces_the_whole_one(out, caplog, damage):
    damage(out / NEWEST)
    whole = (out / PREVIOUS).read_bytes()
    rig.launch(job.build(out, epochs=2))
    assert f"{out / NEWEST} is " in caplog.text
    assert f"{out / PREVIOUS}, at iteration 15" in caplog.text
    assert (out / PREVIOUS).read_bytes() == whole


def test_all_damaged_is_an_error(out):
    flip(out / NEWEST)
    flip(out / PREVIOUS)
    with pytest.raises(SnapshotError, match=rf"(?s){NEWEST}.*{PREVIOUS}.*No whole snapshot"):
        resumed(out)


def test_a_model_file_is_not_taken_for_a_trainers(out):
    chainer.serializers.save_npz(str(out / "model_snapshot"), L.Linear(2, 2))
    assert resumed(out).updater.iteration == 20
    shutil.copy(out / "model_snapshot", out / NEWEST)
    with pytest.raises(SnapshotError, match="not a snapshot of a trainer"):
        resumed(out)


def test_a_newer_format_is_refused_rather_than_passed_over(out):
    arrays = harness.read_npz(out / NEWEST)
    record = {**json.loads(arrays["_chainer_ext/record"].tobytes()), "format": 2}
    arrays["_chainer_ext/record"] = numpy.frombuffer(json.dumps(record).encode(), numpy.uint8)
    numpy.savez(out / NEWEST, **arrays)
    with pytest.raises(SnapshotError, match=r"format 2.*Upgrade"):
        resumed(out)


def test_the_frozen_sample_of_format_1_resumes(tmp_path):
    sample = harness.FROZEN / "trainer_snapshot_v1.npz"
    trainer = job.build(tmp_path, early_stopping=True)
    with Manager("sample", trainer) as manager:
        assert manager.resume(sample)
        assert manager.result == {"training_time": 1.5, "observation": [{"tag": "earlier"}]}
        assert trainer.updater.get_optimizer("main").alpha == 0.01 * 0.9
        weights = trainer.updater.get_optimizer("main").target.predictor.l1.W.array
        assert (weights == harness.read_npz(sample)["updater/model:main/predictor/l1/W"]).all()
        assert (trainer.updater.iteration, trainer.stop_trigger.count) == (13, 2)
        assert numpy.random.randint(10**6) == 529243
        trainer.run()
    assert trainer.updater.iteration > 13


def test_a_stock_snapshot_resumes(tmp_path, caplog):
    stock = job.build(tmp_path, epochs=2)
    stock.extend(extensions.snapshot(), trigger=(9, "iteration"))
    stock.run()
    (tmp_path / "interim_result.pickle").write_bytes(
        pickle.dumps({"training_time": 3.0, "observation": []})
    )
    trainer = job.build(tmp_path)
    with Manager("test", trainer) as manager:
        assert manager.resume()
        assert (trainer.updater.iteration, manager.result["training_time"]) == (18, 0)
        assert manager.resume(allow_pickle=True)
        assert manager.result["training_time"] == 3.0
        trainer.run()
    assert "not exact" in caplog.text
    assert trainer.updater.get_optimizer("main").alpha == 0.01 * 0.9**4


def grown(out):
    trainer = job.build(out)
    side = trainer.updater.get_optimizer("side")
    side.target.add_param("extra", (2,))
    side.setup(side.target)
    return trainer


def shrunk(out):
    trainer = job.build(out)
    del trainer.updater.get_optimizer("main").target.predictor.bn
    return trainer


def other_optimizer(out):
    trainer = job.build(out)
    side = trainer.updater.get_optimizer("side").target
    trainer.updater._optimizers["side"] = chainer.optimizers.NesterovAG().setup(side)
    return trainer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda out: job.build(out, hidden=13), r"predictor/.* has shape \(.*12.*13"),
        (lambda out: job.build(out, examples=88), "dataset size .* 80 in the file and 88"),
        (grown, "has no updater/optimizer:side/extra"),
        (shrunk, "has the parameter predictor/bn/"),
        (other_optimizer, "MomentumSGD in the file and NesterovAG"),
    ],
)
def test_a_changed_training_is_refused_and_left_unchanged(out, make, message):
    trainer = make(out)
    before, generator = job.fingerprint(trainer), numpy.random.get_state()[1].copy()
    with pytest.raises(SnapshotError, match=f"{NEWEST}.*{message}"):
        Manager("test", trainer).resume()
    harness.assert_identical(job.fingerprint(trainer), before)
    assert trainer.updater.get_iterator("main").epoch_detail == 0
    assert (numpy.random.get_state()[1] == generator).all()


def test_a_new_extension_starts_fresh(out, caplog):
    trainer, calls = job.build(out), []
    trainer.extend(extensions.LogReport(filename="second"), name="second")
    trainer.extend(lambda t: calls.append(t.updater.iteration), name="c", trigger=(15, "iteration"))
    rig.launch(trainer)
    assert "Extension second is not in the snapshot" in caplog.text
    assert calls == [30]


def test_an_edited_hyperparameter_wins_unless_the_run_had_changed_it(out, caplog):
    trainer = job.build(out, epochs=2)
    main, side = map(trainer.updater.get_optimizer, ["main", "side"])
    side.momentum, main.alpha = 0.5, 0.3
    rig.launch(trainer, prepare=lambda manager: manager.resume(accept_changes=True))
    assert (side.momentum, main.alpha) == (0.5, 0.01 * 0.9**2)
    assert "side.momentum is now 0.5, as the script says; it was 0.9" in caplog.text
    assert "main.alpha stays" in caplog.text


def test_a_value_set_after_the_resume_is_kept(out):
    trainer = job.build(out)
    with Manager("test", trainer) as manager:
        manager.resume()
        trainer.updater.get_optimizer("main").beta1 = 0.5
        trainer.run()
    assert trainer.updater.get_optimizer("main").beta1 == 0.5


@pytest.mark.parametrize("frozen_first", [True, False])
def test_layers_may_be_frozen_or_unfrozen_between_runs(tmp_path, frozen_first):
    def weights(trainer):
        return trainer.updater.get_optimizer("main").target.predictor.l1.W.array

    first = rig.launch(job.build(tmp_path, epochs=1, frozen=frozen_first))
    second = rig.launch(job.build(tmp_path, epochs=2, frozen=not frozen_first))
    assert (weights(first) != weights(second)).any() == frozen_first


def test_a_shorter_stop_trigger_ends_the_run_at_once(out):
    trainer = job.build(out)
    trainer.stop_trigger = triggers.IntervalTrigger(13, "iteration")
    assert rig.launch(trainer).updater.iteration == 20


def test_a_longer_time_trigger_goes_on(tmp_path):
    trainer = job.build(tmp_path)
    trainer.stop_trigger = triggers.TimeTrigger(1e-9)
    rig.launch(trainer)
    trainer = job.build(tmp_path)
    trainer.stop_trigger = triggers.TimeTrigger(3600)
    Manager("test", trainer).resume()
    assert trainer.stop_trigger._next_time == 3600


def test_an_object_that_an_extension_stores_needs_allow_pickle(tmp_path):
    class Keeps(chainer.training.Extension):
        table = None

        def __call__(self, trainer):
            self.table = {"iteration": trainer.updater.iteration}

        def serialize(self, serializer):
            self.table = serializer("table", self.table)

    def make():
        trainer = job.build(tmp_path, epochs=1)
        trainer.extend(Keeps())
        return trainer

    rig.launch(make())
    trainer = make()
    with pytest.raises(SnapshotError, match=r"Keeps/table.*allow_pickle"):
        Manager("test", trainer).resume()
    assert trainer.updater.iteration == 0
    Manager("test", trainer).resume(allow_pickle=True)
    assert trainer.get_extension("Keeps").table == {"iteration": 10}


def test_resuming_a_trainer_that_has_run_is_refused(out):
    with pytest.raises(RuntimeError, match="before its run"):
        Manager("test", rig.launch(job.build(out))).resume()


def test_the_order_sampler_is_a_fixed_function_of_seed_and_order():
    sampler = chainer_ext.ChainedOrderSampler(1)
    first = sampler(numpy.arange(8), 0)
    assert first.tolist() == [3, 6, 0, 4, 2, 1, 5, 7]
    assert sampler(first, 5).tolist() == [7, 5, 4, 3, 0, 1, 6, 2]
    assert chainer_ext.ChainedOrderSampler(2)(numpy.arange(8), 0).tolist() != first.tolist()


def test_a_folder_or_an_empty_path_stands_for_its_newest_snapshot(out):
    assert resumed(out, "").updater.iteration == 20
    assert resumed(out / "elsewhere", out).updater.iteration == 20
    (out / "empty").mkdir()
    with pytest.raises(FileNotFoundError, match="empty has no snapshot"):
        resumed(out, out / "empty")


def test_an_extension_with_state_that_is_attached_after_the_resume_is_refused(out):
    trainer = job.build(out)
    log = trainer._extensions.pop("LogReport").extension
    before = (out / "log").read_text()
    with Manager("test", trainer) as manager:
        manager.resume()
        trainer.extend(log)
        with pytest.raises(RuntimeError, match="LogReport was attached after the resume"):
            trainer.run()
    assert (out / "log").read_text() == before


def test_an_extension_without_state_may_be_attached_after_the_resume(tmp_path):
    calls = []

    def note(trainer):
        calls.append(trainer.updater.iteration)

    for epochs in (1, 2):
        trainer = job.build(tmp_path, epochs=epochs)
        with Manager("test", trainer) as manager:
            manager.resume()
            trainer.extend(note, trigger=(7, "iteration"))
            trainer.run()
    assert calls == [7, 14]


@pytest.mark.parametrize(
    ("first_shift", "after_resume", "expected"),
    [
        (5, None, [0.1 / 4, 0.1 / 8]),  # The run had changed the rate, so the edit loses.
        (15, None, [8, 4]),
        (5, 0.007, [0.007, 0.1 / 8]),
    ],
)
def test_a_shift_goes_on_from_the_rate_that_won(tmp_path, first_shift, after_resume, expected):
    for epochs, scripted in (1, 0.1), (2, 8):
        trainer = job.build(tmp_path, epochs=epochs)
        del trainer._extensions["StepShift"]
        side = trainer.updater.get_optimizer("side")
        side.lr, rates = scripted, {}
        shift = extensions.ExponentialShift("lr", 0.5, optimizer=side)
        trainer.extend(shift, name="shift", trigger=(first_shift, "iteration"))
        trainer.extend(
            lambda t, side=side, rates=rates: rates.update({t.updater.iteration: side.lr}),
            name="note",
        )
        with Manager("test", trainer) as manager:
            if manager.resume() and after_resume:
                side.lr = after_resume
            trainer.run()
    assert [rates[11], rates[16]] == expected


@pytest.mark.parametrize(
    "trigger",
    [
        lambda: triggers.MinValueTrigger("validation/main/loss", (3, "epoch")),
        lambda: triggers.ManualScheduleTrigger([5, 30], "iteration"),
    ],
)
def test_the_managers_trigger_does_not_fire_for_the_time_before_the_resume(tmp_path, trigger):
    rig.launch(job.build(tmp_path, epochs=1))
    trainer = job.build(tmp_path, epochs=4)
    trainer.stop_trigger = triggers.IntervalTrigger(29, "iteration")
    rig.launch(trainer, trigger=trigger())
    assert resumed(tmp_path, tmp_path / PREVIOUS).updater.iteration == 10


def test_a_persistent_value_that_has_no_place_is_named(tmp_path, caplog):
    trainer = job.build(tmp_path, epochs=1)
    trainer.updater.get_optimizer("side").target.add_persistent("late", numpy.ones(2))
    rig.launch(trainer)
    resumed(tmp_path)
    assert "updater/model:side/late is not restored" in caplog.text


def test_a_trainer_loaded_by_other_means_is_told_that_it_is_not_exact(out, caplog):
    trainer = job.build(out)
    chainer.serializers.load_npz(out / NEWEST, trainer)
    rig.launch(trainer, prepare=rig.afresh)
    assert "loaded without its random state" in caplog.text


def test_a_second_trainer_with_the_first_ones_updater_is_not_called_a_resume(tmp_path, caplog):
    updater = rig.launch(rig.trainer(tmp_path / "first")).updater
    rig.launch(chainer.training.Trainer(updater, (20, "iteration"), str(tmp_path / "second")))
    assert (updater.iteration, rig.warnings(caplog)) == (20, [])
