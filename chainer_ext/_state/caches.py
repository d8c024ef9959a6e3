"""Tells a dataset's cache from what the run changes in the dataset.

A cache is what the code that loads an example fills in. That code is read, and not run. It may as
well be building state, such as a vocabulary. So a cache is left out of the snapshots only if it is
large, and if nothing suggests that it would come out otherwise when it is filled again.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

from chainer_ext._npz.arrays import is_array
from chainer_ext._state import fingerprint, generators, helpers, walk, writes
from chainer_ext._state.holders import CONTAINERS, Change, Holder, Kind, Role

COPIED_BYTES = 8 << 20  # No copy is made of a larger array in a dataset.
SAVED_BYTES = 8 << 20  # Caches are saved up to this size in all.
_BYTES_PER_ITEM = 100
_FEW = 100


class Survey(NamedTuple):
    """What the source says of the datasets.

    Attributes:
        written: The paths of their arrays and lists that the run's own code may write into.
        caches_are_state: Whether that code writes into a cache, or the loading code uses the model.
        works_in_place: Whether the loading code may change an example that it has been given.
    """

    written: set[str]
    caches_are_state: bool
    works_in_place: bool


def mark(holders: Sequence[Holder]) -> Survey:
    """Set ``is_cache`` and ``cache_attributes`` in those of a baseline's holders that are data."""
    data = {id(it.obj): it for it in holders if it.role is Role.DATA}
    code = writes.loading_code(list(data.values()))
    (filled, assigned), changed = writes.of_loading(code), writes.of_the_run(holders, code)
    written: set[str] = set()
    for holder in data.values():
        held = _held_by(holder)
        # What had contents before the loading code replaced it, such as an order, is no cache.
        holder.cache_attributes = filled | {name for name in assigned if _is_empty(held.get(name))}
        for name in filled.intersection(held):
            for part in _parts_of(held[name], data):
                part.is_cache = True
    for holder in holders if changed else ():
        held = _held_by(holder)
        written.update(
            it.path for n in changed.intersection(held) for it in _parts_of(held[n], data)
        )
    is_changed = any(changed & it.cache_attributes for it in data.values())
    is_changed = is_changed or any(it.is_cache and it.path in written for it in data.values())
    used = [*map(walk.children, code), *(it.attributes for it in data.values())]
    uses_model = any(helpers.learns(it) for held in used for it in held.values())
    are_state = is_changed or (uses_model and bool(filled or assigned))
    return Survey(written, are_state, any(map(writes.works_in_place, code)))


def if_small(holders: Iterable[Holder]) -> list[Any] | None:
    """Return the contents of all caches, or ``None`` if they are too large to save."""
    contents: list[Any] = []
    for holder in holders:
        if holder.is_cache:
            contents.append(holder.obj if holder.kind is Kind.ARRAY else holder.read())
        elif holder.cache_attributes and holder.has_attributes and not holder.is_bulk:
            changed = holder.change().attributes.items()
            contents += (value for name, value in changed if name in holder.cache_attributes)
    objects, seen, size = list(contents), set(), 0
    for obj in objects:
        if is_array(obj) or type(obj) in (str, bytes):
            size += obj.nbytes if is_array(obj) else len(obj)
        elif type(obj) not in walk.ATOMS and id(obj) not in seen and not callable(obj):
            seen.add(id(obj))
            size += _BYTES_PER_ITEM * (len(obj) if isinstance(obj, (dict, list, tuple)) else 1)
            objects += walk.children(obj).values() if size <= SAVED_BYTES else ()
        if size > SAVED_BYTES:
            return None
    return contents


def leave_out(holder: Holder, change: Change) -> Change:
    """Return a holder's change without its cache."""
    if not holder.cache_attributes:
        return change
    held = walk.children(holder.obj) if holder.kind is Kind.FUNCTION else holder.read()[1]
    cached = {name: it for name, it in held.items() if name in holder.cache_attributes}
    cached = {name: it for name, it in cached.items() if not generators.is_generator(it)}
    # Numbers alone are state. But a flag or a count must not come back without what was loaded.
    if walk.ATOMS.issuperset(map(type, cached.values())):
        return change
    attributes = {name: it for name, it in change.attributes.items() if name not in cached}
    return change._replace(attributes=attributes)


def have_memory(datasets: Iterable[Any], holders: Sequence[Holder], known: Sequence[Any]) -> bool:
    """Say whether a dataset's cache depends on the loads so far, and so has to be saved.

    An example is loaded twice, and what that does to the holders is taken back.

    Args:
        known: The baseline's generators.
    """
    has_cache = any(it.is_cache or it.attributes.keys() & it.cache_attributes for it in holders)
    # Reading from a stream, such as an open file, could not be taken back.
    if not has_cache or any(hasattr(type(it.obj), "__next__") for it in holders):
        return False
    with contextlib.ExitStack() as undo:
        for it in holders if (datasets := list(datasets)) else ():
            if it.has_attributes and (it.is_cache or not it.is_bulk):
                undo.callback(it.revert, to=it.read())
            elif it.kind is Kind.ARRAY and it.is_cache and it.obj.nbytes <= COPIED_BYTES:
                undo.callback(it.fill, it.array().copy())
        with contextlib.suppress(Exception):  # The training will meet that error itself.
            return any(_differs_on_second_load(dataset, holders, known) for dataset in datasets)
    return False


def _differs_on_second_load(dataset: Any, holders: Sequence[Holder], known: Sequence[Any]) -> bool:
    """Say whether the first load alone draws numbers, or the second changes a cache again."""
    filled = [it.obj for it in holders if it.is_cache and it.kind in CONTAINERS and not it.is_bulk]
    made: list[Any] = []
    for index in (0, len(dataset) - 1):
        ends = set()
        for _ in range(2):
            with generators.kept([*known, *made]) as read:
                dataset[index]
                ends.add((read(), *map(_contents, filled)))
        changed = (it.change() for it in holders if it.has_attributes and not it.is_bulk)
        if not (made := generators.held_by([it[:2] for it in changed])):
            break  # Else it may have drawn only that generator's seed.
    return len(ends) > 1


def _is_empty(value: Any) -> bool:
    return type(value) in walk.ATOMS or (isinstance(value, (list, dict, set)) and not value)


def _contents(cache: Any) -> tuple[Any, ...]:
    """A dict of numbers may only count hits, and is left out."""
    values = list(cache.values() if isinstance(cache, dict) else cache)
    return len(values), fingerprint.of_example([it for it in values if type(it) not in walk.ATOMS])


def _held_by(holder: Holder) -> dict[Any, Any]:
    return walk.children(holder.obj) if holder.kind is Kind.FUNCTION else holder.attributes


def _parts_of(value: Any, data: dict[int, Holder]) -> Iterator[Holder]:
    """Yield the holders of a container and of what is in it, short of any dataset or code."""
    objects, seen = [value], set()
    for obj in objects:
        holder = data.get(id(obj))
        if type(obj) is tuple and len(obj) <= _FEW:
            objects += obj
        elif not (holder is None or id(obj) in seen or walk.is_dataset(obj) or callable(obj)):
            seen.add(id(obj))
            yield holder
            if holder.has_attributes and not holder.is_bulk:
                objects += walk.children(obj).values()
