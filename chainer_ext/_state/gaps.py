"""The changes that the training depends on and that no snapshot can hold.

No training goes on from a snapshot with such a gap, unless the script accepts it or closes it. It
closes one by making the lost value again, as a ``serialize`` or an ``initialize`` method may.
"""

from __future__ import annotations

from typing import Iterable, Mapping

from chainer_ext._log import logger
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

# By when a gap must be closed. The values are stored in snapshots.
NEVER, BY_START, BY_FIRST_STEP = 0, 1, 2
_MOST_WARNINGS = 5


class Gaps(Stateful):
    """The other parts name them while they capture, so this part comes last.

    Args:
        is_plain_loop: Whether the script may go on setting up after the first safe point.

    Attributes:
        inherited: The open gaps of the restored snapshot, each with its deadline.
        by_first_use: The deadline for what must be in place before it is used in a step.
        in_process: The gaps that do not hinder a rollback, as this process has kept their objects.
    """

    def __init__(self, is_plain_loop: bool) -> None:
        self.inherited: dict[str, int] = {}
        self.by_first_use = BY_FIRST_STEP if is_plain_loop else BY_START
        self.in_process: set[str] = set()
        self._found: dict[str, int] = {}
        self._lasting: dict[str, int] = {}
        self._named: set[str] = set()
        self._present: set[str] = set()

    def add(self, what: str, advice: str, deadline: int) -> None:
        """Name a gap in the snapshot that is being taken."""
        self._found[what] = deadline
        self._present.add(what)
        if what not in self._named and len(self._named) < _MOST_WARNINGS:
            self._named.add(what)
            logger.warning(
                "The run changes %s, which no snapshot holds, so a resume may be refused. %s",
                *(what, advice),
            )

    def add_for_good(self, what: str, advice: str) -> None:
        """Name a gap in every later snapshot."""
        self.add(what, advice, NEVER)
        self._lasting[what] = NEVER

    def note_present(self, places: Iterable[str]) -> None:
        """Name places that hold something which the run or its restore has made."""
        self._present.update(places)

    def close(self, now: int) -> dict[str, int]:
        """After a capture, forget the gaps that the script has closed in time. Returns the rest."""
        inherited = self.inherited.items()
        self.inherited = {it: by for it, by in inherited if by < now or it not in self._present}
        return self.inherited

    def capture(self, arrays: tree.Arrays) -> dict[str, int] | None:
        found, self._found = self._found, {}
        return {**self.inherited, **self._lasting, **found} or None

    def check(self, saved: Mapping[str, int] | None, loading: Loading) -> None:
        held = self.in_process if loading.live else ()
        loading.gaps.update((it, by) for it, by in (saved or {}).items() if it not in held)

    def restore(self, saved: Mapping[str, int] | None, loading: Loading) -> None:
        if not loading.is_undo:
            self.inherited = dict(saved or {}) if loading.is_strict and not loading.live else {}
