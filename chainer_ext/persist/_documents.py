"""A folder's JSON: its description, and the small notes that carry a format number."""

from __future__ import annotations

import json
import os
from typing import Any

from chainer_ext._fs import atomic
from chainer_ext._npz.errors import DamagedError
from chainer_ext._store.formats import require_known_format
from chainer_ext._store.plain import to_json

FORMAT = 1
MARKER = ".chainer_ext.persist"


def write(path: str, value: Any) -> None:
    atomic.write_bytes(path, (json.dumps(to_json(value), indent=2) + "\n").encode())


def read(path: str) -> Any:
    """Return the file's value, or ``None`` if there is no file."""
    try:
        with open(path, "rb") as file:
            return json.load(file)
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged ({error}). Mend or delete it.") from error


def write_note(path: str, **fields: Any) -> None:
    write(path, {"format": FORMAT, **fields})


def read_note(path: str) -> dict[str, Any]:
    """Return the fields of a note, which are none if there is no file."""
    note = read(path)
    if note is None:
        return {}
    if not isinstance(note, dict) or not isinstance(note.get("format"), int):
        raise DamagedError(f"{path} is damaged (it names no format). Delete it.")
    require_known_format(
        f"{os.path.dirname(path)} has Persist format",
        note["format"],
        FORMAT,
        "Upgrade chainer_ext to open it.",
    )
    return note
