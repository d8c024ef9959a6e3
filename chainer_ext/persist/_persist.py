"""The public extension. It needs Chainer only once it meets a trainer."""

from __future__ import annotations

import contextlib
import json
import os
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Union

from chainer_ext._chainer import conversion, metrics
from chainer_ext._compat import require_chainer
from chainer_ext._engine.member import Member
from chainer_ext._fs import scratch
from chainer_ext._mpi.ranks import CommArgument, Ranks, own_rank
from chainer_ext._store.record import INTERRUPTED
from chainer_ext._store.results import ResultFiles
from chainer_ext._store.retention import Best
from chainer_ext.persist import _ranking, _values
from chainer_ext.persist._checker import Checker, folder_of
from chainer_ext.persist._epoch_counter import EpochCounter
from chainer_ext.persist._run_dirs import RunDirAllocator

if TYPE_CHECKING:
    from chainer import AbstractSerializer
    from chainer.training import Trainer

    from chainer_ext._chainer.adapter import TrainerAdapter
    from chainer_ext.persist._recorder import Recorder

    # A loop of the user's own may pass any object that has a `model`.
    TrainerLike = Union[Trainer, object]


class Checkpoint(NamedTuple):
    """What ``on_checkpoint`` takes."""

    id: str
    iterations: int
    model_state: Any


class Persist:
    """Keeps a model's record in a folder: description, history, checkpoints and final weights.

    Pass it to ``trainer.extend``, on every rank, and read the folder with ``Checker``. Once
    training has begun, ``persist(name=value)`` stores any value and ``persist["name"]`` reads it.

    Args:
        path: The folder. The default is named after the working directory, inside it.
        model_class: What builds the model, for a model that cannot be pickled.
        model_params: The arguments of ``model_class``.
        increment: Take the first free of ``path@1``, ``path@2``, ... A resumed run keeps its own.
        sync_training_step: Store each row of ``training_info`` at once, not after each epoch.
        only_best_states: Keep only checkpoints whose id ends in ``_1``, without that suffix.
        no_model_saving: Store no model, state or checkpoint.
        comm: An mpi4py or ChainerMN communicator, whose rank 0 alone writes.
        **describe: Further entries for ``describe``.
    """

    default_name = "Persist"
    trigger = 1, "iteration"
    # After every extension that may report, and before Chainer's own snapshot at -100.
    priority = -50

    def __init__(
        self,
        /,
        path: str | os.PathLike[str] | None = None,
        *,
        model_class: Callable[..., object] | None = None,
        model_params: object = None,
        increment: bool = False,
        sync_training_step: bool = False,
        only_best_states: bool = False,
        no_model_saving: bool = False,
        comm: CommArgument = None,
        **describe: object,
    ) -> None:
        self.sync_training_step = sync_training_step
        self.only_best_states = only_best_states
        self._header: dict[str, Any] = {
            "model_class": model_class,
            "model_params": model_params,
            "describe": describe,
        }
        self._increment = increment
        self._no_model_saving = no_model_saving
        self._comm = comm
        self._tracked: dict[str, Best] = {}
        self._trainer: TrainerLike = None
        self._adapter: TrainerAdapter | None = None
        self._checker: Checker | None = None
        self._recorder: Recorder | None = None
        self._run_dirs: RunDirAllocator | None = None
        self._epochs = EpochCounter(Ranks())
        self._loaded: dict[str, Any] = {}
        self._own: dict[str, tuple[int, int]] = {}
        self._start_is_pending = self._writes = self._is_live = False
        self._last_epoch: object = None
        self._last_step = 0
        self.path = path

    @property
    def path(self) -> str:
        """The folder in use. It can be read once training has begun, and set until then."""
        return self._begun("path").path

    @path.setter
    def path(self, path: str | os.PathLike[str] | None) -> None:
        if self._checker is not None:
            raise ValueError(f"path cannot be set once training has begun in {self._checker.path}.")
        folder_of(path)  # Refuses a URL.
        self._path = None if path is None else os.fspath(path)
        if scratch.is_in_use():
            self._path = scratch.redirect(folder_of(path))

    @property
    def describe(self) -> dict[str, Any] | None:
        """The stored description."""
        return self._begun("describe").describe

    @property
    def model_structure(self) -> str | None:
        """The model as it prints."""
        return self._begun("model_structure").model_structure

    @property
    def no_model_saving(self) -> bool:
        """Whether models, states and checkpoints are left out."""
        return self._no_model_saving

    def track_best(
        self, metric: str, mode: str = "min", keep: int = 1, *, name: str | None = None
    ) -> None:
        """Keep the checkpoints of a metric's best values, as ``<name>_1`` to ``<name>_<keep>``.

        Args:
            metric: A key of the observation. Every iteration that reports it is a candidate.
            mode: ``"min"`` or ``"max"``. NaN is never best. In a tie, the earlier one wins.
            name: By default the last part of ``metric``, such as ``loss``.
        """
        best = Best(metric, mode, keep)
        name = _values.require_name(metric.rsplit("/", 1)[-1] if name is None else name)
        if self._tracked.setdefault(name, best) != best:
            raise ValueError(
                f"The checkpoints {name}_N already rank {self._tracked[name].metric!r}. "
                "Pass another name=."
            )

    def set_checkpoint(self, id: str | None = None) -> None:
        """Store the model as it is now, by default as ``cp_<iteration>``."""
        from chainer_ext._chainer import models

        self._begun("set_checkpoint", RuntimeError)
        if id is None and self.only_best_states:
            return  # At iteration 1 its id would pass for a ranked one.
        iteration = models.iteration_of(self._trainer) or self._last_step
        state = None if self._no_model_saving else conversion.at_root(models.of(self._trainer))
        id = f"cp_{iteration}" if id is None else id
        self.on_checkpoint(Checkpoint(id, iteration, state and dict(state.arrays)))

    def get_checkpoint(self, id: str | None = None, *, id_: str | None = None) -> Any:
        """Return a dict of ``id``, ``iterations`` and ``model_state``; with no id, all the ids.

        ``id_`` is XenonPy's name for ``id``.
        """
        if id is not None and id_ is not None:
            raise TypeError("Give the checkpoint's id once: as id or as id_.")
        id = id_ if id is None else id
        checkpoints = self._begun("get_checkpoint").checkpoints
        return checkpoints.files if id is None else checkpoints[id]

    def before_proc(
        self, trainer: TrainerLike, _is_training: bool = True, *_dependence: object
    ) -> None:
        """Lock the folder, and store the model and its description.

        A Chainer trainer calls this and the other callbacks for you. Call them yourself only in a
        loop of your own. As in XenonPy, ``_is_training`` and ``_dependence`` have no effect.
        """
        require_chainer()
        from chainer_ext._chainer import models
        from chainer_ext.persist._recorder import Recorder

        self._close()
        adapter, saved, self._loaded = self._adapter, self._loaded, {}
        self._trainer, self._start_is_pending, self._last_epoch = trainer, False, None
        self._recorder, self._last_step = None, 0
        self._epochs.start(getattr(trainer, "updater", None), saved.get("pace"))
        self._writes = (own_rank(self._comm) if adapter is None else adapter.ranks.rank) == 0
        if not self._writes:
            self._checker = Checker(self._path)
            return
        model = None if self._no_model_saving else models.of(trainer)
        if self._increment:
            out = adapter.trainer.out if adapter is not None and adapter.engine.request else None
            self._run_dirs = RunDirAllocator(folder_of(self._path), out)
        checker = (
            self._run_dirs.take(saved.get("folder")) if self._run_dirs else Checker(self._path)
        )
        self._recorder = Recorder(checker, trainer, model, self._header, saved)
        self._checker, self._is_live = checker, True
        if self._recorder.is_open:
            if adapter is not None and self._recorder.start:
                adapter.engine.put_back(_results_in(checker))
            self._rankings(self._recorder)

    def step_forward(
        self,
        step_info: Mapping[str, object],
        trainer: TrainerLike = None,
        _is_training: bool = True,
        *_dependence: object,
    ) -> None:
        """Add a row to ``training_info``, and rank the model by the metrics in it."""
        from chainer_ext._chainer import models

        self._begun("step_forward", RuntimeError)
        recorder = self._recorder
        if recorder is None or not self._is_live:
            return
        trainer = self._trainer if trainer is None else trainer
        recorder.step()
        # Numbers are copied now, since a loop may go on to change its arrays.
        seen = metrics.scalars(step_info)
        # A loop of the user's own may have no updater, and rows that do not count themselves.
        counted = models.iteration_of(trainer) or self._last_step + 1
        iteration = self._last_step = int(seen.get("total_iters", counted))
        recorder.history.add(
            {str(key): seen.get(str(key), value) for key, value in step_info.items()}
        )
        epoch: Any = step_info.get("i_epoch", 0)
        if self._adapter is None:
            due, self._last_epoch = epoch != self._last_epoch, epoch
        else:
            due = self._epochs.ends_epoch()
        if due or self.sync_training_step:
            recorder.history.write()
        for ranking in self._rankings(recorder):
            ranking.offer(seen, iteration, epoch, lambda: conversion.at_root(models.of(trainer)))

    def on_checkpoint(
        self,
        checkpoint: Any,
        _trainer: TrainerLike = None,
        _is_training: bool = True,
        *_dependence: object,
    ) -> None:
        """Store a named tuple ``(id, iterations, model_state)`` under its id."""
        checker = self._begun("on_checkpoint", RuntimeError)
        if hasattr(checkpoint, "_asdict"):
            fields = dict(checkpoint._asdict())
        else:
            fields = Checkpoint(*checkpoint)._asdict()
        if fields["id"] is None:
            fields["id"] = f"cp_{fields['iterations']}"
        name = _values.require_name(fields["id"])
        if any(_ranking.claims(ranking, name) for ranking in self._tracked):
            raise ValueError(f"The id {name!r} belongs to track_best. Choose another.")
        if self.only_best_states:
            name = name[:-2] if name.endswith("_1") else ""
        if name and self._writes and not self._no_model_saving:
            checker.set_checkpoint(**{name: fields})

    def after_proc(
        self, trainer: TrainerLike = None, _is_training: bool = True, *_dependence: object
    ) -> None:
        """Store the final weights and the last rows, and describe the run as finished."""
        self._begun("after_proc", RuntimeError)
        if self._recorder is not None and self._is_live:
            self._recorder.finish()
            if self._run_dirs is not None:
                self._run_dirs.forget()
        if self._adapter is None:
            self._close()

    def __call__(self, /, handle: Any = None, **named: Any) -> None:
        """Store values by name, as ``Checker`` does. Given the trainer, record its iteration."""
        if not named and hasattr(handle, "updater"):
            self._record(handle)
            return
        checker = self._begun("Storing a value", RuntimeError)
        if "training_info" in named and self._is_live:
            raise ValueError("The run itself writes training_info. Choose another name.")
        if self._writes:
            checker(handle, **named)
            self._own.update((name, _identity(checker._file(name))) for name in named)

    def __getitem__(self, name: str) -> Any:
        checker = self._begun("A stored value")
        # What this very object pickled is as safe as the program itself.
        with contextlib.suppress(FileNotFoundError):
            if name in self._own and self._own[name] == _identity(checker._file(name)):
                checker = Checker(checker.path, allow_pickle=True)
        return checker[name]

    def initialize(self, trainer: Trainer) -> None:
        """Prepare to record the run. The trainer calls this."""
        from chainer_ext._chainer import layout
        from chainer_ext._chainer.adapter import TrainerAdapter

        if not layout.is_running(trainer):
            self.before_proc(trainer)
            return
        adapter = self._adapter = TrainerAdapter.of(trainer, self._comm)
        self._trainer, self._start_is_pending = trainer, True
        self._epochs = EpochCounter(adapter.ranks)
        adapter.engine.join(self._epochs)
        adapter.attach(self)
        # It begins at the first safe point, as a later initializer may yet load a snapshot.
        adapter.engine.join(_Recording(self, adapter))

    def serialize(self, serializer: AbstractSerializer) -> None:
        """Save or load the folder's name and the rows not yet synced. The trainer calls this."""
        from chainer import Deserializer

        if isinstance(serializer, Deserializer):
            with contextlib.suppress(KeyError):
                text = str(serializer("state", "{}"))
                # A load that fails hands the present state back, which is no place to start from.
                self._loaded = {} if text == self._present_state() else json.loads(text)
            return
        serializer("state", json.dumps(self._loaded) if self._loaded else self._present_state())

    def finalize(self) -> None:
        """Store the last rows, and unlock the folder. The trainer calls this."""
        adapter, self._adapter, self._start_is_pending = self._adapter, None, False
        self._close()
        if adapter is not None:
            adapter.detach(self)

    def _begin(self, adapter: TrainerAdapter) -> None:
        path = adapter.ranks.broadcast(adapter.ranks.run_on_all(lambda: self.path))
        if not self._writes:
            self._checker = Checker(path)

    def _present_state(self) -> str:
        if self._recorder is None:
            return "{}"
        return json.dumps({**self._recorder.capture(), "pace": self._epochs.mark})

    def _roll_back(self, adapter: TrainerAdapter) -> None:
        def rewind() -> None:
            self._loaded = self._loaded or json.loads(self._present_state())
            if self._recorder is not None and self._is_live:
                self._recorder.keep_copy()
            self.before_proc(adapter.trainer)

        adapter.ranks.run_on_all(rewind)
        self._begin(adapter)

    def _begun(self, what: str, error: type[Exception] = ValueError) -> Checker:
        if self._start_is_pending:
            self._start_is_pending = False
            self.before_proc(self._trainer)
        if self._checker is None:
            raise error(f"{what} is not available before training has begun.")
        return self._checker

    def _record(self, trainer: Trainer) -> None:
        self._begun("Recording an iteration", RuntimeError)
        # With call_before_training there has been no update yet.
        if self._recorder is None or trainer.updater.iteration == self._recorder.start:
            return
        position = self._epochs.position()
        try:
            self.step_forward(
                {**position, **metrics.scalars(trainer.observation), **position}, trainer
            )
        except Exception as error:
            if self._adapter is None or self._adapter.ranks.size == 1:
                raise
            self._epochs.error = error
        if self._adapter is None:
            self._epochs.poll()

    def _rankings(self, recorder: Recorder) -> list[_ranking.Ranking]:
        return recorder.rank({} if self._no_model_saving else self._tracked, self.only_best_states)

    def _close(self) -> None:
        if self._recorder is not None and self._is_live:
            self._is_live = False
            self._recorder.close()


class _Recording(Member):
    """Tells a `Persist` how its trainer's run goes."""

    def __init__(self, persist: Persist, adapter: TrainerAdapter) -> None:
        self._persist, self._adapter = persist, adapter

    def begin(self) -> None:
        self._persist._begin(self._adapter)

    def results(self) -> ResultFiles | None:
        checker = self._persist._checker
        return None if checker is None else _results_in(checker)

    def after_rollback(self) -> None:
        self._persist._roll_back(self._adapter)

    def end(self, outcome: str) -> None:
        if outcome != INTERRUPTED:
            self._adapter.ranks.run_on_all(lambda: self._persist.after_proc(self._adapter.trainer))


def _results_in(checker: Checker) -> ResultFiles:
    names = [
        f"checkpoints/{name}{_values.SUFFIX}" for name in _values.names_in(checker.checkpoints.path)
    ]
    return ResultFiles(f"Persist {checker.model_name}", checker.path, [*names, "init_state.npz"])


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_ino, status.st_ctime_ns
