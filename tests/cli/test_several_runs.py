"""``status`` and ``plot`` on several folders, and on a folder of runs."""

import json
import os
from pathlib import Path
from xml.etree import ElementTree

import pytest
from chainer.training import extensions
from commands.rig import Run

import chainer_ext


@pytest.fixture(autouse=True)
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for out, length in [("sweep/a", 4), ("sweep/lr/_b", 6)]:
        run = Run(out, stop=(length, "iteration"))
        run.trainer.extend(extensions.LogReport(trigger=(2, "iteration")))
        run.trainer.extend(chainer_ext.Snapshotter(f"{out}/history", unit="iteration"))
        run.managed()
    os.mkdir("sweep/notes")


@pytest.mark.parametrize("folders", [["sweep"], ["sweep/a", "sweep/lr", "sweep/a/"]])
def test_status_has_a_row_for_each_run(cli, folders):
    status, text = cli("status", *folders)
    assert status == 0
    assert [line.split()[:3] for line in text.splitlines()] == [
        ["RUN", "STATE", "ITERATION"],
        ["sweep/a", "finished", "4"],
        ["sweep/lr/_b", "finished", "6"],
    ]
    assert text.splitlines()[0].endswith("main/loss")
    runs = json.loads(cli("status", *folders, "--json")[1])
    assert [(r["directory"], r["iteration"]) for r in runs] == [("sweep/a", 4), ("sweep/lr/_b", 6)]


def test_json_is_an_object_only_for_a_runs_own_folder(cli):
    assert json.loads(cli("status", "sweep/a", "--json")[1])["iteration"] == 4
    assert len(json.loads(cli("status", "sweep/lr", "--json")[1])[0]["metrics"]) == 1


def test_a_folder_with_no_run_does_not_hide_the_others(cli):
    status, text = cli("status", "sweep/notes", "sweep/a")
    assert status == 1
    assert "sweep/notes holds no run" in text
    assert "\nsweep/a " in text


def test_plot_overlays_the_runs(cli):
    assert cli("plot", "sweep") == (0, "sweep/plot.png\n")
    os.rename("sweep/lr/_b", "_b")
    assert cli("plot", "sweep/a", "_b", "-o", "both.svg")[0] == 0
    ElementTree.parse("both.svg")
    drawn = Path("both.svg").read_text(encoding="utf-8")
    assert "sweep/a: main/loss" in drawn
    assert "_b: main/loss" in drawn


def test_a_command_to_a_folder_of_runs_is_refused_and_names_them(cli):
    status, text = cli("stop", "sweep")
    assert status == 1
    assert "sweep/a, sweep/lr/_b" in text
    assert not os.path.exists("sweep/commands")
    assert cli("stop", "sweep/notes")[0] == 0
