"""JSON entries, from ChainerUI's full form down to ``{name: "stop"}`` and ``"stop"``."""

from __future__ import annotations

import re
from typing import Any, Container

from chainer_ext._steering.command import (
    Command,
    CommandError,
    fold,
    near_match,
    shorten,
    to_json,
)
from chainer_ext._steering.parse import lines, values

_OURS = {"name", "request", "response", "body", "schedule", "uid", "revision", "cannot_run"}
_KNOWN = _OURS | {"status", "created_at"}
_MAX_KEYS = 100
_UID = re.compile("[0-9a-f]{16}")


def read_entry(item: Any, receivers: Container[str] = ()) -> Command:
    """Reads one item of the JSON list. What is wrong with it goes into ``problem``."""
    if isinstance(item, str):
        return lines.read_line(to_json(item), receivers)
    if not isinstance(item, dict):
        kind = "a list" if isinstance(item, list) else values.quote(to_json(item))
        return Command("?", problem=f'expected an entry such as {{"name": "stop"}}, not {kind}')
    if len(item) + sum(len(v) for k, v in item.items() if _is_request(k, v)) > _MAX_KEYS:
        return Command("?", problem=f"the entry has over {_MAX_KEYS} keys; put data in its body")
    fields, problems = _flatten(item)
    name = fields.get("name")
    if not isinstance(name, str) or not name.strip():
        problems.insert(0, f'the entry needs a "name" that is text; it has {values.quote(fields)}')
        name = "?"
    if isinstance(fields.get("cannot_run"), str):
        problems.insert(0, fields["cannot_run"])
    extra = {key: value for key, value in fields.items() if key not in _OURS}
    response = fields.get("response") or None
    if response is None:
        problems += filter(None, map(_misspelt_key, extra))
    elif not isinstance(response, dict):
        response = {"body": response}
    schedule = None
    if fields.get("schedule") not in (None, "", {}):
        try:
            schedule = values.point(fields["schedule"])
        except CommandError as error:
            problems.append(str(error))
            extra["schedule_as_typed"] = fields["schedule"]
    uid, revision = fields.get("uid"), fields.get("revision")
    return Command(
        lines.canonical(shorten(name), receivers),
        fields.get("body"),
        schedule,
        problems[0] if problems else None,
        extra,
        uid if isinstance(uid, str) and _UID.fullmatch(uid) else None,
        revision if isinstance(revision, str) else None,
        response,
    )


def _is_request(key: str, value: Any) -> bool:
    return isinstance(value, dict) and fold(key) == "request"


def _flatten(item: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Merges the entry's keys with its request's, as people put a key in either place."""
    fields: dict[str, Any] = {}
    problems = []
    pairs = []
    for key, value in item.items():
        if fold(key) != "request":
            pairs.append((key, value))
        elif isinstance(value, dict):
            pairs += value.items()
        elif value:
            problems.append('"request" must be an object, with "body" and "schedule"')
    for key, value in pairs:
        key = key if key in _KNOWN else fold(key) if fold(key) in _KNOWN else to_json(key)
        try:
            value = to_json(value, 62 if key == "response" else 61)
        except CommandError as error:
            problems.append(str(error))
            value = {"body": None} if key == "response" else None
        if fields.get(key) is None:
            fields[key] = value
        elif value is not None and value != fields[key]:
            problems.append(f"{values.quote(key)} is given twice, with different values")
    return fields, problems


def _misspelt_key(key: str) -> str | None:
    """A message if ``key`` looks like a misspelt known one. "shedule" must not mean "now"."""
    if key in _KNOWN:
        return None
    meant = "schedule" if values.means_schedule(key) else None
    meant = meant or near_match(key, ("schedule", "body", "request"), 0.75)
    return meant and f"the entry has the unknown key {values.quote(key)}; did you mean {meant}?"
