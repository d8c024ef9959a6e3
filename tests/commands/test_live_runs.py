"""Real processes: two ranks, writers that race, and kills."""

import json
import random
import signal
import time
from pathlib import Path

import pytest

import harness
import rig
from chainer_ext.cli import main

OPTIONS = {"commands": True, "plugin": Path(__file__).with_name("plugin.py")}
ENDLESS = {**OPTIONS, "epochs": 10**5}

SENDER = """
import time
from chainer_ext.cli import main
print("ready")
for n in range(100):
    assert main(["send", "result", "mark", f"'cli {n}'"]) == 0
    time.sleep(0.005)
"""


def marks(cwd, rank=0):
    return [line.split(" ", 1)[1] for line in (cwd / f"marks.{rank}").read_text().splitlines()]


@pytest.mark.mpi
@pytest.mark.slow
def test_500_appended_lines_and_100_sends_each_run_once_on_both_ranks(tmp_path):
    job = harness.start_job(tmp_path, 2, **ENDLESS, delay=0.002)
    job.wait_for("^iteration 2$")
    sender = harness.start_script(tmp_path, SENDER, env={"PYTHONUNBUFFERED": "1"})
    sender.wait_for("ready")
    for n in range(500):
        rig.send(tmp_path / "result", f"mark 'line {n}'")
        time.sleep(0.002)
    sender.wait(0)
    assert main(["stop", str(tmp_path / "result"), "--wait"]) == 0
    job.wait(0)
    ran = marks(tmp_path)
    assert [m for m in ran if "line" in m] == [f"line {n}" for n in range(500)]
    assert [m for m in ran if "cli" in m] == [f"cli {n}" for n in range(100)]
    assert (tmp_path / "marks.0").read_text() == (tmp_path / "marks.1").read_text()
    assert [response["status"] for response in rig.responses(tmp_path / "result")] == [
        "SUCCESS"
    ] * 601


@pytest.mark.mpi
@pytest.mark.long
def test_two_ranks_act_as_one_and_a_kill_loses_no_decision(tmp_path):
    plan = """
        fail_on 1
        lonely
        set beta1=0.5 at iteration 7
        snapshot at iteration 12
        set side.momentum=0.3 at iteration 14
        until epoch 9 at iteration 15
        stop at iteration 45
    """
    # Only rank 0's folder has the file.
    options = {**OPTIONS, "out": "result{rank}"}
    for name in "ab":
        rig.send(tmp_path / name / "result0", plan)
    harness.run_job(tmp_path / "a", 2, **options)
    killed = harness.start_job(tmp_path / "b", 2, **options, events=[[18, 0, "SIGKILL"]])
    assert killed.wait() != 0
    assert "at iteration 12" in harness.run_job(tmp_path / "b", 2, **options).output

    finals = harness.finals(tmp_path / "b")
    harness.assert_identical(finals, harness.finals(tmp_path / "a"))
    assert finals["final.1.npz:iteration"] == 45
    assert "beta1=0.5" in str(finals["final.1.npz:hyperparam/main"])
    failed, lonely, adjusted, *_ = (r["body"] for r in rig.responses(tmp_path / "b/result0"))
    assert failed == {"message": "rank 1: RuntimeError: out of luck"}
    assert "add it on every rank" in lonely["message"]
    assert adjusted["optimizer"] == "Adam"


@pytest.mark.mpi
def test_two_ranks_stop_with_no_manager(tmp_path):
    rig.send(tmp_path / "result", "stop at iteration 3")
    harness.run_job(tmp_path, 2, **OPTIONS, style="mpi4py", manager=None)
    assert [harness.finals(tmp_path)[f"final.{rank}.npz:iteration"] for rank in (0, 1)] == [3, 3]


@pytest.mark.long
def test_kills_amid_a_stream_of_commands_lose_and_repeat_none(tmp_path):
    generator, sent = random.Random(3), 0
    for _ in range(3):
        job = harness.start_job(tmp_path, **ENDLESS, manager={"trigger": [5, "iteration"]})
        job.wait_for("^iteration")
        for _ in range(generator.randrange(20, 80)):
            rig.send(tmp_path / "result", f"mark {sent}")
            sent += 1
            time.sleep(0.002)
        job.signal(signal.SIGKILL)
        job.wait()
    rig.send(tmp_path / "result", "stop")
    harness.run_job(tmp_path, **ENDLESS)
    ran = marks(tmp_path)
    entries = json.loads((tmp_path / "result/commands").read_text())[:-1]
    assert sorted(entry["request"]["body"] for entry in entries) == list(range(sent))
    assert len(ran) == len(set(ran))
    for entry in entries:
        if entry["response"]["status"] == "SUCCESS":
            assert str(entry["request"]["body"]) in ran
        else:
            assert "was killed while carrying this out" in entry["response"]["body"]["message"]
