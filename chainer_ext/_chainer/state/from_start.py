"""The base of the parts that store how something differs from the start of ``trainer.run()``."""

from __future__ import annotations

from typing import Any

from chainer_ext._state.stateful import Loading, Notes, Stateful
from chainer_ext._store import tree


class FromStart(Stateful):
    """What is in place when the run starts is the script's, also if it was set after the resume.

    So a resume applies the run's changes only at the first safe point.
    """

    has_started = False
    _waiting: Any = None

    def start(self) -> None:
        """Call this before the extensions' initializers, or else as soon as possible."""
        if not self.has_started:
            self.has_started = True
            self.note_script()

    def note_script(self) -> None:
        """Remember the script's state."""
        raise NotImplementedError

    def changes(self) -> Any:
        """Return how the present state differs from the script's. It is never ``None``."""
        raise NotImplementedError

    def apply(self, changes: Any, notes: Notes) -> None:
        """Go to the script's state with these changes."""
        raise NotImplementedError

    def capture(self, arrays: tree.Arrays) -> Any:
        return self.changes() if self.has_started else self._waiting

    def restore(self, saved: Any, loading: Loading) -> None:
        self._waiting = saved
        if loading.live and saved is not None:
            before = self.changes()
            loading.undo.push(lambda kind, *_: self.apply(before, Notes()) if kind else None)
            self.apply(saved, loading)

    def restore_again(self, saved: Any, notes: Notes) -> None:
        if saved:
            self.apply(saved, notes)


class SavedWithChanges(FromStart):
    """Make it a root of the baseline. Its changes may then hold and share the script's objects."""

    def state_dict(self) -> Any:
        # Any container would have each save look up the paths of all parameters.
        return self.capture({}) or "unchanged"

    def load_state_dict(self, state: Any) -> None:
        self._waiting = {} if state == "unchanged" else state
        if self.has_started:
            self.apply(self._waiting, Notes())
