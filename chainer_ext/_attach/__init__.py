"""``chainer-ext run --attach``: protects the trainers of a script that was not edited for it.

The names here are the launcher's side, and import neither Chainer nor NumPy. In the script's
process, ``startup/sitecustomize.py`` calls ``script.enter``.
"""

from chainer_ext._attach.launch import (
    add_arguments,
    environment,
    forwarding,
    from_arguments,
    take_requested_seed,
)
from chainer_ext._attach.startup import startup_variables

__all__ = [
    "add_arguments",
    "environment",
    "forwarding",
    "from_arguments",
    "startup_variables",
    "take_requested_seed",
]
