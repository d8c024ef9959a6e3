"""The `Command` type, and the errors that reading or running a command can raise."""

from __future__ import annotations

import json
import os
import unicodedata
from datetime import datetime
from typing import Any, Iterable, Mapping, NamedTuple

from chainer_ext._store import plain

STOP = "stop"
SNAPSHOT = "take_snapshot"
ADJUST = "adjust_hyperparams"
SET_LENGTH = "set_length"
ROLLBACK = "rollback"
BUILT_IN = (STOP, SNAPSHOT, ADJUST, SET_LENGTH, ROLLBACK)
#: These change the run's state, so a resume from an earlier snapshot applies them again.
DECISIONS = (ADJUST, SET_LENGTH)
SHORT_NAMES = {"snapshot": SNAPSHOT, "set": ADJUST, "until": SET_LENGTH}

_POINT_WORDS = {SET_LENGTH: "until", ROLLBACK: "rollback to"}

SUCCESS = "SUCCESS"
FAILURE = "FAILURE"

#: The JSON object that answers a command: ``status``, ``body``, ``iteration`` and so on.
Response = Mapping[str, Any]

MAX_DEPTH = 64
# In the file a body lies inside the list, the entry and the request.
_MAX_BODY_DEPTH = MAX_DEPTH - 3


class CommandError(ValueError):
    """A command cannot be carried out. The text becomes the response's message."""


class UnreadableError(ValueError):
    """The file as a whole cannot be read, so none of it may be trusted."""

    @classmethod
    def at(cls, text: str, index: int, cause: str) -> UnreadableError:
        """The error for ``cause`` at an offset into ``text``, given as line and column."""
        line = text.count("\n", 0, index) + 1
        column = index - text.rfind("\n", 0, index)
        return cls(f"line {line}, column {column}: {cause}")


class Schedule(NamedTuple):
    """A point in a run: ``key`` is ``"epoch"`` or ``"iteration"``."""

    key: str
    value: int

    def __str__(self) -> str:
        return f"{self.key} {self.value}"


class Command(NamedTuple):
    """An entry of the commands file.

    Attributes:
        problem: Why it cannot be carried out, if that shows in its text alone.
        extra: The rest of its request, such as ``created_at``.
        uid: Its identity, once a run or the command line has given it one.
        revision: The rewrite of the file that this copy of the entry comes from.
    """

    name: str
    body: Any = None
    schedule: Schedule | None = None
    problem: str | None = None
    extra: Mapping[str, Any] = {}
    uid: str | None = None
    revision: str | None = None
    response: Response | None = None

    def request(self) -> dict[str, Any]:
        """The request as ChainerUI reads it."""
        schedule = self.schedule and self.schedule._asdict()
        request = {"body": self.body, "schedule": schedule, "status": "OPEN", **self.extra}
        if self.problem and not self.response:
            # Read back without this, a stop with a misspelt schedule would be a plain stop.
            request["cannot_run"] = self.problem
        return {**request, "uid": self.uid} if self.uid else request

    def entry(self) -> dict[str, Any]:
        """The whole entry as ChainerUI reads it."""
        return {"name": self.name, "request": self.request(), "response": self.response}

    def fingerprint(self) -> str:
        """A hash of what the command asks for, and of its ``created_at`` if it has one."""
        asked = [self.name, self.body, self.schedule, self.problem, self.extra.get("created_at")]
        return digest(json.dumps(asked, sort_keys=True).encode())

    @property
    def is_automatic(self) -> bool:
        """Whether ``on_nan`` sent it."""
        return self.extra.get("sent_by") == "on_nan"

    def is_due(self, iteration: int, epoch: int) -> bool:
        """Whether its schedule, if any, has been reached or passed."""
        if self.schedule is None:
            return True
        return (epoch if self.schedule.key == "epoch" else iteration) >= self.schedule.value

    def __str__(self) -> str:
        if self.body is None and isinstance(self.extra.get("line"), str):  # It could not be read.
            return shorten(self.extra["line"])
        words = [self.name, "" if self.body is None else json.dumps(self.body)]
        if self.name == SNAPSHOT:
            words[0] = "snapshot"
        elif self.name == ADJUST and isinstance(self.body, dict):
            values = self.body.get("hyperparam")
            if isinstance(values, dict):
                prefix = f"{self.body['target']}." if self.body.get("target") else ""
                words = ["set", *(f"{prefix}{k}={v}" for k, v in values.items() if v is not None)]
        elif self.name in _POINT_WORDS and isinstance(self.body, dict) and len(self.body) == 1:
            words = [_POINT_WORDS[self.name], *(f"{k} {v}" for k, v in self.body.items())]
        at = f" at {self.schedule}" if self.schedule else ""
        if self.schedule is None and "schedule_as_typed" in self.extra:
            at = f" at {shorten(json.dumps(self.extra['schedule_as_typed']))}"
        return shorten(" ".join(words).strip()) + at


def remarks(body: object) -> str:
    """A response body's message, note, ignored keys and dropped decisions, as one line."""
    if not isinstance(body, Mapping):
        return ""
    ignored = body.get("ignored") and f"ignored: {body['ignored']}"
    dropped = body.get("dropped")
    dropped = isinstance(dropped, list) and dropped and f"dropped: {', '.join(map(str, dropped))}"
    texts = body.get("message"), body.get("note"), ignored, dropped and shorten(dropped, 2000)
    return "; ".join(str(text) for text in texts if text)


def new_uid() -> str:
    """A random identifier. It leaves the training's random generators untouched."""
    return os.urandom(8).hex()


def digest(data: bytes) -> str:
    """A short hash, for telling texts apart."""
    import hashlib

    return hashlib.blake2b(data, digest_size=8).hexdigest()


def now() -> str:
    """The local time, as ChainerUI writes it."""
    return datetime.now().isoformat(timespec="microseconds")


def shorten(text: str, limit: int = 120) -> str:
    """Cuts what a user typed down to a size that fits in a message."""
    return text if len(text) <= limit else text[: limit - 3] + "..."


def fold(word: str) -> str:
    """Normalizes a keyword for comparison: lower case, no padding, no full-width letters."""
    return unicodedata.normalize("NFKC", word).strip().lower()


def near_match(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known word that ``word`` is most likely a misspelling of."""
    import difflib

    by_lower = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word[:100].lower(), by_lower, 1, cutoff)
    return by_lower[matches[0]] if matches else None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The text ``"; did you mean X?"`` if a known word is close, else ``""``."""
    match = near_match(word, known)
    return f"; did you mean {match}?" if match else ""


def to_json(value: object, depth: int = _MAX_BODY_DEPTH) -> Any:
    """Turns a body into strict JSON data.

    Raises:
        CommandError: It is nested too deep to be written back, or contains itself.
    """
    try:
        return plain.to_json(value, depth)
    except plain.TooDeepError:
        raise CommandError(f"the body is nested over {_MAX_BODY_DEPTH} deep") from None
