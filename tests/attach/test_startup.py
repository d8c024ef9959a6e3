"""What `--attach` does to a process before its script begins."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import numpy
import pytest

import harness
from chainer_ext import _attach
from chainer_ext._attach import seed_file
from chainer_ext.cli import main

RUN = [sys.executable, "-m", "chainer_ext", "run", "--attach"]


def python(cwd, source, variables):
    process = harness.start_script(cwd, source, env=variables)
    process.wait(0)
    return process.output


def seed_of(variables):
    return json.loads(variables["CHAINER_EXT_ATTACH"])["seed"]


def test_the_generators_are_seeded_without_importing_numpy_early(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)  # tox sets it.
    source = """
assert "numpy" not in sys.modules and "chainer" not in sys.modules
import os, random, numpy
print(random.random(), numpy.random.rand(), os.environ["CUPY_SEED"], sys.flags.hash_randomization)
"""
    expected = f"{random.Random(5).random()} {numpy.random.RandomState(5).rand()} 5 0\n"
    assert python(tmp_path, source, _attach.environment(5, None, None)) == expected


def test_a_spawned_worker_has_the_old_names_but_not_the_seed(tmp_path):
    source = """
import multiprocessing, numpy
def draw():
    return numpy.float(numpy.random.rand())
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(draw) != draw())
"""
    assert python(tmp_path, source, _attach.environment(5, None, None)) == "True\n"


def test_removed_names_work_only_under_attach(tmp_path):
    source = """
import numpy as np
from collections import Iterable
assert isinstance([], Iterable) and np.zeros(1, np.float).dtype == "float64"
assert np.asscalar(np.ones(1, np.int)) == 1
"""
    python(tmp_path, source, _attach.environment(0, None, None))
    source = "import chainer, collections, numpy; print('float' in vars(numpy))"
    assert python(tmp_path, source, {}) == "False\n"


def test_without_a_seed_each_experiment_gets_another():
    assert len({seed_of(_attach.environment(None, None, None)) for _ in range(3)}) > 1


def test_the_frozen_seed_file_is_read_and_is_what_is_written(tmp_path):
    frozen = Path(__file__).with_name("frozen") / "seed_v1"
    assert seed_of(_attach.environment(None, str(frozen), None)) == 1234567
    assert seed_of(_attach.environment(0, str(frozen), None)) == 0
    seed_file.write(str(tmp_path), 1234567)
    assert (tmp_path / "seed.json").read_bytes() == (frozen / "seed.json").read_bytes()


@pytest.mark.parametrize(
    "text", ["", "[]", '{"version": 2, "seed": 1}', '{"version": 1, "seed": -1}']
)
def test_a_seed_file_that_cannot_be_used_gets_a_warning(tmp_path, caplog, text):
    (tmp_path / "seed.json").write_text(text)
    assert seed_file.read(str(tmp_path)) is None
    assert "give it with --seed" in caplog.text


def test_several_entry_points_run_after_the_users_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    (tmp_path / "entries.py").write_text("def a(): print('a')\ndef b(): print('b')")
    first = _attach.startup_variables("entries:a", {"PYTHONPATH": str(tmp_path)})
    assert python(tmp_path, "", _attach.startup_variables("entries:b", first)) == "own\na\nb\n"


def test_a_python_without_the_package_says_so_and_goes_on(tmp_path):
    command = [sys.executable, "-S", "-c", "import sitecustomize; print('ran')"]
    process = harness.Process(command, tmp_path, _attach.environment(0, None, None))
    process.wait(0)
    assert "has no chainer-ext" in process.output
    assert "ran" in process.output.splitlines()


def test_a_script_without_a_trainer_is_pointed_to_run(tmp_path):
    process = harness.Process([*RUN, "--", sys.executable, "-c", "pass"], tmp_path)
    process.wait(0)
    assert "nothing was protected" in process.output
    assert "chainer_ext.Run" in process.output


def test_a_script_that_fails_early_is_not_pointed_to_run(tmp_path):
    process = harness.Process([*RUN, "--", sys.executable, "-c", "exit(3)"], tmp_path)
    process.wait(3)
    assert process.output == ""


def test_open_mpi_is_told_to_pass_the_variables_to_other_machines(tmp_path):
    # As on another machine, its rank gets only the variables that are named with -x.
    launcher = tmp_path / "mpiexec"
    launcher.write_text(f"""#!{shutil.which("sh")}
[ "$1" = --version ] && echo "mpiexec (Open MPI) 5" && exit
while [ "$1" = -x ]; do name=$2; shift 2; set -- "$@" "$name=$(printenv "$name")"; done
exec env -i "$@" {sys.executable} -c 'import random; print(random.random())'
""")
    launcher.chmod(0o755)
    process = harness.Process([*RUN, "--seed", "5", "--", launcher], tmp_path)
    process.wait(0)
    assert str(random.Random(5).random()) in process.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--seed", "0"], "--seed needs --attach"),
        (["--out", "result"], "--out needs --attach"),
        (["--attach", "--seed", "-1"], "not a whole number from 0 to 4294967295"),
        (["--attach", "--seed", "4294967296"], "not a whole number from 0 to 4294967295"),
        (["--attach", "--out", os.devnull], "--out needs a folder"),
        (["--attach", "--mirror", ""], "--mirror is empty"),
    ],
)
def test_bad_options_are_refused(capsys, options, message):
    with pytest.raises(SystemExit):
        main(["run", *options, "--", "true"])
    assert message in capsys.readouterr().err
