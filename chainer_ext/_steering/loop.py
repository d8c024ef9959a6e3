"""All that steering needs to know of a training loop. A front end implements `Loop`."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Protocol

if TYPE_CHECKING:
    from chainer_ext._engine.engine import Restored
    from chainer_ext._engine.rewinder import Rewinder
    from chainer_ext._store.lineage import Lineage


class Origin(enum.Enum):
    """Where the state that this launch starts with came from."""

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


class Optimizer(Protocol):
    """What ``set`` changes: a Chainer optimizer, or any object with a dict named ``hyperparam``."""

    hyperparam: Any


class Loop(Protocol):
    """A training loop, seen from its safe point.

    Attributes:
        subject: The first argument of every receiver.
    """

    subject: Any

    def origin(self) -> Origin:
        """Where the loop's state came from. Called once, at the first safe point."""

    def restored(self) -> Restored | None:
        """The snapshot that the loop's state came from, if the engine restored one."""

    def lineage(self) -> Lineage | None:
        """The history that new snapshots belong to."""

    def rewinder(self) -> Rewinder:
        """What takes the loop back to a snapshot. Raises ``CommandError`` if nothing can."""

    def after_restore(self) -> None:
        """Called on every rank once the rewinder has restored: set `Steering.saved` from it."""

    def ends_epoch(self) -> bool:
        """Whether the last update completed an epoch."""

    def progress(self) -> Progress:
        """How far the loop is. Called at every safe point while a schedule waits, so be cheap."""

    def optimizers(self) -> Mapping[str, Optimizer]:
        """The optimizers by name, without ChainerMN's wrappers."""

    def hooks(self, optimizer: Optimizer) -> Mapping[str, object]:
        """An optimizer's hooks by name, such as ``WeightDecay``. ``set`` changes their numbers."""

    def shifters(self, optimizer: Optimizer) -> Mapping[str, str]:
        """For each hyperparameter that an extension overwrites, the name of that extension."""

    def metrics(self) -> Mapping[str, object]:
        """The latest reported values. Only scalars are used. Asked once a second."""

    def length(self) -> tuple[float, str] | None:
        """Where the run will end, as a number and ``"epoch"`` or ``"iteration"``."""

    def set_length(self, length: int, unit: str) -> str | None:
        """Called on every rank. Returns a caveat for the user, or ``None``."""

    def stop(self) -> None:
        """Called on every rank: end normally after this safe point."""

    def snapshot(self) -> None:
        """Called on every rank: save, with `Steering.state` inside, and return once durable."""
