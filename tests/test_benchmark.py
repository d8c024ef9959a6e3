"""The benchmark runs, judges by its samples, and is where the manual's figures come from."""

import csv
import json
import runpy
import sys
from pathlib import Path

import pytest

import harness

ROOT = Path(__file__).parents[1]
RUN = ROOT / "tests/benchmarks/run.py"
report = runpy.run_path(str(RUN.with_name("report.py")))


@pytest.mark.parametrize(
    ("samples", "bounds", "verdict"),
    [
        ([1, 2, 90], {"at_most": 1}, ("1.00", "at most 1", "met")),
        ([1, 3, 3], {"at_most": 1.3}, ("1.50", "at most 1.3", "missed")),
        ([1, 3, 3], {"at_least": 3}, ("1.50", "at least 3", "missed")),
        ([6], {"at_least": 3}, ("3.00", "at least 3", "met")),
        ([6], {}, ("3.00", "", "")),
    ],
)
def test_a_verdict_compares_the_ratio_of_medians_with_its_target(samples, bounds, verdict):
    ratio = {"label": "x", "of": "a", "to": "b", "at_most": None, "at_least": None, **bounds}
    table = {"samples": {"a": samples, "b": [2]}, "ratios": [ratio]}
    assert list(report["verdicts"](table)) == [("x", *verdict)]


def test_rows_that_were_not_run_keep_their_samples_and_date(tmp_path):
    def results(date, *rows):
        return {"machine": {"date": date}, "tables": [{"row": row, "of": date} for row in rows]}

    (tmp_path / "performance").mkdir()
    report["write_json"](results("May", "a", "b", "cut"), tmp_path / "performance/results.json")
    merged = report["with_recorded"](results("June", "b"), tmp_path, ["a", "b"])
    assert merged["tables"] == [
        {"row": "a", "of": "May", "date": "May"},
        {"row": "b", "of": "June"},
    ]


def test_the_readmes_figures_are_those_of_the_manual():
    def rows(text):
        return {
            row[0]: row[1:] for row in csv.reader(text.splitlines(), skipinitialspace=True) if row
        }

    costs = (ROOT / "docs/performance/costs.inc").read_text("utf8")
    recorded, stated = (
        rows(costs.split("ResNet-50")[1]),
        rows((ROOT / "README.rst").read_text("utf8")),
    )
    assert stated["Manager"] == recorded["Manager"]
    assert stated["``torch.save``"] == recorded["torch"]
    assert stated["Chainer's ``extensions.snapshot``"] == recorded["extensions.snapshot"]


@pytest.mark.slow
def test_the_manuals_tables_are_those_of_its_recorded_samples(tmp_path):
    recorded = ROOT / "docs/performance"
    command = [sys.executable, RUN, "--from", recorded / "results.json", "--docs", tmp_path]
    harness.Process(command, tmp_path).wait(0)
    for name in ("costs.inc", "ratios.inc", "medians.inc"):
        assert (tmp_path / "performance" / name).read_bytes() == (recorded / name).read_bytes()
    assert "Durable save" in (tmp_path / "images/performance.svg").read_text("utf8")


@pytest.mark.long
@pytest.mark.mpi
def test_every_row_runs_on_tiny_inputs(tmp_path):
    process = harness.Process([sys.executable, RUN, "--rehearse", "--dir", "disk"], tmp_path)
    process.wait(0)
    tables = json.loads((tmp_path / "disk/benchmark.json").read_text())["tables"]
    recorded = json.loads((ROOT / "docs/performance/results.json").read_text())["tables"]
    assert [table["title"] for table in tables] == [table["title"] for table in recorded]
    assert all(table["title"] in process.output for table in tables)
    assert [path.name for path in (tmp_path / "disk").iterdir()] == ["benchmark.json"]
