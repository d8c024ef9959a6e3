"""Looks at the script's running functions: their variables, and their ``for`` loops."""

from __future__ import annotations

import collections
import contextlib
import os
from typing import Any, Iterator

import numpy

from chainer_ext._check import digests
from chainer_ext._npz.arrays import is_array
from chainer_ext._state import source, walk

# The variables only give a hint at the cause, so the look at them is a short one.
_MOST_VARIABLES, _LONGEST_CONTAINER, _LARGEST_ARRAY = 5000, 64, 1 << 20
_CONTAINERS = (dict, list, tuple)


def hashes() -> Iterator[tuple[str, str]]:
    """Yield the numbers and arrays that the script reaches by its own names, nearest first."""
    queue: collections.deque[tuple[str, Any]] = collections.deque()
    for frame in source.own_frames():
        names = source.variables_of(frame)
        queue.extend(item for item in names.items() if not item[0].startswith("__"))
    seen: dict[int, object] = {}
    while queue and len(seen) < _MOST_VARIABLES:
        path, value = queue.popleft()
        if isinstance(value, (int, float, numpy.number)) or is_array(value):
            if getattr(value, "nbytes", 0) <= _LARGEST_ARRAY:
                yield path, digests.of(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, _CONTAINERS) and len(value) > _LONGEST_CONTAINER:
                yield path, digests.of(len(value))
            elif isinstance(value, _CONTAINERS):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                queue.extend((f"{path}[{key!r}]", item) for key, item in items)
            elif _is_scripts_own(value):
                queue.extend((f"{path}.{name}", item) for name, item in vars(value).items())


class ForLoops:
    """Follows the loops over a ``range`` that the safe point is inside.

    A loop that starts again from 0 does too many rounds. Its state shows that only at its end,
    which a check does not reach.
    """

    def __init__(self) -> None:
        self._last: dict[str, tuple[int, int]] = {}

    def rounds_left(self) -> Iterator[tuple[str, str]]:
        """Yield each loop's place and first line, and how far its variable is from the end."""
        for frame in source.own_frames():
            file, names = frame.f_code.co_filename, source.variables_of(frame)
            for loop in source.place_of(file, frame.f_lineno)[1]:
                if (counting := source.range_of(loop)) is None or source.ends_by_count(loop):
                    continue
                variable, end, _ = counting
                header = source.quote(file, loop.lineno)
                place = f"{header} in {os.path.basename(file)}, line {loop.lineno}"
                with contextlib.suppress(Exception):  # The loop's body may have rebound a name.
                    value = int(names[variable])
                    before, bound = self._last.get(place, (value + 1, 0))
                    if value < before:  # The loop was entered anew.
                        bound = int(source.evaluate(end, names))
                    self._last[place] = value, bound
                    yield place, str(bound - value)


def _is_scripts_own(value: object) -> bool:
    """Say whether all its attributes are the script's, and none is a library's."""
    modules = [kind.__module__ for kind in type(value).__mro__[:-1]]
    return hasattr(value, "__dict__") and bool(modules) and all(map(walk.is_own, modules))
