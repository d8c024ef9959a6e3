"""JSON as people type it, read in linear time, with errors that give line and column.

pyjson5 does the parsing. A scan ahead of it finds where the value ends, refuses repeated keys
and rewrites what JSON5 lacks (curly quotes, ``#`` comments, Python's constants) in place, so
that every character keeps its position.
"""

# ruff: noqa: RUF001 (curly quotes are meant)
from __future__ import annotations

import json
import re
from typing import Any

from chainer_ext._steering.command import MAX_DEPTH, UnreadableError, shorten

_TOKEN = re.compile(
    r"""(?P<open>[\[{]) | (?P<close>[\]}]) | (?P<colon>:)
    | (?P<string> "[^"\\\n]*(?:\\.[^"\\\n]*)*" | '[^'\\\n]*(?:\\.[^'\\\n]*)*')
    | (?P<curly> [“”„][^“”"\n]*[“”"] | [‘’‚][^‘’'\n]*[‘’'] | "[^“”"\n]*[“”] | '[^‘’'\n]*[‘’])
    | (?P<comment> (?:\#|//)[^\n]* | /\*.*?\*/)
    | (?P<unclosed> ["'“”„‘’‚] | /\*)
    | (?P<word> (?<![\w.])[^\W\d]\w*)""",
    re.VERBOSE | re.DOTALL,
)
_PLAIN_LINE = re.compile(
    r"[ \t]*(?!(?:true|false|null|none|nan)\b)[^\W\d]\w*\b(?!\s*:)", re.IGNORECASE
)
# Enough to locate a typo in the longest file that we write.
_MAX_TOKENS = 1_500_000
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null", "nan": "NaN"}


def read_strict(text: str, start: int) -> tuple[Any, int] | None:
    """A quick `read_value` for strict JSON, which a long history is; ``None`` for all else."""
    try:
        value, end = json.JSONDecoder(object_pairs_hook=_unique).raw_decode(text, start)
    except (ValueError, RecursionError):
        return None
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return value, end
    return None


def read_whole(text: str) -> Any:
    """Reads a text that is one value of any kind, such as a body on the command line."""
    wrapped = f"[{text}\n]"
    try:
        items, end = read_value(wrapped, 0)
    except UnreadableError as error:
        cause = str(error).partition(": ")[2]
        raise UnreadableError(f"{shorten(text)!r} is not JSON: {cause}") from None
    if len(items) != 1 or end != len(wrapped):
        raise UnreadableError(f"{shorten(text)!r} is not one JSON value")
    return items[0]


def read_value(text: str, start: int) -> tuple[Any, int]:
    """Reads the list, object or quoted text that opens at ``start``.

    Returns:
        The value, and the offset after it.

    Raises:
        UnreadableError: It is malformed, cut off, nested too deep or repeats a key.
    """
    import pyjson5

    source = _to_json5(text, start)
    try:
        return pyjson5.decode(source, maxdepth=MAX_DEPTH + 1), start + len(source)
    except (pyjson5.Json5Exception, ValueError) as error:
        message = str(error.args[0])
        near = re.search(r"near (\d+)", message)
        index = min(start + max(int(near.group(1)) - 1, 0), len(text) - 1) if near else start
        found = text[index : index + 20].split("\n")[0]
        cause = "a comma is missing before" if "Expected b'comma'" in message else "cannot read"
        cause = f"{cause} {found!r}"
        if text[start] == "[" and _PLAIN_LINE.match(text, text.rfind("\n", 0, index) + 1):
            cause = f"{found!r} stands inside the list; a plain line goes after the closing ]"
        raise UnreadableError.at(text, index, cause) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise ValueError("repeated key")
    return result


def _to_json5(text: str, start: int) -> str:
    pieces: list[str] = []
    copied = start
    keys: list[set[str]] = []
    key, key_at = "", start
    for count, match in enumerate(_TOKEN.finditer(text, start)):
        kind, token, at = match.lastgroup, match.group(), match.start()
        if count > _MAX_TOKENS:
            raise UnreadableError.at(text, at, "a value this long has to be strict JSON")
        replacement = None
        if kind == "string":
            key, key_at = token[1:-1], at
        elif kind == "colon" and keys:
            if key in keys[-1]:
                raise UnreadableError.at(text, key_at, f"the key {shorten(key)!r} is given twice")
            keys[-1].add(key)
        elif kind == "open":
            keys.append(set())
            if len(keys) > MAX_DEPTH:
                raise UnreadableError.at(text, at, f"it is nested over {MAX_DEPTH} deep")
        elif kind == "close":
            del keys[-1:]
        elif kind == "curly":
            key, key_at = token[1:-1], at
            quote = '"' if token[0] in '"“”„' else "'"
            replacement = quote + key + quote
        elif kind == "word":
            key, key_at = token, at
            if token.lower() in _CONSTANTS and not text.startswith(":", match.end()):
                replacement = _CONSTANTS[token.lower()]
        elif kind == "comment":
            replacement = " " * len(token)
        elif kind == "unclosed":
            raise UnreadableError.at(text, at, f"the {token} here is never closed")
        if replacement is not None:
            pieces += text[copied:at], replacement
            copied = match.end()
        if not keys:
            return "".join([*pieces, text[copied : match.end()]])
    cause = f"the text ends before the closing {']' if text[start] == '[' else '}'}"
    raise UnreadableError.at(text, len(text.rstrip()), cause)
