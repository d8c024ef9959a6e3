"""`chainer-ext run --attach` on a script that was not written for it."""

import json
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import numpy
import pytest

import harness
from chainer_ext._attach import advice

HERE = Path(__file__).parent
SCRIPT = HERE / "unedited.py"
COMMAND = [sys.executable, "-m", "chainer_ext"]


def run(cwd, options="--seed 0", arguments="", expect=0, ranks=None):
    job = [*harness.mpiexec(ranks), sys.executable, SCRIPT, *arguments.split()]
    process = harness.Process([*COMMAND, "run", "--attach", *options.split(), "--", *job], cwd)
    process.wait(expect)
    return process.output


def weights(cwd):
    return {name: array for name, array in harness.finals(cwd).items() if "draw" not in name}


def recorded_seed(folder):
    return json.loads((folder / "seed.json").read_text())["seed"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The folder of a run that was seeded by hand, with no chainer-ext in it."""
    folder = tmp_path_factory.mktemp("unbroken")
    source = f"import numpy, runpy; numpy.random.seed(0); runpy.run_path({str(SCRIPT)!r})"
    harness.start_script(folder, source).wait(0)
    return folder


def test_a_relaunch_without_a_seed_resumes_a_signalled_script_exactly(tmp_path, unbroken):
    run(tmp_path, arguments="--signal-at 7", expect=75)
    output = run(tmp_path, options="")
    assert "at iteration 7." in output
    assert "nothing was protected" not in output
    assert recorded_seed(tmp_path / "result") == 0
    harness.assert_identical(weights(tmp_path), weights(unbroken))


@pytest.mark.long
def test_a_restart_after_a_kill_ignores_the_scripts_inexact_snapshots(tmp_path, unbroken):
    output = run(tmp_path, "--seed 0 --restarts 1", "--signal-at 12 --kill")
    assert "Restart 1 of 1" in output
    assert "Resumed from result/snapshot_iter" not in output
    harness.assert_identical(weights(tmp_path), weights(unbroken))


@pytest.mark.long
def test_commands_and_a_rollback_work(tmp_path, unbroken):
    run(tmp_path, arguments="--signal-at 7", expect=75)
    (tmp_path / "signalled").unlink()
    run(tmp_path, arguments="--signal-at 15", expect=75)
    with (tmp_path / "result/commands").open("a") as file:
        file.write("rollback to iteration 7\n")
    assert run(tmp_path).count("at iteration 7.") == 1
    harness.assert_identical(weights(tmp_path), weights(unbroken))


def test_out_replaces_a_folder_that_is_named_by_the_time_and_brings_back_the_seed(tmp_path):
    run(tmp_path, "--out kept", "--timed --shuffle --signal-at 7", expect=75)
    assert "at iteration 7." in run(tmp_path, "--out kept", "--timed --shuffle")
    first = numpy.random.RandomState(recorded_seed(tmp_path / "kept"))
    first.permutation(40)
    assert harness.finals(tmp_path)["final.0.npz:first_draw"] == first.rand()
    assert (tmp_path / "kept/model.npz").exists()
    assert list(tmp_path.glob("result_*/*")) == []


@pytest.mark.long
def test_a_new_machine_resumes_from_the_mirror(tmp_path, unbroken):
    options = f"--seed 0 --mirror file://{tmp_path}/mirror"
    run(tmp_path / "old", options, "--signal-at 7", expect=75)
    assert "at iteration 7." in run(tmp_path / "new", options)
    harness.assert_identical(weights(tmp_path / "new"), weights(unbroken))


@pytest.mark.long
def test_the_newer_of_our_snapshot_and_the_scripts_file_wins(tmp_path, unbroken):
    resume = f"--resume {unbroken}/result/snapshot_iter_"
    run(tmp_path, arguments=f"{resume}5 --signal-at 7", expect=75)
    assert not (tmp_path / "result/snapshot_iter_5").exists()
    (tmp_path / "signalled").unlink()
    assert "at iteration 7." in run(tmp_path, arguments=f"{resume}5 --signal-at 8", expect=75)
    assert "Resumed" not in run(tmp_path, arguments=f"{resume}15")
    assert not (tmp_path / "result/snapshot_iter_10").exists()


@pytest.mark.parametrize("options", ["", pytest.param("--out result", marks=pytest.mark.long)])
@pytest.mark.long
def test_trainers_with_one_out_each_resume_from_their_own_state(tmp_path, options):
    run(tmp_path / "whole", f"--seed 0 {options}", "--trainers 2")
    run(tmp_path, f"--seed 0 {options}", "--trainers 2 --signal-at 27", expect=75)
    output = run(tmp_path, options, "--trainers 2")
    assert re.findall(r"Resumed from .*result/(.*), at iteration (\d+)", output) == [
        ("trainer_snapshot.npz", "20"),
        ("trainer_2/trainer_snapshot.npz", "7"),
    ]
    harness.assert_identical(weights(tmp_path), weights(tmp_path / "whole"))
    assert (tmp_path / "result/trainer_2/seed.json").exists()
    written = tmp_path / ("result/trainer_2/model.npz" if options else "result/model.npz")
    last = weights(tmp_path)["final.0.npz:1/predictor/0/W"]
    assert numpy.array_equal(harness.read_npz(written)["predictor/0/W"], last)


TWO_STAGES = """
import sys, rig
from chainer.training import extensions
for width in (2, 3):
    trainer = rig.trainer("result", width=width)
    best = extensions.snapshot_object(rig.model_of(trainer), "best.npz")
    trainer.extend(best, trigger=lambda trainer: trainer.updater.iteration == 2)
    if width == 3:
        rig.signalled(trainer, 5)
    trainer.run()
"""


@pytest.mark.slow
def test_the_best_model_of_the_second_of_two_trainers_survives_a_relaunch(tmp_path):
    source = f"import sys; sys.path.insert(0, {str(HERE.parent)!r}){TWO_STAGES}"
    for status in (75, 0):
        command = [*COMMAND, "run", "--attach", "--", sys.executable, "-c", source]
        harness.Process(command, tmp_path).wait(status)
    assert harness.read_npz(tmp_path / "result/best.npz")["predictor/0/b"].shape == (3,)


@pytest.mark.long
def test_the_scripts_own_manager_is_used_and_gets_out(tmp_path, unbroken):
    run(tmp_path, "--seed 0 --out kept", "--manager --signal-at 7", expect=75)
    assert run(tmp_path, "--out kept", "--manager").count("Resumed from") == 1
    assert recorded_seed(tmp_path / "kept") == 0
    harness.assert_identical(weights(tmp_path), weights(unbroken))


@pytest.mark.long
def test_the_run_method_of_a_subclass_is_called_once(tmp_path):
    output = run(tmp_path, arguments="--subclass --signal-at 7", expect=75)
    assert output.count("the subclass's run") == 1


@pytest.mark.mpi
@pytest.mark.long
def test_ranks_draw_differently_and_scatter_the_same_way_in_each_run(tmp_path):
    run(tmp_path / "whole", arguments="--mpi", ranks=2)
    run(tmp_path, "--seed 0 --restarts 1", "--mpi --signal-at 7 --kill", ranks=2)
    finals = harness.finals(tmp_path)
    assert finals["final.0.npz:first_draw"] != finals["final.1.npz:first_draw"]
    harness.assert_identical(finals, harness.finals(tmp_path / "whole"))


@pytest.mark.mpi
@pytest.mark.long
def test_ranks_resume_exactly_with_another_seed(tmp_path):
    run(tmp_path / "whole", arguments="--mpi", ranks=2)
    run(tmp_path, arguments="--mpi --signal-at 7", ranks=2, expect=75)
    assert "Resumed from" in run(tmp_path, "", "--mpi", ranks=2)
    harness.assert_identical(weights(tmp_path), weights(tmp_path / "whole"))


@pytest.mark.long
def test_a_refused_resume_names_the_seed_that_brings_the_split_back(tmp_path):
    """It does so also after the disk is lost, as the snapshots hold the seed too."""
    run(tmp_path, "--mirror far", "--shuffle --signal-at 7", expect=75)
    shutil.rmtree(tmp_path / "result")
    refusal = run(tmp_path, "--mirror far", "--shuffle", expect=1)
    seed = re.search(r"--attach (--seed \d+)", refusal)[1]
    assert "at iteration 7." in run(tmp_path, seed, "--shuffle")


@pytest.mark.long
def test_a_refusal_advises_a_flag_and_the_flag_lifts_it(tmp_path):
    run(tmp_path, "--seed 1", "--shuffle --signal-at 7", expect=75)
    refusal = run(tmp_path, "--seed 2", "--shuffle", expect=1).splitlines()[-1]
    assert "launch with `--attach --accept-changes`" in refusal and "resume(" not in refusal
    assert "at iteration 7." in run(tmp_path, "--seed 2 --accept-changes", "--shuffle")


@pytest.mark.long
@pytest.mark.mpi
def test_reshard_goes_on_with_another_number_of_ranks(tmp_path):
    run(tmp_path, arguments="--mpi --signal-at 7", expect=75, ranks=2)
    assert "`--attach --reshard`" in run(tmp_path, arguments="--mpi", expect=None, ranks=1)
    assert "Resumed from" in run(tmp_path, "--seed 0 --reshard", "--mpi", ranks=1)


def test_advice_that_has_no_flag_says_how_to_follow_it():
    assert advice.reword("Or call resume(allow_pickle=True).").endswith("--attach --allow-pickle`.")
    assert "takes an edit of the script" in advice.reword("Pass the dataset to track().")


@pytest.mark.long
def test_the_commands_in_the_manual_resume_after_a_signal_to_the_launcher(tmp_path):
    page = (HERE.parents[1] / "docs/attach.rst").read_text(encoding="utf-8")
    lines = re.findall(r"^   chainer-ext (run .*)", page, re.MULTILINE)
    assert lines
    for number, line in enumerate(lines):
        folder = tmp_path / str(number)
        folder.mkdir()
        endless = SCRIPT.read_text().replace('(20, "iteration"), out', '(10**9, "iteration"), out')
        (folder / "train.py").write_text(endless)
        words = [sys.executable if word == "python" else word for word in shlex.split(line)]
        for expected in ("Protecting the training", "Resumed from"):
            process = harness.Process([*COMMAND, *words], folder)
            process.wait_for(expected)
            process.signal(signal.SIGTERM)
            process.wait(75)


def test_a_later_training_starts_under_the_seed_that_the_run_began_with(tmp_path):
    run(tmp_path, "", "--trainers 2 --signal-at 7", expect=75)
    assert "Starting the script again" in run(tmp_path, "", "--trainers 2")
    first = numpy.random.RandomState(recorded_seed(tmp_path / "result"))
    assert harness.finals(tmp_path)["final.0.npz:first_draw"] == first.rand()


@pytest.mark.long
@pytest.mark.mpi
def test_out_brings_back_the_seed_from_the_mirror_too(tmp_path):
    options = "--out kept --mirror far"
    run(tmp_path, options, "--mpi --shuffle --signal-at 7", expect=75, ranks=2)
    shutil.rmtree(tmp_path / "kept")
    assert "at iteration 7." in run(tmp_path, options, "--mpi --shuffle", ranks=2)


def test_the_seed_decides_chainers_random_splits(tmp_path):
    source = """
from chainer import datasets as d
parts = d.split_dataset_random(range(50), 9), d.split_dataset_n_random(range(50), 2)
for train, _ in (*parts, d.get_cross_validation_datasets_random(range(50), 2)[0]):
    print("split", train[:])
"""
    command = [*COMMAND, "run", "--attach", "--seed", "1", "--", sys.executable, "-c", source]
    one, other = (harness.Process(command, tmp_path) for _ in range(2))
    one.wait(0), other.wait(0)
    assert one.output == other.output and one.output.count("split [") == 3
