import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import harness
from chainer_ext._compat import probes
from chainer_ext.cli import main
from chainer_ext.demo import _story, load_digits

DEMO = [sys.executable, "-m", "chainer_ext", "demo"]


def assert_it_was_steered_interrupted_and_exact(output, out):
    assert "Weights identical: yes" in output
    assert float(re.search(r"held-out digits: ([\d.]+)%", output)[1]) >= 95
    harness.assert_identical(
        harness.read_npz(out / "interrupted" / "model.npz"),
        harness.read_npz(out / "unbroken" / "model.npz"),
    )
    interrupted, unbroken = (
        [{**row, "elapsed_time": 0} for row in json.loads((out / run / "log").read_text())]
        for run in ("interrupted", "unbroken")
    )
    assert interrupted == unbroken
    assert sorted({row["lr"] for row in interrupted}) == [0.01, 0.05, 0.1]
    # The second launch went on from the first, and did not start over.
    stopped = re.search(r"interrupted by SIGUSR1 .* iteration (\d+)", output)[1]
    assert re.search(rf"Resumed from .* iteration {stopped}\b", output)
    assert 0 < int(stopped) < interrupted[-1]["iteration"]


@pytest.mark.mpi
@pytest.mark.slow
def test_the_demo_ends_with_identical_weights_on_two_ranks(tmp_path):
    process = harness.Process(DEMO, tmp_path)
    process.wait(0)
    assert "runs on two ranks" in process.output
    assert_it_was_steered_interrupted_and_exact(process.output, tmp_path / "result" / "demo")


@pytest.mark.long
def test_without_mpi_it_says_so_and_runs_again_in_its_own_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(probes, "mpiexec", lambda ranks: [])
    with _story._claim(tmp_path):
        (tmp_path / "interrupted" / "commands").write_text("stop\n")
        (tmp_path / "notes.txt").write_text("mine")
    assert main(["demo", "--out", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "no MPI here, so the demo runs in one process" in output
    assert_it_was_steered_interrupted_and_exact(output, tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.gpu
def test_the_demo_ends_with_identical_weights_on_a_gpu(tmp_path):
    process = harness.Process([*DEMO, "--device", "0", "--out", "."], tmp_path)
    process.wait(0)
    assert_it_was_steered_interrupted_and_exact(process.output, tmp_path)


@pytest.mark.long
def test_the_demo_fails_if_a_resume_is_not_exact(tmp_path, monkeypatch, capsys):
    script = tmp_path / "forgetful.py"
    forget = "if manager.resume(): next(trainer.updater.get_iterator('main'))"
    script.write_text(_story._SCRIPT.read_text().replace("manager.resume()", forget))
    monkeypatch.setattr(_story, "_training_command", lambda: [sys.executable, script, "--no-mpi"])
    assert main(["demo", "--out", str(tmp_path / "out")]) == 1
    assert "Weights identical: NO, see predictor/" in capsys.readouterr().out


def test_a_training_that_crashes_is_reported_with_its_output(tmp_path, monkeypatch, capsys):
    crash = [sys.executable, "-c", "raise SystemExit('out of memory')"]
    monkeypatch.setattr(_story, "_training_command", lambda: crash)
    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert re.search(r"ended with status 1 .*\nout of memory", capsys.readouterr().err)


def test_a_terminated_demo_ends_its_training(tmp_path):
    source = """
from chainer_ext.cli import main
from chainer_ext.demo import _story
wait = "import os, signal; print(os.getpid(), flush=True); signal.pause()"
_story._training_command = lambda: [sys.executable, "-c", wait]
sys.exit(main(["demo", "--out", "out"]))
"""
    process = harness.start_script(tmp_path, source)
    output = tmp_path / "out" / "interrupted" / "output-1.txt"
    pid = int(harness.wait_until(lambda: output.exists() and output.read_text()))
    process.signal(signal.SIGTERM)
    process.wait(130)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_signal_while_the_training_is_being_started_still_ends_it(tmp_path):
    source = """
import signal, subprocess
from chainer_ext.cli import main
from chainer_ext.demo import _story
wait = [sys.executable, "-c", "import time; time.sleep(60)"]
class Popen(subprocess.Popen):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        if self.args[:3] == wait:
            print("pid 0", self.pid, flush=True)
            signal.raise_signal(signal.SIGTERM)
subprocess.Popen, _story._training_command = Popen, lambda: wait
sys.exit(main(["demo", "--out", "out"]))
"""
    process = harness.start_script(tmp_path, source)
    process.wait(130)
    with pytest.raises(ProcessLookupError):
        os.kill(process.pid(), 0)


@pytest.mark.parametrize("taken", ["out", "out/interrupted/log"])
def test_a_folder_that_is_not_its_own_is_refused_and_left_alone(tmp_path, capsys, taken):
    (tmp_path / taken).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / taken).write_text("mine")
    assert main(["demo", "--out", str(tmp_path / "out")]) == 1
    assert "is not the demo's own folder" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_a_folder_in_which_a_demo_is_running_is_refused(tmp_path, capsys):
    with _story._claim(tmp_path):
        assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "A demo is running" in capsys.readouterr().err


def test_a_device_without_cuda_is_refused_before_anything_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(probes, "probe_cuda", lambda: probes.Finding(False, "no GPU"))
    assert main(["demo", "--device", "0", "--out", str(tmp_path / "out")]) == 1
    assert "--device 0 needs CUDA, which does not work here: no GPU" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_copy_of_the_script_trains_to_its_own_end(tmp_path):
    shutil.copy(_story._SCRIPT, tmp_path)
    harness.Process([sys.executable, "train.py", "--epochs", "2"], tmp_path).wait(0)
    assert [row["epoch"] for row in json.loads((tmp_path / "result" / "log").read_text())] == [1, 2]
    assert harness.read_npz(tmp_path / "result" / "model.npz")["predictor/0/W"].shape == (128, 64)


def test_the_digits_are_whole_and_come_with_their_credit():
    images, labels = load_digits()
    assert (images.shape, images.dtype, labels.dtype) == ((1797, 64), np.float32, np.int32)
    assert (images.min(), images.max()) == (0, 1)
    assert np.bincount(labels).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    credit = Path(_story.__file__).with_name("digits-licence.txt").read_text()
    assert all(word in credit for word in ("Alpaydin", "Kaynak", "CC BY 4.0"))
