"""Installs the real Chainer 7.8.1 and its libraries into this environment, and downgrades nothing.

Chainer comes only as source, and its build needs ``pkg_resources``, which setuptools 82 dropped.
The older setuptools is therefore asked for in the isolated build alone, never in the environment.
"""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Mapping

from packaging.version import Version

VERSION = "7.8.1"
_NO_COMPILER = re.compile(
    r"command '\S*(cc|\+\+|clang)' failed: No such file|unable to execute '\S*(cc|\+\+|clang)'"
    r"|Unknown compiler\(s\)|Python\.h: No such file"
)


@dataclass(frozen=True)
class Release:
    """One file on the package index.

    Attributes:
        needs: Installed in place of the requirements that the release declares, unless ``None``.
        build_config: Settings for its build, in the format of ``setup.cfg``.
    """

    name: str
    version: str
    sha256: str
    needs: tuple[str, ...] | None = None
    build_config: str = ""


CHAINER = Release(
    "chainer", VERSION, "179f06176f8d7a42385bc7811956db04e68213cfe30f5081491b9e2b6ff70de8"
)
# The last release with gym.wrappers.Monitor, which ChainerRL imports.
GYM = Release("gym", "0.22.0", "339144c89951758187c378111919bc0e2f1695f9e9d9699e3f19279a6398148d")
# Each needs setuptools for its copy of distutils, which Python 3.12 dropped.
LIBRARIES = {
    "chainercv": Release(
        "chainercv",
        "0.13.1",
        "84214bd2fc191dacd73a95342ac45ded36232fc588825458752ec57df5e97ded",
        ("pillow", "setuptools"),
        # Its one C file does not compile for today's Python, so only its Python files are built.
        # The import hook supplies that file's function.
        "[aliases]\nbdist_wheel = build_py bdist_wheel --skip-build\n",
    ),
    "chainerrl": Release(
        "chainerrl",
        "0.8.0",
        "ee153b891360f35f88ab19017b4b5cad66f2df1cbf77dfb3cd66e4fd63a677b0",
        ("cached-property", "pillow", "scipy", "setuptools"),
    ),
    "chainer-chemistry": Release(
        "chainer-chemistry",
        "0.7.1",
        "72e539ac4c0900097bb1a07b3df6ad0326fafe64797bc13c620aedcda7213c04",
        # Without `typing`, which it declares: that package is an old copy of Python's module.
        ("joblib", "matplotlib", "pandas", "scikit-learn", "scipy", "setuptools", "tqdm"),
    ),
}


def installed_version(name: str = "chainer") -> str | None:
    """Returns the version of a package that is installed, if it is."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def is_newer(version: str | None, release: Release = CHAINER) -> bool:
    """Says whether this version is newer than the one that we would install."""
    return version is not None and Version(version) > Version(release.version)


def install_chainer() -> None:
    """Installs Chainer, or installs it again, with pip, or with uv where there is no pip.

    Raises:
        OSError: There is neither, or the installer failed. The message ends with its output.
    """
    _install(CHAINER)


def install_library(name: str) -> None:
    """Installs one of :data:`LIBRARIES`, as :func:`install_chainer` installs Chainer."""
    if name == "chainerrl":
        gym = installed_version("gym")
        if is_newer(gym, GYM):
            raise OSError(
                f"ChainerRL needs gym {GYM.version} or older, but {gym} is installed, and setup "
                "downgrades nothing. Uninstall gym, or use another virtual environment."
            )
        if gym is None:
            _install(GYM)
    _install(LIBRARIES[name])


def _install(release: Release) -> None:
    with tempfile.TemporaryDirectory(prefix="chainer-ext-") as name:
        folder = Path(name)
        constraint = folder / "constraint.txt"
        constraint.write_text("setuptools<81\n")
        source = folder / "source.txt"
        source.write_text(f"{release.name}=={release.version} --hash=sha256:{release.sha256}\n")
        variables = {}
        if release.build_config:
            (folder / "build.cfg").write_text(release.build_config)
            variables["DIST_EXTRA_CONFIG"] = str(folder / "build.cfg")
        if importlib.util.find_spec("pip"):
            _with_pip(release, source, constraint, variables)
        elif uv := shutil.which("uv"):
            _with_uv(uv, release, source, constraint, variables)
        else:
            raise OSError(
                f"{sys.executable} has no pip, and uv is not on PATH. "
                f"Run `{sys.executable} -m ensurepip`, then `chainer-ext setup` again."
            )


def _with_pip(
    release: Release, source: Path, constraint: Path, variables: Mapping[str, str]
) -> None:
    pip = [sys.executable, "-m", "pip"]
    # An older pip hands only the first variable to the build, a newer one only the second. It
    # splits both at spaces, which a URL has none of.
    url = constraint.as_uri()
    variables = {"PIP_CONSTRAINT": url, "PIP_BUILD_CONSTRAINT": url, **variables}
    build = ["wheel", "--no-deps", "--use-pep517", "-w", str(source.parent), "-r", str(source)]
    _run(release, [*pip, *build], variables)
    (wheel,) = source.parent.glob("*.whl")
    # All requirements have lower bounds only, so what is there stays or goes up.
    if release.needs is not None:
        _run(release, [*pip, "install", *release.needs])
    if release.needs is not None or installed_version(release.name) == release.version:
        _run(release, [*pip, "install", "--force-reinstall", "--no-deps", str(wheel)])
    if release.needs is None:
        _run(release, [*pip, "install", str(wheel)])


def _with_uv(
    uv: str, release: Release, source: Path, constraint: Path, variables: Mapping[str, str]
) -> None:
    install = [uv, "pip", "install", "--python", sys.executable]
    options = ["--reinstall-package", release.name, "-b", constraint.as_uri()]
    if release.needs is not None:
        _run(release, [*install, *release.needs])
        options.append("--no-deps")
    _run(release, [*install, *options, "-r", source.as_uri()], variables)


def _run(release: Release, command: list[str], variables: Mapping[str, str] | None = None) -> None:
    done = subprocess.run(
        command,
        env={**os.environ, **(variables or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )
    if not done.returncode:
        return
    cause = ""
    if _NO_COMPILER.search(done.stdout):
        cause = (
            " A package that it needs has no wheel for this Python, and the C compiler or Python's "
            "headers are missing. Install them (on Debian and Ubuntu: `apt install build-essential "
            "python3-dev`), then run `chainer-ext setup` again."
        )
    tail = "\n".join(done.stdout.splitlines()[-30:])
    raise OSError(
        f"{release.name} could not be installed.{cause} `{' '.join(command)}` said:\n{tail}"
    )
