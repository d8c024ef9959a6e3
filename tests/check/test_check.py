"""``chainer-ext check`` on sound and on flawed scripts."""

import re
import sys
from pathlib import Path

import numpy
import pytest

import harness
from chainer_ext import Checker
from chainer_ext._fs import scratch

FLAWED = Path(__file__).with_name("flawed.py")
EXAMPLES = Path(__file__).parents[2] / "docs/examples"
RESUMABLE = sorted(
    path.name
    for path in EXAMPLES.glob("[!_]*.py")
    if re.search(r"\.(resume|restore)\(", path.read_text("utf8"))
)
slow, long = pytest.mark.slow, pytest.mark.long


def check(folder, status, *command, options=()):
    (folder / "tmp").mkdir()
    words = [sys.executable, "-m", "chainer_ext", "check", *options, "--", *command]
    process = harness.Process(words, folder / "work", {"TMPDIR": str(folder / "tmp")})
    process.wait(status)
    assert list(folder.glob("tmp/chainer-ext*")) == []
    return process.output


@slow
def test_a_sound_script_passes_and_its_folders_are_left_alone(tmp_path):
    (tmp_path / "work/result").mkdir(parents=True)
    for name in ("log", "trainer_snapshot.npz", "commands"):
        (tmp_path / "work/result" / name).write_text("stop\n")
    output = check(tmp_path, 0, sys.executable, FLAWED, "none")
    assert "with interruptions at 3, 6, 14" in output
    assert "An epoch's end: covered, at iteration 6" in output
    assert "An evaluation: covered, at iteration 6 (validation/main/" in output
    assert "follow the clock: step_time" in output
    assert [path.name for path in (tmp_path / "work").iterdir()] == ["result"]
    assert [path.read_text() for path in (tmp_path / "work/result").iterdir()] == ["stop\n"] * 3


def test_a_checker_reads_the_real_folder_and_writes_to_the_scratch_one(tmp_path, monkeypatch):
    Checker(tmp_path / "model")(kept=1, replaced=2)
    before = {path: path.stat().st_ino for path in (tmp_path / "model").rglob("*")}
    monkeypatch.setenv(scratch.VARIABLE, str(tmp_path / "scratch"))
    checker = Checker(tmp_path / "model")
    checker(replaced=3, describe={})
    checker.set_checkpoint(best={"W": numpy.zeros(1)})
    Checker(tmp_path / "model", increment=True)
    assert (checker["kept"], checker["replaced"]) == (1, 3)
    assert {path: path.stat().st_ino for path in (tmp_path / "model").rglob("*")} == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "scratch"]


def case(flaw, status, *phrases, marks=slow):
    return pytest.param(flaw, status, phrases, id=flaw, marks=marks)


@pytest.mark.parametrize(
    ("flaw", "status", "phrases"),
    [
        case(
            "unseeded",
            1,
            "Not repeatable",
            "iteration 0",
            "predictor/W",
            "numpy.random.seed",
        ),
        case(
            "python's generator",
            1,
            "Not repeatable",
            "iteration 1",
            "call random.seed(0)",
            marks=long,
        ),
        case("unseeded split", 1, "Not repeatable", "split_dataset_random"),
        case("unsorted data", 1, "Not repeatable", "examples differ", marks=long),
        case(
            "workers", 1, "Not repeatable", "MultiprocessIterator with chainer_ext.SeededIterator"
        ),
        case("counter", 1, "Not exact", "iteration 4", "updater.warmup", "track()"),
        case("initialised after the resume", 1, "Not exact", "predictor/b already differed"),
        case("no resume", 1, "does not call resume()"),
        case("new folder", 1, "same output folder", marks=long),
        case("no manager", 2, "no Manager", marks=()),
        case("crash", 2, "the script failed", "ZeroDivisionError"),
    ],
)
def test_a_flawed_script_gets_its_diagnosis(tmp_path, flaw, status, phrases):
    output = check(tmp_path, status, sys.executable, FLAWED, flaw)
    assert [phrase for phrase in phrases if phrase not in output] == [], output
    assert list((tmp_path / "work").iterdir()) == []


def test_a_command_that_does_not_exist_cannot_be_checked(tmp_path):
    assert "no-such-program" in check(tmp_path, 2, "no-such-program")


@pytest.mark.long
@pytest.mark.parametrize("name", RESUMABLE)
def test_each_example_that_resumes_passes(tmp_path, name):
    assert "Exact" in check(tmp_path, 0, sys.executable, EXAMPLES / name)
    assert list((tmp_path / "work").iterdir()) == []


@pytest.mark.long
@pytest.mark.mpi
def test_the_example_for_mpi_passes_on_two_ranks(tmp_path):
    command = [*harness.mpiexec(2), sys.executable, EXAMPLES / "_mpi.py"]
    output = check(tmp_path, 0, *command, options=["--iterations", "4"])
    assert "on 2 ranks" in output and "An epoch's end: not covered; raise --iterations" in output
