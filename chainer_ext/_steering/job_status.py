"""``.chainerui_commands``: the ChainerUI server sends commands only while it says ``running``."""

from __future__ import annotations

import json
import os
from typing import Any

from chainer_ext._fs import atomic

FILE_NAME = ".chainerui_commands"


def read(directory: str | os.PathLike[str]) -> dict[str, Any] | None:
    """The file's content, or ``None`` if it is missing or damaged."""
    try:
        with open(os.path.join(directory, FILE_NAME), "rb") as file:
            state = json.load(file)
    except (FileNotFoundError, ValueError):
        return None
    return state if isinstance(state, dict) else None


def write(directory: str | os.PathLike[str], status: str) -> None:
    """Sets the status, and keeps the file's other keys."""
    state = {**(read(directory) or {}), "job_status": status}
    atomic.make_folder(directory)
    atomic.write_bytes(os.path.join(directory, FILE_NAME), json.dumps(state, indent=4).encode())
