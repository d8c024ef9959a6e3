"""A power cut at any moment of a run with all four extensions. ``power_loss.py`` has the model.

``CHAINER_EXT_FAULTS=long`` tries 1,000 crash states.
"""

import json
import os
import random
import shutil

import pytest
from chainer.training import extensions
from fs.power_loss import Recorder
from persist import records

import rig
from chainer_ext import CommandsExtension, Manager, Persist, Snapshotter
from chainer_ext._engine import launcher_events

STATES = 1000 if os.environ.get("CHAINER_EXT_FAULTS") == "long" else 30
COMMANDS = """\
set lr=0.3 at iteration 2
mark at iteration 5
snapshot at iteration 7
set lr*=0.5 at iteration 9
"""


def launch(folder, on_mark):
    """Returns the iteration that the run resumed at, and all that it ended with."""
    persist = Persist(folder / "model")
    persist.track_best("val/score", "max", keep=2)
    trainer = records.build(
        folder / "runs/result",
        CommandsExtension(receivers={"mark": lambda trainer, body: on_mark()}),
        Snapshotter(folder / "epochs", "gap_and_last", keep_last=2, background=True),
        persist,
        extensions.LogReport(),
        epochs=4,
        scores=[None, 1, None, 3, None, None, 2, None, None, 4],
    )
    with Manager("test", trainer, trigger=(2, "iteration")) as manager:
        manager.resume()
        start = trainer.updater.iteration
        trainer.run()
    record = records.contents(folder / "model")
    record["files"] = [name for name in record["files"] if not name.endswith(".tmp")]
    log = json.loads((folder / "runs/result/log").read_text())
    return start, {
        "weights": {key: a.tobytes() for key, a in rig.arrays_of(rig.model_of(trainer)).items()},
        **record,
        "newest": sorted(path.name for path in (folder / "epochs").glob("*.npz"))[-3:],
        "log": [{**row, "elapsed_time": 0} for row in log],
    }


def check_crash_states(tmp_path, monkeypatch, count, skip_sync=lambda path: False):
    root = tmp_path / "unbroken"
    (root / "runs/result").mkdir(parents=True)
    (root / "runs/result/commands").write_text(COMMANDS)
    recorder = Recorder(root)
    with monkeypatch.context() as patch:
        recorder.patch(patch, skip_sync)
        patch.setattr(launcher_events, "emit", lambda line: recorder.note("said", line))
        _, expected = launch(root, lambda: recorder.note("marked"))
    recorder.close()
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # The resumes need not be durable.
    for seed in range(count):
        draw, folder = random.Random(seed), tmp_path / "crashed"
        moment = draw.randint(recorder.start, len(recorder.events))
        recorder.build(moment, folder, draw)
        before = recorder.events[:moment]
        said = [event[1].split() for event in before if event[0] == "said"]
        saved = [int(words[1]) for words in said if words[0] == "saved" and "/result/" in words[2]]
        marks = [event for event in before if event[0] == "marked"]
        start, ended = launch(folder, lambda: marks.append("again"))  # noqa: B023
        assert start >= max(saved, default=0), f"seed {seed}: an acknowledged snapshot is lost"
        assert len(marks) <= 1, f"seed {seed}: a command ran twice"
        assert [key for key in expected if ended[key] != expected[key]] == [], f"seed {seed}"
        shutil.rmtree(folder)


@pytest.mark.timeout(1800)
@pytest.mark.slow
def test_each_crash_state_resumes_to_the_unbroken_result(tmp_path, monkeypatch):
    check_crash_states(tmp_path, monkeypatch, STATES)


@pytest.mark.parametrize(
    "skip_sync", [lambda path: path.endswith(".tmp"), os.path.isdir], ids=["file", "folder"]
)
def test_that_test_fails_without_a_commits_fsync(tmp_path, monkeypatch, skip_sync):
    with pytest.raises((AssertionError, ValueError), match=r"seed \d+|is damaged"):
        check_crash_states(tmp_path, monkeypatch, 100, skip_sync)
