"""Carries hyperparameters across a resume, which Chainer does not save.

A value that changed during the run is restored. One that did not is taken from the script, so
an edit between runs wins. The same goes for a parameter's own overrides and for freezing.
"""

from __future__ import annotations

from typing import Any, Callable, Container, Iterator, Mapping

import numpy
from chainer.training import Trainer

from chainer_ext._chainer import layout
from chainer_ext._run.stateful import Loading, Stateful
from chainer_ext._store import tree

_PLAIN = (bool, int, float, str, numpy.generic, type(None))
_UNSET = object()


class Hyperparams(Stateful):
    """The settings of some optimizers. It remembers the values that the script gave them.

    Make it before anything changes them. A setting is named ``main.lr``, or for one parameter
    ``main/l1/W.enabled``.

    Args:
        unknown: Settings that may have been changed already.
    """

    def __init__(self, optimizers: Mapping[str, Any], unknown: Container[str] = ()) -> None:
        self._optimizers = optimizers
        self._scripted = {name: v for name, v in self._read().items() if name not in unknown}
        self._restored: dict[str, Any] = {}

    def capture(self, arrays: tree.Arrays) -> dict[str, dict[str, Any]]:
        changed, unchanged = {}, {}
        for name, value in self._read().items():
            if not _same(value, self._scripted.get(name, _UNSET)):
                changed[name] = value
            elif self._is_optimizers(name):
                unchanged[name] = value
        scripted = {name: self._scripted[name] for name in changed if name in self._scripted}
        return {"changed": changed, "scripted": scripted, "unchanged": unchanged}

    def edited(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return the saved values that an edit of the script overrules."""
        unchanged = state["unchanged"].items()
        return {n: saved for n, saved in unchanged if self._scripted.get(n, saved) != saved}

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is not None:
            loading.messages.extend(self.apply(saved))

    def apply(self, state: Mapping[str, Any], leave: Container[str] = ()) -> list[str]:
        """Set the saved values but for those to ``leave``. Returns lines to tell the user."""
        lines = []
        wanted = {n: v for n, v in self._scripted.items() if self._is_optimizers(n)}
        for name, saved in self.edited(state).items():
            lines.append(f"{name} is now {wanted[name]}, as the script says; it was {saved}.")
        for name, saved in state["changed"].items():
            wanted[name] = saved
            if name in self._scripted and self._scripted[name] != state["scripted"].get(
                name, self._scripted[name]
            ):
                lines.append(
                    f"{name} stays {saved}, to which the run had changed it, although the script "
                    f"now says {self._scripted[name]}."
                )
        self._restored = {name: value for name, value in wanted.items() if name not in leave}
        self._write(self._restored)
        return lines

    def _is_optimizers(self, name: str) -> bool:
        return name.rpartition(".")[0] in self._optimizers

    def _scopes(self) -> Iterator[tuple[str, Any, Any]]:
        for name, optimizer in self._optimizers.items():
            if hasattr(optimizer, "hyperparam"):
                yield name, optimizer.hyperparam, None
            for prefix, _, rule in layout.update_rules(optimizer):
                yield f"{name}/{prefix[:-1]}", rule.hyperparam, rule

    def _read(self) -> dict[str, Any]:
        values = {}
        for scope, hyperparam, rule in self._scopes():
            if rule is not None:
                values[f"{scope}.enabled"] = rule.enabled
            for key, value in vars(hyperparam).items():
                if key != "_parent" and isinstance(value, _PLAIN):
                    values[f"{scope}.{key}"] = value
        return values

    def _write(self, values: Mapping[str, Any]) -> None:
        scopes = {scope: rest for scope, *rest in self._scopes()} if values else {}
        for name, value in values.items():
            scope, _, key = name.rpartition(".")
            if scope in scopes:
                hyperparam, rule = scopes[scope]
                setattr(rule if rule is not None and key == "enabled" else hyperparam, key, value)


class TrainerHyperparams(Hyperparams):
    """A trainer's settings, which extensions such as ``ExponentialShift`` also set.

    Args:
        new_extensions: Returns the extensions that the snapshot knows nothing of. What such a
            shift sets is not restored.

    Attributes:
        restarted_shifts: After a restore, the shifts whose starting value the script has changed.
    """

    def __init__(self, trainer: Trainer, new_extensions: Callable[[], Container[str]]) -> None:
        self.restarted_shifts: set[str] = set()
        self._trainer = trainer
        self._new_extensions = new_extensions
        # Once the run has started, a shift's initializer may have hidden the script's value.
        unknown = self._shifts() if layout.is_running(trainer) else {}
        super().__init__(trainer.updater.get_all_optimizers(), unknown)

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is None:
            return
        shifts, new, edited = self._shifts(), self._new_extensions(), self.edited(saved)
        leave = {setting for setting, shift in shifts.items() if shift in new}
        loading.messages.extend(self.apply(saved, leave))
        self.restarted_shifts = {shift for setting, shift in shifts.items() if setting in edited}

    def before_initializers(self) -> None:
        """Put the script's values back, as a shift's ``initialize`` reads its start from them."""
        now = self._read()
        untouched = [n for n, v in self._restored.items() if now.get(n, _UNSET) is v]
        # What the user set after the resume is what the run goes on with.
        self._restored = {n: now[n] for n in self._restored if n in now}
        self._write({n: self._scripted[n] for n in untouched if n in self._scripted})

    def after_initializers(self) -> None:
        """Put the restored values in place again."""
        self._write(self._restored)
        self._restored = {}

    def _shifts(self) -> dict[str, str]:
        """Return, by setting, the name of the extension that keeps changing it."""
        return {
            f"{name}.{key}": extension
            for name, optimizer in self._trainer.updater.get_all_optimizers().items()
            for key, extension in layout.shifters(self._trainer, optimizer).items()
        }


def _same(one: Any, other: Any) -> bool:
    # The type counts: NumPy 2 multiplies float32 by float and by float64 differently.
    return type(one) is type(other) and bool(one == other)
