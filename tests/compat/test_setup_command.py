import importlib.util
import os
import re
import sys

import pytest

import harness
from chainer_ext._compat import installer, probes
from chainer_ext.cli import main

YES, NO = probes.Finding(True, "fine"), probes.Finding(False, "broken")


@pytest.mark.mpi
def test_setup_leaves_a_working_chainer_alone_and_says_what_works(tmp_path):
    process = harness.Process([sys.executable, "-m", "chainer_ext", "setup"], tmp_path)
    process.wait(0)
    chainer, mpi, cuda, nccl = process.output.splitlines()
    assert re.match(r"Chainer +yes +7\.8\.1, on NumPy", chainer)
    assert re.match(r"MPI +yes +(MPICH|Open MPI) .* two ranks", mpi)
    assert re.match(r"CUDA +(yes|no) +\S", cuda)
    assert re.match(r"NCCL +(yes|no) +\S", nccl)


@pytest.mark.parametrize(
    ("version", "works", "options", "installs", "status"),
    [
        (None, False, [], True, 0),
        ("7.4.0", True, [], True, 0),
        ("7.8.1", False, [], True, 0),
        ("7.8.1", True, [], False, 0),
        ("7.10.0", True, [], False, 0),
        ("8.0.0a1", False, [], False, 1),
        (None, False, ["--check"], False, 1),
    ],
)
def test_setup_installs_where_chainer_is_missing_older_or_broken_and_never_downgrades(
    monkeypatch, version, works, options, installs, status
):
    installed = []
    monkeypatch.setattr(installer, "installed_version", lambda: version)
    monkeypatch.setattr(installer, "install_chainer", lambda: installed.append(True))
    monkeypatch.setattr(probes, "probe_chainer", lambda: YES if works or installed else NO)
    for optional in ("probe_mpi", "probe_cuda", "probe_nccl", "probe_plain_import"):
        monkeypatch.setattr(probes, optional, lambda: NO)
    assert main(["setup", *options]) == status
    assert bool(installed) == installs


def test_a_failed_install_shows_what_pip_said(monkeypatch):
    pytest.importorskip("pip")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", "")
    with pytest.raises(OSError, match=r"(?s)could not be installed.*No matching distribution"):
        installer.install_chainer()


def test_with_neither_pip_nor_uv_the_error_gives_ensurepip(monkeypatch, tmp_path):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OSError, match="-m ensurepip"):
        installer.install_chainer()


@pytest.mark.mpi
def test_an_mpiexec_that_starts_unconnected_processes_is_reported(monkeypatch):
    monkeypatch.setattr(probes, "mpiexec", lambda ranks: ["env"])
    assert probes.probe_mpi() == probes.Finding(
        False, "mpiexec belongs to another MPI than the one that mpi4py uses"
    )


def test_a_cupy_that_fails_to_import_is_reported_with_its_cause(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcuda.so.1:\\n  no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert probes.probe_cuda() == probes.Finding(False, "libcuda.so.1: no such file")


@pytest.mark.parametrize(
    ("source", "works", "detail"),
    [
        ("available = False", False, "pip install nvidia-nccl-cu12"),
        ("get_version = lambda: 22507", True, "2.25.7"),
        ("get_version = lambda: 2708", True, "2.7.8"),
    ],
)
def test_nccl_is_reported_with_its_version_or_its_package(
    monkeypatch, tmp_path, source, works, detail
):
    (tmp_path / "cupy/cuda").mkdir(parents=True)
    (tmp_path / "cupy/__init__.py").write_text("__version__ = '14.3.0'")
    (tmp_path / "cupy/cuda/nccl.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    finding = probes.probe_nccl()
    assert (finding.works, detail in finding.detail) == (works, True)
