import errno
import fcntl
import json
import shutil
import signal
import sys

import pytest

import harness
import job
from chainer_ext import Manager
from chainer_ext._fs import lock


@pytest.mark.slow
def test_a_second_job_is_told_who_holds_the_folder_until_the_holder_dies(tmp_path):
    first = harness.start_job(tmp_path, iterator="process", events=[[2, 0, "hang"]])
    first.wait_for("waiting")
    assert f"process {first.pid()} on " in lock.holder(tmp_path / "result")
    second = harness.run_job(tmp_path, expect=1)
    assert f"result is in use by process {first.pid()} on " in second.output
    first.signal(signal.SIGKILL)
    first.wait()
    assert lock.holder(tmp_path / "result") is None
    with Manager("next", job.build(tmp_path / "result")):
        assert lock.holder(tmp_path / "result")
    assert lock.holder(tmp_path / "result") is None


def test_a_file_system_without_locks_only_warns(tmp_path, monkeypatch, caplog):
    def refuse(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", refuse)
    trainer = job.build(tmp_path, epochs=1)
    with Manager("test", trainer):
        trainer.run()
    assert caplog.text.count("cannot be locked (No locks available)") == 1
    assert (tmp_path / "trainer_snapshot.npz").exists()


def test_the_frozen_sample_of_the_lock_note_is_read():
    with open(harness.FROZEN / "lock_v1.json", "rb") as file:
        holder = lock._read_holder(file.fileno())
    assert holder == "process 4242 on node1 (train.py, since 2026-01-05 10:00:00)"


def test_a_lock_that_another_machine_has_not_released_warns(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sys, "argv", ["train.py", "--mirror=sftp://me:hunter2@host/run?token=abc"])
    path = tmp_path / lock.FILE_NAME
    shutil.copy(harness.FROZEN / "lock_v1.json", path)
    with lock.hold(tmp_path):
        assert json.loads(path.read_text())["command"] == "train.py --mirror=sftp://host/run"
    assert "process 4242 on node1" in caplog.text
    caplog.clear()
    path.write_text(json.dumps({**json.loads(path.read_text()), "host": "node1"}))
    with lock.hold(tmp_path):
        assert not caplog.text
