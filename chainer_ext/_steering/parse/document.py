"""The commands in a file's bytes: JSON values and plain lines, in any mixture.

Any bytes give either commands or an `UnreadableError`, in time linear in their size.
"""

# ruff: noqa: RUF001 (curly quotes are meant)
from __future__ import annotations

import json
import os
import re
import stat
from typing import Container

from chainer_ext._steering.command import Command, UnreadableError
from chainer_ext._steering.parse import entries, relaxed_json
from chainer_ext._steering.text import decode

MAX_BYTES = 16 * 2**20
MAX_ENTRIES = 100_000
MAX_UNANSWERED = 20_000
# A history of MAX_BYTES has fewer. Without this limit, 16 MiB of `1,` stalls a run for a minute.
MAX_MARKS = 2_000_000

# Blanks, comments and the fences of pasted Markdown. The bound keeps the regex engine's stack
# small on a file of nothing but comments.
_GAP = re.compile(
    r"(?:[\s,;\ufeff\u200b]+|(?:#|//)[^\n]*|```\w*(?!\S)|/\*.*?\*/|null(?!\S)){1,1000}", re.DOTALL
)
# What is left of a list that has lost its opening bracket, or has one closing bracket too many.
_STRAY = re.compile(r"""[\]}]|/\*|["'“”‘’]\w+["'“”‘’]\s*:""")


def parse(data: bytes, receivers: Container[str] = ()) -> list[Command]:
    """Reads every command in ``data``, in order.

    Args:
        data: The file's content.
        receivers: Names that stand as they are, even where they spell one of our short forms.

    Raises:
        UnreadableError: The file as a whole cannot be trusted.
    """
    text, guessed = decode(data)
    if sum(map(text.count, ",:[{\n")) > MAX_MARKS:
        raise UnreadableError(f"it has over {MAX_MARKS} values and lines")
    commands: list[Command] = []
    count = unanswered = position = 0
    strict = True
    while position < len(text):
        gap = _GAP.match(text, position)
        if gap:
            position = gap.end()
            continue
        start = position
        if _STRAY.match(text, start):
            found = text[start : start + 20].split("\n")[0]
            raise UnreadableError.at(text, start, f"{found!r} stands outside any list or object")
        if text[start] in "[{":
            # A failed strict reading costs a pass over the text, so it may fail only once.
            read = relaxed_json.read_strict(text, start) if strict else None
            strict = read is not None
            value, position = read or relaxed_json.read_value(text, start)
            items = value if isinstance(value, list) else [value]
        else:
            position = text.find("\n", start) + 1 or len(text)
            items = [text[start:position]]
        count += len(items) or 1
        if count > MAX_ENTRIES:
            raise UnreadableError.at(text, start, f"there are over {MAX_ENTRIES} entries")
        for item in items:
            if item is None or item == "":
                continue
            command = entries.read_entry(item, receivers)
            unanswered += command.response is None
            if unanswered > MAX_UNANSWERED:
                raise UnreadableError.at(text, start, f"over {MAX_UNANSWERED} commands are waiting")
            if guessed and not json.dumps(command.entry(), ensure_ascii=False).isascii():
                raise UnreadableError.at(text, start, "the encoding is unknown; save it as UTF-8")
            commands.append(command)
    return commands


def open_file(path: str) -> int:
    """Opens a regular file for reading, and never blocks on anything else.

    Raises:
        FileNotFoundError: There is none.
        UnreadableError: Something else is in its place, or it may not be read.
    """
    try:
        # Opening a pipe would release a writer that waits on it, so look first.
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            kind = "folder" if stat.S_ISDIR(mode) else "pipe" if stat.S_ISFIFO(mode) else "device"
            raise UnreadableError(f"it is a {kind}, not a file")
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise UnreadableError(str(error.strerror)) from None


def read_bytes(descriptor: int) -> bytes:
    """The whole of an open file.

    Raises:
        UnreadableError: It is too large, or the disk fails.
    """
    try:
        size = os.fstat(descriptor).st_size
        if size > MAX_BYTES:
            raise UnreadableError(f"it is over the limit of {MAX_BYTES >> 20} MiB ({size} bytes)")
        return os.pread(descriptor, size, 0)
    except OSError as error:
        raise UnreadableError(str(error.strerror)) from None


def read_file(path: str) -> bytes:
    """The bytes of the commands file at ``path``; none if it is missing."""
    try:
        descriptor = open_file(path)
    except FileNotFoundError:
        return b""
    try:
        return read_bytes(descriptor)
    finally:
        os.close(descriptor)
