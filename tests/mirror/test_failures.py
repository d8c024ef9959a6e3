"""Mirrors that freeze, fail, drop their connection or permit little."""

import json
import os
import shutil
import signal
import stat
import sys
import threading
from pathlib import Path

import pytest
from mirror.flaky import Flaky

import harness
import rig
from chainer_ext import CommandsExtension, SnapshotError
from chainer_ext._engine import progress
from chainer_ext._mirror import deadlines, uploader


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(uploader, "_LAST_TRIES_AFTER_SECONDS", (0, 0))
    return f"flaky://me@host{tmp_path}/mirror"


def launch(mirror, until=None, trainer=None):
    return rig.launch(trainer or rig.trainer("out"), until, mirror=mirror, trigger=None)


def test_a_frozen_mirror_fails_a_finished_run_and_the_next_launch_uploads_it(
    url, monkeypatch, caplog
):
    thaw = threading.Event()
    with monkeypatch.context() as patch:
        patch.setenv(deadlines.TIMEOUT_VARIABLE, "0.5")
        patch.setattr(deadlines, "_QUIET_SECONDS", 0.1)
        freeze = staticmethod(lambda path: path.endswith(".npz") and thaw.wait())
        patch.setattr(Flaky, "before_write", freeze)
        with pytest.raises(SnapshotError, match=r"no answer for 0.5 s, while uploading.*only in"):
            launch(url)
    assert "Waiting for the upload to the mirror flaky://host" in caplog.text
    thaw.set()
    harness.wait_until(lambda: not any("mirror" in it.name for it in threading.enumerate()))
    launch(url)
    shutil.rmtree("out")
    caplog.clear()
    launch(url)
    assert "already at its end" in caplog.text


@pytest.mark.slow
def test_a_frozen_mirror_is_given_up_within_the_grace(url, tmp_path):
    source = f"""
import sys, threading
sys.path.insert(0, {str(harness.JOB.parent)!r})
import chainer_ext, rig
from mirror.flaky import Flaky
Flaky.before_write = staticmethod(lambda path: path.endswith(".npz") and threading.Event().wait())
trainer = rig.at(rig.trainer("out", length=10**9), 1, lambda: print("training", flush=True))
rig.launch(trainer, mirror={url!r}, exit_code=75)
"""
    wrapper = [sys.executable, "-m", "chainer_ext", "run", "--grace", "3", "--"]
    process = harness.Process([*wrapper, sys.executable, "-c", source], tmp_path)
    process.wait_for("^training")
    process.signal(signal.SIGTERM)
    process.wait(75)
    assert "the grace is about to run out" in process.output


@pytest.mark.slow
@pytest.mark.mpi
def test_a_failed_last_upload_raises_on_every_rank(url, tmp_path):
    source = f"""
import os, sys
sys.path.insert(0, {str(harness.JOB.parent)!r})
import chainer_ext, rig
try:
    rig.launch(rig.trainer("out", length=2), prepare=rig.afresh, mirror="unmounted/run")
except chainer_ext.SnapshotError as error:
    os.write(1, f"caught {{'The last upload failed' in str(error)}}\\n".encode())
"""
    process = harness.Process([*harness.mpiexec(2), sys.executable, "-c", source], tmp_path)
    process.wait(0)
    assert process.output.count("caught True") == 2


def test_a_dropped_connection_is_made_anew(url, monkeypatch):
    used, dropped, ls = [], [], Flaky.ls

    def ls_unless_dropped(fs, *args, **options):
        if any(fs is it for it in dropped):
            raise ConnectionResetError
        used.append(fs)
        return ls(fs, *args, **options)

    monkeypatch.setattr(Flaky, "ls", ls_unless_dropped)
    launch(url, trainer=rig.at(rig.trainer("out"), 2, lambda: dropped.extend(used)))
    assert dropped and len(list(Path("mirror").glob("*.json"))) == 1


def test_no_right_is_needed_to_delete_or_to_look_above_the_mirror(url, monkeypatch, caplog):
    def refuse(*args, **options):
        raise PermissionError

    os.mkdir("mirror")
    for method in ("rm_file", "makedirs", "isdir"):
        monkeypatch.setattr(Flaky, method, refuse)
    for until in (1, 2, 3):
        caplog.clear()
        launch(url, until)
        shutil.rmtree("out")
    assert "at iteration 2." in caplog.text and "upload failed" not in caplog.text
    assert ["not permitted" in line for line in rig.warnings(caplog)] == [True]


def test_emptied_files_are_an_error_and_a_folder_that_has_the_run_mends_them(url):
    launch("mirror")
    for path in Path("mirror").iterdir():
        os.truncate(path, 0)
    with pytest.raises(SnapshotError, match="Every snapshot of the last run"):
        launch("mirror", trainer=rig.trainer("empty"))
    expected = rig.weights(launch("mirror"))
    assert rig.weights(launch("mirror", trainer=rig.trainer("empty"))) == expected


@pytest.mark.parametrize("mode", [0o700, 0o750])
def test_a_path_is_synced_and_no_more_readable_than_the_folder(url, monkeypatch, mode):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.add(os.fstat(fd).st_ino), fsync(fd)))
    os.mkdir("out", mode)
    launch("mirror", 2)
    statuses = [path.stat() for path in (Path("mirror"), *Path("mirror").iterdir())]
    assert len(statuses) == 5
    assert all(it.st_ino in synced and not stat.S_IMODE(it.st_mode) & ~mode for it in statuses)


def test_a_signal_shortens_a_wait_that_has_begun_and_the_wait_is_no_hang(url, monkeypatch):
    thaw, excuses = threading.Event(), []

    def freeze(path):
        if path.endswith(".npz"):
            harness.wait_until(lambda: progress._excuses, "the run to wait for its upload")
            excuses.append(path)
            os.kill(os.getpid(), signal.SIGTERM)
            thaw.wait()

    monkeypatch.setattr(deadlines, "_HURRIED_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(Flaky, "before_write", staticmethod(freeze))
    with pytest.raises(SnapshotError, match=r"no answer for 0\.2 s"):
        launch(url)
    thaw.set()
    assert excuses


def test_the_heartbeat_says_that_the_mirror_is_failing(url, monkeypatch):
    def refuse(path):
        if path.endswith(".npz"):
            raise ConnectionError

    def is_reported(trainer):
        beat = Path("out/.commands.heartbeat")
        return beat.exists() and "A lost disk" in (json.loads(beat.read_text())["problem"] or "")

    monkeypatch.setattr(Flaky, "before_write", staticmethod(refuse))
    trainer = rig.trainer("out")
    trainer.stop_trigger = is_reported
    trainer.extend(CommandsExtension())
    rig.send("out", "snapshot")
    with pytest.raises(SnapshotError, match="The last upload failed"):
        launch(url, trainer=trainer)
