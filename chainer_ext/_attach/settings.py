"""The options of ``--attach``, which reach the script's process in one variable."""

from __future__ import annotations

import json
import os
from typing import NamedTuple, Sequence

VARIABLE = "CHAINER_EXT_ATTACH"


class Settings(NamedTuple):
    """The options.

    Attributes:
        seed: ``--seed``, or the seed that was drawn.
        out: ``--out`` as an absolute path.
        allowed: The arguments of ``resume`` that a flag has set, such as ``reshard``.
        is_drawn: Whether the seed was drawn for this launch.
    """

    seed: int
    out: str | None
    mirror: str | None
    allowed: Sequence[str] = ()
    is_drawn: bool = False

    def to_variables(self) -> dict[str, str]:
        """Return what to add to the script's environment."""
        return {VARIABLE: json.dumps(self._asdict())}

    @classmethod
    def from_environment(cls) -> Settings:
        """Read them in the script's process."""
        return cls(**json.loads(os.environ[VARIABLE]))


def flag_for(name: str) -> str:
    """Return the flag for a name, as ``--allow-pickle`` for ``allow_pickle``."""
    return "--" + name.replace("_", "-")
