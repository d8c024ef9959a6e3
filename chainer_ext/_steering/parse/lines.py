"""Plain lines: ``stop``, ``set lr=0.01 at epoch 3``, ``until epoch 50``, ``NAME {json}``.

A line that cannot be understood gives a command with a ``problem``, never a guess.
"""

# ruff: noqa: RUF001 (curly quotes are meant)
from __future__ import annotations

import math
import re
from typing import Any, Container, Iterable

from chainer_ext._steering.command import (
    ADJUST,
    BUILT_IN,
    ROLLBACK,
    SET_LENGTH,
    SHORT_NAMES,
    SNAPSHOT,
    STOP,
    Command,
    CommandError,
    Schedule,
    UnreadableError,
    fold,
    shorten,
    to_json,
)
from chainer_ext._steering.parse import relaxed_json, values

_NAME = re.compile(r"[^\s#\[{]+")
_AT = re.compile(r"(?:^|\s)at(?:\s|$)(?!=)", re.IGNORECASE)
_OPENERS = tuple("[{\"'“”„‘’")
_QUOTED = re.compile(r"""["'“”„‘’](.*)["'“”‘’],?""")
_MAX_LINE_LENGTH = 10_000
_CONSTANTS = {"true": True, "false": False}


def canonical(name: str, receivers: Container[str]) -> str:
    """The receiver's name for what was typed. Only our own names may be in any letter case."""
    if name in receivers:
        return name
    lower = fold(name)
    return lower if lower in BUILT_IN else SHORT_NAMES.get(lower, name.strip())


def read_line(line: str, receivers: Container[str] = ()) -> Command:
    """Reads one line that is neither blank nor a comment."""
    line = line.strip()
    # The echo of Windows keeps its quotes.
    quoted = _QUOTED.fullmatch(line)
    line = quoted.group(1).strip() if quoted else line
    word = _NAME.match(line)
    if word is None:
        return Command("?", problem=f"{values.quote(line)} does not start with a command's name")
    name = canonical(shorten(word.group()), receivers)
    try:
        body, schedule = _arguments(name, line[word.end() :].strip())
        return Command(name, to_json(body), schedule)
    except CommandError as error:
        return Command(name, problem=str(error), extra={"line": shorten(line, 500)})


def assignments(words: Iterable[str]) -> dict[str, Any]:
    """The body of ``adjust_hyperparams`` for words such as ``lr=0.01`` or ``gen.alpha=1e-4``."""
    found: dict[str, Any] = {}
    for word in words:
        key, _, value = word.partition("=")
        if not key or not value:
            raise CommandError(f"expected KEY=VALUE, as in lr=0.01, not {values.quote(word)}")
        if key in found:
            raise CommandError(f"{shorten(key)} is set twice")
        quoted = _QUOTED.fullmatch(value)
        found[key] = _scalar(quoted.group(1) if quoted else value)
    if not found:
        raise CommandError("set needs KEY=VALUE, as in: set lr=0.01")
    targets = {key.rpartition(".")[0] for key in found}
    if len(targets) > 1 or targets == {""}:
        return {"hyperparam": found}
    own = {key.rpartition(".")[2]: value for key, value in found.items()}
    return {"target": targets.pop(), "hyperparam": own}


def _scalar(text: str) -> Any:
    """The value that ``text`` spells; else the text, for the receiver to name in its refusal."""
    value = values.number(text)
    if value is not None and math.isfinite(value):
        return value
    return _CONSTANTS.get(text.lower(), text)


def _arguments(name: str, rest: str) -> tuple[Any, Schedule | None]:
    body = None
    if rest.startswith(_OPENERS):
        try:
            body, end = relaxed_json.read_value(rest, 0)
        except UnreadableError as error:
            raise CommandError(f"the body is not JSON: {str(error).partition(': ')[2]}") from None
        rest = rest[end:]
    rest = re.split(r"#|(?<!\S)//", rest, maxsplit=1)[0].strip()
    if len(rest) > _MAX_LINE_LENGTH:
        raise CommandError(f"the line is over {_MAX_LINE_LENGTH} characters long")
    rest = " ".join(values.narrow(rest).split())
    words, *when = _AT.split(rest, maxsplit=1)
    schedule = values.point(when[0]) if when else None
    if body is None and name == ADJUST:
        # A comma between assignments is allowed; one inside a number is kept, and refused later.
        words = re.sub(r"[,;] ?(?=[^\W\d])", " ", re.sub(r" ?(\*?=) ?", r"\1", words))
        return assignments(words.split()), schedule
    if body is None and name == SET_LENGTH:
        length = values.point(words, "length")
        return {length.key: length.value}, schedule
    if body is None and name == ROLLBACK and words.lower().partition(" ")[0] == "to":
        target = values.point(words[2:].strip(), "target")
        return {target.key: target.value}, schedule
    if words == "null":
        return body, schedule
    if body is None and words and name not in (STOP, SNAPSHOT):
        scalar = _scalar(words)
        if not isinstance(scalar, str):
            return scalar, schedule
    if words and name == ROLLBACK:
        raise CommandError(
            f"cannot read {values.quote(words)} after rollback: write 'rollback to iteration N' or "
            "'rollback to epoch N'"
        )
    if words:
        raise CommandError(
            f"cannot read {values.quote(words)} after {name}: a JSON body may follow a name, "
            "and then 'at epoch N' or 'at iteration N'"
        )
    return body, schedule
