"""Prints to the terminal. Names and other text of the user's cannot act as control codes."""

from __future__ import annotations

import sys
from typing import Container, Sequence, TextIO

from chainer_ext._log import printable


def say(line: str, file: TextIO | None = None) -> None:
    """Prints exactly one line. Letters that the terminal's encoding lacks are escaped."""
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    text = printable(line).encode(encoding, "backslashreplace").decode(encoding)
    print(text, file=file, flush=True)


def complain(error: Exception) -> None:
    """Prints an error to stderr. Any further lines of its message are indented."""
    first, *rest = describe(error).split("\n")
    for line in (f"chainer-ext: {first}", *(f"    {line}" for line in rest)):
        say(line, sys.stderr)


def describe(error: Exception) -> str:
    """Returns an error's message, without the ``[Errno 2]`` of an ``OSError``."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def table(
    headings: Sequence[str], rows: Sequence[Sequence[object]], numbers: Container[str] = ()
) -> list[str]:
    """Returns the lines of a table. ``None`` shows as a dash, and ``numbers`` are right-aligned."""
    cells = [list(headings)]
    cells += [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return [
        "  ".join(
            cell.rjust(width) if heading in numbers else cell.ljust(width)
            for heading, cell, width in zip(headings, row, widths)
        ).rstrip()
        for row in cells
    ]
