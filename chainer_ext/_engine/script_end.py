"""Runs actions when the script ends normally: with no uncaught error, and not interrupted."""

from __future__ import annotations

import atexit
import os
import sys
from typing import Callable

_actions: dict[str, Callable[[], object]] = {}
_was_interrupted = False
os.register_at_fork(after_in_child=_actions.clear)


def on_normal_end(key: str, action: Callable[[], object]) -> None:
    _actions[key] = action


def run_now(key: str) -> None:
    """Run an action early, as when a notebook trains in the same folder again."""
    _actions.pop(key, bool)()


def note_interruption(is_interrupted: bool) -> None:
    """Note whether the script's latest training was interrupted."""
    global _was_interrupted
    _was_interrupted = is_interrupted


@atexit.register
def _run_all() -> None:
    if not (_was_interrupted or hasattr(sys, "last_value")):
        for key in list(_actions):
            run_now(key)
