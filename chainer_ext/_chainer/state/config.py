"""The values of ``chainer.global_config`` and ``chainer.config`` that the run has changed."""

from __future__ import annotations

from typing import Any, Mapping

import chainer

from chainer_ext._chainer.state.from_start import FromStart
from chainer_ext._log import logger
from chainer_ext._state.holders import SCALARS, is_same
from chainer_ext._state.stateful import Notes


class ConfigState(FromStart):
    """A value is named like ``global_config.train``."""

    def note_script(self) -> None:
        self._scripted = _read()
        self._named: set[str] = set()

    def changes(self) -> dict[str, Any]:
        changed = {}
        for name, value in _read().items():
            if name in self._scripted and is_same(value, self._scripted[name]):
                continue
            if isinstance(value, SCALARS):
                changed[name] = value
            elif name not in self._named:
                self._named.add(name)
                logger.warning(
                    "The run changes chainer.%s (%s), which cannot be saved, so a resume may not "
                    "be exact.",
                    *(name, type(value).__name__),
                )
        return changed

    def apply(self, changes: Mapping[str, Any], notes: Notes) -> None:
        wanted = {**self._scripted, **changes}
        # What cannot be saved stays, as it may be older than the snapshot.
        kept = {name: it for name, it in _read().items() if not isinstance(it, SCALARS)}
        for name in [*_read(), *wanted]:
            scope, _, key = name.partition(".")
            if name in wanted and (name in changes or name not in kept):
                _scopes()[scope][key] = wanted[name]
            elif name not in kept:
                del _scopes()[scope][key]


def _scopes() -> dict[str, dict[str, Any]]:
    return {"global_config": vars(chainer.global_config), "config": vars(chainer.config._local)}


def _read() -> dict[str, Any]:
    return {f"{scope}.{k}": v for scope, held in _scopes().items() for k, v in held.items()}
