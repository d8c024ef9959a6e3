"""Applying again the decisions that a restored snapshot is too old to hold.

A decision is a successful change of hyperparameters or length. A snapshot notes which it holds:
those answered by then, but for any that were themselves still waiting to be applied again.
"""

from __future__ import annotations

import json
from typing import Any

from chainer_ext._steering import adjust
from chainer_ext._steering.command import (
    ADJUST,
    DECISIONS,
    SET_LENGTH,
    SUCCESS,
    Command,
    to_json,
)
from chainer_ext._steering.journal import Journal
from chainer_ext._steering.loop import Loop, Origin

VERSION = 1


class Replay:
    """The decisions still to be applied again, each with its iteration, earliest first.

    Args:
        saved: What `state` gave when the restored snapshot was taken, or ``""``.

    Raises:
        ValueError: ``saved`` is of a newer format.
    """

    def __init__(self, journal: Journal, loop: Loop, origin: Origin, saved: str) -> None:
        self._journal, self._loop = journal, loop
        state = json.loads(saved) if saved else {}
        if state.get("version", VERSION) > VERSION:
            raise ValueError(
                f"The snapshot's record of commands is of format version {state['version']}, and "
                f"this chainer_ext reads up to {VERSION}. Upgrade chainer-ext."
            )
        self._changed_keys: set[str] = set(state.get("hyperparam", ()))
        self._changed_length = state.get("length") is not None
        now = loop.progress().iteration
        answers, start = journal.answers, now
        if state.get("run") == journal.run:
            answers, start = state["answers"], state["pending_from"]
        decisions = sorted(
            (response["iteration"], record.number, record.command)
            for record in journal.records.values()
            for response in [record.command.response or {}]
            if record.number and record.command.name in DECISIONS and response["status"] == SUCCESS
        )
        self.pending: list[tuple[int, Command]] = [
            (iteration, command)
            for iteration, number, command in decisions
            if number > answers or (start is not None and iteration >= start)
        ]
        if origin is Origin.LOADED and state.get("hyperparam"):
            self.pending.insert(0, (0, Command(ADJUST, {"hyperparam": state["hyperparam"]})))
        if origin is Origin.LOADED and state.get("length"):
            self.pending.insert(0, (0, Command(SET_LENGTH, state["length"])))

    def take_due(self, iteration: int) -> list[Command]:
        """Hands over those whose iteration has come."""
        due = [command for at, command in self.pending if at <= iteration]
        del self.pending[: len(due)]
        return due

    def note(self, name: str, before: dict[str, Any]) -> None:
        """Notes what a decision changed, given the `settings` before it."""
        self._changed_length |= name == SET_LENGTH
        self._changed_keys |= {k for k, v in settings(self._loop).items() if v != before.get(k)}

    def state(self) -> str:
        """The text to keep in a snapshot."""
        values = settings(self._loop) if self._changed_keys else {}
        return json.dumps(
            {
                "version": VERSION,
                "run": self._journal.run,
                "answers": self._journal.answers,
                "pending_from": self.pending[0][0] if self.pending else None,
                # For a load by Chainer's own means, which restores neither.
                "hyperparam": {k: v for k, v in values.items() if k in self._changed_keys},
                "length": self._loop.length() if self._changed_length else None,
            }
        )


def settings(loop: Loop) -> dict[str, Any]:
    """Every hyperparameter of the loop, named as in ``main.lr``."""
    return {
        f"{name}.{key}": to_json(value)
        for name, optimizer in loop.optimizers().items()
        for key, value in adjust.current(optimizer).items()
    }
