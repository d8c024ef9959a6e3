"""Manager, CommandsExtension, Snapshotter and Persist on one trainer, on two ranks."""

import json

import pytest
from persist import records

import harness
from chainer_ext import Checker

PLUGIN = """
from chainer_ext import Persist, Snapshotter

def attach(trainer, options):
    metric = "validation/main/loss"
    keep = {"keep_last": 1, "keep_best": (metric, "max", 2)}
    trainer.extend(Snapshotter("history", "gap_and_last", background=True, **keep))
    persist = Persist("model", increment=True)
    persist.track_best(metric, "min", keep=3)
    persist.track_best("main/loss", "min", keep=2, name="batch")
    trainer.extend(persist)
"""
COMMAND = {
    "name": "adjust_hyperparams",
    "request": {
        "created_at": "2026-01-05T10:00:00.000000",
        "status": "OPEN",
        "body": {"optimizer": "Adam", "hyperparam": {"beta1": 0.5}},
        "schedule": {"key": "iteration", "value": 26},
    },
    "response": None,
}


def launch(folder, *events):
    if not folder.exists():
        (folder / "result").mkdir(parents=True)
        (folder / "result/commands").write_text(json.dumps([COMMAND]))
        (folder / "plugin.py").write_text(PLUGIN)
    manager = {"exit_code": 75, "trigger": [22, "iteration"]}
    options = {"commands": True, "plugin": "plugin.py", "manager": manager, "epochs": 5}
    return harness.start_job(folder, ranks=2, events=events, **options).wait()


def snapshots(folder):
    """Return what the kept files hold, but for times."""
    timeless = ("updater/", "_chainer_ext/rank1/updater/", "extensions/Persist/")
    return {
        f"{path.name}:{key}": array
        for path in (folder / "history").glob("*.npz")
        for key, array in harness.read_npz(path).items()
        if key.startswith(timeless)
    }


@pytest.mark.mpi
@pytest.mark.long
def test_signalled_killed_and_resumed_it_matches_the_unbroken_run(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert launch(whole) == 0

    assert launch(broken, [13, 1, "SIGTERM"]) == 75
    assert Checker(broken / "model@1").describe["finish"] == "N/A"
    # The resume is from 22: before the command, two evaluations and their pruning.
    assert launch(broken, [43, 0, "SIGKILL"]) not in (0, 75)
    assert len(Checker(broken / "model@1").training_info) == 40
    assert launch(broken) == 0

    harness.assert_identical(harness.finals(broken), harness.finals(whole))
    assert "beta1=0.5" in str(harness.finals(broken)["final.1.npz:hyperparam/main"])
    assert records.listing(broken / "history") == records.listing(whole / "history")
    assert len(list((whole / "history").glob("*.npz"))) == 4
    harness.assert_identical(snapshots(broken), snapshots(whole))
    assert [path.name for path in broken.glob("model*")] == ["model@1"]
    record = records.contents(broken / "model@1")
    assert record == records.contents(whole / "model@1")
    assert record["finished"] and len(record["checkpoints"]) == 5
    checker = Checker(broken / "model@1")
    assert [row["total_iters"] for row in checker.training_info] == list(range(1, 51))
    assert checker.init_state["predictor/l1/W"].shape == (12, 6)
    (entry,) = json.loads((broken / "result/commands").read_text())
    assert (entry["response"]["status"], entry["response"]["iteration"]) == ("SUCCESS", 26)
