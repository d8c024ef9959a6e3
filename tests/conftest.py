import functools
import importlib.util
import multiprocessing
import os

import hypothesis
import pytest

import harness
from chainer_ext._compat import require_chainer
from chainer_ext._state import origin, walk
from chainer_ext.cli import main

require_chainer()
# Chainer's own iterators would fix Python 3.14's default, under which closures cannot be datasets.
multiprocessing.set_start_method("fork", force=True)

# An extension that uses a fixture would lead each save through all the objects of the session.
walk.OPAQUE += (pytest.Config, pytest.FixtureRequest, pytest.Item, pytest.MonkeyPatch)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@functools.lru_cache(maxsize=None)
def has_gpu():
    try:
        import cupy

        return cupy.cuda.is_available()
    except Exception:
        return False


@pytest.fixture(autouse=True)
def as_a_new_script():
    """The trainings of earlier tests are no earlier stages of this one."""
    for earlier in (origin.continued, origin._final, origin._saved, origin._samples):
        earlier.clear()


def pytest_addoption(parser):
    parser.addoption(
        "--sample", type=int, metavar="N", help="run N tests of each file, a case each"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if size := config.getoption("--sample"):
        files = {}
        for item in items:
            files.setdefault(item.path, {}).setdefault(item.originalname, item)
        tests = (list(first_cases.values()) for first_cases in files.values())
        items[:] = [item for some in tests for item in some[:: -(-len(some) // size)]]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs CuPy and a CUDA device")
    has_mpi = importlib.util.find_spec("mpi4py") and harness.find_mpiexec()
    if item.get_closest_marker("mpi") and not has_mpi:
        give_up = pytest.fail if os.environ.get("CHAINER_EXT_REQUIRE_MPI") else pytest.skip
        give_up("needs mpi4py and mpiexec: install the mpich extra")


@pytest.fixture(autouse=True)
def no_process_outlives_its_test():
    yield
    harness.close_all()


@pytest.fixture
def cli(capsys):
    """Calls ``chainer-ext``, and returns its status and all that it printed."""

    def call(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return status, "".join(capsys.readouterr())

    return call


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
