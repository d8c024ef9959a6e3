"""The install lines of the manual, in a new environment outside the checkout. Needs the index."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
def run(tmp_path):
    """Returns a function that runs a command in a new environment, beside a copy of the source."""
    source = tmp_path / "chainer-ext"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "chainer_ext", source / "chainer_ext", ignore=ignore)
    for name in ("setup.py", "pyproject.toml"):
        shutil.copy(ROOT / name, source)
    # A space, because pip splits some of its settings at spaces.
    (tmp_path / "temporary files").mkdir()
    env = {
        **os.environ,
        "PATH": f"{tmp_path / 'env' / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": "",
        "TMPDIR": str(tmp_path / "temporary files"),
    }

    def run(*command, **more):
        done = subprocess.run(
            command, cwd=tmp_path, env={**env, **more}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "env")
    return run


@pytest.mark.long
def test_from_a_git_url_setup_downgrades_nothing_and_the_demo_works(run, tmp_path):
    def versions():
        listed = json.loads(run("pip", "list", "--format=json"))
        return {package["name"]: package["version"] for package in listed}

    git = ["git", "-C", "chainer-ext", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "-m", "Start")
    # The pip that older Pythons bundle refuses a URL without a host.
    url = f"git+file://localhost{tmp_path}/chainer-ext"
    run("pip", "install", "setuptools", f"chainer-ext[mpich] @ {url}")
    before = versions()

    # A cached wheel would hide a build that fails.
    assert "Installing Chainer 7.8.1" in run("chainer-ext", "setup", PIP_NO_CACHE_DIR="1")

    assert versions().items() >= {**before, "chainer": "7.8.1"}.items()
    run("python", "-c", "import chainer, chainermn")
    output = run("chainer-ext", "demo")
    assert "on two ranks" in output
    assert "Weights identical: yes" in output


@pytest.mark.long
@pytest.mark.parametrize("options", [[], ["-e"]], ids=["plain", "editable"])
def test_from_a_path_the_hook_comes_and_goes_with_the_package(run, options):
    stubs = "import sys; print(sum('ChainerExtFinder' in repr(f) for f in sys.meta_path))"
    run("pip", "install", "--no-deps", *options, "./chainer-ext")
    assert run("python", "-c", stubs) == "1\n"
    run("pip", "uninstall", "--yes", "chainer-ext")
    assert run("python", "-c", stubs) == "0\n"
