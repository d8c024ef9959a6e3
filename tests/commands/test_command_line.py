"""``chainer-ext`` steering, describing and plotting a run."""

import json
import re
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import chainer
import pytest
from chainer.training import extensions
from commands.rig import Run

import harness
import rig
from chainer_ext import Snapshotter
from chainer_ext._steering import status
from chainer_ext._steering.folder import Folder
from chainer_ext.cli import _plot, main

PLUGIN = Path(__file__).with_name("plugin.py")


@pytest.fixture
def cli(capsys):
    def call(*words, expect=0):
        capsys.readouterr()
        status = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert status == expect, printed
        return printed.out or printed.err

    return call


@pytest.fixture
def live(tmp_path):
    options = {"commands": True, "plugin": PLUGIN, "epochs": 10**5, "delay": 0.005}
    job = harness.start_job(tmp_path, **options)
    job.wait_for("^iteration 6$")
    return job


def test_a_live_run_answers_and_is_running_and_then_dead(tmp_path, cli, live):
    out = tmp_path / "result"
    answer = json.loads(cli("set", out, "side.lr=0.02", "side.momentum=0.5", "--wait"))
    assert answer["body"]["hyperparam"] == {"lr": 0.02, "momentum": 0.5}
    assert "its rate is alpha" in cli("set", out, "lr=1", "--wait", expect=1)
    assert json.loads(cli("send", out, "echo", "{a: [1,]}", "--wait"))["body"] == {"a": [1]}
    snapshot = json.loads(cli("snapshot", out, "--wait"))["iteration"]
    assert (out / f"snapshot_iter_{snapshot}").exists()
    late = "--at", "epoch:99999", "--timeout", 0.1
    assert "No response within 0.1 s" in cli("stop", out, *late, expect=1)

    (out / "commands").write_text("[{")
    assert json.loads(cli("send", out, "echo", "2", "--wait"))["body"] == 2
    harness.wait_until(lambda: json.loads(cli("status", out, "--json"))["seconds_left"])
    status = json.loads(cli("status", out, "--json"))
    assert (status["state"], status["pid"]) == ("running", live.pid())
    assert status["iteration"] >= status["snapshot"]["iteration"] == snapshot
    assert status["epoch"] == status["iteration"] // 10
    assert status["hyperparams"]["side"]["hyperparam"]["momentum"] == 0.5
    assert "main/loss" in status["metrics"]
    assert "line 1, column 3" in status["problem"]
    assert [entry["line"] for entry in status["waiting"]] == ["stop at epoch 99999"]
    assert len(status["answered"]) == 5
    assert re.search(r"^progress .* left$", cli("status", out), re.MULTILINE)

    (out / "commands").unlink()
    command = [sys.executable, "-m", "chainer_ext", "stop", out, "--at", "epoch:88888", "--wait"]
    waiter = harness.Process(command, tmp_path)
    harness.wait_until(lambda: "88888" in (out / "commands.journal").read_text())
    live.signal(signal.SIGKILL)
    waiter.wait(1)
    assert "The run is dead" in waiter.output
    assert cli("status", out).startswith("state        dead")
    assert "is dead, so nothing was sent" in cli("snapshot", out, "--wait", expect=1)


@pytest.fixture
def demo(tmp_path):
    words = ["-m", "chainer_ext.demo.train", "--epochs", "5000", "--no-mpi"]
    process = harness.Process([sys.executable, *words], tmp_path)
    process.wait_for(r"1 +0\.1 ")
    return process


@pytest.mark.parametrize(("block", "job"), [(0, "demo"), (1, "live")])
@pytest.mark.slow
def test_the_manuals_shell_examples_work(tmp_path, request, block, job):
    request.getfixturevalue(job)
    page = (Path(__file__).parents[2] / "docs/steering.rst").read_text(encoding="utf-8")
    lines = re.findall(r"(?:^ +\$ .+\n)+", page, re.MULTILINE)[block].replace("$ ", "").splitlines()
    assert len(lines) >= 4
    program = f'ext() {{ {shlex.quote(sys.executable)} -m chainer_ext "$@"; }}'
    script = "\n".join([program, *lines]).replace("chainer-ext ", "ext ")
    harness.Process(["sh", "-ec", script], tmp_path).wait(0)
    entries = json.loads((tmp_path / "result/commands").read_text())
    assert {entry["response"]["status"] for entry in entries if entry["response"]} == {"SUCCESS"}


def test_commands_sent_before_the_start_are_queued(tmp_path, cli):
    (tmp_path / "orders").write_bytes("mark 1".encode("utf-16"))
    name = "--file-name", "orders"
    assert "queued" in cli("set", tmp_path, "lr=0.5", "--at", "iteration:3", *name)
    cli("until", tmp_path, "epoch", "2", *name)
    cli("send", tmp_path, "mark", "'é'", *name)
    assert len(json.loads(cli("status", tmp_path, "--json", *name))["waiting"]) == 4
    run = Run(tmp_path, file_name="orders").go()
    assert (run.marks, run.lr, run.iteration) == ([1, "é"], 0.5, 20)


def test_a_command_sent_as_the_run_ends_waits_for_the_resume(tmp_path, cli):
    run = Run(tmp_path, trigger=(1, "epoch"))
    run.at(12, cli, "send", tmp_path, "mark", "1").at(12, rig.interrupt)
    assert run.managed().marks == []
    assert "state        interrupted" in cli("status", tmp_path)
    assert Run(tmp_path).managed().marks == [1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("stop {}/missing", "is not a folder"),
        ("stop {} --at 5", "give a unit and a number"),
        ("stop {} --at week:5", "not 'week'"),
        ("set {} lr", "KEY=VALUE"),
        ("send {} mark [1", "not JSON"),
        ("status {}", "holds no run"),
        ("plot {}", "LogReport"),
    ],
)
def test_a_slip_is_explained_and_sends_nothing(tmp_path, cli, words, message):
    assert message in cli(*words.format(tmp_path).split(), expect=1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("words", ["--at epoch 5 6", "--timeout -1", "--timeout nan"])
def test_a_bad_option_shows_the_commands_own_usage(tmp_path, capsys, words):
    with pytest.raises(SystemExit, match="2"):
        main(["stop", str(tmp_path), *words.split()])
    assert "[--at UNIT:N]" in capsys.readouterr().err


def test_status_shows_a_misspelt_schedule_and_not_a_bare_stop(tmp_path, cli):
    (tmp_path / "commands").write_text('stop at epcoh 3\n{name: "stop", schedule: "soon"}')
    waiting = json.loads(cli("status", tmp_path, "--json"))["waiting"]
    assert [entry["line"] for entry in waiting] == ["stop at epcoh 3", 'stop at "soon"']


def test_nothing_is_appended_to_a_broken_file(tmp_path, cli):
    (tmp_path / "commands").write_text("[{")
    assert "Nothing was sent" in cli("stop", tmp_path, expect=1)
    assert (tmp_path / "commands").read_text() == "[{"


def test_status_tells_of_a_crash(tmp_path, cli):
    with pytest.raises(ZeroDivisionError):
        Run(tmp_path).at(13, lambda: 1 / 0).go()
    status = json.loads(cli("status", tmp_path, "--json"))
    assert (status["state"], status["iteration"], status["epoch"]) == ("stopped", 13, 1)
    assert status["error"].startswith("ZeroDivisionError")


def test_a_run_on_another_machine_is_dead_once_its_heartbeat_is_old(tmp_path, cli, monkeypatch):
    path = tmp_path / ".commands.heartbeat"
    shutil.copy(harness.FROZEN / "commands_v1/heartbeat.json", path)
    beat = json.loads(path.read_text())
    for age, state in [(20, "running"), (40, "dead")]:
        monkeypatch.setattr("time.time", lambda age=age: beat["time"] + age)
        assert json.loads(cli("status", tmp_path, "--json"))["state"] == state
    path.write_text(json.dumps({**beat, "version": 2}))
    assert "Upgrade" in cli("status", tmp_path, expect=1)


def test_status_names_the_snapshot_that_a_resume_would_pick(tmp_path):
    stock = Run(tmp_path, stop=(9, "epoch")).go()
    chainer.serializers.save_npz(str(tmp_path / "snapshot_iter_90"), stock.trainer)
    assert status.newest_snapshot(str(tmp_path))["iteration"] == 90
    run = Run(tmp_path / "ours")
    run.at(9, run.append, "snapshot\n").at(22, run.append, "snapshot\n").kill_at(25).managed()
    (run.out / "trainer_snapshot.npz").write_bytes(b"damaged")
    shutil.copy(tmp_path / "snapshot_iter_90", run.out)
    newest = status.newest_snapshot(str(run.out))
    assert (newest["iteration"], newest) == (22, status.snapshots(str(run.out))[0])


@pytest.mark.parametrize(("mode", "name"), [("all", "itr_30.npz"), ("last", "params.npz")])
def test_status_sees_a_snapshotters_file_beside_an_older_snapshot(cli, tmp_path, mode, name):
    run = Run(tmp_path)
    run.at(9, run.append, "snapshot\n").kill_at(12).managed()
    Snapshotter(str(run.out), mode).save_itr_params(30, {"step": 30})
    newest = json.loads(cli("status", run.out, "--json"))["snapshot"]
    assert (Path(newest["path"]).name, newest) == (name, status.snapshots(str(run.out))[0])


def test_the_commands_import_nothing_heavy_and_print_in_any_locale(tmp_path):
    run = Run(tmp_path / "result")
    run.at(2, run.append, "mark 'é'\nété\n".encode("utf-8-sig")).managed()
    source = """
from chainer_ext.cli import main
assert [main([verb, "result"]) for verb in ("stop", "status")] == [0, 0]
assert not {"chainer", "numpy", "mpi4py", "matplotlib"} & set(sys.modules)
"""
    process = harness.start_script(tmp_path, source, env={"PYTHONIOENCODING": "ascii"})
    process.wait(0)
    assert "FAILURE at iteration 2: \\xe9t\\xe9" in process.output


def test_plot_marks_commands_snapshots_and_resumes(tmp_path, cli):
    (tmp_path / "commands").write_text("set lr=0.2 at epoch 1\nsnapshot at iteration 14\nstpo\n")
    for end in (17, 99):
        run = Run(tmp_path).kill_at(end)
        run.trainer.extend(extensions.LogReport(trigger=(2, "iteration")))
        run.managed(trigger=None)
    assert _plot._marks(Folder(str(tmp_path))) == {
        "command": {10: ["set lr=0.2"]},
        "snapshot": {14: [], 40: []},
        "resume": {14: []},
    }
    cli("plot", tmp_path, "-o", tmp_path / "curves.svg")
    drawn = (tmp_path / "curves.svg").read_text(encoding="utf-8")
    assert [word for word in ("main/loss", "set lr=0.2", "resume") if word not in drawn] == []


@pytest.mark.slow
def test_status_flags_a_run_that_has_stopped_iterating(tmp_path, cli):
    harness.start_job(tmp_path, commands=True, events=[[6, 0, "hang"]]).wait_for("^waiting")
    out = tmp_path / "result"
    harness.wait_until(lambda: time.sleep(0.2) or "far above the usual" in cli("status", out))
    status = json.loads(cli("status", out, "--json"))
    assert (status["state"], status["stalled"]) == ("running", True)
    assert status["progress_age"] > 3
