"""Copies one model's arrays out of a snapshot, into a file for stock Chainer's ``load_npz``."""

from __future__ import annotations

import os
import zipfile
from typing import Collection, NamedTuple

from chainer_ext._inspect import listing, member_diff, ranks
from chainer_ext._npz.arrays import is_finite
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._npz.reader import Archive
from chainer_ext._npz.writer import write_npz
from chainer_ext._store import catalog, params
from chainer_ext._store.record import PREFIX, read_record

_IN_A_TRAINER = "updater/model:"
_TRACKED = "tracked/"
_PERSISTS_FINAL_STATE = "final_state.npz"
_WHOLE_FILE = "model"
# Ranks that train one model on different data each have their own.
_BATCH_STATISTICS = ("avg_mean", "avg_var", "N")


class Exported(NamedTuple):
    """What was written: the model called ``name`` in the file ``source``, under these keys."""

    source: str
    name: str
    keys: list[str]
    is_finite: bool


def export(path: str, output: str, choice: str | None, rank: int | None = None) -> Exported:
    """Write a model of the file, or of the folder's newest snapshot, to ``output``.

    Args:
        choice: A model's name, and perhaps a path to a link inside it: ``main/predictor``.
        rank: The rank whose part is written. By default, all ranks' parts are put together.

    Raises:
        SnapshotError: If the file is damaged, if ``choice`` does not settle which model is meant,
            or if the ranks' parts do not make one model.
    """
    final = os.path.join(path, _PERSISTS_FINAL_STATE)
    is_finished_model = os.path.isfile(final) and listing.resumable(path) is None
    source = final if is_finished_model else listing.snapshot_at(path)
    if os.path.isfile(output) and (os.path.samefile(source, output) or not _is_plain(output)):
        raise ValueError(
            f"{output} is a snapshot, the file being read, or no exported model. "
            "Give -o another name."
        )
    with Archive(source) as archive:
        archive.verify(())
        places = _places(archive, rank)
        name, prefix = _choose(archive, places, choice)
        keys = _keys(places, prefix)
        stored_as = {
            key: _common_place(archive, prefix + key, places[prefix + key]) for key in keys
        }
        for key in keys:
            member = archive.members[stored_as[key]]
            if member.dtype.hasobject and not member.is_none:
                raise SnapshotError(
                    f"{source} holds a pickled object under {prefix}{key}, which export does not "
                    "load. Pick a link without it with --model."
                )
        arrays = {key: archive.read(stored_as[key]) for key in keys}
    write_npz(output, arrays)
    return Exported(source, name, keys, all(map(is_finite, arrays.values())))


def _places(archive: Archive, rank: int | None) -> dict[str, dict[int, str]]:
    """Return, for each key of the chosen ranks, where the file stores it for each that has it."""
    present = ranks.ranks_in(archive)
    if rank is not None and rank not in present:
        raise ValueError(f"{archive.name} has no rank {rank}. --rank takes 0 to {present[-1]}.")
    places: dict[str, dict[int, str]] = {}
    for one in present if rank is None else [rank]:
        for key, stored_as in ranks.keys_of(archive, one).items():
            places.setdefault(key, {})[one] = stored_as
    return places


def _common_place(archive: Archive, key: str, places: dict[int, str]) -> str:
    """Return where the array for a key is stored, if the ranks that have one agree on it."""
    # A layer that a rank never runs may have no weights there.
    filled = {rank: at for rank, at in places.items() if not archive.members[at].is_none}
    (first, place), *others = (filled or places).items()
    for rank, other in others:
        if other == place:
            continue
        a, b = member_diff.OpenMember(archive, place), member_diff.OpenMember(archive, other)
        may_differ = key.rpartition("/")[2] in _BATCH_STATISTICS
        if a.member != b.member or not (may_differ or member_diff.have_same_bytes(a, b)):
            raise SnapshotError(
                f"In {archive.name}, {key} differs between rank {first} and rank {rank}, so the "
                "ranks' parts do not make one model. Export each part with --rank."
            )
    return place


def _is_plain(path: str) -> bool:
    """Say whether a file is empty, or an npz file that is no part of a run."""
    if not zipfile.is_zipfile(path) or catalog.examine(path):
        return os.path.getsize(path) == 0
    with Archive(path) as archive:
        return read_record(archive.container) is None


def _choose(archive: Archive, keys: Collection[str], choice: str | None) -> tuple[str, str]:
    """Return the name of the chosen model, and the prefix of its keys."""
    models = _models(archive, keys)
    if not models:
        raise SnapshotError(f"{archive.name} holds no model.")
    if choice is None:
        if len(models) > 1:
            raise SnapshotError(
                f"{archive.name} holds several models. Pick one with --model: {', '.join(models)}."
            )
        return models.popitem()
    wanted = choice.strip("/") + "/"
    models.update((_TRACKED + name, f"{_TRACKED}{name}/") for name in _links(keys, _TRACKED))
    for name, prefix in models.items():
        if wanted.startswith(f"{name}/") and _keys(keys, prefix + wanted[len(name) + 1 :]):
            return wanted[:-1], prefix + wanted[len(name) + 1 :]
    links = [f"{name}/{link}" for name in models for link in _links(keys, models[name])]
    raise SnapshotError(
        f"{archive.name} holds no model {choice!r}. --model takes "
        f"{', '.join([*models, *links[:10]])}."
    )


def _models(archive: Archive, keys: Collection[str]) -> dict[str, str]:
    """Return the prefix of each model's keys, by the model's name."""
    record = read_record(archive.container)
    found = {name: f"{_IN_A_TRAINER}{name}/" for name in _links(keys, _IN_A_TRAINER)}
    if record is not None and record.kind == "params":
        states = params.prefixes(archive)
        found.update((place or _WHOLE_FILE, prefix) for place, prefix in states.items())
    elif record is not None and not found:
        found = {name: f"{name}/" for name in _links(keys, "")}
    elif not found:
        found = {_WHOLE_FILE: ""}
    return {name: prefix for name, prefix in found.items() if _is_model(_keys(keys, prefix))}


def _is_model(keys: list[str]) -> bool:
    """Tell a link's keys from those of an optimizer, an iterator or a trainer."""
    others = ({"t", "epoch"}, {"current_position"}, {"updater/iteration"})
    return bool(keys) and not any(marks <= set(keys) for marks in others)


def _keys(keys: Collection[str], prefix: str) -> list[str]:
    ours = (key for key in keys if not key.startswith(PREFIX))
    return [key[len(prefix) :] for key in ours if key.startswith(prefix)]


def _links(keys: Collection[str], prefix: str) -> list[str]:
    return sorted({key.partition("/")[0] for key in _keys(keys, prefix) if "/" in key})
