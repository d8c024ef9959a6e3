"""A folder's JSON: its description, and the small notes that carry a format number."""

from __future__ import annotations

import json
import math
import os
from typing import Any, Mapping

from chainer_ext._chainer import conversion
from chainer_ext._fs import atomic
from chainer_ext._npz import arrays
from chainer_ext._npz.errors import DamagedError
from chainer_ext._store.formats import require_known_format

FORMAT = 1
MARKER = ".chainer_ext.persist"


def plain(value: Any) -> Any:
    """Return the nearest thing that JSON has. An object of any other type becomes its text."""
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    held = conversion.array_of(value)
    if hasattr(held, "tolist"):
        items = (arrays.to_host(held) if arrays.is_array(held) else held).tolist()
        return str(value) if type(items) is type(held) else plain(items)
    return str(value)


def write(path: str, value: Any) -> None:
    atomic.write_bytes(path, (json.dumps(_finite(plain(value)), indent=2) + "\n").encode())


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
    require_known_format(os.path.dirname(path), "Persist", note["format"], FORMAT, "open")
    return note


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
