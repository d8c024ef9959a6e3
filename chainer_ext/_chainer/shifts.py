"""Makes a ``set`` hold under one of Chainer's shifts: the schedule goes on from the new value."""

from __future__ import annotations

from typing import Any, Mapping

from chainer.training import Trainer

from chainer_ext._chainer import layout
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree


class ShiftScales(Stateful):
    """By extension, the factor that is applied to each value which the shift sets."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._scales: dict[str, float] = {}

    def note_set(self, optimizer: Any, key: str, old: Any, new: Any) -> str | None:
        """Scale each shift that sets this hyperparameter. Returns a note for the user."""
        names = [name for name, it in layout.shifted(self._trainer, optimizer).items() if it == key]
        return "; ".join(self._scale(name, key, old, new) for name in names) or None

    def _scale(self, name: str, key: str, old: Any, new: Any) -> str:
        shift = layout.extension_entries(self._trainer)[name].extension
        if not old or not type(shift).__call__.__module__.startswith("chainer."):
            return f"{name} will overwrite {key} the next time that it runs"
        self._scales[name] = self._scales.get(name, 1.0) * float(new) / float(old)
        self._install()
        return f"{name} goes on from this value, at {self._scales[name]:.3g} times its schedule"

    def capture(self, arrays: tree.Arrays) -> dict[str, float]:
        return dict(self._scales)

    def restore(self, saved: Mapping[str, float] | None, loading: Loading) -> None:
        self._scales.clear()
        self._scales.update(saved or {})
        self._install()

    def _install(self) -> None:
        for name, entry in layout.extension_entries(self._trainer).items():
            shift = entry.extension
            if name in self._scales and not isinstance(shift._optimizer, _Scaling):
                optimizer = shift._optimizer or self._trainer.updater.get_optimizer("main")
                shift._optimizer = _Scaling(layout.unwrap(optimizer), self._scales, name)


class _Scaling:
    """Stands for the optimizer inside a shift."""

    def __init__(self, optimizer: Any, scales: Mapping[str, float], name: str) -> None:
        vars(self).update(actual_optimizer=optimizer, _scales=scales, _name=name)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("actual_optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        scale = self._scales.get(self._name)
        setattr(self.actual_optimizer, name, value if scale is None else value * scale)
