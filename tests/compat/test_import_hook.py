import os
import subprocess
import sys
from pathlib import Path

import chainer
import pytest

import chainer_ext
import harness
from chainer_ext._compat import hook

USES = Path(__file__).with_name("chainer_uses.py")
SITE = Path(chainer.__file__).parents[1]
HOME = Path(chainer_ext.__file__).parents[1]

needs_the_hook = pytest.mark.skipif(not hook.is_needed(), reason="Chainer imports by itself here")


def python(cwd, code, *flags, **env):
    command = [sys.executable, *flags, "-c", code]
    return subprocess.run(
        command, cwd=cwd, env={**os.environ, **env}, capture_output=True, text=True
    )


def without_pth(cwd, code, *folders):
    return python(cwd, f"import sys; sys.path += {[*map(str, folders)]}\n{code}", "-S")


@needs_the_hook
def test_a_script_that_knows_nothing_of_us_trains_and_uses_the_patched_parts(tmp_path):
    pytest.importorskip("mpi4py")
    process = harness.Process([sys.executable, USES], tmp_path)
    process.wait(0)
    assert "all used" in process.output


@pytest.mark.mpi
def test_chainermn_hands_one_rank_s_batches_to_the_other(tmp_path):
    source = """
import chainer, chainermn, numpy
comm = chainermn.create_communicator("naive")
data = numpy.arange(8, dtype="f").reshape(4, 2) + 100 * comm.rank
own = chainer.iterators.SerialIterator(data, 2, shuffle=False)
shared = chainermn.iterators.create_multi_node_iterator(own, comm)
assert numpy.array(next(shared)).tolist() == [[0, 1], [2, 3]]
assert shared.epoch_detail == 0.5
"""
    harness.start_script(tmp_path, source, ranks=2).wait(0)


def test_chainer_imports_after_us_without_a_warning_or_a_change_to_numpy(tmp_path):
    code = """
import chainer_ext, numpy
had = hasattr(numpy, "sctypes")
import chainer
assert hasattr(numpy, "sctypes") == had
assert chainer.backend.get_array_module(numpy.zeros(1)) is numpy
"""
    done = python(tmp_path, code)
    assert (done.returncode, done.stderr) == (0, "")


def test_other_programs_get_one_stub_and_load_nothing_of_ours(tmp_path):
    code = """
import sys, json.tool
print([type(finder).__name__ for finder in sys.meta_path].count("ChainerExtFinder"))
print([name for name in sys.modules if name.startswith(("chainer", "numpy"))])
"""
    assert python(tmp_path, code).stdout == "1\n[]\n"
    assert python(tmp_path, code, CHAINER_EXT_NO_IMPORT_HOOK="0").stdout == "1\n[]\n"
    assert python(tmp_path, code, CHAINER_EXT_NO_IMPORT_HOOK="1").stdout == "0\n[]\n"


def test_the_hook_is_needed_just_where_chainer_fails_without_it(tmp_path):
    done = python(tmp_path, "import chainer", CHAINER_EXT_NO_IMPORT_HOOK="1")
    assert (done.returncode != 0) == hook.is_needed()


@pytest.mark.parametrize("needed", [True, False])
def test_a_module_is_patched_only_where_the_hook_is_needed(monkeypatch, needed):
    monkeypatch.setattr(hook, "is_needed", lambda: needed)
    find = hook.ChainerExtFinder.find_spec
    assert (find("chainer._environment_check", chainer.__path__) is not None) == needed
    assert find("chainer.variable", chainer.__path__) is None


@pytest.mark.parametrize("module", hook.SOURCE_PATCHES)
def test_every_patch_finds_its_text_and_keeps_the_line_numbers(module):
    source = SITE.joinpath(*module.split(".")).with_suffix(".py").read_text()
    for old, new in hook.SOURCE_PATCHES[module].items():
        assert old in source
        assert "\n" not in old + new


@needs_the_hook
@pytest.mark.long
def test_patched_code_is_never_cached_on_disk(tmp_path):
    done = python(
        tmp_path,
        "import chainer.testing.doctest_helper; print(chainer.testing.helper.__file__)",
        PYTHONDONTWRITEBYTECODE="",
        PYTHONPYCACHEPREFIX=str(tmp_path),
    )
    cached = tmp_path.joinpath(*Path(done.stdout.strip()).parent.parts[1:])
    names = {path.name.split(".")[0] for path in cached.glob("*.pyc")}
    assert "array" in names
    assert not names & {"helper", "doctest_helper"}


def test_require_chainer_works_without_the_pth_file_even_after_a_failed_import(tmp_path):
    code = """
try:
    import chainer
except Exception:
    pass
from chainer_ext._compat import require_chainer
require_chainer()
import chainer, numpy
print(chainer.functions.relu(numpy.array([-1.0, 2.0])).array.tolist())
"""
    done = without_pth(tmp_path, code, HOME, SITE)
    assert done.stdout == "[0.0, 2.0]\n", done.stderr


@pytest.mark.parametrize("stray_folder", [False, True])
def test_without_chainer_our_classes_give_the_setup_command(tmp_path, stray_folder):
    site = tmp_path / "site"
    site.mkdir()
    (site / "chainer_ext").symlink_to(HOME / "chainer_ext")
    for entry in SITE.iterdir():
        if not entry.name.startswith("chainer"):
            (site / entry.name).symlink_to(entry)
    if stray_folder:
        (tmp_path / "chainer").mkdir()
    code = """
import chainer_ext
for use in lambda: chainer_ext.Manager("tag", None), lambda: chainer_ext.CommandsExtension():
    try:
        use()
    except ImportError as error:
        print(error)
"""
    done = without_pth(tmp_path, code, site)
    assert done.stdout.count("Chainer is not installed") == 2, done.stderr
    assert done.stdout.count("`chainer-ext setup`") == 2


@needs_the_hook
def test_with_the_hook_off_the_error_names_the_variable(tmp_path):
    code = "from chainer_ext._compat import require_chainer; require_chainer()"
    done = python(tmp_path, code, CHAINER_EXT_NO_IMPORT_HOOK="1")
    assert "CHAINER_EXT_NO_IMPORT_HOOK is set" in done.stderr.splitlines()[-1]
