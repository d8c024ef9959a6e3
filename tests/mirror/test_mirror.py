"""``Manager(mirror=...)``, on fsspec's local file system. ``test_s3.py`` has a real server."""

import contextlib
import json
import math
import shutil
import sys
import threading
import traceback

import pytest
from commands.rig import Run
from mirror.flaky import Flaky

import harness
import job
import rig
from chainer_ext import CommandsExtension, Manager, SnapshotError
from chainer_ext._npz import background


@pytest.fixture
def train(tmp_path):
    def call(stop=None, at=None, resume=True, lose_disk=False, mirror=None):
        if lose_disk:
            shutil.rmtree(tmp_path / "out")
        trainer = job.build(tmp_path / "out", epochs=2)
        for iteration, action in {stop: rig.interrupt, **(at or {})}.items():
            rig.at(trainer, iteration, action)
        trainer.extend(CommandsExtension())
        mirror = mirror or f"flaky://me:hunter2@host{tmp_path}/mirror"
        manager = Manager("job", trainer, trigger=(3, "iteration"), mirror=mirror)
        with contextlib.suppress(InterruptedError), manager:
            if resume:
                manager.resume()
            trainer.began_at = trainer.updater.iteration
            trainer.run()
        return trainer

    return call


def mirrored(tmp_path):
    return sorted((tmp_path / "mirror").glob("*.npz"))


def test_an_empty_disk_resumes_exactly_with_its_commands(tmp_path, train):
    def afresh():
        (tmp_path / "out").mkdir()
        commands = "set side.momentum=0.5 at iteration 2\nset side.momentum=0.1 at iteration 15\n"
        (tmp_path / "out/commands").write_text(commands)

    afresh()
    unbroken = job.fingerprint(train(mirror=tmp_path / "other"))
    shutil.rmtree(tmp_path / "out")
    afresh()
    train(stop=4)
    assert train(stop=11, lose_disk=True).began_at == 4
    harness.assert_identical(job.fingerprint(train(lose_disk=True)), unbroken)
    assert len(json.loads((tmp_path / "out/commands").read_text())) == 2
    assert (
        len(list((tmp_path / "mirror").iterdir())) == 7
    )  # With manifests, start, claim and marker.


def test_the_newest_undamaged_snapshot_of_either_place_is_taken(tmp_path, train, caplog):
    train(stop=1)
    shutil.copytree(tmp_path / "out", tmp_path / "stale")
    train(stop=2)
    shutil.rmtree(tmp_path / "out")
    shutil.copytree(tmp_path / "stale", tmp_path / "out")
    assert train(stop=3).began_at == 2
    (tmp_path / "out/trainer_snapshot.npz").write_bytes(b"")
    assert train(stop=4).began_at == 3
    mirrored(tmp_path)[-1].write_bytes(b"damaged")
    assert train(stop=5, lose_disk=True).began_at == 3
    assert "is damaged, so an older snapshot is tried" in caplog.text
    for path in mirrored(tmp_path):
        path.write_bytes(b"")
    assert train(stop=6).began_at == 5
    for path in mirrored(tmp_path):
        path.write_bytes(b"")
    with pytest.raises(SnapshotError, match="Every snapshot of the last run"):
        train(lose_disk=True)


def test_a_fresh_start_destroys_nothing(tmp_path, train):
    train(stop=7)
    earlier = {path: path.read_bytes() for path in mirrored(tmp_path)}
    train(stop=1, resume=False)
    for stop in (2, 3, 4):
        assert train(stop=stop, lose_disk=True).began_at == stop - 1
    assert {path: path.read_bytes() for path in mirrored(tmp_path)[:-2]} == earlier


def test_a_slow_upload_holds_nothing_up_and_those_it_overtakes_are_skipped(train, monkeypatch):
    uploads, started, go = [], threading.Event(), threading.Event()

    def stall(path):
        if path.endswith(".npz"):
            uploads.append(path)
            started.set()
            assert go.wait(harness.PATIENCE)

    monkeypatch.setattr(Flaky, "before_write", staticmethod(stall))
    train(at={4: started.wait, 20: lambda: background.wait() or go.set()})
    assert len(uploads) <= 3  # Of 7 snapshots.
    assert train(lose_disk=True).began_at == 20


@pytest.mark.slow
def test_a_failure_warns_and_is_tried_again_and_a_cut_off_upload_hides_nothing(
    tmp_path, train, monkeypatch, caplog
):
    def cut_off(path):
        if not path.endswith(".npz"):
            return
        with open(path, "wb") as file:
            file.write(b"PK")
        raise ConnectionError("me:hunter2 was cut off")

    def recover():
        harness.wait_until(lambda: "will be tried again" in caplog.text)
        monkeypatch.undo()
        harness.wait_until(lambda: "works again" in caplog.text)

    train(stop=2)
    monkeypatch.setattr(Flaky, "before_write", staticmethod(cut_off))
    train(stop=3)
    assert "The last upload failed" in caplog.text and "hunter2" not in caplog.text
    caplog.clear()
    assert train(stop=5, at={4: recover}, lose_disk=True).began_at == 2
    assert train(lose_disk=True).began_at == 5
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize("url", ["flaky://me:{}@host/dev/null/run", "nowhere://host/run?key={}"])
def test_a_mirror_that_cannot_be_reached_is_an_error(train, url):
    secret = "hunter2"
    with pytest.raises(SnapshotError, match=r"The mirror \S+ cannot be read") as caught:
        train(mirror=url.format(secret))
    assert secret not in "".join(traceback.format_exception(caught.type, caught.value, caught.tb))


@pytest.mark.parametrize("version", [1, 2])
def test_the_frozen_sample_resumes_and_a_newer_format_is_refused(tmp_path, train, version):
    shutil.copytree(harness.FROZEN / f"mirror_v{version}", tmp_path / "mirror")
    assert train(stop=3).began_at == 2
    results = [path.read_text() for path in tmp_path.glob("out/.chainer_ext.results/*")]
    assert results == ([] if version == 1 else ["A result.\n"])
    assert "momentum" in (tmp_path / "out/commands").read_text()
    max((tmp_path / "mirror").glob("*.json")).write_text('{"format": 3}')
    with pytest.raises(SnapshotError, match=r"mirror format 3.*Upgrade"):
        train(lose_disk=True)


@pytest.mark.long
def test_a_check_of_the_script_leaves_the_mirror_alone(tmp_path):
    command = harness.job_command(epochs=1, manager={"mirror": tmp_path / "mirror"})
    check = [sys.executable, "-m", "chainer_ext", "check", "--", *command]
    harness.Process(check, tmp_path).wait(0)
    assert not (tmp_path / "mirror").exists()


def test_a_path_whose_parent_is_missing_is_taken_for_a_disk_that_is_not_mounted(tmp_path, train):
    with pytest.raises(SnapshotError, match="disk is missing; mount it"):
        train(mirror=tmp_path / "disk/run")
    assert not (tmp_path / "disk").exists()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_empty_disk_can_roll_back_to_the_mirrors_last_finite_snapshot(tmp_path):
    def launch(run):
        manager = Manager("job", run.trainer, trigger=None, mirror=tmp_path / "mirror")
        with contextlib.suppress(InterruptedError), manager:
            manager.resume()
            run.go()
        shutil.rmtree(run.out)
        return run

    for stop in (5, 8, 9, 10):
        run = Run(tmp_path / "out").at(stop, rig.interrupt)
        launch(run.at(7, run.optimizers["main"].target.w.array.fill, math.nan))
    run = Run(tmp_path / "out")
    assert launch(run.once(11, run.append, "rollback\n")).weights == Run(run.out).go().weights


def test_a_file_system_without_real_folders_needs_no_parent(train):
    train(stop=4, mirror="memory://new/run")
    assert train(mirror="memory://new/run", lose_disk=True).began_at == 4
