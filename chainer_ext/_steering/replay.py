"""Applies again the decisions that were made after the restored snapshot was taken.

The journal lists the decisions in force, by iteration. The loop's state always includes the first
few of them, which are *applied*. The rest are *pending*, and are applied as their iterations come.
"""

from __future__ import annotations

import contextlib
from typing import Any

from chainer_ext._engine.loop import Loop
from chainer_ext._steering import adjust
from chainer_ext._steering.command import (
    ADJUST,
    SET_LENGTH,
    Command,
    CommandError,
    to_json,
)
from chainer_ext._steering.decision import Decision
from chainer_ext._steering.journal import Journal
from chainer_ext._steering.saved_state import SavedState


class Replay:
    """Tracks how many of the journal's decisions the loop's state includes.

    Args:
        is_loaded: Whether a snapshot was loaded by other means than ours.
        saved: The state of commands in the restored snapshot.

    Attributes:
        applied: That number.
        stop_is_pending: Whether the journal's ``stop`` has yet to be carried out in this launch.
    """

    def __init__(self, journal: Journal, loop: Loop, is_loaded: bool, saved: SavedState) -> None:
        self._journal, self._loop = journal, loop
        self.applied = len(saved.applied_decisions(journal, loop.progress().iteration))
        self.stop_is_pending = journal.stop is not None
        self._changed_keys = set(saved.hyperparam)
        self._changed_length = saved.length is not None
        # A load by Chainer's own means restores neither the hyperparameters nor the length.
        self._not_loaded: list[Command] = []
        if is_loaded and saved.length:
            self._not_loaded.append(Command(SET_LENGTH, saved.length))
        if is_loaded and saved.hyperparam:
            self._not_loaded.append(Command(ADJUST, {"hyperparam": saved.hyperparam}))

    @property
    def pending(self) -> list[Decision]:
        """The changes that are still to be applied, earliest first."""
        return self._journal.decisions[self.applied :]

    def next_iteration(self) -> int | None:
        """When the next decision is due, if any is pending. This is cheap."""
        journal = self._journal
        if self._not_loaded:
            return 0
        change = journal.decisions[self.applied] if self.applied < len(journal.decisions) else None
        stop = journal.stop if self.stop_is_pending else None
        if change is None and stop is None:
            return None
        return min(decision.iteration for decision in (change, stop) if decision is not None)

    def take_changes(self, iteration: int) -> list[Command]:
        """The pending changes whose iteration has come. From now on they count as applied."""
        due = [Command(d.name, d.body) for d in self.pending if d.iteration <= iteration]
        self.applied += len(due)
        first, self._not_loaded = self._not_loaded, []
        return first + due

    def take_stop(self, iteration: int) -> list[Command]:
        """The pending ``stop``, if its iteration has come."""
        stop = self._journal.stop
        if not self.stop_is_pending or stop is None or stop.iteration > iteration:
            return []
        self.stop_is_pending = False
        return [Command(stop.name)]

    def overridden_by(self, name: str, body: object) -> dict[str, object]:
        """What is left of each pending decision that a new one overrides, by uid.

        A new ``set lr=0.01`` leaves ``set momentum=0.5`` of a pending ``set lr=9 momentum=0.5``.
        Where nothing is left, the value is ``None``.
        """
        pending = [decision for decision in self.pending if decision.name == name]
        if name != ADJUST:
            return dict.fromkeys(decision.uid for decision in pending)
        left: dict[str, object] = {}
        for decision in pending:
            with contextlib.suppress(CommandError):
                old, new = (adjust.resolve(self._loop, b) for b in (decision.body, body))
                kept = {key: value for key, value in old.items() if key not in new}
                if kept != old:
                    left[decision.uid] = {"hyperparam": kept} if kept else None
        return left

    def note(self, name: str, before: dict[str, Any]) -> None:
        """Notes what a decision changed, given the `settings` before it."""
        self._changed_length |= name == SET_LENGTH
        self._changed_keys |= {k for k, v in settings(self._loop).items() if v != before.get(k)}

    def state(self) -> SavedState:
        """The state to keep in a snapshot that is taken now."""
        journal, pending = self._journal, self.pending
        values = settings(self._loop) if self._changed_keys else {}
        return SavedState(
            run=journal.run,
            answers=journal.answers,
            pending_from=pending[0].iteration if pending else None,
            hyperparam={key: value for key, value in values.items() if key in self._changed_keys},
            length=self._loop.length() if self._changed_length else None,
            applied=journal.decisions[: self.applied],
            pending=pending,
            waiting=[record.command.entry() for record in journal.waiting.values()],
        )


def settings(loop: Loop) -> dict[str, Any]:
    """Every hyperparameter of the loop, named as in ``main.lr``."""
    return {
        f"{name}.{key}": to_json(value)
        for name, optimizer in adjust.targets(loop).items()
        for key, value in adjust.current(optimizer).items()
    }
