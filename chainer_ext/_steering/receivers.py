"""The built-in receivers: the functions that carry out ``stop``, ``set`` and the rest."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Callable, Iterable

from chainer_ext._engine.engine import Engine
from chainer_ext._steering import adjust, rollback
from chainer_ext._steering.command import (
    ADJUST,
    ROLLBACK,
    SET_LENGTH,
    SHORT_NAMES,
    SNAPSHOT,
    STOP,
    Command,
    CommandError,
    Schedule,
    did_you_mean,
    shorten,
)
from chainer_ext._steering.parse import values
from chainer_ext._store.record import COMMAND

Receiver = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class BuiltIn:
    """A built-in receiver. Unlike a user's, it is safe to run again after a kill.

    Attributes:
        engine_of: Finds the engine of a receiver's first argument, such as a trainer.
        run: Carries the command out, and returns the response's body.
        check: Raises `CommandError` for a body that ``run`` would refuse, and changes nothing.
    """

    engine_of: Callable[[Any], Engine]
    run: Callable[[Engine, Any], object]
    check: Callable[[Engine, Any], object] = lambda engine, body: None

    def __call__(self, subject: Any, body: Any) -> object:
        """Acts on the loop of ``subject``."""
        return self.run(self.engine_of(subject), body)


def built_in(engine_of: Callable[[Any], Engine]) -> dict[str, Receiver]:
    """The default receivers of a front end, given how to get from a subject to its engine."""
    return {
        SNAPSHOT: BuiltIn(engine_of, _snapshot, _no_schedule),
        ADJUST: BuiltIn(engine_of, _adjust, lambda engine, body: adjust.plan(engine.loop, body)),
        STOP: BuiltIn(engine_of, _stop, _no_schedule),
        SET_LENGTH: BuiltIn(engine_of, _set_length, _length),
        ROLLBACK: BuiltIn(engine_of, _not_callable, lambda engine, body: rollback.target_of(body)),
    }


def register(receivers: dict[str, Receiver], name: str | None, function: Receiver) -> None:
    """Adds a user's receiver, with ChainerUI's checks."""
    if name is None:
        raise ValueError("command name is not given")
    if not callable(function):
        raise ValueError("receiver is not callable")
    receivers[name] = function


def unknown(command: Command, names: Iterable[str]) -> str:
    """The message for a command whose name no receiver has."""
    name, typed = command.name, shorten(str(command.extra.get("line", command.name)))
    hint = did_you_mean(name, [*SHORT_NAMES, *map(str, names)])
    if "=" in name or typed[len(name) :].lstrip().startswith("="):
        hint = f"; did you mean set {typed}?"
    return f"{name} command is not available or supported{hint}"


def _snapshot(engine: Engine, body: object) -> dict[str, str]:
    # Whoever reads the response has another working directory.
    return {"path": os.path.abspath(engine.loop.snapshot(COMMAND))}


def _adjust(engine: Engine, body: object) -> object:
    return adjust.adjust(engine.loop, body)


def _stop(engine: Engine, body: object) -> None:
    engine.stopping = True


def _not_callable(engine: Engine, body: object) -> None:
    """The executor carries out a rollback itself, as it needs the journal and every rank."""
    raise CommandError("a rollback must be sent as a command; a receiver cannot call it")


def _no_schedule(engine: Engine, body: Any) -> None:
    values.refuse_schedule_in(body)


def _length(engine: Engine, body: Any) -> Schedule:
    length = values.point(body, "length")
    if length.value < 1:
        raise CommandError(f"the length must be 1 {length.key} or more; stop ends a run at once")
    return length


def _set_length(engine: Engine, body: Any) -> dict[str, Any]:
    length, progress = _length(engine, body), engine.loop.progress()
    note = engine.loop.set_length(length.value, length.key)
    if getattr(progress, length.key) >= length.value:
        note = f"the run has already reached {length}, and ends now"
    return {length.key: length.value, **({"note": note} if note else {})}
