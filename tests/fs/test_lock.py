"""One job to a folder. ``tests/filesystems`` tries the same on real network file systems."""

import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import harness
import job
from chainer_ext import Manager
from chainer_ext._fs import atomic, files, lease, lock, note
from chainer_ext._steering import status
from chainer_ext._steering.command import Command
from chainer_ext._steering.folder import Folder
from chainer_ext._steering.journal import Journal

HOLDER = """
import fcntl, os, time
from chainer_ext._fs import atomic, lease, lock, note

lease.RENEW_SECONDS = 0.02
if os.environ.get("ELSEWHERE"):
    note.machine = atomic.this_machine = lambda: "0badcafe"
    note.lock_scope = lambda descriptor: "elsewhere"
if os.environ.get("ELSEWHERE") == "with its own locks":
    fcntl.lockf = lambda *args: None
with lock.hold("run"), atomic.commit("run/snapshot") as file:
    print("holding", flush=True)
    while not os.path.exists("go") and not lock.lost:
        time.sleep(0.005)
    file.write(b"first")
"""
ELSEWHERE = pytest.mark.parametrize("elsewhere", ["with shared locks", "with its own locks"])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_WAIT_SECONDS", 0.1)
    return tmp_path / "run"


def start_holder(folder, elsewhere="", **env):
    process = harness.start_script(folder.parent, HOLDER, env={"ELSEWHERE": elsewhere, **env})
    process.wait_for("^holding")
    return process


def finish(process, expect):
    (process.cwd / "go").touch()
    process.signal(signal.SIGCONT)
    process.wait(expect)


def assert_refused(folder, message):
    with pytest.raises(lock.FolderInUseError, match=message), lock.hold(folder):
        pass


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


@ELSEWHERE
def test_a_live_job_on_another_machine_keeps_its_folder(folder, elsewhere):
    first = start_holder(folder, elsewhere)
    assert f"process {first.popen.pid} on " in lock.holder(folder)
    assert_refused(folder, f"in use by process {first.popen.pid} on ")
    finish(first, 0)
    with lock.hold(folder):
        assert (folder / "snapshot").read_bytes() == b"first"


@ELSEWHERE
def test_a_silent_machine_loses_its_folder_and_never_writes_again(folder, elsewhere, monkeypatch):
    first = start_holder(folder, elsewhere)
    first.signal(signal.SIGSTOP)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0.3)
    harness.wait_until(lambda: lock.holder(folder) is None, "the holder to count as dead")
    with lock.hold(folder):
        assert not list(folder.glob("*.tmp"))
        atomic.write_bytes(folder / "snapshot", b"second")
    finish(first, 1)
    assert f"was taken over by process {os.getpid()} on " in first.output
    assert (folder / "snapshot").read_bytes() == b"second"


def test_a_suspended_job_on_this_machine_keeps_its_folder(folder, monkeypatch):
    first = start_holder(folder)
    first.signal(signal.SIGSTOP)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 0)
    assert_refused(folder, "in use")
    finish(first, 0)
    assert (folder / "snapshot").read_bytes() == b"first"


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_job_killed_on_this_machine_is_taken_over_at_once(folder, has_locks, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "lockf", refuse)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", float("inf"))
    first = start_holder(folder)
    assert_refused(folder, "in use")
    first.signal(signal.SIGKILL)
    first.wait()
    assert lock.holder(folder) is None
    with lock.hold(folder):
        assert note.read_note(str(folder / lease.FILE_NAME))["pid"] == os.getpid()


def test_every_kind_of_write_stops_in_a_lost_folder(folder):
    with lock.hold(folder):
        journal = Journal(str(folder / "commands.journal"))
        journal.flush()
        journal.receive(Command("stop"))
        assert not lock.lost
        shutil.copy(harness.FROZEN / "lock_v2.json", folder / "successor")
        os.replace(folder / "successor", folder / lease.FILE_NAME)
        before = {path: path.read_bytes() for path in folder.iterdir()}
        for write in [
            journal.flush,
            lambda: atomic.write_bytes(folder / "snapshot", b"late"),
            lambda: files.remove(journal.path),
            lambda: files.move(journal.path, str(folder / "moved")),
        ]:
            with pytest.raises(lease.FolderLostError, match="process 4242 on node1"):
                write()
        assert isinstance(lock.lost[0], lease.FolderLostError)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert not lock.lost


def test_a_folder_that_the_user_empties_is_not_lost(folder):
    with lock.hold(folder):
        shutil.rmtree(folder)
        folder.mkdir()
        atomic.write_bytes(folder / "snapshot", b"again")
        assert sorted(os.listdir(folder)) == [lease.FILE_NAME, "snapshot"]


def test_a_hard_linked_copy_of_a_live_folder_is_free(folder):
    first, copy = start_holder(folder), folder.with_name("copy")
    subprocess.run(["cp", "-al", folder, copy], check=True)
    assert lock.holder(copy) is None
    assert_refused(folder, "in use")
    with lock.hold(copy):
        assert f"process {first.popen.pid} on " in lock.holder(folder)
    finish(first, 0)


def test_tasks_of_one_slurm_step_in_one_folder_all_fail(folder, monkeypatch):
    for name, value in {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0"}.items():
        monkeypatch.setenv(name, value)
    first = start_holder(folder, "with its own locks", SLURM_PROCID="0")
    for task in "12":
        monkeypatch.setenv("SLURM_PROCID", task)
        assert_refused(folder, "give srun the --mpi option")
    first.wait(1)
    assert "give srun the --mpi option" in first.output
    monkeypatch.setenv("SLURM_STEP_ID", "1")
    with lock.hold(folder):
        assert not (folder / "snapshot").exists()


def test_an_outage_lets_no_job_in_without_a_lease(folder, monkeypatch):
    def disconnected(*args):
        raise OSError(errno.ENOTCONN, "not connected")

    monkeypatch.setattr(os, "open", disconnected)
    with pytest.raises(OSError, match="not connected"), lock.hold(folder):
        pass


def test_no_argument_is_stored(folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/jobs/train.py", "--api-key", "hunter2"])
    with lock.hold(folder):
        notes = [json.loads(path.read_text()) for path in folder.iterdir()]
    assert [one["command"] for one in notes] == ["train.py"] * 2
    assert "hunter2" not in str(notes)


def test_a_job_that_wrote_format_1_is_refused_while_it_holds_its_lock(folder, caplog):
    folder.mkdir()
    shutil.copy(harness.FROZEN / "lock_v1.json", folder / lock.FILE_NAME)
    source = f"""
import fcntl, signal
fcntl.lockf(file := open("run/{lock.FILE_NAME}", "r+"), fcntl.LOCK_EX)
print("holding", flush=True)
signal.pause()
"""
    first = harness.start_script(folder.parent, source)
    first.wait_for("^holding")
    assert lock.holder(folder) == "process 4242 on node1 (train.py, since 2026-01-05 10:00:00)"
    assert_refused(folder, "in use by process 4242 on node1")
    first.close()
    with lock.hold(folder):
        assert "is taken over from process 4242 on node1" in caplog.text


def test_status_calls_a_machine_dead_that_has_left_a_lease_of_format_2(folder, monkeypatch):
    folder.mkdir()
    for name in (lock.FILE_NAME, lease.FILE_NAME):
        shutil.copy(harness.FROZEN / "lock_v2.json", folder / name)
    beat = {"version": 1, "state": "running", "time": 1767607200.0, "host": "node1"}
    (folder / ".commands.heartbeat").write_text(json.dumps(beat))
    assert status.overview(Folder(str(folder)))["state"] == "dead"
    monkeypatch.setattr(lock, "SILENCE_SECONDS", float("inf"))
    assert lock.holder(folder) == "process 4242 on node1 (train.py, since 2026-01-05 10:00:00)"
