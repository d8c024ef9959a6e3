"""The best checkpoints by one metric, as ``<name>_1`` to ``<name>_<keep>``.

Each file holds its own score and iteration, so the files alone are the ranking. After a resume
from an older snapshot, those from beyond it are dropped and earned again. What they had pushed
out would have been pushed out anyway, so the run ends with the files of the unbroken one.
"""

from __future__ import annotations

import bisect
import contextlib
import os
import re
from typing import Any, Callable, Mapping

from chainer_ext._chainer import metrics
from chainer_ext._fs import atomic
from chainer_ext._log import logger
from chainer_ext._npz.errors import DamagedError
from chainer_ext._npz.reader import Archive
from chainer_ext._store.record import Record, read_record
from chainer_ext._store.retention import Best
from chainer_ext.persist import _values

_ARRIVING = ".arriving"
_MOVING = ".moving"


class Ranking:
    """Keeps one metric's files in order.

    Args:
        only_best: Keep just the first, under the bare name.
        start: The iteration that the run starts at.
    """

    def __init__(self, folder: str, name: str, best: Best, only_best: bool, start: int) -> None:
        self.watch = metrics.Watch(best.metric, "in the observation, so there is no best model")
        self._folder = folder
        self._name = name
        self._best = best
        self._notes = {"ranking": name, "metric": best.metric, "mode": best.mode}
        names = [name] if only_best else [f"{name}_{rank + 1}" for rank in range(best.keep)]
        self._slots = [_values.path_of(folder, slot) for slot in names]
        self._places: list[tuple[float, int]] = []
        self._rewind(start)

    def offer(
        self, seen: Mapping[str, Any], iteration: int, epoch: int, state: Callable[[], Any]
    ) -> None:
        """Store the model's ``state`` if its metric is among the best."""
        self.watch.see(seen, epoch)
        if self._best.metric not in seen:
            return
        score = float(seen[self._best.metric])
        place = self._best.place(score, iteration)
        if place is None or place in self._places:
            return
        rank = bisect.bisect(self._places, place)
        if rank >= len(self._slots):
            return
        arriving = os.path.join(self._folder, _ARRIVING)
        checkpoint = {"id": self._name, "iterations": iteration, "model_state": state()}
        _values.write(arriving, checkpoint, iteration, score=score, **self._notes)
        self._places = sorted([*self._places, place])[: len(self._slots)]
        for lower in range(len(self._places) - 1, rank, -1):
            self._also_name(self._slots[lower - 1], self._slots[lower])
        os.replace(arriving, self._slots[rank])
        atomic.sync_folder(self._folder)

    def _also_name(self, path: str, other: str) -> None:
        """Give a file a second name, so that no rank is ever missing, for a reader or a crash."""
        link = os.path.join(self._folder, _MOVING)
        try:
            os.link(path, link)
        except FileNotFoundError:
            _remove(other)  # The user has taken that checkpoint away.
        except OSError:
            os.replace(path, other)
        else:
            os.replace(link, other)

    def _rewind(self, start: int) -> None:
        """Drop what is from beyond ``start`` or is doubled by a crash, and close the gaps."""
        for leftover in _ARRIVING, _MOVING:
            _remove(os.path.join(self._folder, leftover))
        kept: dict[tuple[float, int], str] = {}
        for path, record in self._files():
            place = self._best.place(record.notes["score"], record.iteration)
            fits = self._notes.items() <= record.notes.items() and record.iteration <= start
            if place is not None and fits and place not in kept:
                kept[place] = path
            else:
                _remove(path)
        self._places = sorted(kept)[: len(self._slots)]
        for place in kept.keys() - set(self._places):
            _remove(kept[place])
        # The files are in order already, so each moves up into a name that is free.
        for place, slot in zip(self._places, self._slots):
            if kept[place] != slot:
                os.replace(kept[place], slot)
        self.watch.settled = bool(self._places)

    def _files(self) -> list[tuple[str, Record]]:
        found = []
        names = [name for name in _values.names_in(self._folder) if claims(self._name, name)]
        for name in sorted(names, key=lambda name: (len(name), name)):
            path = _values.path_of(self._folder, name)
            try:
                with Archive(path) as archive:
                    record = read_record(archive)
            except DamagedError as error:
                logger.warning("%s It has lost its rank.", error)
                continue
            if record is not None and record.notes.get("ranking") == self._name:
                found.append((path, record))
        return found


def claims(ranking: str, name: str) -> bool:
    """Say whether a ranking may store a checkpoint under this name."""
    return re.fullmatch(re.escape(ranking) + r"(_[1-9][0-9]*)?", name) is not None


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)
