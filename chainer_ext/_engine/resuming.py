"""Restores one snapshot on every rank, or refuses it if going on from it would mislead."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Iterable, NamedTuple

from chainer_ext._engine.loop import Loop, LoopState, Restored
from chainer_ext._engine.member import Member
from chainer_ext._mpi import snapshots
from chainer_ext._mpi.ranks import Ranks
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state import gaps, options, origin, stateful
from chainer_ext._state.codec import summary
from chainer_ext._state.stateful import Loading, Notes
from chainer_ext._store import finite
from chainer_ext._store.record import FINISHED, STOPPED, Record

if TYPE_CHECKING:
    from chainer_ext._engine.engine import Engine


class OtherDataError(SnapshotError):
    """The launch has other examples, as it may for want of a seed."""


class OtherSplitError(OtherDataError):
    """It has made something from one of Chainer's random splits, which has come out otherwise."""


class GapError(SnapshotError):
    """A running loop cannot go back, as the snapshot lacks ``places``."""

    places = ""


class Request(NamedTuple):
    """The arguments of the script's ``resume``.

    Attributes:
        is_named: Whether the script has named the snapshot, and so means that one.
        fallback: A file or a folder that it has named in case there is no other.
        method: The name of the method that it has called.
    """

    allow_pickle: bool = False
    reshard: bool = False
    accept_changes: bool = False
    is_named: bool = False
    fallback: str | os.PathLike[str] | None = None
    method: str = "resume"

    def names(self, path: str) -> bool:
        """Say whether the script has named this snapshot, also as its fallback."""
        return self.is_named or _is_in(path, self.fallback)

    @property
    def is_strict(self) -> bool:
        return not (self.accept_changes or self.is_named)


def restore(
    ranks: Ranks,
    loop: Loop,
    state: LoopState,
    find: snapshots.Find,
    request: Request,
    order_at_launch: int | None,
) -> tuple[Restored, Notes] | None:
    """Return what was restored and what to tell the user, or ``None`` if there is no snapshot.

    Args:
        order_at_launch: In a running loop, the order of the snapshot that the launch resumed.
    """
    is_live = order_at_launch is not None
    with snapshots.opened(
        ranks, loop.kind, find, allow_pickle=request.allow_pickle, any_size=request.reshard
    ) as snapshot:
        if snapshot is None:
            return None
        path, record = snapshot.path, snapshot.record
        document = ranks.run_on_all(lambda: stateful.read_document(snapshot.source))
        ranks.run_on_all(lambda: state.upgrade(document))
        resharder = state.resharder(ranks) if document and record.world_size != ranks.size else None
        source = resharder.prepare(snapshot, document) if resharder else snapshot.source
        loading = Loading(source, request.allow_pickle, is_live)
        loading.predates_launch = order_at_launch is not None and record.order <= order_at_launch
        loading.is_strict = request.is_strict and not _is_in(path, request.fallback)
        is_strict = loading.is_strict and not is_live

        def approve() -> None:
            if loading.gaps and not loading.is_strict:
                loading.warnings.append(lacks(path, loading.gaps))
            elif loading.gaps and is_live:
                error = GapError(
                    f"{lacks(path, loading.gaps)} To go back all the same, launch with "
                    f"{request.method}(accept_changes=True)."
                )
                error.places = summary(loading.gaps)
                raise error
            objections = [] if is_live else _objections(path, record, loop, loading)
            if objections and is_strict:
                kind = OtherDataError if loading.other_data else SnapshotError
                kind = OtherSplitError if loading.made_from_split else kind
                raise refusal(objections, request.method, kind)
            loading.warnings.extend(objections)
            if is_strict and ranks.rank == 0 and loop.ends_at(record):
                loading.warnings.extend(_unused_options(path, loading))

        stateful.restore(ranks, ranks.run_on_all(state.parts), document, loading, approve)
        if resharder is not None:
            resharder.finish(document, loading)
    if not record.is_finite and ranks.rank == 0:
        loading.warnings.append(finite.warning(path, os.path.dirname(path) or ".", record))
    if not document:
        loading.messages.append(
            "It is stock Chainer's, without random state, so this resume is not exact."
        )
    changes = _changes(loading) if is_strict else []
    return Restored(path, record, document, snapshot.damaged, changes), loading


class GapCheck(Member):
    """Refuses a restored snapshot whose gaps the script has not closed in time.

    A run that had ended may be launched only for its result. Then the refusal waits for a step.
    """

    order = 0

    def __init__(self, engine: Engine, restored: Restored, method: str) -> None:
        self._engine, self._restored, self._method = engine, restored, method
        self._checked = gaps.NEVER

    def poll(self) -> int:
        if self._checked == gaps.BY_FIRST_STEP:
            return 0
        has_trained = self._engine.loop.progress().iteration > self._restored.record.iteration
        now = gaps.BY_FIRST_STEP if has_trained else gaps.BY_START
        return now if now > self._checked else 0

    def handle(self, request: int) -> None:
        self._checked = request
        self._engine.ranks.run_on_all(self._check)

    def _check(self) -> None:
        loop, now, (path, record, *_) = self._engine.loop, self._checked, self._restored
        stateful.capture(loop.state.parts())
        overdue = [gap for gap, deadline in loop.state.gaps.close(now).items() if deadline <= now]
        if overdue and (now == gaps.BY_FIRST_STEP or not _has_ended(record, loop)):
            raise refusal([lacks(path, overdue)], self._method)


def end_set_up(state: LoopState, request: Request | None, has_trained: bool) -> list[str]:
    """Refuse the script's lines after its resume if they undo the run. Returns what they set."""
    edited, undoing = state.set_up.finish(has_trained)
    if undoing and request:
        objection = (
            f"After {request.method}(), the script sets {summary(undoing)}, and so undoes what the "
            f"run has done. Do that before {request.method}(), or only if that returns False."
        )
        raise refusal([objection], request.method)
    return edited


def refusal(
    objections: list[str], method: str = "resume", kind: type[SnapshotError] = SnapshotError
) -> SnapshotError:
    return kind(
        f"{' '.join(objections)} For a new run, use another folder. To go on from this snapshot "
        f"all the same, call {method}(accept_changes=True)."
    )


def lacks(path: str, places: Iterable[str]) -> str:
    return (
        f"{path} cannot give back {summary(places)}, which the run had changed. Training on from "
        "it is not exact."
    )


def nothing_to_train(path: str, changes: list[str]) -> str:
    return (
        f"{path} is the end of a finished run, so nothing would be trained, although the script "
        f"has changed {summary(changes)}. The result would be the old run's."
    )


def other_data(path: str, loading: Loading) -> list[str]:
    return [
        f"The dataset of {name} has other examples than when {path} was saved, or has them in "
        "another order. If the data is split at random, give the split a seed: otherwise test "
        "data leaks into the training."
        for name in loading.other_data
    ]


def _objections(path: str, record: Record, loop: Loop, loading: Loading) -> list[str]:
    objections = other_data(path, loading) + [
        f"The data is split in another way than when {path} was saved, and the script's {name} "
        "may be made from it. Give the split a seed: otherwise test data leaks into the training."
        for name in loading.made_from_split
    ]
    lost = [gap for gap, deadline in loading.gaps.items() if deadline == gaps.NEVER]
    if lost and loading.is_strict and not _has_ended(record, loop):
        objections.append(lacks(path, lost))
    if loading.has_other_origin:
        objections.append(
            f"The training in {path} began with the weights of an earlier training in this script, "
            "which has gone on since, and now ends with other weights."
        )
    if None not in (record.tag, loop.tag) and record.tag != loop.tag:
        objections.append(f"{path} was saved under the tag {record.tag!r}, not {loop.tag!r}.")
    if loop.ends_at(record) and (changes := _changes(loading)):
        objections.append(nothing_to_train(path, changes))
    return objections


def _has_ended(record: Record, loop: Loop) -> bool:
    return record.reason in (FINISHED, STOPPED) or loop.ends_at(record)


def _changes(loading: Loading) -> list[str]:
    # An option may name only a device, and a value may be only a clock's. Together they count.
    # So does a value that may be computed from an earlier training, if that has gone on.
    changed = _options(loading)
    seeds = filter(options.is_seed, changed)
    return [*loading.hyperparams, *(loading.edited if changed or origin.continued else []), *seeds]


def _options(loading: Loading) -> list[str]:
    return [name for name in loading.arguments if not options.is_operational(name)]


def _unused_options(path: str, loading: Loading) -> list[str]:
    """An option with no visible effect may be meant for what follows the training."""
    if not (named := [name for name in _options(loading) if name.startswith("-")]):
        return []
    return [
        f"{path} is the end of a finished run, so nothing is trained with the new "
        f"{summary(named)}. For a new run, use another folder."
    ]


def _is_in(path: str, place: str | os.PathLike[str] | None) -> bool:
    places = os.path.abspath(path), os.path.dirname(os.path.abspath(path))
    return bool(place) and os.path.abspath(place or "") in places
