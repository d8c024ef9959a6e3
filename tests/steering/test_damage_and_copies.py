"""A damaged journal, a copy made with ``cp -al``, and a ``set`` that cannot do what it says."""

import json
import subprocess
from types import SimpleNamespace

import pytest

import harness
from chainer_ext import cli
from chainer_ext._steering import adjust
from chainer_ext._steering.command import CommandError
from chainer_ext._steering.folder import Folder
from chainer_ext._steering.parse import lines
from chainer_ext._steering.queue import CommandQueue
from chainer_ext.persist import _history


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """The folder of a job that has changed its rate, and was interrupted."""
    cwd = tmp_path_factory.mktemp("interrupted")
    (cwd / "result").mkdir()
    (cwd / "result/commands").write_text("set alpha=0.25\n")
    harness.run_job(cwd, expect=75, commands=True, events=[[3, 0, "SIGTERM"]])
    return cwd / "result"


def test_a_damaged_journal_refuses_the_resume_until_it_is_deleted(interrupted, tmp_path):
    subprocess.run(["cp", "-a", interrupted, tmp_path], check=True)
    journal = tmp_path / "result/commands.journal"
    journal.write_text(journal.read_text().replace("0.25", "0.75", 1))
    output = harness.run_job(tmp_path, expect=1, commands=True).output
    assert f"SnapshotError: {journal} is damaged in line 2" in output
    journal.unlink()
    assert "at iteration 3" in harness.run_job(tmp_path, commands=True).output


@pytest.mark.parametrize("sends_first", [True, False])
def test_a_run_in_a_hard_linked_copy_leaves_the_original_alone(interrupted, tmp_path, sends_first):
    before = contents(interrupted)
    subprocess.run(["cp", "-al", interrupted, tmp_path], check=True)
    if sends_first:
        assert cli.main(["snapshot", str(tmp_path / "result")]) == 0
    copy = harness.start_job(tmp_path, commands=True, events=[[5, 0, "wait"]])
    copy.wait_for("^waiting")
    with (tmp_path / "result/commands").open("a") as file:
        file.write("stop\n")
    (tmp_path / "go").touch()
    copy.wait(0)
    assert json.loads((tmp_path / "result/commands").read_text())[-1]["response"]["iteration"] == 5
    assert contents(interrupted) == before


def test_a_live_run_stops_listening_to_a_hard_linked_copy(tmp_path):
    (tmp_path / "commands").write_text("stop at epoch 9\n")
    queue = CommandQueue(Folder(str(tmp_path)), ["stop"])

    def read_and_write():
        queue.read()
        queue.write_file()

    read_and_write()
    subprocess.run(["cp", "-al", tmp_path / "commands", tmp_path / "copy"], check=True)
    harness.wait_until(lambda: read_and_write() or (tmp_path / "copy").stat().st_nlink == 1)
    with (tmp_path / "copy").open("a") as file:
        file.write("stop\n")
    queue.read()
    queue.watcher.close()
    assert [str(record.command) for record in queue.journal.listed()] == ["stop at epoch 9"]


def test_persists_rows_do_not_reach_a_hard_linked_copy(tmp_path):
    original, copy = str(tmp_path / "original"), str(tmp_path / "copy")
    rows = [{"total_iters": 1}, {"total_iters": 2}]
    _history.replace(original, rows)
    subprocess.run(["cp", "-al", original, copy], check=True)
    history = _history.History(copy, 1, None)
    history.rewind()
    history.add({"total_iters": 5})
    history.write()
    assert (_history.read(original), _history.read(copy)) == (rows, [rows[0], {"total_iters": 5}])


@pytest.fixture
def loop():
    optimizer = type("SGD", (), {"hyperparam": {"lr": 0.1, "momentum": 0.9}})()
    return SimpleNamespace(
        optimizers=lambda: {"main": optimizer}, state=SimpleNamespace(hooks=lambda _: {})
    )


def test_an_unknown_key_fails_a_typed_set_and_is_skipped_in_chainerui_s(loop):
    body = lines.read_line("set lr=0.5 momentun=0.1").body
    with pytest.raises(CommandError, match="did you mean momentum"):
        adjust.plan(loop, body)
    planned = adjust.plan(loop, {**body, "optimizer": "SGD"})
    assert planned == ({"main": {"lr": 0.5}}, ["momentun"])


@pytest.mark.parametrize("line", ["set lr=0.1", "set lr*=1 momentum=0.9"])
def test_a_new_set_must_change_something(loop, line):
    body = lines.read_line(line).body
    with pytest.raises(CommandError, match=r"changes nothing: lr is 0\.1 already"):
        adjust.require_change(loop, body)
    adjust.require_change(loop, {**body, "optimizer": "SGD"})
    adjust.require_change(loop, lines.read_line("set lr=0.1 momentum=0.5").body)
