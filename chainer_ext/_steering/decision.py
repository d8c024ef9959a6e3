"""A decision: a command that changed the course of the run, and the point where it did."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any, Iterable, NamedTuple

from chainer_ext._steering.command import ADJUST, SET_LENGTH, STOP, CommandError, digest
from chainer_ext._steering.parse import values

_PLAIN_KEY = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)


class Decision(NamedTuple):
    """A successful ``set``, ``until`` or ``stop``.

    Attributes:
        uid: That of its command.
        body: What to apply again. ``set lr*=0.5`` is kept as the value that it gave.
        iteration: It was made after this update.
        epoch: How many epochs were complete then.
    """

    uid: str
    name: str
    body: Any
    iteration: int
    epoch: int

    def __str__(self) -> str:
        """A line of the commands file that makes the same decision at the same iteration."""
        return f"{self._words()} at iteration {self.iteration}"

    def _words(self) -> str:
        body = self.body
        if self.name == STOP:
            return STOP
        if self.name == SET_LENGTH:
            with contextlib.suppress(CommandError):
                return f"until {values.point(body)}"
        if self.name == ADJUST and isinstance(body, dict) and set(body) == {"hyperparam"}:
            pairs = body["hyperparam"].items() if isinstance(body["hyperparam"], dict) else []
            plain = [_PLAIN_KEY.fullmatch(k) and isinstance(v, (int, float)) for k, v in pairs]
            if plain and all(plain):
                return " ".join(["set", *(f"{key}={json.dumps(value)}" for key, value in pairs)])
        return f"{self.name} {json.dumps(body)}"


def fingerprint(decisions: Iterable[Decision]) -> str:
    """A short hash that is equal for equal sequences of decisions."""
    return digest(json.dumps(list(decisions), sort_keys=True).encode())
