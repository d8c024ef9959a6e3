"""What Chainer's own extensions keep in private attributes and leave out of their files."""

from __future__ import annotations

from typing import Any, Callable, Container, Mapping

from chainer.training import Trainer, extensions

from chainer_ext._chainer import layout, saving
from chainer_ext._chainer.undo import Provider
from chainer_ext._state.holders import SHIFT_STARTS
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_WITH_INNER_PARTS = (
    extensions.MicroAverage,
    extensions.ParameterStatistics,
    extensions.PlotReport,
    extensions.VariableStatisticsPlot,
)


class ExtensionState(Stateful):
    """That state, for all of a trainer's extensions.

    Args:
        restarted_shifts: Returns the names of the shifts that are to start from the script's
            new value, and not from the saved one.
    """

    def __init__(self, trainer: Trainer, restarted_shifts: Callable[[], Container[str]]) -> None:
        self._trainer = trainer
        self._restarted_shifts = restarted_shifts
        self._unset: set[tuple[str, str]] = set()

    def note_script(self) -> None:
        """Note the shifts' starting values that the script has left to the run."""
        for name, entry in layout.extension_entries(self._trainer).items():
            starts = _starts(entry.extension).items()
            self._unset.update((name, key) for key, value in starts if value is None)

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        """Return the state of the extensions that have any, by name."""
        states = {}
        for name, entry in layout.extension_entries(self._trainer).items():
            extension, state = entry.extension, {}
            for key, part in _parts(extension).items():
                state[key] = {k: saving.as_plain(v) for k, v in saving.collect(part).items()}
            if isinstance(extension, extensions.VariableStatisticsPlot):
                state["_samples"] = dict(vars(extension._samples))
            state.update(_starts(extension))
            if state:
                states[name] = state
        return states

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is None:
            return
        restarted = self._restarted_shifts()
        for name, entry in layout.extension_entries(self._trainer).items():
            extension, state = entry.extension, saved.get(name, {})
            for key, part in _parts(extension).items():
                part.serialize(Provider(state.get(key, {}).get, ""))
            samples = state.get("_samples")
            if samples and samples["data"].shape == extension._samples.data.shape:
                vars(extension._samples).update(samples)
            for key, value in _starts(extension).items():
                goes_back = (name, key) in self._unset and state.get(key) is not None
                if (value is None or goes_back) and name not in restarted:
                    setattr(extension, key, state.get(key))


def turn_off_autoload(trainer: Any) -> None:
    """Keep ``extensions.snapshot(autoload=True)`` from loading an older file over a resume."""
    for entry in layout.extension_entries(trainer).values():
        if isinstance(entry.extension, extensions._snapshot._Snapshot):
            entry.extension.autoload = False


def _parts(extension: Any) -> dict[str, Any]:
    keys = ("_trigger", "_summary") if isinstance(extension, _WITH_INNER_PARTS) else ()
    parts = {key: getattr(extension, key, None) for key in keys}
    return {key: part for key, part in parts.items() if hasattr(part, "serialize")}


def _starts(extension: Any) -> dict[str, Any]:
    attributes = getattr(extension, "__dict__", {})
    return {
        key: attributes[key] for key in SHIFT_STARTS if key in attributes and "_attr" in attributes
    }
