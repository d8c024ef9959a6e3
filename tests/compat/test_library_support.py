"""What can be tested of the libraries' hook and installer without the libraries."""

import sys

import numpy
import pytest

import harness
from chainer_ext._compat import installer, library_patches, probes, removed_names
from chainer_ext.cli import _setup, main


def test_every_removed_name_has_a_replacement():
    for module, names in removed_names.REPLACEMENTS.items():
        assert None not in [removed_names.look_up(module, name) for name in names]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_replaced_functions_answer_as_the_old_ones_did():
    assert removed_names.look_up("numpy", "asscalar")(numpy.array([[3]])) == 3
    assert removed_names.look_up("numpy", "asfarray")([1], int).dtype == float
    assert removed_names.look_up("numpy", "in1d")([[1, 2]], [2]).tolist() == [False, True]


@pytest.mark.parametrize("package", library_patches.PACKAGES)
def test_a_library_gets_the_removed_names_and_numpy_does_not(tmp_path, package):
    (tmp_path / package).mkdir()
    (tmp_path / package / "__init__.py").write_text(
        "import collections, numpy as np\n"
        "assert np.float is float and isinstance([], collections.Iterable)\n"
        "assert np.asscalar(np.ones(1, np.float32)) == 1\n"
    )
    source = f"import {package}, numpy; assert 'float' not in vars(numpy)"
    harness.start_script(tmp_path, source).wait(0)


def test_an_agent_may_take_an_array_of_one_element_for_a_number():
    source = library_patches.patch("chainerrl.agents.dqn", "float(one) + float('2')")
    assert eval(source, {"one": numpy.ones((1, 1)), **library_patches.helpers()}) == 3


def test_a_box_is_dropped_only_if_a_kept_box_hides_it():
    overlaps = numpy.zeros((70, 2), numpy.uint64)
    overlaps[0] = [1 << 1 | 1 << 63, 1 << 5]  # Boxes 1, 63 and 69.
    overlaps[1] = [1 << 2, 0]
    kept, count = library_patches.select_boxes(overlaps.ravel(), 70, 64, 2)
    assert set(range(70)) - set(kept[:count].tolist()) == {1, 63, 69}


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--check"], 1)])
def test_setup_installs_only_the_named_libraries_that_do_not_work(monkeypatch, options, status):
    working = ["chainercv"]
    monkeypatch.setattr(installer, "install_library", working.append)
    monkeypatch.setattr(probes, "probe_library", lambda name: probes.Finding(name in working, ""))
    for part in ("chainer", "mpi", "cuda", "nccl", "plain_import"):
        monkeypatch.setattr(probes, f"probe_{part}", lambda: probes.Finding(True, ""))
    assert main(["setup", *options, "chainercv", "chainer_chemistry"]) == status
    assert working == (["chainercv"] if options else ["chainercv", "chainer-chemistry"])


def test_an_unknown_library_is_refused_with_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        main(["setup", "chainerui"])
    assert ", ".join(installer.LIBRARIES) in capsys.readouterr().err
    assert tuple(installer.LIBRARIES) == _setup._LIBRARIES


def test_a_newer_gym_is_not_downgraded(monkeypatch):
    monkeypatch.setattr(installer, "installed_version", lambda name: "0.26.2")
    with pytest.raises(OSError, match=r"needs gym 0\.22\.0 or older, but 0\.26\.2"):
        installer.install_library("chainerrl")


def test_a_missing_compiler_is_named_with_its_fix(monkeypatch, tmp_path):
    pytest.importorskip("pip")
    python = tmp_path / "python"
    python.write_text(
        "#!/bin/sh\necho \"error: command 'gcc' failed: No such file or directory\"; exit 1"
    )
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    with pytest.raises(OSError, match=r"C compiler.*apt install build-essential"):
        installer.install_library("chainercv")


def test_a_file_with_another_hash_is_refused(monkeypatch, tmp_path):
    pytest.importorskip("pip")
    (tmp_path / "chainercv-0.13.1.tar.gz").write_text("not the release")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(OSError, match="DO NOT MATCH THE HASHES"):
        installer.install_library("chainercv")
