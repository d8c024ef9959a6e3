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

from chainer_ext._fs import inodes
from chainer_ext._steering.command import Command, UnreadableError
from chainer_ext._steering.parse import entries, relaxed_json

MAX_BYTES = 16 * 2**20
MAX_ENTRIES = 100_000
MAX_UNANSWERED = 20_000
# Counts commas, colons, opening brackets and lines. A file that we wrote never has this many.
# Without the limit, 16 MiB of `1,` stalls a run for a minute.
MAX_MARKS = 2_000_000

_NOT_UNICODE = "the file has letters in another encoding than UTF-8; save it as UTF-8"
_UNDECODED = re.compile("[\udc80-\udcff]")
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f\x7f]")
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
    text, undecoded = _UNDECODED.subn("\ufffd", _decode(data))
    if not undecoded:
        return _parse_text(text, receivers)
    # Such letters do no harm in a comment. A command that has one fails.
    try:
        commands = _parse_text(text, receivers)
    except UnreadableError as error:
        raise UnreadableError(f"{error}; {_NOT_UNICODE}") from None
    return [
        command._replace(problem=_NOT_UNICODE) if "\ufffd" in str(command.entry()) else command
        for command in commands
    ]


def _parse_text(text: str, receivers: Container[str]) -> list[Command]:
    if control := _CONTROL.search(text):
        cause = f"the control character {control.group()!r} has no place in a text file"
        raise UnreadableError.at(text, control.start(), cause)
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
            commands.append(command)
    return commands


def encode_line(line: str, after: bytes) -> bytes:
    """The bytes that add ``line``, as a line of its own, to a file that holds ``after``.

    Raises:
        UnreadableError: ``after`` is not text.
    """
    encoding = json.detect_encoding(after).replace("-sig", "")
    if encoding in ("utf-16", "utf-32"):  # These codecs would write a second BOM.
        encoding += "-le" if after.startswith(b"\xff") else "-be"
    line_end = "\n" if after and not _decode(after).endswith("\n") else ""
    return f"{line_end}{line}\n".encode(encoding)


def _decode(data: bytes) -> str:
    """The file's text, with a line feed for every kind of line end."""
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError:
        raise UnreadableError("it is not text in one encoding; save it as UTF-8") from None
    # DOS tools end a file with Ctrl-Z.
    return text.rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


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
        size = inodes.fresh_stat(descriptor).st_size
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
