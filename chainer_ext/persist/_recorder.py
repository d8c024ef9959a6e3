"""Writes one launch's record into a model's folder, on rank 0."""

from __future__ import annotations

import contextlib
import datetime
import platform
import sys
import time
from typing import Any, Mapping

import chainer
import numpy

import chainer_ext
from chainer_ext._chainer import blueprint, models
from chainer_ext._fs import atomic
from chainer_ext._log import logger
from chainer_ext._mpi import snapshots
from chainer_ext._mpi.ranks import Ranks
from chainer_ext._store.retention import Best
from chainer_ext.persist import _documents, _history, _values
from chainer_ext.persist._checker import Checker
from chainer_ext.persist._earlier import EarlierRuns
from chainer_ext.persist._ranking import Ranking

_NOT_YET = "N/A"


class Recorder:
    """Locks a model's folder and writes to it, until `close`.

    First it deletes what an earlier launch recorded after the iteration that this one starts at.
    If the folder's run finished at that very iteration, nothing changes until there is an update.

    Args:
        model: ``None`` stores neither the model nor its states.
        header: Values to store by name when the run opens, ``describe`` among them.
        saved: What ``capture`` gave in the snapshot that the run starts from.
    """

    def __init__(
        self,
        checker: Checker,
        trainer: object,
        model: chainer.Link | None,
        header: Mapping[str, Any],
        saved: Mapping[str, Any],
    ) -> None:
        self.start = models.iteration_of(trainer)
        rows = checker._file("training_info")
        self.history = _history.History(rows, self.start, saved.get("history"))
        self.is_open = False
        self._checker = checker
        self._began = time.monotonic()
        self._trainer = trainer
        self._model = model
        self._header = header
        self._rankings: dict[str, Ranking] = {}
        self._first_update: models.FirstUpdate | None = None
        with contextlib.ExitStack() as stack:
            stack.enter_context(snapshots.holding(Ranks(), checker.path))
            earlier = EarlierRuns(checker, model is not None)
            if self.start:
                self._number = earlier.resume(saved.get("run"), self.start)
            else:
                self._number = earlier.start_afresh()
            finished_at = _documents.read_note(checker._marker).get("finished_at")
            if not self.start or finished_at != self.start:
                self.open()
            self._held = stack.pop_all()

    def capture(self) -> dict[str, Any]:
        folder = self._checker.model_name
        return {"folder": folder, "run": self._number, "history": self.history.capture()}

    def keep_copy(self) -> None:
        """Copy the record to ``earlier_runs``, before a rollback takes rows and checkpoints out."""
        iteration = models.iteration_of(self._trainer)
        if self.is_open and iteration:  # At iteration 0, the fresh start moves it there.
            self.history.write()
            EarlierRuns(self._checker, self._model is not None).keep_copy(self._number)

    def open(self) -> None:
        """Describe the run as unfinished, and delete the rows from after its first iteration."""
        if self.is_open:
            return
        checker = self._checker
        earlier = checker.describe
        _documents.write_note(checker._marker, finished_at=None, run=self._number)
        started = {"start": earlier["start"]} if earlier and "start" in earlier else {}
        describe = {**(earlier or {}), **self._facts(), **started, **self._header["describe"]}
        checker(describe=describe)
        _values.remove_ours(checker._file("final_state"))
        checker(**{k: v for k, v in self._header.items() if k != "describe" and v is not None})
        self.history.rewind()
        atomic.sweep(checker.checkpoints.path)
        if self._model is not None:
            self._store_start()
        self.is_open = True

    def rank(self, tracked: Mapping[str, Best], only_best: bool) -> list[Ranking]:
        """Return one ranking for each tracked metric, creating those that are new."""
        for name in tracked.keys() - self._rankings.keys():
            folder = self._checker.checkpoints.path
            self._rankings[name] = Ranking(folder, name, tracked[name], only_best, self.start)
        return list(self._rankings.values())

    def step(self) -> None:
        """Note that an update has been made."""
        self.open()
        if self._first_update is not None:
            self._first_update.remove(only_fired=True)

    def finish(self) -> None:
        """Store the end of the run. It is described as finished only once all else is durable."""
        iteration = models.iteration_of(self._trainer)
        if not self.is_open and iteration == self.start:
            return
        self.open()
        self.history.write(sync=True)
        if self._model is not None:
            self._store_blueprint()  # It may have grown.
            self._checker(final_state=self._model)
        seconds = models.seconds_of(self._trainer) or time.monotonic() - self._began
        elapsed = datetime.timedelta(seconds=seconds)
        times = {"finish": _now(), "time_elapsed": str(elapsed)}
        times = {key: text for key, text in times.items() if key not in self._header["describe"]}
        self._checker(describe={**(self._checker.describe or {}), **times})
        _documents.write_note(self._checker._marker, finished_at=iteration, run=self._number)
        for ranking in self._rankings.values():
            ranking.watch.conclude()

    def close(self) -> None:
        """Store the last rows, and let go of the folder."""
        with self._held:
            if self._first_update is not None:
                self._first_update.remove()
            try:
                if models.iteration_of(self._trainer) != self.start:
                    self.open()
                self.history.write()
            except OSError as error:  # It must not hide why the run ended.
                logger.warning("%s lacks the run's last rows (%s).", self._checker.path, error)

    def _facts(self) -> dict[str, str]:
        return {
            "python": sys.version,
            "system": platform.platform(),
            "numpy": numpy.__version__,
            "chainer": chainer.__version__,
            "chainer_ext": chainer_ext.__version__,
            "device": models.device_of(self._trainer),
            "start": _now(),
            "finish": _NOT_YET,
            "time_elapsed": _NOT_YET,
        }

    def _store_start(self) -> None:
        model = self._model
        assert model is not None
        if "init_state" not in self._checker:
            self._store_blueprint()
            self._checker(init_state=model)
        # ChainerMN's first update only broadcasts, so a run resumed there is in time as well.
        if self.start == 1 or (not self.start and any(p.raw_array is None for p in model.params())):
            self._first_update = models.FirstUpdate(self._trainer, self._complete_init_state)

    def _complete_init_state(self) -> None:
        """A layer made with no input size gets its weights only in the first forward pass."""
        assert self._model is not None
        stored: Mapping[str, object] = self._checker.init_state or {}
        late = {
            name[1:]: param.array
            for name, param in self._model.namedparams(include_uninit=False)
            if stored.get(name[1:], 0) is None
        }
        if late:
            self._checker.init_state = {**stored, **late}

    def _store_blueprint(self) -> None:
        self._checker(model_structure=blueprint.text_of(self._model))
        try:
            pickled = blueprint.of(self._model)
        except Exception as error:  # A pickle can raise anything.
            _values.remove_ours(self._checker._file("model"))
            if self._header["model_class"] is None and not self.is_open:
                logger.warning(
                    "The model cannot be pickled (%s), so only its states are stored. For "
                    "Checker.model, give Persist a model_class and model_params.",
                    error,
                )
        else:
            self._checker(model=pickled)


def _now() -> str:
    return datetime.datetime.now().strftime("%Y/%m/%d %H:%M:%S")
