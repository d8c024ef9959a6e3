"""Follows a saved model that the script then renames or copies, as from ``last`` to ``best``."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import traceback
from typing import Any, Callable, Iterator

_FUNCTIONS = (os, "rename"), (os, "replace"), (shutil, "copyfile")
_GO_BETWEENS = ("shutil", "pathlib", __name__)


@contextlib.contextmanager
def reporting(on_move: Callable[[str, str], None]) -> Iterator[None]:
    """In this block, call ``on_move`` with both absolute paths before the script moves a file."""
    with contextlib.ExitStack() as stack:
        for module, name in _FUNCTIONS:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, _reported(getattr(module, name), on_move))
        yield


def _reported(function: Callable[..., Any], on_move: Callable[[str, str], None]) -> Any:
    @functools.wraps(function)
    def move(src: Any, dst: Any, **options: Any) -> Any:
        if all(isinstance(it, (str, os.PathLike)) for it in (src, dst)) and not _is_our_call():
            on_move(os.path.abspath(src), os.path.abspath(dst))
        return function(src, dst, **options)

    return move


def _is_our_call() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    return next((it for it in modules if not it.startswith(_GO_BETWEENS)), "").startswith(
        "chainer_ext."
    )
