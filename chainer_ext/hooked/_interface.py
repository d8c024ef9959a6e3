"""What the loop uses of a ``PyHookedModelIterator``. Importing that class would be a cycle."""

from __future__ import annotations

from typing import Any, Mapping, Protocol

from chainer_ext.hooked._hook import Hook


class HookedIterator(Protocol):
    """See ``PyHookedModelIterator`` for the meaning of each member."""

    config: Mapping[str, Any]
    model: Any
    datasets: Mapping[str, Any]
    hooks: list[Hook]
    epoch_hooks: list[Hook]
    hook_freq: int
    num_epochs: int
    desc: str
    bar_pos: int
    _epoch_step: int
    _batch_step: int
    _split: str | None

    def step_ops(self) -> Any: ...

    def make_feeds(self, batch: Any) -> Any: ...

    def run(self, fetches: Any, feed_dict: Any) -> Any: ...

    def run_hooks(
        self,
        index: int,
        fetches: Any = None,
        feeds: Any = None,
        batch: Any = None,
        results: Any = None,
        before: bool = True,
        epoch_hooks: bool = False,
    ) -> None: ...

    def get_global_step(self) -> int: ...

    def set_global_step(self, step: int) -> None: ...

    def increment_global_step(self) -> int: ...
