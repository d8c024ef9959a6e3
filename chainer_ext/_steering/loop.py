"""All that steering needs to know of a training loop. A front end implements `Loop`."""

from __future__ import annotations

import enum
from typing import Any, Mapping, NamedTuple, Protocol


class Origin(enum.Enum):
    """How this launch came by its state."""

    FRESH = "no resume was asked for"
    NOTHING_FOUND = "a resume was asked for, and there was no snapshot"
    RESTORED = "a snapshot was restored, with its hyperparameters and length"
    LOADED = "a snapshot was loaded by other means, without its hyperparameters and length"


class Progress(NamedTuple):
    """How far a loop has come. ``epoch`` counts whole epochs, ``epoch_detail`` also the part."""

    iteration: int
    epoch: int
    epoch_detail: float
    elapsed_time: float


class Loop(Protocol):
    """A training loop, seen from its safe point.

    Attributes:
        subject: The first argument of every receiver.
    """

    subject: Any

    def origin(self) -> Origin:
        """Asked once, at the first safe point."""

    def progress(self) -> Progress:
        """Asked at every safe point while a schedule waits, so it has to be cheap."""

    def optimizers(self) -> Mapping[str, Any]:
        """By name, with no wrappers. ``hyperparam`` is Chainer's, or a dict that may be changed."""

    def shifters(self, optimizer: Any) -> Mapping[str, str]:
        """By hyperparameter, the name of whatever keeps overwriting it."""

    def metrics(self) -> Mapping[str, Any]:
        """The latest reported values. Only scalars are used. Asked once a second."""

    def length(self) -> tuple[float, str] | None:
        """Where the run will end, as a number and ``"epoch"`` or ``"iteration"``."""

    def set_length(self, length: int, unit: str) -> str | None:
        """Called on every rank. Returns a caveat for the user, or ``None``."""

    def stop(self) -> None:
        """Called on every rank: end normally once this safe point has been crossed."""

    def snapshot(self) -> None:
        """Called on every rank: save, with `Steering.state` inside, and return once durable."""
