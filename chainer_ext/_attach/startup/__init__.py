"""Runs functions of ours in a Python process that we start, before its script begins.

This folder goes on the process's ``PYTHONPATH``, where Python finds its ``sitecustomize.py``.
"""

from __future__ import annotations

import os
from typing import Mapping

# It lists the functions as ``module:function``, with commas. sitecustomize.py has this name too.
VARIABLE = "CHAINER_EXT_STARTUP"


def startup_variables(entry_point: str, base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the variables that make Python call ``module:function`` as it starts.

    Args:
        base: The environment that they will be added to. Its entry points are called first.
    """
    folders = [os.path.dirname(__file__), *base.get("PYTHONPATH", "").split(os.pathsep)]
    entry_points = [*base.get(VARIABLE, "").split(","), entry_point]
    return {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, folders))),
        VARIABLE: ",".join(dict.fromkeys(filter(None, entry_points))),
    }
