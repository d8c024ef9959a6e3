"""What one launch is to do. It reaches the script's processes in one variable."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

VARIABLE = "CHAINER_EXT_CHECK"
# The outcomes of a launch, besides the engine's.
REACHED, UNMANAGED = "reached", "unmanaged"


class Plan(NamedTuple):
    """The plan for one launch.

    Attributes:
        folder: It holds all that the launches write.
        began: When the check began, as from ``time.time``.
        iterations: How many iterations the whole run trains.
        takes_shortcuts: Whether to bring an epoch's end and the extensions' firing forward.
        traces: The folder for this launch's traces.
        start: The iteration that the whole run started from. ``None`` is this launch's first.
        stop: Save at this iteration as on a signal, and end.
        keep_at: Take the snapshot for the rollback at this iteration.
        roll_back_at: Go back to that snapshot at this iteration.
    """

    folder: str
    began: float
    iterations: int
    takes_shortcuts: bool
    traces: str = ""
    start: int | None = None
    stop: int | None = None
    keep_at: int | None = None
    roll_back_at: int | None = None

    def to_variables(self) -> dict[str, str]:
        """Return what to add to the script's environment."""
        return {VARIABLE: json.dumps(self._asdict())}

    @classmethod
    def from_environment(cls) -> Plan:
        """Read it in the script's process."""
        return cls(**json.loads(os.environ[VARIABLE]))
