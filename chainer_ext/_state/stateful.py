"""The parts that a snapshot is made of, and the one driver that saves and restores them.

A loop lists its parts by path, such as ``"optimizers"`` or ``"run/length"``. What a part returns
from ``capture`` is stored at that path of one nested document, so a path can never change.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any, Callable, Iterator, Mapping, Protocol

import numpy

from chainer_ext._mpi.ranks import Ranks
from chainer_ext._mpi.shards import ArraySource, Shard
from chainer_ext._npz.arrays import to_host
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._store import tree
from chainer_ext._store.formats import parsing
from chainer_ext._store.record import PREFIX

DOCUMENT = PREFIX + "state"


class Notes:
    """What a restore has to tell the user, once all is restored.

    Attributes:
        messages: Lines for rank 0 to show.
        warnings: Lines on what is not restored, or may be a mistake. Every rank's are shown.
    """

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.warnings: list[str] = []


class Loading(Notes):
    """One restore in progress, on one rank.

    Attributes:
        source: The snapshot's arrays for this rank.
        allow_pickle: Whether the user allows pickled objects to be loaded.
        may_fail: Set in ``check`` by a part that may yet refuse the file in ``restore``. There it
            says whether any rank has set it, so that the others keep what they overwrite.
        live: Whether the loop has been running, so that a part must also forget what it has
            gained since the snapshot.
        predates_launch: Whether a running loop goes back to a snapshot of an earlier launch.
        is_undo: Whether it takes back a replay of hooks, whose new attributes stay.
        is_strict: Whether the script wants a refusal where going on would mislead.
        undo: Unwound with the error if any part fails on any rank. A part that changes something
            enters a context here that puts it back.
        other_data: Set in ``check``, like the rest: the iterators whose examples differ.
        made_from_split: The script's values that differ, as a split of Chainer's does.
        gaps: What the training depends on, and the snapshot cannot give back: see `Gaps`.
        has_other_origin: Whether an earlier training now gives this one other first weights.
        hyperparams: The hyperparameters and batch sizes that the script has changed.
        edited: The other values that it has changed.
        arguments: The options of its command line that differ.
        untracked: The objects in the snapshot that it no longer tracks.
    """

    def __init__(self, source: ArraySource, allow_pickle: bool = False, live: bool = False) -> None:
        super().__init__()
        self.source = source
        self.allow_pickle = allow_pickle
        self.may_fail = False
        self.live = live
        self.predates_launch = self.is_undo = self.is_strict = False
        self.undo = contextlib.ExitStack()
        self.other_data: list[str] = []
        self.made_from_split: list[str] = []
        self.gaps: dict[str, int] = {}
        self.has_other_origin = False
        self.hyperparams: list[str] = []
        self.edited: list[str] = []
        self.arguments: list[str] = []
        self.untracked: set[str] = set()


class Stateful(Protocol):
    """Something that a snapshot holds. Its methods are local to the rank.

    ``saved`` is what ``capture`` returned, or ``None`` if the file has nothing for this part, as
    when stock Chainer or an earlier release wrote it.
    """

    def capture(self, arrays: tree.Arrays) -> Any:
        """Return the state as nested values. Arrays under keys of their own go into ``arrays``."""

    def check(self, saved: Any, loading: Loading) -> None:
        """Raise ``SnapshotError`` if the saved state does not fit. Change nothing."""
        return

    def restore(self, saved: Any, loading: Loading) -> None:
        """Put the saved state in place."""

    def restore_again(self, saved: Any, notes: Notes) -> None:
        """At the first safe point, take back what has happened since the resume.

        Chainer calls each extension's ``initialize`` there, which in the unbroken run came long
        before the snapshot.
        """
        return


@dataclasses.dataclass(frozen=True)
class Value(Stateful):
    """A part that is one plain value. ``write`` is not called if the file has none."""

    read: Callable[[], Any]
    write: Callable[[Any], object]

    @classmethod
    def attribute(cls, owner: object, name: str) -> Value:
        """Return the part for an attribute of ``owner``."""
        return cls(lambda: getattr(owner, name), lambda saved: setattr(owner, name, saved))

    def capture(self, arrays: tree.Arrays) -> Any:
        return self.read()

    def restore(self, saved: Any, loading: Loading) -> None:
        if saved is not None:
            self.write(saved)


def capture(parts: Mapping[str, Stateful]) -> tree.Arrays:
    """Return this rank's members of a snapshot. Its arrays are live, not copies."""
    arrays: tree.Arrays = {}
    document: dict[str, Any] = {}
    captured = {path: part.capture(arrays) for path, part in parts.items()}
    for path in sorted(captured, key=lambda path: path.count("/")):
        *parents, name = path.split("/")
        node = document
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = captured[path]

    arrays[DOCUMENT] = tree.to_member(tree.Encoder(arrays).encode(document, DOCUMENT))
    return arrays


def read_document(source: ArraySource) -> dict[str, Any]:
    """Return what the parts captured, which is nothing for a file of stock Chainer's."""
    if DOCUMENT not in source.members:
        return {}
    with parsing(source.name, "state"):
        return {**tree.unpack(tree.from_member(source.read(DOCUMENT)), source.read)}


def restore(
    ranks: Ranks,
    parts: Mapping[str, Stateful],
    document: Mapping[str, Any],
    loading: Loading,
    approve: Callable[[], object] = lambda: None,
) -> None:
    """Restore every part on every rank, or none.

    Nothing changes until every check has passed on every rank. Parts are restored from the first
    to the last, and checked from the last to the first. So the arrays, which come first, are in
    place for the later parts, and a later part can name the cause of a misfit: "the dataset has
    another size" says more than "an array has another shape".

    Args:
        approve: Called after the checks. It may still refuse the snapshot, by raising.
    """
    saved = {path: _at(document, path) for path in parts}

    def check(paths: list[str]) -> None:
        for path in reversed(paths):
            parts[path].check(saved[path], loading)

    def restore(paths: list[str]) -> None:
        for path in paths:
            parts[path].restore(saved[path], loading)

    # The user's code in a part may talk to other ranks, which must then not be waiting for arrays.
    # So the ranks go from part to part together, or else take all their arrays beforehand.
    steps = [[path] for path in parts]
    if any(ranks.allgather(steps != ranks.broadcast(steps))):
        steps = [list(parts)]
        if isinstance(loading.source, Shard):
            ranks.run_on_all(loading.source.fetch_all)
    with loading.undo:
        for paths in reversed(steps):
            ranks.run_on_all(functools.partial(check, paths))
        ranks.run_on_all(approve)
        loading.may_fail = any(ranks.allgather(loading.may_fail))
        for paths in steps:
            ranks.run_on_all(functools.partial(restore, paths))
    file = loading.source.name
    loading.warnings.extend(
        f"{file} holds the state {path!r}, which nothing in this run restores, so the training "
        "goes on without it."
        for path in _unclaimed(document, "", parts)
    )
    loading.warnings.extend(
        f"{file} holds {path}, which this run does not track, so the training goes on without it. "
        "Call track() before resume()."
        for path in sorted(loading.untracked)
    )


def restore_again(parts: Mapping[str, Stateful], document: Mapping[str, Any], notes: Notes) -> None:
    """Carry out the second phase of a resume, on this rank."""
    for path, part in parts.items():
        part.restore_again(_at(document, path), notes)


def copy_arrays(parts: Mapping[str, Stateful]) -> tree.Arrays:
    """Return what `capture` does, in arrays that later steps leave alone."""
    return {key: numpy.array(to_host(array)) for key, array in capture(parts).items()}


def copy_of(parts: Mapping[str, Stateful]) -> Shard:
    """Return the present state as a snapshot in memory."""
    return Shard("The state", copy_arrays(parts))


def missing_object(file: str, name: str, what: str = "") -> SnapshotError:
    """Return the error for a snapshot that has nothing for one of the user's objects."""
    return SnapshotError(
        f"{file} does not fit: it has no {what}{name!r}. Resume with the objects that it was "
        "saved with."
    )


def _at(document: Any, path: str) -> Any:
    for name in path.split("/"):
        document = document.get(name) if isinstance(document, dict) else None
    return document


def _unclaimed(
    node: Mapping[str, Any], prefix: str, parts: Mapping[str, Stateful]
) -> Iterator[str]:
    for name, value in node.items():
        path = prefix + name
        if path in parts or value is None or (isinstance(value, dict) and not value):
            continue
        if isinstance(value, dict) and any(other.startswith(path + "/") for other in parts):
            yield from _unclaimed(value, path + "/", parts)
        else:
            yield path
