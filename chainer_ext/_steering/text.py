"""From the bytes that editors and shells save to text whose lines end in a line feed."""

from __future__ import annotations

import codecs
import re

from chainer_ext._steering.command import UnreadableError

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f\x7f]")


def decode(data: bytes) -> tuple[str, bool]:
    """Decodes UTF-8, UTF-16 or UTF-32, or one of them appended to another.

    Returns:
        The text, and whether its encoding is only a guess (Windows-1252).

    Raises:
        UnreadableError: The bytes are not text.
    """
    text, guessed = "", False
    for piece, encoding in _pieces(data):
        try:
            text += piece.decode(encoding)
        except UnicodeDecodeError as error:
            if encoding != "utf-8":
                text = _tidy(text + piece[: error.start].decode(encoding))
                raise UnreadableError.at(text, len(text), f"this is not {encoding}") from None
            text += piece.decode("cp1252", "replace")
            guessed = True
    text = _tidy(text)
    control = _CONTROL.search(text)
    if control:
        cause = f"the control character {control.group()!r} has no place in a text file"
        raise UnreadableError.at(text, control.start(), cause)
    return text, guessed


def missing_line_end(data: bytes) -> bytes:
    """What has to follow ``data``, in its own encoding, before more can be appended."""
    ends = ["\n".encode(encoding) for piece, encoding in _pieces(data) if piece]
    return ends[-1] if ends and not data.endswith(ends[-1]) else b""


def _tidy(text: str) -> str:
    # DOS tools end a file with Ctrl-Z, and joining files leaves a BOM at the start of a line.
    text = text.rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")


def _pieces(data: bytes) -> list[tuple[bytes, str]]:
    """Splits where the encoding changes: PowerShell appends UTF-16, and other shells UTF-8."""
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), None)
    start = 0
    if encoding is None:
        zero = data.find(b"\0")
        if zero < 0:
            return [(data, "utf-8")]
        encoding = "utf-16-le" if zero else "utf-16-be"
        start = max(zero - 1, 0)
        if data.endswith(codecs.BOM_UTF16_LE, 0, start):
            start -= 2
        if data[zero + 2 : zero + 3] != b"\0":
            return [(data, "utf-8")]
    newline = "\n".encode(encoding)
    end = data.rfind(newline) + len(newline)
    tail = data[end:]
    if end < len(newline) or (end - start) % len(newline) or b"\0" in tail or not tail.isascii():
        end = len(data)
    return [(data[:start], "utf-8"), (data[start:end], encoding), (data[end:], "utf-8")]
