"""Under ``check``, a script sees its own changes to files, and the real files stay as they were."""

import sys
import time

import pytest

import harness
from chainer_ext import _attach
from chainer_ext._check.plan import Plan
from chainer_ext._fs import scratch

CHANGES = """
import bz2, glob, os, pathlib, shutil, sqlite3, subprocess, sys, tempfile, zipfile
import numpy

open("written", "w").write("new")
open("appended", "a").write("+")
open("edited", "r+").write("E")
open("link", "w").write("through a link")
pathlib.Path("by_pathlib").write_text("new")
os.write(os.open("by_descriptor", os.O_WRONLY | os.O_TRUNC), b"new")
os.truncate("truncated", 1)
os.remove("removed")
os.replace("moved", "replaced")
os.link("linked", "hard")
open("hard", "w").write("through a hard link")
os.symlink(os.path.abspath("target"), "soft")
open("soft", "w").write("through a new link")
os.chmod("mode", 0o600)
shutil.rmtree("tree")
os.makedirs("tree/new")
shutil.move("folder", "tree/new/folder")
shutil.copy2("written", "copied")
numpy.arange(65, 68, dtype="u1").tofile("by_numpy")
bz2.open("by_bz2", "w").close()
with sqlite3.connect("empty") as database:
    database.execute("create table t (x)")
with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
    file.write("atomic")
os.rename(file.name, "renamed")
subprocess.run([sys.executable, "-c", "open('by_child', 'w').write('child')"], check=True)
for mistake in (lambda: os.remove("removed"), lambda: os.mkdir("kept"), lambda: os.rmdir("kept"),
                lambda: open("written", "x"), lambda: open("no/file", "w"),
                lambda: os.remove("kept")):
    try:
        mistake()
    except OSError as error:
        print(type(error).__name__)
os.chdir("tree/new")
open("../../from_inside", "w").write("new")
os.chdir("../..")
for folder, _, names in sorted(os.walk(".")):
    for name in sorted(names):
        path = os.path.join(folder, name)
        print(path, open(path, "rb").read(20), oct(os.stat(path).st_mode))
print(sorted(glob.glob("*/*")), os.path.exists("moved"))
"""
FILES = """written appended edited behind_link by_pathlib by_descriptor truncated removed moved
replaced linked target mode copied by_numpy by_bz2 renamed by_child from_inside tree/a/b folder/a/b
kept/a"""


def fill(folder):
    for name in FILES.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "empty").touch()
    (folder / "link").symlink_to("behind_link")
    return folder


def contents(folder):
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mode, path.lstat().st_mtime_ns)
        for path in folder.rglob("*")
    }


def start(folder, source, scratch_folder=None):
    variables = {}
    if scratch_folder is not None:
        variables = {
            **_attach.startup_variables("chainer_ext._check.script:enter"),
            **Plan(str(scratch_folder), time.time(), 20, True).to_variables(),
            scratch.VARIABLE: str(scratch_folder / "output"),
        }
    return harness.Process([sys.executable, "-c", source], folder, variables)


def test_a_script_sees_what_it_would_without_check_and_changes_nothing(tmp_path):
    before = contents(fill(tmp_path / "checked"))
    real = start(fill(tmp_path / "real"), CHANGES)
    checked = start(tmp_path / "checked", CHANGES, tmp_path / "scratch")
    real.wait(0), checked.wait(0)
    assert checked.output == real.output
    assert contents(tmp_path / "checked") == before


def test_a_write_that_cannot_be_redirected_is_refused(tmp_path):
    work = fill(tmp_path / "work")
    process = start(work, "import io; io.FileIO('written', 'w')", tmp_path / "scratch")
    process.wait(1)
    assert "cannot redirect" in process.output and (work / "written").read_text() == "written"


@pytest.mark.parametrize(
    ("library", "source"),
    [
        ("torch", "torch.save([1], 'written'); assert torch.load('written') == [1]"),
        ("cv2", "cv2.imwrite('a.png', numpy.ones((1, 1), 'u1')); assert os.path.getsize('a.png')"),
        ("h5py", "h5py.File('written', 'w').close(); assert not h5py.File('written', 'r').keys()"),
    ],
)
def test_a_library_that_writes_from_c_changes_nothing_either(tmp_path, library, source):
    """``tox -e torch`` and ``tox -e libraries`` have them."""
    pytest.importorskip(library)
    before = contents(work := fill(tmp_path / "work"))
    start(work, f"import numpy, os, {library}; {source}", tmp_path / "scratch").wait(0)
    assert contents(work) == before
