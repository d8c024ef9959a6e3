"""The numbers in an observation, and a warning for a metric that is asked for and never comes."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

import numpy

from chainer_ext._chainer import conversion
from chainer_ext._log import logger
from chainer_ext._npz import cuda

# An evaluator need not run in every epoch.
_PATIENCE_EPOCHS = 3


def scalars(observation: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the entries that are one real number. Those on a GPU stay there, so as not to wait."""
    found = {str(name): _scalar(value) for name, value in observation.items()}
    return {name: value for name, value in found.items() if value is not None}


def _scalar(value: Any) -> Any:
    if isinstance(value, tuple) and len(value) == 2:  # A value and its weight.
        value = value[0]
    value = conversion.array_of(value)
    if type(value) in (bool, int, float):
        return value
    if getattr(value, "shape", None) not in ((), (1,)) or not hasattr(value, "item"):
        return None
    if cuda.is_cuda(value):
        return value.reshape(()).copy() if value.dtype.kind in "biuf" else None
    number = value.item()
    if isinstance(number, numpy.floating):
        return float(number)
    return number if isinstance(number, (int, float)) else None


class MissingMetricWarning:
    """Warns once, naming the metrics that did appear, if this one does not.

    Attributes:
        settled: Whether the metric has been seen, or the warning given.
    """

    def __init__(self, metric: str, consequence: str) -> None:
        self.settled = False
        self._metric = metric
        self._consequence = consequence
        self._others: set[str] | None = None
        self._first_epoch: int | None = None

    def see(self, names: Iterable[str], epoch: int = 0) -> None:
        if self.settled:
            return
        if self._others is None or self._first_epoch is None:
            self._others, self._first_epoch = set(), epoch
        self._others.update(names)
        self.settled = self._metric in self._others
        if epoch - self._first_epoch >= _PATIENCE_EPOCHS:
            self.conclude()

    def conclude(self) -> None:
        """Warn now, if there has been a chance to see the metric."""
        if not self.settled and self._others is not None:
            self.settled = True
            logger.warning(
                "The metric %r has not yet appeared %s. These have: %s.",
                self._metric,
                self._consequence,
                ", ".join(sorted(self._others)[:50]) or "none",
            )
