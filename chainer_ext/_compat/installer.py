"""Installs the real Chainer 7.8.1 into this environment, and downgrades nothing.

Chainer comes only as source, and its build needs ``pkg_resources``, which setuptools 82 dropped.
The older setuptools is therefore asked for in the isolated build alone, never in the environment.
"""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Mapping

from packaging.version import Version

VERSION = "7.8.1"
_SOURCE_SHA256 = "179f06176f8d7a42385bc7811956db04e68213cfe30f5081491b9e2b6ff70de8"


def installed_version() -> str | None:
    """Returns the version of the Chainer that is installed, if there is one."""
    try:
        return metadata.version("chainer")
    except metadata.PackageNotFoundError:
        return None


def is_newer(version: str | None) -> bool:
    """Says whether this version of Chainer is newer than the one that we would install."""
    return version is not None and Version(version) > Version(VERSION)


def install_chainer() -> None:
    """Installs Chainer, or installs it again, with pip, or with uv where there is no pip.

    Raises:
        OSError: There is neither, or the installer failed. The message ends with its output.
    """
    with tempfile.TemporaryDirectory(prefix="chainer-ext-") as name:
        folder = Path(name)
        constraint = folder / "constraint.txt"
        constraint.write_text("setuptools<81\n")
        source = folder / "source.txt"
        source.write_text(f"chainer=={VERSION} --hash=sha256:{_SOURCE_SHA256}\n")
        if importlib.util.find_spec("pip"):
            _with_pip(source, constraint)
        elif uv := shutil.which("uv"):
            _with_uv(uv, source, constraint)
        else:
            raise OSError(
                f"{sys.executable} has no pip, and uv is not on PATH. "
                f"Run `{sys.executable} -m ensurepip`, then `chainer-ext setup` again."
            )


def _with_pip(source: Path, constraint: Path) -> None:
    pip = [sys.executable, "-m", "pip"]
    # An older pip hands only the first variable to the build, a newer one only the second. It
    # splits both at spaces, which a URL has none of.
    url = constraint.as_uri()
    build = ["wheel", "--no-deps", "--use-pep517", "-w", str(source.parent), "-r", str(source)]
    _run([*pip, *build], {**os.environ, "PIP_CONSTRAINT": url, "PIP_BUILD_CONSTRAINT": url})
    (wheel,) = source.parent.glob("chainer-*.whl")
    if installed_version() == VERSION:
        _run([*pip, "install", "--force-reinstall", "--no-deps", str(wheel)])
    # Chainer's requirements have lower bounds only, so what is there stays or goes up.
    _run([*pip, "install", str(wheel)])


def _with_uv(uv: str, source: Path, constraint: Path) -> None:
    install = [uv, "pip", "install", "--python", sys.executable, "--reinstall-package", "chainer"]
    _run([*install, "-b", constraint.as_uri(), "-r", source.as_uri()])


def _run(command: list[str], env: Mapping[str, str] | None = None) -> None:
    done = subprocess.run(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    if done.returncode:
        tail = "\n".join(done.stdout.splitlines()[-30:])
        raise OSError(f"Chainer could not be installed. `{' '.join(command)}` said:\n{tail}")
