"""The names of the snapshots of a Manager or a Run, and the arguments that the two share."""

from __future__ import annotations

import math
import os
from typing import Any, Callable, Iterable

from chainer_ext._engine.checkpointer import Checkpointer, Save, Trigger, mirror_at
from chainer_ext._engine.clocks import count_and_unit, timer_for
from chainer_ext._engine.engine import Engine
from chainer_ext._engine.signals import SignalWatch
from chainer_ext._store.older import DEFAULT_LIMIT, OlderLimit
from chainer_ext._store.record import Record
from chainer_ext._store.retention import require_count
from chainer_ext._store.snapshot_store import SaveOptions

NEWEST = "trainer_snapshot.npz"
PREVIOUS = "trainer_snapshot.previous.npz"


class LatestSnapshots(Checkpointer):
    """Keeps the newest snapshot, the one before it, and up to ``keep`` older ones."""

    def __init__(
        self,
        engine: Engine,
        directory: Callable[[], str],
        make_trigger: Callable[[], Trigger],
        keep: int | None,
        mirror: str | os.PathLike[str] | None,
    ) -> None:
        if keep is not None:
            require_count("keep", keep, 0)
        super().__init__(engine, engine.loop.state, directory, make_trigger, mirror_at(mirror))
        self._older = DEFAULT_LIMIT if keep is None else OlderLimit(keep, math.inf)
        self._has_saved = False

    def names_for(self, record: Record) -> tuple[str, str | None]:
        return NEWEST, PREVIOUS

    def plan(self, reason: str) -> Save:
        # A damaged newest file must not push out the good one before it.
        damaged = self.engine.restored.damaged if self.engine.restored else []
        is_damaged = not self._has_saved and NEWEST in map(os.path.basename, damaged)
        previous = None if is_damaged else PREVIOUS
        options = SaveOptions(
            NEWEST, previous=previous, older=self._older, on_saved=self._note_save
        )
        return Save(self.store, options, reason)

    def _note_save(self) -> None:
        self._has_saved = True


def checked_arguments(
    trigger: Any, exit_code: int | None, signals: int | Iterable[int], function: str
) -> SignalWatch:
    """Refuse a bad ``trigger`` or ``exit_code``, and return the watch for the signals.

    Args:
        function: What a message calls a trigger that is a function.
    """
    if exit_code is not None and exit_code not in range(256):
        raise ValueError(f"exit_code must be from 0 to 255, or None; not {exit_code!r}.")
    is_counted = count_and_unit(trigger)[1] in ("iteration", "epoch")
    if not (trigger is None or callable(trigger) or is_counted or timer_for(trigger)):
        raise ValueError(
            f"trigger must be {function}, None, or a positive period with the unit 'iteration', "
            f"'epoch', 'second', 'minute' or 'hour', such as (10, 'minute'); not {trigger!r}. "
            "The default is 'auto'."
        )
    return SignalWatch([signals] if isinstance(signals, int) else signals)
