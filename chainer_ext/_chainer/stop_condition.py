"""Decides when a run is over: the script's stop trigger, and any length that a command set."""

from __future__ import annotations

from typing import Any

import chainer

from chainer_ext._chainer import layout, stop_triggers
from chainer_ext._chainer.state.from_start import FromStart
from chainer_ext._mpi.ranks import Ranks
from chainer_ext._state.stateful import Loading, Notes, Stateful
from chainer_ext._store import tree


class StopCondition(Stateful):
    """Asks the script's stop trigger. As a part of a snapshot, it is the length that was set.

    Attributes:
        trigger: The script's stop trigger.
        length: The period and unit given to ``set_length``, if it was called.
        own_length: The part for a length that the run itself gives the trigger.
        just_resumed: Set it after a restore, as the run may already be past its end.
    """

    def __init__(self, trainer: Any) -> None:
        self.trigger: Any = trainer.stop_trigger
        self.length: tuple[float, str] | None = None
        self.own_length = OwnLength(trainer, self)
        self.just_resumed = False
        self._trainer = trainer
        self._checked: Any = None
        self._is_real = layout.is_real(trainer)
        self._scripted_length: tuple[float, str] | None = None
        self._before_last_answer: dict[str, Any] | None = None

    def may_be_reached(self) -> bool:
        """Say, without asking the trigger, whether the ranks will have to agree on its answer."""
        trigger = self.trigger
        return type(trigger) is not chainer.training.IntervalTrigger or stop_triggers.has_reached(
            self._trainer.updater, trigger.period, trigger.unit
        )

    def is_reached(self, ranks: Ranks, possible: bool) -> bool:
        """Ask the trigger, once. The ranks agree on the answer, unless no end is ``possible``."""
        trigger, just_resumed, self.just_resumed = self.trigger, self.just_resumed, False
        if not possible or ranks.size == 1:
            is_plain = self._is_real and self.length is None
            if is_plain and stop_triggers.passes_quietly(trigger, self._trainer.updater):
                return False
        before = stop_triggers.collect(trigger) if self._is_real else None
        over = bool(trigger(self._trainer))
        # An interval fires only as a multiple is passed, which a shortened run is already beyond.
        if not over and (
            self.length is not None or (just_resumed and not self.own_length.changes())
        ):
            length = stop_triggers.length_of(trigger) or self.length
            over = length is not None and stop_triggers.has_reached(self._trainer.updater, *length)
        if ranks.size > 1:
            # Epochs differ where shards do, and the log counts rank 0's. Any other trigger, such
            # as early stopping on each rank's own loss, stops all when it fires on one.
            heard = ranks.rank == 0 or type(trigger) is not chainer.training.IntervalTrigger
            over = possible and bool(ranks.allreduce_max([over and heard])[0])
        if over:
            self._before_last_answer = before
        return over

    def trigger_state(self) -> dict[str, Any]:
        """Return the state before the answer at this iteration, so that a longer run can go on."""
        return self._before_last_answer or stop_triggers.collect(self.trigger)

    def set_length(self, length: float, unit: str) -> str | None:
        """End the run at this epoch or iteration. Returns a caveat for the user, or ``None``."""
        if self.length is None:
            self._scripted_length = self.scripted_length()
        self.length = length, unit
        stop_triggers.set_length(self._trainer, self.trigger, length, unit)
        if self._scripted_length is None:
            return "the script's own stop trigger has no length, and may still end the run earlier"
        return None

    def scripted_length(self) -> tuple[float, str] | None:
        """Return the length that the script has given the trigger."""
        own = self.own_length.scripted
        return self._scripted_length or own or stop_triggers.length_of(self.trigger)

    def length_after_restore(self) -> tuple[float, str] | None:
        """Return the length that the snapshot which has just been checked will leave."""
        scripted = self.scripted_length()
        saved = (self.own_length.checked, self._checked)
        return next((it[0] for it in saved if it and it[1] == scripted), scripted)

    def check(self, saved: Any, loading: Loading) -> None:
        self._checked = saved

    def capture(self, arrays: tree.Arrays) -> Any:
        return self.length and (self.length, self._scripted_length)

    def restore(self, saved: Any, loading: Notes) -> None:
        """Set the saved length, unless the script's own has been edited since."""
        if isinstance(loading, Loading) and loading.live and self.length is not None:
            if self._scripted_length is not None:
                stop_triggers.set_length(self._trainer, self.trigger, *self._scripted_length)
            self.length = None
        if saved is None:
            return
        (length, unit), scripted = saved
        if scripted == self.scripted_length():
            self.set_length(length, unit)
        else:
            loading.messages.append(
                f"The script's new stop trigger replaces `until {unit} {length}`."
            )


class OwnLength(FromStart):
    """The length that an extension has given the stop trigger, and the script's that it replaced.

    Attributes:
        scripted: The script's length, once the run has started.
        checked: The entry of the last snapshot that was checked.
    """

    def __init__(self, trainer: Any, stop: StopCondition) -> None:
        self.scripted: tuple[float, str] | None = None
        self.checked: Any = None
        self._trainer, self._stop = trainer, stop

    def note_script(self) -> None:
        self.scripted = self._stop.scripted_length()

    def changes(self) -> Any:
        now = stop_triggers.length_of(self._stop.trigger)
        is_changed = self.scripted and now != (self._stop.length or self.scripted)
        return (now, self.scripted) if is_changed else ()

    def check(self, saved: Any, loading: Loading) -> None:
        self.checked = saved

    def apply(self, changes: Any, notes: Notes) -> None:
        length = self._stop.length or self.scripted
        if changes and changes[1] == self.scripted:
            length = changes[0]
        elif changes:
            notes.messages.append(
                f"The script's new stop trigger replaces the length {changes[0]} that the run set."
            )
        if length is not None:
            stop_triggers.set_length(self._trainer, self._stop.trigger, *length)
