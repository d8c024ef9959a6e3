"""``chainer-ext check`` on sound and on flawed scripts."""

import re
import shlex
import sys
import textwrap
from pathlib import Path

import numpy
import pytest

import harness
from chainer_ext import Checker
from chainer_ext._fs import scratch

FLAWED = Path(__file__).with_name("flawed.py")
LOOPS = Path(__file__).with_name("loops.py")
UNEDITED = Path(__file__).parents[1] / "attach/unedited.py"
PAGE = (Path(__file__).parents[2] / "docs/checking.rst").read_text("utf8")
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
    (tmp_path / "work/best.npz").write_text("a week of training")
    output = check(tmp_path, 0, sys.executable, FLAWED, "none")
    shown = re.search(r"code-block:: text\n\n((?:   .*\n)+)", PAGE)[1]
    assert output == textwrap.dedent(shown)
    assert sorted(path.name for path in (tmp_path / "work").iterdir()) == ["best.npz", "result"]
    assert (tmp_path / "work/best.npz").read_text() == "a week of training"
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
        case("unseeded split", 1, "Not repeatable", "split_dataset_random", marks=long),
        case("unsorted data", 1, "Not repeatable", "examples differ", marks=long),
        case("workers", 0, "Exact", "an epoch's end, at iteration 10", marks=long),
        case("late extension", 1, "Not repeatable", "The extension preview reseeds"),
        case("early extension", 0, "Not covered: needs_a_long_run, which raised", marks=long),
        case("hidden counter", 1, "is refused", "cannot give back updater.warmup"),
        case("initialised after the resume", 1, "sets updater/model:main/predictor/b", marks=long),
        case("no resume", 1, "does not call resume()"),
        case("new folder", 1, "same output folder", marks=long),
        case("no manager", 2, "no Manager", marks=()),
        case("crash", 2, "the script failed", "ZeroDivisionError", marks=long),
    ],
)
def test_a_flawed_script_gets_its_diagnosis(tmp_path, flaw, status, phrases):
    output = check(tmp_path, status, sys.executable, FLAWED, flaw)
    assert [phrase for phrase in phrases if phrase not in output] == [], output
    assert list((tmp_path / "work").iterdir()) == []


@pytest.mark.parametrize(
    ("flaw", "status", "phrases"),
    [
        case("for from 0", 1, "after iteration 3 is refused", "`for _ in range(100)`"),
        case("for from 0, accepted", 1, "`for _ in range(100)` in loops.py", marks=long),
        case("for from the iteration", 0, "Not covered: a rollback: it is refused", marks=long),
        case("random pickle", 1, "Not repeatable", "  state/w\n"),
        case("timer beside a pickle", 0, "look like timers: state/lap.", marks=long),
        case("lost beside a timer", 1, "  state/share\n", "holds untracked.", marks=long),
        case("hook", 0, "end, at step 10", "rollback from step 20", "IntervalHook", marks=long),
        case("hook that reseeds", 1, "Not repeatable", marks=long),
    ],
)
def test_another_kind_of_loop_gets_its_verdict(tmp_path, flaw, status, phrases):
    output = check(tmp_path, status, sys.executable, LOOPS, flaw)
    assert [phrase for phrase in phrases if phrase not in output] == [], output
    assert list((tmp_path / "work").iterdir()) == []


@long
def test_without_shortcuts_it_names_what_it_did_not_reach(tmp_path):
    output = check(
        tmp_path, 0, sys.executable, FLAWED, "late extension", options=["--no-shortcuts"]
    )
    assert "Not covered: an epoch's end" in output and "Not covered: preview, which" in output


@pytest.mark.long
def test_attach_gives_a_script_with_no_manager_one(tmp_path):
    options = ["--attach", "--iterations", "2"]
    assert "Exact" in check(tmp_path, 0, sys.executable, UNEDITED, options=options)
    assert list((tmp_path / "work").iterdir()) == []


@long
@pytest.mark.mpi
@pytest.mark.parametrize("line", re.findall(r"^   chainer-ext check (.*)", PAGE, re.MULTILINE))
def test_the_commands_in_the_manual_pass(tmp_path, line):
    options, _, command = line.partition("-- ")
    ranks = 2 if "mpiexec" in command else None
    script = UNEDITED if "--attach" in options else EXAMPLES / ("_mpi.py" if ranks else "resume.py")
    command = [*harness.mpiexec(ranks), sys.executable, script]
    output = check(tmp_path, 0, *command, options=shlex.split(options))
    assert "Covered: a rollback" in output and "Covered: an epoch's end" in output
    assert ("on 2 ranks" in output) == bool(ranks)


def test_a_command_that_does_not_exist_cannot_be_checked(tmp_path):
    assert "no-such-program" in check(tmp_path, 2, "no-such-program")


@pytest.mark.long
@pytest.mark.parametrize("name", RESUMABLE)
def test_each_example_that_resumes_passes(tmp_path, name):
    assert "Exact" in check(tmp_path, 0, sys.executable, EXAMPLES / name)
    assert list((tmp_path / "work").iterdir()) == []


@pytest.mark.long
def test_it_ends_where_on_nan_goes_back(tmp_path):
    output = check(tmp_path, 0, sys.executable, EXAMPLES / "on_nan.py")
    assert "at each iteration up to 13," in output and "as on_nan does" in output
