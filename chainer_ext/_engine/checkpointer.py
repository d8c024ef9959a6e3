"""Takes snapshots at the safe point, for every front end. A front end supplies only its policy."""

from __future__ import annotations

from typing import Callable

from chainer_ext._engine import safe_point
from chainer_ext._engine.clocks import AutoTimer, Timer
from chainer_ext._engine.engine import FINISHED, Engine, LoopState, PlannedSave
from chainer_ext._store.record import Record

PERIODIC, ROLLBACK = "periodic", "rollback"


class Checkpointer:
    """Saves one loop's state whenever its trigger fires on any rank, and at the end of the run.

    Args:
        trigger: When to save. It is asked on each rank at each safe point. ``None`` is never.
        plan: Where to save, given the reason. It is called on every rank, and may return ``None``
            on all of them to skip the save.
        in_background: Whether the saves of the trigger are written in the background.
        saves_last: Whether to save when the run ends, in place of a periodic save due then.
        resumed_from: The record of the snapshot that this state was restored from.

    Attributes:
        state: What it saves.
        last_path: The snapshot that the end of the run left, if it had to write one.
    """

    def __init__(
        self,
        engine: Engine,
        state: LoopState,
        trigger: Callable[[], bool] | None,
        plan: Callable[[str], PlannedSave | None],
        *,
        in_background: bool = True,
        saves_last: bool = True,
        resumed_from: Record | None = None,
    ) -> None:
        # Of two snapshots of one iteration, the one that a resume looks for first is written last.
        self.order = safe_point.SNAPSHOTS if saves_last else safe_point.NUMBERED_SNAPSHOTS
        self.last_path: str | None = None
        self._engine = engine
        self.state = state
        # A bound method is quicker to call than an object, and this is called at every step.
        self._trigger = trigger.__call__ if isinstance(trigger, Timer) else trigger
        self._timer = trigger if isinstance(trigger, Timer) else None
        self._plan = plan
        self._in_background = in_background
        self._saves_last = saves_last
        self._resumed_from = resumed_from

    def attach(self) -> None:
        """Start saving. A time between saves counts from now."""
        if self._timer is not None:
            self._timer.begin()
        self._engine.join(self)
        self._engine.rollback_saves.append(self._save_restored)
        self._engine.on_rollback.append(self._forget_resume)
        if self._saves_last:
            self._engine.last_saves.append(self._save_last)

    def detach(self) -> None:
        """Undo `attach`."""
        self._engine.leave(self)
        self._engine.rollback_saves.remove(self._save_restored)
        self._engine.on_rollback.remove(self._forget_resume)
        if self._saves_last:
            self._engine.last_saves.remove(self._save_last)

    def poll(self) -> int:
        return 1 if self._trigger is not None and self._trigger() else 0

    def handle(self, request: int) -> None:
        if self._timer is not None:
            self._timer.start()
        if not (self._saves_last and self._engine.is_ending()):
            self.save(PERIODIC, in_background=self._in_background)

    def save(self, reason: str, *, in_background: bool = False) -> str | None:
        """Save now, on every rank. Returns the file's path, or ``None`` if the policy skips it.

        If a background save fails, a warning is logged and training continues. A time-based
        trigger then retries within a minute.
        """
        plan = self._plan(reason)
        if plan is None:
            return None
        retry = None if self._timer is None else self._timer.retry
        options = plan.options._replace(in_background=in_background, on_failure=retry)
        plan, path = plan._replace(options=options), plan.store.path(options.name)
        if isinstance(self._timer, AutoTimer):
            plan = plan._replace(notes={**plan.notes, **self._timer.notes()})
        if isinstance(self._timer, AutoTimer) and reason == PERIODIC:
            with self._timer.measuring(path) as on_saved:
                self._engine.save(self.state, _also_calling(on_saved, plan))
        else:
            self._engine.save(self.state, plan)
        return path

    def _save_restored(self) -> None:
        self.save(ROLLBACK)

    def _forget_resume(self) -> None:
        self._resumed_from = None

    def _save_last(self, reason: str) -> None:
        resumed = self._resumed_from
        # Launching a finished run again must not push out the snapshot before its last.
        was_finished = resumed is not None and resumed.reason == reason == FINISHED
        if was_finished and resumed and resumed.iteration == self.state.record(reason).iteration:
            self.last_path = None
        else:
            self.last_path = self.save(reason)


def _also_calling(first: Callable[[], object], plan: PlannedSave) -> PlannedSave:
    def on_saved() -> None:
        first()
        if plan.options.on_saved is not None:
            plan.options.on_saved()

    return plan._replace(options=plan.options._replace(on_saved=on_saved))
