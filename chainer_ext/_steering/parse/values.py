"""Numbers and points in a run, as people type them. An ambiguous one is refused."""

from __future__ import annotations

import re
from typing import Any, Mapping

from chainer_ext._steering.command import CommandError, Schedule, did_you_mean, fold, shorten

_UNITS = {
    "epoch": "epoch",
    "epochs": "epoch",
    "iteration": "iteration",
    "iterations": "iteration",
    "iter": "iteration",
    "iters": "iteration",
}
_MEANS_SCHEDULE = {"schedule", "at", "when", "after", "key", "value", "trigger", *_UNITS}
_NUMBER = re.compile(r"[+-]?(\d+(_\d{3})*(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_NUMBER_FIRST = re.compile(r"(\d\S*?)\s*([^\W\d_]{2,})")
_POINT = re.compile(r"([^\W\d_]+)[\s:=]*(\S+)")


def narrow(text: str) -> str:
    """Turns the full-width forms of an East Asian keyboard into ASCII.

    NFKC would also read a superscript as a digit, and so ten squared as 102.
    """
    return text.translate(_FULL_WIDTH)


def number(text: str) -> int | float | None:
    """The number that ``text`` spells, NaN and infinities included, or ``None``."""
    text = narrow(text).strip().replace("\N{MINUS SIGN}", "-")
    if len(text) > 100:
        return None
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").replace("_", "").isdigit() else float(text)
    if re.fullmatch(r"[+-]?(nan|inf|infinity)", text, re.IGNORECASE | re.ASCII):
        return float(text)
    return None


def quote(value: Any) -> str:
    """A value's ``repr``, shortened for a message."""
    return shorten(repr(value), 60)


def means_schedule(key: Any) -> bool:
    """Whether a key is one under which people give a schedule."""
    return fold(str(key)) in _MEANS_SCHEDULE


def refuse_schedule_in(body: Any) -> None:
    """Refuses a body such as ``{epoch: 5}``, or ``stop {epoch: 5}`` would stop at once.

    Raises:
        CommandError: The body looks like a schedule, or holds one.
    """
    if isinstance(body, Mapping):
        found = any(means_schedule(key) and item is not None for key, item in body.items())
    else:
        words = re.findall(r"[^\W\d_]+", fold(quote(body)))
        found = bool(re.search(r"\d", quote(body))) and all(map(means_schedule, words))
    if found:
        raise CommandError(
            f"the body {quote(body)} looks like a schedule: end the line with 'at epoch N' or "
            "'at iteration N', or give it as the entry's \"schedule\" or with --at"
        )


def point(value: Any, what: str = "schedule") -> Schedule:
    """Reads ``{"key": "epoch", "value": 3}``, ``{"epoch": 3}``, ``[3, "epoch"]`` or ``epoch 3``.

    The number may also come first, as in ``3 epochs``.

    Raises:
        CommandError: It is none of these.
    """
    if isinstance(value, dict):
        fields = {fold(key): item for key, item in value.items()}
        if len(value) == 2 and set(fields) == {"key", "value"}:
            return _point(fields["key"], fields["value"], what)
        if len(value) == 1 and not set(fields) & {"key", "value"}:
            return _point(*fields.popitem(), what)
    elif isinstance(value, list) and len(value) == 2:
        return _point(value[1], value[0], what)
    elif isinstance(value, str) and len(value) < 200:
        match = _POINT.fullmatch(value.strip())
        if match and not value.strip().isalpha():
            return _point(match.group(1), match.group(2), what)
        match = _NUMBER_FIRST.fullmatch(value.strip())
        if match:
            return _point(match.group(2), match.group(1), what)
    raise CommandError(
        f"cannot read the {what} {quote(value)}: give a unit and a number, as in 'epoch 3' "
        'or {"key": "iteration", "value": 500}'
    )


def _point(unit: Any, count: Any, what: str) -> Schedule:
    key = _UNITS.get(fold(str(unit)))
    if key is None:
        hint = did_you_mean(str(unit), ["epoch", "iteration"])
        raise CommandError(f"a {what} counts in epoch or iteration, not {quote(unit)}{hint}")
    value = count
    if isinstance(count, str):
        # 1.000 is one in some countries and a thousand in others.
        value = None if re.fullmatch(r"\s*\d{1,3}\.\d{3}\s*", narrow(count)) else number(count)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not 0 <= value < 2**63:
        raise CommandError(
            f"the {what}'s {key} must be a whole number, 0 or more, written without "
            f"separators, not {quote(count)}"
        )
    return Schedule(key, value)
