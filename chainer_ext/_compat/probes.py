"""Finds out whether Chainer, MPI, CUDA and NCCL work here, by using each in a new process.

A user's script runs in a new process too, so the answer holds for it. And the calling process
neither starts MPI nor crashes on a broken GPU driver.
"""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from typing import Sequence

_TIMEOUT_S = 120

# The answer is one write, so that two ranks' answers cannot run into each other.
_FRAME = r"""
import os, sys
try:
    exec(sys.argv[1])
    line = f"yes {answer}"
except Exception as error:
    line = f"no {str(error) or type(error).__name__}"
os.write(1, ("\nprobe " + " ".join(line.split()) + "\n").encode())
"""
_CHAINER = """
import chainer, numpy
x = chainer.Variable(numpy.ones((1, 2), "f"))
chainer.functions.sum(chainer.links.Linear(2, 2)(x)).backward()
answer = f"{chainer.__version__}, on NumPy {numpy.__version__}"
"""
_MPI = """
from mpi4py import MPI
if MPI.COMM_WORLD.allreduce(1) != 2:
    raise RuntimeError("mpiexec belongs to another MPI than the one that mpi4py uses")
name, version = MPI.get_vendor()
answer = f"{name} {'.'.join(map(str, version))}, tried on two ranks"
"""
# chainer.cuda.available is true as soon as CuPy imports, with or without a GPU.
_CUDA = """
import chainer, cupy
if not cupy.cuda.is_available():
    raise RuntimeError(f"CuPy {cupy.__version__} finds no GPU")
chainer.cuda.check_cuda_available()
float(chainer.functions.sum(chainer.functions.relu(cupy.ones(2, "f"))).array)
answer = f"CuPy {cupy.__version__}, {cupy.cuda.runtime.getDeviceCount()} GPU(s)"
"""
# Without the library, CuPy's module imports all the same, but is empty.
_NCCL = """
import cupy, cupy.cuda.nccl as nccl
if not hasattr(nccl, "get_version"):
    raise RuntimeError(
        "CuPy cannot load it, and ChainerMN's default communicator needs it; "
        + ("put libnccl.so.2 on the library path" if cupy.__version__.startswith("12.") else
           "the `cuda` extra brings it: pip install nvidia-nccl-cu12")
    )
number = nccl.get_version()
major, rest = divmod(number, 10000 if number > 20000 else 1000)
answer = f"{major}.{rest // 100}.{rest % 100}, loaded by CuPy"
"""
_HOOKED = "from chainer_ext._compat import require_chainer; require_chainer()\n"


@dataclass(frozen=True)
class Finding:
    """Whether something works, with its version if so, and the cause if not."""

    works: bool
    detail: str


def probe_chainer() -> Finding:
    """Runs a forward and a backward pass."""
    return _ask(_HOOKED + _CHAINER)


def probe_library(name: str) -> Finding:
    """Imports one of Chainer's libraries, given by its name on the package index."""
    module = name.replace("-", "_")
    importlib.invalidate_caches()  # It may have been installed a moment ago.
    if not importlib.util.find_spec(module):
        return Finding(False, f"it is not installed; run `chainer-ext setup {name}`")
    version = f"importlib.metadata.version({name!r})"
    return _ask(f"{_HOOKED}import importlib.metadata, {module}; answer = {version}")


def probe_plain_import() -> Finding:
    """Imports Chainer as a script does that has not imported ``chainer_ext``."""
    return _ask("import chainer; answer = chainer.__version__")


def probe_mpi() -> Finding:
    """Runs an allreduce on two ranks."""
    advice = "the `mpich` extra brings mpi4py and mpiexec: pip install mpi4py mpich"
    if not importlib.util.find_spec("mpi4py"):
        return Finding(False, f"mpi4py is not installed; {advice}")
    launcher = mpiexec(2)
    if not launcher:
        return Finding(False, f"mpiexec is not on PATH; {advice}")
    return _ask(_MPI, launcher)


def probe_cuda() -> Finding:
    """Runs one of Chainer's kernels on the first GPU."""
    if not importlib.util.find_spec("cupy"):
        advice = "the `cuda` extra brings it: pip install cupy-cuda12x"
        return Finding(False, f"CuPy is not installed; {advice}")
    return _ask(_HOOKED + _CUDA)


def probe_nccl() -> Finding:
    """Has CuPy load NCCL, which needs no GPU."""
    if not importlib.util.find_spec("cupy"):
        return Finding(False, "it is used through CuPy; the `cuda` extra brings both")
    return _ask(_NCCL)


def mpiexec(ranks: int) -> list[str]:
    """Returns the ``mpiexec`` command for this many local ranks, or ``[]`` if there is none."""
    # The environment's own comes first: it is the one that matches its mpi4py.
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    program = shutil.which("mpiexec", path=path)
    if program is None:
        return []
    words = [program, "-n", str(ranks)]
    version = subprocess.run([program, "--version"], capture_output=True).stdout
    if b"Open MPI" in version or b"OpenRTE" in version:
        words.append("--oversubscribe")
        if os.geteuid() == 0:
            words.append("--allow-run-as-root")
    return words


def _ask(code: str, launcher: Sequence[str] = ()) -> Finding:
    try:
        done = subprocess.run(
            [*launcher, sys.executable, "-W", "ignore", "-c", _FRAME, code],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return Finding(False, f"no answer in {_TIMEOUT_S} s")
    answer = re.search(r"^probe (yes|no) (.*)$", done.stdout, re.MULTILINE)
    if answer:
        return Finding(answer[1] == "yes", answer[2])
    said = [line.strip() for line in done.stderr.splitlines() if line.strip("-= ")]
    return Finding(False, said[0] if said else f"exit status {done.returncode}")
