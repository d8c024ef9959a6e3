"""Restores one snapshot on every rank, or refuses it if going on from it would mislead."""

from __future__ import annotations

import os
from typing import NamedTuple

from chainer_ext._engine.loop import Loop, LoopState, Restored
from chainer_ext._mpi import snapshots
from chainer_ext._mpi.ranks import Ranks
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state import options, stateful
from chainer_ext._state.codec import summary
from chainer_ext._state.stateful import Loading, Notes
from chainer_ext._store import finite
from chainer_ext._store.record import Record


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
        is_strict = request.is_strict and not is_live and not _is_in(path, request.fallback)

        def approve() -> None:
            objections = [] if is_live else _objections(path, record, loop, loading)
            if objections and is_strict:
                raise refusal(objections, request.method)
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


def refusal(objections: list[str], method: str = "resume") -> SnapshotError:
    return SnapshotError(
        f"{' '.join(objections)} For a new run, use another folder. To go on from this snapshot "
        f"all the same, call {method}(accept_changes=True)."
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
    objections = other_data(path, loading)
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


def _changes(loading: Loading) -> list[str]:
    # An option may name only a device, and a value may be only a clock's. Together they count.
    changed = _options(loading)
    seeds = filter(options.is_seed, changed)
    return [*loading.hyperparams, *(loading.edited if changed else []), *seeds]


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
