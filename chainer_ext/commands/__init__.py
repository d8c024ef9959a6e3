"""Steering a Trainer through its commands file. Only ``CommandsExtension`` needs Chainer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from chainer_ext.commands._item import CommandItem
from chainer_ext.commands._state import CommandsState, JobStatus

__all__ = ["CommandItem", "CommandsExtension", "CommandsState", "JobStatus"]

if TYPE_CHECKING:
    from chainer_ext.commands._extension import CommandsExtension
else:
    # Hidden from type checkers, which would otherwise accept any misspelt name.
    def __getattr__(name: str) -> object:
        if name != "CommandsExtension":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from chainer_ext._compat import require_chainer

        require_chainer()
        from chainer_ext.commands._extension import CommandsExtension

        return CommandsExtension
