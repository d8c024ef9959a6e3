"""The values of ``chainer.global_config`` and ``chainer.config`` that the run has changed."""

from __future__ import annotations

import gc
from typing import Any, Mapping

import chainer

from chainer_ext._chainer.state.from_start import SavedWithChanges
from chainer_ext._state.holders import is_same
from chainer_ext._state.stateful import Notes


class ConfigState(SavedWithChanges):
    """A value is named like ``global_config.train``.

    Args:
        is_plain_loop: Whether the script may go on setting up after the first safe point. A
            rollback to the run's start then keeps what was set by the end of the first step.
    """

    def __init__(self, is_plain_loop: bool) -> None:
        self._scripted: dict[str, Any] = {}
        self._is_assigned: dict[str, bool] = {}
        self._set_up: dict[str, Any] | None = None if is_plain_loop else {}

    def note_script(self) -> None:
        self._scripted = _read()

    def after_first_step(self) -> None:
        if self._set_up is None:
            self._set_up = self.changes()["values"]

    def changes(self) -> dict[str, Any]:
        now = _read()
        values = {name: now[name] for name in self._changed(now) if name in now}
        return {"values": values, "set_up": self._set_up} if values or self._set_up != {} else {}

    def apply(self, changes: Mapping[str, Any], notes: Notes) -> None:
        values = self._set_up or {}
        if changes.get("set_up", {}) is not None:
            values, self._set_up = changes.get("values", {}), changes.get("set_up", {})
        self._is_assigned.update(dict.fromkeys(values, True))
        wanted = {**self._scripted, **values}
        for name in {*self._changed(_read()), *values}:
            scope, _, key = name.partition(".")
            if name in wanted:
                _scopes()[scope][key] = wanted[name]
            else:
                del _scopes()[scope][key]

    def _changed(self, now: Mapping[str, Any]) -> list[str]:
        """Return the names of the changed values, but not those of an open ``using_config``."""
        every = {**self._scripted, **now}
        names = [n for n in every if not is_same(self._scripted.get(n, every), now.get(n, every))]
        if unknown := set(names) - self._is_assigned.keys():
            kind = chainer.configuration._ConfigContext
            blocks = {f"config.{it.name}" for it in gc.get_objects() if type(it) is kind}
            self._is_assigned.update((name, name not in blocks) for name in unknown)
        return [name for name in names if self._is_assigned[name]]


def _scopes() -> dict[str, dict[str, Any]]:
    return {"global_config": vars(chainer.global_config), "config": vars(chainer.config._local)}


def _read() -> dict[str, Any]:
    return {f"{scope}.{k}": v for scope, held in _scopes().items() for k, v in held.items()}
