"""What a snapshot holds about commands."""

from __future__ import annotations

import json
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from chainer_ext._steering.decision import Decision
from chainer_ext._steering.journal import Journal
from chainer_ext._store.formats import require_known_format

VERSION = 1


class SavedCommands:
    """The part of a snapshot that holds a `SavedState`, as text.

    Attributes:
        text: That of the restored snapshot, or of the last run in this process.
        present: While commands run, it returns the text for a snapshot that is taken now.
    """

    def __init__(self) -> None:
        self.text = ""
        self.present: Callable[[], str] | None = None

    def capture(self, arrays: object = None) -> str:
        return self.text if self.present is None else self.present()

    def check(self, saved: object, loading: object) -> None:
        pass

    def restore(self, saved: str | None, loading: object = None) -> None:
        self.text = saved or ""

    def restore_again(self, saved: object, notes: object) -> None:
        pass


class SavedState(NamedTuple):
    """The state of commands when a snapshot was taken. The defaults mean that it has none.

    Attributes:
        run: The name of the run, as in its journal.
        answers: How many commands had been answered.
        pending_from: The iteration of the first pending decision.
        hyperparam: The hyperparameters that commands had changed, for a load by stock Chainer.
        length: Likewise the run's length.
        applied: The decisions that the snapshot includes. Early snapshots lack this list, and
            imply it by ``answers`` and ``pending_from``.
        pending: The decisions that were still to be applied again.
        waiting: The entries of the commands that had not run.
    """

    run: str | None = None
    answers: int = 0
    pending_from: int | None = None
    hyperparam: Mapping[str, Any] = {}
    length: tuple[float, str] | None = None
    applied: Sequence[Decision] | None = None
    pending: Sequence[Decision] = ()
    waiting: Sequence[Mapping[str, Any]] = ()

    @classmethod
    def from_text(cls, text: str) -> SavedState:
        """Reads what `to_text` gave, or ``""``.

        Raises:
            ValueError: It is of a newer format.
        """
        fields = json.loads(text) if text else {}
        subject = "The snapshot's record of commands is of format version"
        require_known_format(subject, fields.get("version", VERSION), VERSION)
        for name in ("applied", "pending"):
            if fields.get(name) is not None:
                fields[name] = [Decision(*decision) for decision in fields[name]]
        return cls(**{name: fields[name] for name in cls._fields if name in fields})

    def to_text(self) -> str:
        """JSON text."""
        return json.dumps({"version": VERSION, **self._asdict()})

    def applied_decisions(self, journal: Journal, iteration: int) -> list[Decision]:
        """The decisions that the snapshot includes, given the iteration that it was taken at."""
        if self.applied is not None:
            return list(self.applied)
        if self.run != journal.run:
            return [decision for decision in journal.decisions if decision.iteration < iteration]
        return [
            decision
            for decision in journal.decisions
            if decision.uid in journal.records
            and journal.records[decision.uid].number <= self.answers
            and (self.pending_from is None or decision.iteration < self.pending_from)
        ]
