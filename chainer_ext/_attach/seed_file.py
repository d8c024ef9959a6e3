"""``seed.json``, which records the seed that a folder's training began with."""

from __future__ import annotations

import json
import os

from chainer_ext._fs import atomic
from chainer_ext._log import logger

NAME = "seed.json"
LIMIT = 2**32  # NumPy's global generator takes only smaller seeds.
_VERSION = 1


def write(folder: str, seed: int) -> None:
    """Record the seed."""
    atomic.make_folder(folder)
    with atomic.commit(os.path.join(folder, NAME)) as file:
        file.write(json.dumps({"version": _VERSION, "seed": seed}).encode() + b"\n")


def read(folder: str) -> int | None:
    """Return the recorded seed, or ``None``. A file that cannot be used gets a warning."""
    path = os.path.join(folder, NAME)
    try:
        with open(path, "rb") as file:
            content = json.load(file)
        version, seed = content["version"], content["seed"]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, KeyError):
        version = seed = None
    if version == _VERSION and type(seed) is int and 0 <= seed < LIMIT:
        return seed
    logger.warning(
        "%s is damaged or from a newer chainer-ext. If you know the seed, give it with --seed.",
        path,
    )
    return None
