"""Every example in the manual and the README runs."""

import re
import sys
import textwrap
from pathlib import Path

import pytest

import chainer_ext
import harness

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "docs/examples"


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("[!_]*.py")))
def test_example_runs(tmp_path, name):
    harness.Process([sys.executable, EXAMPLES / name], tmp_path).wait(0)


@pytest.mark.mpi
@pytest.mark.slow
def test_mpi_example_runs_and_resumes(tmp_path):
    for resumed in (False, True):
        command = [*harness.mpiexec(2), sys.executable, EXAMPLES / "_mpi.py"]
        process = harness.Process(command, tmp_path)
        process.wait(0)
        assert ("Resumed from" in process.output) == resumed


def test_python_in_the_docs_is_part_of_an_example():
    sources = [path.read_text(encoding="utf-8") for path in EXAMPLES.glob("*.py")]
    blocks = [
        textwrap.dedent(block).strip()
        for page in [ROOT / "README.rst", *ROOT.glob("docs/**/*.rst")]
        for block in re.findall(
            r"code(?:-block)?:: python\n\n((?: +.*\n|\n)+)", page.read_text(encoding="utf-8")
        )
    ]
    assert blocks
    assert [block for block in blocks if not any(block in source for source in sources)] == []


def test_the_table_of_imports_names_only_what_the_package_has():
    page = (ROOT / "docs/migrating.rst").read_text(encoding="utf-8")
    names = re.findall(r"``(\w+)``", " ".join(re.findall(r"^     - ``.*", page, re.MULTILINE)))
    assert len(names) > 15
    assert set(names) <= set(chainer_ext.__all__)
