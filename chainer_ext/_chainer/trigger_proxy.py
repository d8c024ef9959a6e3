"""Passes for the trigger that it wraps, as in ``trainer.stop_trigger``."""

from __future__ import annotations

from typing import Any, Callable

from chainer_ext._chainer import layout


class TriggerProxy:
    """Sends calls to ``call``, and everything else to ``trigger``.

    ``ProgressBar`` and user code read and set the trigger's attributes, and test its class.
    """

    # As a slot, `__call__` costs no call of its own, which counts at every step.
    __slots__ = ("__call__", "_wrapped")

    def __init__(self, trigger: Any, call: Callable[[Any], bool]) -> None:
        object.__setattr__(self, "_wrapped", trigger)
        object.__setattr__(self, "__call__", call)

    @staticmethod
    def retire(proxy: TriggerProxy) -> None:
        """Send calls straight to the trigger from now on."""
        object.__setattr__(proxy, "__call__", proxy._wrapped)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapped, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._wrapped, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._wrapped.__reduce_ex__(protocol)

    def __str__(self) -> str:
        return str(self._wrapped)

    def __repr__(self) -> str:
        return repr(self._wrapped)


def overhear(trainer: Any, trigger: Any) -> Callable[[], bool] | None:
    """If an extension asks this trigger, return a function that gives the answer it got.

    Most triggers fire only for the first to ask in an iteration, so they cannot be asked again.
    """
    fired_at = None

    def ask(trainer: Any) -> bool:
        nonlocal fired_at
        fires = trigger(trainer)
        if fires:
            fired_at = trainer.updater.iteration
        return fires

    places = [
        (attributes, key)
        for entry in layout.extension_entries(trainer).values()
        for attributes in (vars(entry), getattr(entry.extension, "__dict__", {}))
        for key, value in attributes.items()
        if value is trigger
    ]
    for attributes, key in places:
        attributes[key] = TriggerProxy(trigger, ask)
    return (lambda: fired_at == trainer.updater.iteration) if places else None
