"""What the engine needs to know of a training loop. Each kind of loop implements these."""

from __future__ import annotations

from typing import Any, Callable, Container, Mapping, NamedTuple, Protocol

from chainer_ext._mpi import snapshots
from chainer_ext._mpi.ranks import Ranks
from chainer_ext._mpi.shards import ArraySource
from chainer_ext._state.gaps import Gaps
from chainer_ext._state.set_up import SetUp
from chainer_ext._state.stateful import Loading, Notes, Stateful
from chainer_ext._store.record import Record


class Progress(NamedTuple):
    """How far a loop has come. ``epoch`` counts whole epochs, ``epoch_detail`` also the part."""

    iteration: int
    epoch: int
    epoch_detail: float
    elapsed_time: float


class Restored(NamedTuple):
    """The snapshot that a run was resumed from.

    Attributes:
        document: What its parts had captured.
        damaged: The paths of the newer, damaged snapshots that were skipped.
        changes: What the script has changed that would give a finished run another result.
    """

    path: str
    record: Record
    document: dict[str, Any]
    damaged: list[str]
    changes: list[str]


class Resharder(Protocol):
    """Fits a snapshot to another number of ranks. Its methods are called on every rank."""

    def prepare(self, snapshot: snapshots.OpenSnapshot, document: dict[str, Any]) -> ArraySource:
        """Return the arrays to restore from, and change ``document`` to match."""

    def finish(self, document: dict[str, Any], loading: Loading) -> None:
        """Do what can only be done once the parts are restored."""


class LoopState(Protocol):
    """All that one rank needs to go on bit for bit.

    Attributes:
        observe: Called before each safe point but the first. Says whether a graph of Chainer's
            spans it, and may soon be cut.
        seeds_cuda: Whether `reseed` has anything to do.
        set_up: What the script sets between its resume and the first step.
        is_plain_loop: Whether the script may go on setting up after the first safe point.
    """

    observe: Callable[[], bool]
    seeds_cuda: bool
    set_up: SetUp
    is_plain_loop: bool

    def note_script(self, allow_pickle: bool | None = None) -> None:
        """Note what the script has set up, before a restore or a step changes it."""

    def parts(self) -> Mapping[str, Stateful]:
        """Return all that a snapshot holds, by path, in the order to restore it."""

    def upgrade(self, document: dict[str, Any]) -> None:
        """Give the document of an earlier release today's paths."""

    def resharder(self, ranks: Ranks) -> Resharder:
        """Return what fits a snapshot of another number of ranks to these."""

    def begin(self, document: Mapping[str, Any], notes: Notes) -> None:
        """At the first safe point, complete the restore of this document, and start to watch."""

    def reseed(self, progress: Callable[[], Progress]) -> None:
        """Called after each safe point, to seed the CUDA devices for the next step."""

    @property
    def gaps(self) -> Gaps:
        """What the training depends on, and no snapshot can hold."""

    def note_result(self, files: list[str]) -> None:
        """Called when the run has finished or stopped, as a later one may start from it."""

    def close(self) -> None:
        """Called when the loop is left."""

    def weight_keys(self, own_keys: Container[str]) -> Callable[[str], bool]:
        """Return a test for the keys of any rank's weights, given all keys of this rank."""

    def weight_bytes(self) -> int:
        """Return the size of the weights."""

    def has_finite_weights(self) -> bool:
        """Say whether no weight is NaN or infinite. It reads them all."""

    def hooks(self, optimizer: object) -> Mapping[str, object]:
        """Return an optimizer's hooks by name, such as ``WeightDecay``."""


class Loop(Protocol):
    """A training loop, seen from its safe point.

    Attributes:
        kind: The ``kind`` in the records of its snapshots.
        unit: What messages call a step: ``iteration`` or ``step``.
        tag: The Manager's name for the training, if there is one.
        subject: The first argument of a command's receiver.
    """

    kind: str
    unit: str = "iteration"
    tag: str | None = None
    subject: Any

    @property
    def state(self) -> LoopState:
        """What a snapshot holds."""

    def progress(self) -> Progress:
        """Return how far the loop is. It may be called at every safe point, so be cheap."""

    def has_epochs(self) -> bool:
        return True

    def ends_epoch(self) -> bool:
        """Say whether the last update completed an epoch."""

    def is_evaluating(self) -> bool:
        """Say whether this safe point is inside an evaluation, where no command runs."""
        return False

    def is_checkable(self) -> bool:
        """Say whether this is a training that ``chainer-ext check`` should follow."""
        return True

    def may_finish(self) -> bool:
        """Say whether this rank's answer in `is_finished` could be yes, without asking others."""
        return False

    def is_finished(self, is_eventful: bool) -> bool:
        """Say, with the same answer on all ranks, whether the loop has reached its length.

        Args:
            is_eventful: Whether any rank had a request at this safe point, or `may_finish`.
        """

    def is_known_to_end(self) -> bool:
        """Say whether `is_finished` will say yes, if that can be told beforehand."""
        return False

    def ends_at(self, record: Record) -> bool:
        """Say whether the script's length leaves nothing to train after this snapshot."""
        return False

    def length(self) -> tuple[float, str] | None:
        """Return where the run will end, as a number and ``"epoch"`` or ``"iteration"``."""

    def set_length(self, length: int, unit: str) -> str | None:
        """Carry out ``until``. Returns a caveat for the user, or ``None``."""

    def optimizers(self) -> Mapping[str, Any]:
        """Return what ``set`` changes, by name and without ChainerMN's wrappers."""

    def note_set(self, optimizer: Any, key: str, old: Any, new: Any) -> str | None:
        """Called when ``set`` has changed a hyperparameter. Returns a note for the user, if any."""
        return None

    def metrics(self) -> Mapping[str, object]:
        """Return the latest reported values."""

    def directories(self) -> list[str]:
        """Return the folders that `snapshot` saves to."""

    def result_folder(self) -> str | None:
        """Return the folder that the script saves its own files in."""
        return self.directories()[0]

    def snapshot(self, reason: str) -> str:
        """Save under a name with the iteration in it, and return the path once it is durable."""

    def obstacle_to_rollback(self) -> str | None:
        """Say why the loop cannot go back, if it cannot."""
        return None

    def after_restore(self, restored: Restored, is_live: bool) -> None:
        """Called when the parts are restored, to set what is not a part, such as a clock."""
        return
