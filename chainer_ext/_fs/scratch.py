"""Moves a training's output into a scratch folder while ``chainer-ext check`` runs the script."""

from __future__ import annotations

import os

# The variable that names the folder. Nothing changes where it is not set.
VARIABLE = "CHAINER_EXT_CHECK_OUTPUT"


def is_in_use() -> bool:
    """Say whether this process was started by ``chainer-ext check``."""
    return VARIABLE in os.environ


def redirect(path: str | os.PathLike[str]) -> str:
    """Return where to write in place of ``path``: in an ordinary run, at ``path`` itself."""
    if not is_in_use():
        return os.fspath(path)
    root, absolute = os.environ[VARIABLE], os.path.abspath(path)
    return absolute if absolute.startswith(root + os.sep) else root + absolute
