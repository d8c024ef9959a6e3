"""What a trainer trains, where and for how long. A stand-in may have just a ``model``."""

from __future__ import annotations

from typing import Any, Callable

import chainer

from chainer_ext._chainer import layout


def of(trainer: Any) -> Any:
    """Return ``trainer.model``, else the main optimizer's link, else a chain of every one's."""
    if isinstance(getattr(trainer, "model", None), chainer.Link):
        return trainer.model
    links = {name: optimizer.target for name, optimizer in _optimizers(trainer).items()}
    if not links:
        raise TypeError(f"{trainer!r} has no optimizer, and no `model` that is a chainer.Link.")
    if "main" in links or len(links) == 1:
        return links.get("main", next(iter(links.values())))
    names = [link.name for link in links.values()]
    chain = chainer.Chain(**links)
    for link, name in zip(links.values(), names):
        link.name = name  # A chain renames its children.
    return chain


def device_of(trainer: Any) -> str:
    """Name the device of the first parameter, as Chainer does: ``@numpy``, ``@cupy:0``."""
    links = [getattr(trainer, "model", None), *(o.target for o in _optimizers(trainer).values())]
    params = (param for link in links if isinstance(link, chainer.Link) for param in link.params())
    return str(next((param.device for param in params), chainer.backend.CpuDevice()))


def iteration_of(trainer: Any) -> int:
    return int(getattr(getattr(trainer, "updater", None), "iteration", 0))


def seconds_of(trainer: Any) -> float:
    if layout.is_real(trainer):
        return layout.elapsed_time(trainer)
    return float(getattr(trainer, "elapsed_time", 0.0))


class FirstUpdate:
    """Calls back just before each optimizer's next update, when the forward pass has been made."""

    def __init__(self, trainer: Any, callback: Callable[[], object]) -> None:
        self._name = f"{layout.OUR_HOOKS}{id(self)}"
        self._callback = callback
        self._hooked = {id(o): o for o in map(layout.unwrap, _optimizers(trainer).values())}
        self._fired: set[int] = set()
        for optimizer in self._hooked.values():
            optimizer.add_hook(self._fire, self._name, "pre")

    def remove(self, only_fired: bool = False) -> None:
        """Take the hooks off, which a hook cannot do while the optimizer is calling it."""
        for key in [key for key in self._hooked if key in self._fired or not only_fired]:
            self._hooked.pop(key).remove_hook(self._name)

    def _fire(self, optimizer: Any) -> None:
        if id(optimizer) not in self._fired:
            self._fired.add(id(optimizer))
            self._callback()


def _optimizers(trainer: Any) -> dict[str, Any]:
    updater: Any = getattr(trainer, "updater", None)
    return updater.get_all_optimizers() if hasattr(updater, "get_all_optimizers") else {}
