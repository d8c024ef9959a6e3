import errno
import os
import subprocess
import sys

import pytest

import chainer_ext
from chainer_ext.cli import _setup, main

COMMAND = [sys.executable, "-m", "chainer_ext"]


def test_version_is_the_package_s():
    output = subprocess.check_output([*COMMAND, "--version"], text=True)
    assert output == f"chainer-ext {chainer_ext.__version__}\n"


def test_no_subcommand_prints_the_help_and_fails(capsys):
    assert main([]) == 2
    assert "chainer-ext setup" in capsys.readouterr().err


def test_the_help_loads_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    loaded = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "argparse" in loaded
    assert not loaded & {"chainer", "cupy", "matplotlib", "mpi4py", "numpy"}


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (OSError(errno.ENOENT, "No such file", "log"), 1, "chainer-ext: log: No such file\n"),
        (OSError("the disk is full"), 1, "chainer-ext: the disk is full\n"),
        (ValueError("no such epoch"), 1, "chainer-ext: no such epoch\n"),
        (ImportError("run setup"), 1, "chainer-ext: run setup\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_a_subcommand_s_error_is_one_line_and_a_status(monkeypatch, capsys, error, status, said):
    def fail(args):
        raise error

    monkeypatch.setattr(_setup, "_run", fail)
    assert main(["setup"]) == status
    assert capsys.readouterr().err == said


def test_a_reader_that_has_gone_causes_no_traceback():
    code = """
from chainer_ext.cli import _setup, main
_setup._run = lambda args: print("a line")
raise SystemExit(main(["setup"]))
"""
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-c", code], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
