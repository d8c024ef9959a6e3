"""Notices a line after the resume that undoes what the run has done.

What the script sets there wins, so that it can overrule a snapshot. But a line that is part of
every launch would take the run back each time. It is known by what it sets: weights, a value as the
script had it before the resume, or one that an earlier launch has set there too.
"""

from __future__ import annotations

import zlib
from typing import Any, Callable, Mapping

from chainer_ext._npz.arrays import is_array
from chainer_ext._state import fingerprint, pytorch, walk
from chainer_ext._state.gaps import NEVER
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

# By the start of their names, functions that each return some of the state.
Groups = Mapping[str, Callable[[], Mapping[Any, Any]]]
WEIGHTS = ""
_SAMPLE = 251  # So many items of an array are hashed.


class SetUp(Stateful):
    """It stores two hashes for each value that such a line has set: the line's, and the run's.

    Attributes:
        not_in_start: What a plain loop has set after the snapshot of its start was taken.
    """

    def __init__(self, groups: Callable[[], Groups]) -> None:
        self.not_in_start: list[str] = []
        self._find_groups = groups
        self._groups: Groups = {}
        self._before: dict[str, dict[str, int]] = {}
        self._scripted: dict[str, dict[str, int]] = {}
        self._edits: dict[str, dict[str, tuple[int, int]]] = {}
        self._is_strict = False

    def note_script(self) -> None:
        """Call this before the resume."""
        self._groups = self._find_groups()
        self._scripted = {group: self._read(group) for group in self._groups if group != WEIGHTS}

    def start(self) -> None:
        """Call this as the resume returns."""
        self._before = {group: self._read(group) for group in self._groups}

    def before_initializers(self) -> None:
        """Forget what the script's lines have left alone, as the resume goes on from here."""
        for group, old in list(self._before.items()):
            if self._read(group) == old:
                del self._before[group]

    def skip(self) -> None:
        """Call this in place of `finish` if the first step has come unannounced."""
        self._before = {}

    def finish(self, has_trained: bool) -> tuple[list[str], list[str]]:
        """Call this before the first step. Returns what has been set, and what of it undoes."""
        before, self._before, edited, undoing = self._before, {}, [], []
        for group, old in before.items():
            for name, now in self._read(group).items():
                first, last = self._edits.get(group, {}).get(name, (None, None))
                if now not in (old.get(name), last):
                    self._edits.setdefault(group, {})[name] = now, now
                    edited.append(group + name)
                    scripted = self._scripted.get(group, {}).get(name)
                    if group == WEIGHTS or now in (first, scripted):
                        undoing.append(group + name)
        return edited, undoing if has_trained and self._is_strict else []

    def capture(self, arrays: tree.Arrays) -> dict[str, Any] | None:
        for group, edits in () if self._before else self._edits.items():
            now = self._read(group)
            self._edits[group] = {name: (it[0], now.get(name, -1)) for name, it in edits.items()}
        saved = {"edits": dict(self._edits), "not_in_start": self.not_in_start}
        return saved if self._edits or self.not_in_start else None

    def check(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if loading.live and saved is None:
            loading.gaps.update(dict.fromkeys(self.not_in_start, NEVER))

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        self._edits = {group: dict(it) for group, it in saved["edits"].items()} if saved else {}
        self.not_in_start = list(saved["not_in_start"]) if saved else []
        self._is_strict = loading.is_strict

    def _read(self, group: str) -> dict[str, int]:
        values = self._groups.get(group, dict)()
        return {str(name): _hash(value) for name, value in values.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    is_numbers = is_array(value) and not value.dtype.hasobject
    return type(value) in walk.ATOMS or is_numbers or pytorch.is_tensor(value)


def _hash(value: Any) -> int:
    if type(value) in walk.ATOMS:
        return zlib.crc32((hex(value) if type(value) is int else ascii(value)).encode())
    flat = value.reshape(-1)
    return zlib.crc32(fingerprint.of_array(flat[:: len(flat) // _SAMPLE + 1]))
