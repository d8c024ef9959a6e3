"""The options of ``--attach``, which reach the script's process in one variable."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

VARIABLE = "CHAINER_EXT_ATTACH"


class Settings(NamedTuple):
    """``--seed`` or the seed that was drawn, ``--out`` as an absolute path, and ``--mirror``."""

    seed: int
    out: str | None
    mirror: str | None

    def to_variables(self) -> dict[str, str]:
        """Return what to add to the script's environment."""
        return {VARIABLE: json.dumps(self._asdict())}

    @classmethod
    def from_environment(cls) -> Settings:
        """Read them in the script's process."""
        return cls(**json.loads(os.environ[VARIABLE]))
