"""The best checkpoints by one metric, as ``<name>_1`` to ``<name>_<keep>``.

Each file holds its own score and iteration, so no separate index is needed. After a resume from
an older snapshot, the checkpoints from later iterations are deleted. The run then repeats those
iterations and writes them again, so it ends with the same files as an unbroken run.
"""

from __future__ import annotations

import os
import re
from typing import Any, Callable, Mapping

from chainer_ext._chainer import metrics
from chainer_ext._fs import atomic, files
from chainer_ext._log import logger
from chainer_ext._npz.errors import DamagedError
from chainer_ext._npz.reader import Archive
from chainer_ext._store.record import Record, read_record
from chainer_ext._store.retention import Best, Leaderboard, Standing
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
        self.watch = metrics.MissingMetricWarning(
            best.metric, "in the observation, so there is no best model"
        )
        self._folder = folder
        self._name = name
        self._best = best
        self._notes = {"ranking": name, "metric": best.metric, "mode": best.mode}
        names = [name] if only_best else [f"{name}_{rank + 1}" for rank in range(best.keep)]
        self._slots = [_values.path_of(folder, slot) for slot in names]
        self._board = Leaderboard(len(names))
        self._rewind(start)

    def offer(
        self, seen: Mapping[str, Any], iteration: int, epoch: int, state: Callable[[], object]
    ) -> None:
        """Store the model's ``state`` if its metric is among the best."""
        self.watch.see(seen, epoch)
        if self._best.metric not in seen:
            return
        score = float(seen[self._best.metric])
        standing = self._best.standing(score, iteration)
        if standing is None or standing in self._board.standings:
            return
        rank = self._board.position_for(standing)
        if rank is None:
            return
        arriving = os.path.join(self._folder, _ARRIVING)
        checkpoint = {"id": self._name, "iterations": iteration, "model_state": state()}
        _values.write(arriving, checkpoint, iteration, score=score, **self._notes)
        self._board.add(standing)
        for lower in range(len(self._board.standings) - 1, rank, -1):
            self._also_name(self._slots[lower - 1], self._slots[lower])
        files.move(arriving, self._slots[rank])
        atomic.sync_folder(self._folder)

    def _also_name(self, path: str, other: str) -> None:
        """Give a file a second name, so that no rank is ever missing, for a reader or a crash."""
        link = os.path.join(self._folder, _MOVING)
        try:
            os.link(path, link)
        except FileNotFoundError:
            files.remove(other)  # The user has taken that checkpoint away.
        except OSError:
            files.move(path, other)
        else:
            files.move(link, other)

    def _rewind(self, start: int) -> None:
        """Delete files from after ``start`` and duplicates left by a crash. Renumber the rest."""
        for leftover in _ARRIVING, _MOVING:
            files.remove(os.path.join(self._folder, leftover))
        kept: dict[Standing, str] = {}
        for path, record in self._files():
            standing = self._best.standing(record.notes["score"], record.iteration)
            fits = self._notes.items() <= record.notes.items() and record.iteration <= start
            if standing is not None and fits and standing not in kept:
                kept[standing] = path
            else:
                files.remove(path)
        for standing in self._board.add(*kept):
            files.remove(kept[standing])
        # The files are in order already, so each moves up into a name that is free.
        for standing, slot in zip(self._board.standings, self._slots):
            if kept[standing] != slot:
                files.move(kept[standing], slot)
        self.watch.settled = bool(self._board.standings)

    def _files(self) -> list[tuple[str, Record]]:
        found = []
        names = [name for name in _values.names_in(self._folder) if claims(self._name, name)]
        for name in sorted(names, key=lambda name: (len(name), name)):
            path = _values.path_of(self._folder, name)
            try:
                with Archive(path) as archive:
                    record = read_record(archive.container)
            except DamagedError as error:
                logger.warning("%s It has lost its rank.", error)
                continue
            if record is not None and record.notes.get("ranking") == self._name:
                found.append((path, record))
        return found


def claims(ranking: str, name: str) -> bool:
    """Say whether a ranking may store a checkpoint under this name."""
    return re.fullmatch(re.escape(ranking) + r"(_[1-9][0-9]*)?", name) is not None
