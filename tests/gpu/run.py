"""Runs the GPU tests and then the GPU benchmark. Only --fetch uses the network."""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EXTRAS = "[cuda,mpich,test]"
CHAINER = "chainer==7.8.1"


def fetch(wheels, packages):
    with tempfile.NamedTemporaryFile("w") as constraint:
        # Chainer's build imports pkg_resources.
        print("setuptools<81", file=constraint, flush=True)
        names = dict.fromkeys(["PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"], constraint.name)
        command = ["pip", "wheel", "--use-pep517", "-w", wheels, f"{ROOT}{EXTRAS}", CHAINER]
        environment = {**os.environ, **names}
        return subprocess.call([sys.executable, "-m", *command, *packages], env=environment)


def run_from(wheels, words):
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python = Path(folder, "bin", "python")
        install = [python, "-m", "pip", "install", "--quiet", "--no-index", *wheels.glob("*.whl")]
        return subprocess.call(install) or subprocess.call([python, __file__, *words])


def run(words):
    from chainer_ext._compat.probes import probe_cuda

    # Without this, every test would be skipped and pytest would report success.
    cuda = probe_cuda()
    if not cuda.works:
        return f"CUDA does not work here: {cuda.detail}"
    commands = [
        [sys.executable, "-m", "pytest", "-m", "gpu", *words],
        [sys.executable, "tests/benchmarks/run.py", "--rows", "gpu", "--json", "build/gpu.json"],
    ]
    return max([abs(subprocess.call(command, cwd=ROOT)) for command in commands])


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other words go to pytest or pip.")
    option = parser.add_mutually_exclusive_group().add_argument
    option("--fetch", type=Path, metavar="DIR", help="only collect the wheels that --wheels needs")
    option("--wheels", type=Path, metavar="DIR", help="run in a new environment made from these")
    options, words = parser.parse_known_args()
    if options.fetch:
        return fetch(options.fetch, words)
    return run_from(options.wheels, words) if options.wheels else run(words)


if __name__ == "__main__":
    sys.exit(main())
