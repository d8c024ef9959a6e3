"""The public class. It needs Chainer only once it meets a trainer."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from typing import TYPE_CHECKING, Any, Callable, Iterator, Mapping, NamedTuple

from chainer_ext._chainer import conversion, metrics
from chainer_ext._engine.resuming import Request
from chainer_ext._fs import atomic, scratch
from chainer_ext._fs.files import local_path
from chainer_ext._log import logger
from chainer_ext._mpi import snapshots
from chainer_ext._mpi.ranks import CommArgument, Ranks, own_rank
from chainer_ext._npz.arrays import is_finite
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._store import catalog, tree
from chainer_ext._store.params import pack
from chainer_ext._store.record import Record
from chainer_ext._store.retention import Best, require_count
from chainer_ext._store.snapshot_store import SnapshotStore
from chainer_ext.snapshotter import _finding, _loading
from chainer_ext.snapshotter._numbered import NumberedSnapshots
from chainer_ext.snapshotter._trainer_policy import TrainerPolicy

if TYPE_CHECKING:
    from chainer.training import Trainer


class SnapshotConfig(NamedTuple):
    """The first three arguments of a Snapshotter, as in ``Snapshotter(*config)``."""

    snapshot_dir: Any
    snapshot_mode: str
    snapshot_gap: int


class Snapshotter:
    """Keeps a numbered history of a run, as ``itr_N.npz`` and ``params.npz``.

    Call ``save_itr_params`` from a loop of your own, or pass it to ``trainer.extend`` to save
    the trainer. A kill never leaves a half-written file.

    Args:
        snapshot_dir: The folder, which is created. The default is ``data/local/experiment``.
        snapshot_mode: ``all``, ``last``, ``gap``, ``gap_and_last``, ``gap_overwrite`` or ``none``.
        snapshot_gap: The ``gap`` modes save the multiples of this.
        keep_last: Keep only this many of the latest ``itr_N.npz``, besides the best.
        keep_best: A metric, ``"min"`` or ``"max"``, and how many of the best to keep. Without
            ``keep_last``, the newest file is kept too.
        unit: What ``itr`` counts in a trainer: ``"epoch"`` or ``"iteration"``.
        background: Return once the state is copied. A write that fails is then a warning.
        comm: An mpi4py or ChainerMN communicator, whose rank 0 alone writes.
    """

    default_name = "Snapshotter"

    def __init__(
        self,
        snapshot_dir: str | os.PathLike[str] | None = None,
        snapshot_mode: str = "last",
        snapshot_gap: int = 1,
        *,
        keep_last: int | None = None,
        keep_best: tuple[str, str, int] | None = None,
        unit: str = "epoch",
        background: bool = False,
        comm: CommArgument = None,
    ) -> None:
        if snapshot_mode in ("gap", "gap_and_last", "gap_overwrite"):
            least = 2 if snapshot_mode == "gap_overwrite" else 1
            require_count(f"In mode {snapshot_mode!r}, snapshot_gap", snapshot_gap, least)
        if keep_best is not None and not (
            isinstance(keep_best, (tuple, list)) and len(keep_best) == 3
        ):
            raise ValueError(f"keep_best must be like ('main/loss', 'min', 2), not {keep_best!r}.")
        best = None if keep_best is None else Best(*keep_best)
        if keep_last is not None:
            require_count("keep_last", keep_last, 0 if best else 1)
        if (keep_last or best) and snapshot_mode in ("last", "gap_overwrite"):
            raise ValueError(
                f"Mode {snapshot_mode!r} writes only params.npz, so keep_last and keep_best have "
                "nothing to choose from. Use the mode 'all', 'gap' or 'gap_and_last'."
            )
        if unit not in ("epoch", "iteration"):
            raise ValueError(f"unit must be 'epoch' or 'iteration', not {unit!r}.")
        if snapshot_dir is None:
            snapshot_dir = os.path.join(os.getcwd(), "data", "local", "experiment")
        self.trigger = 1, unit
        self._config = SnapshotConfig(snapshot_dir, snapshot_mode, snapshot_gap)
        folder = scratch.redirect(local_path(snapshot_dir))
        self._series = NumberedSnapshots(
            SnapshotStore(folder), snapshot_mode, snapshot_gap, keep_last, best
        )
        self._unit = unit
        consequence = "in params, so keep_best has nothing to rank"
        self._warning = metrics.MissingMetricWarning(best.metric, consequence) if best else None
        self._background = background
        self._comm = comm
        self._policy: TrainerPolicy | None = None
        self._last_itr: int | None = None
        self._weights: set[str] = set()
        if own_rank(comm) == 0:
            atomic.make_folder(folder)

    @property
    def snapshot_dir(self) -> Any:
        """The folder, as it was given."""
        return self._config.snapshot_dir

    @property
    def snapshot_mode(self) -> str:
        """Which files a save writes."""
        return self._config.snapshot_mode

    @property
    def snapshot_gap(self) -> int:
        """The distance between saves in the ``gap`` modes."""
        return self._config.snapshot_gap

    def save_itr_params(self, itr: int, params: Any) -> None:
        """Save ``params`` if the mode asks for this ``itr``. It never waits for another rank.

        Args:
            itr: The number to save under.
            params: Any value. ``keep_best`` looks for its metric here, by key or by a path of keys.
        """
        itr, series = _whole(itr), self._series
        if not series.names(0):
            return
        before, self._last_itr = self._last_itr, itr
        rank, is_first = own_rank(self._comm), before is None
        if is_first and rank == 0:
            atomic.sweep(series.store.directory)
        if is_first and rank == 1 and self._comm is None:
            logger.info(
                "Only rank 0's params are saved. For each rank's own, give each a folder and "
                "pass comm=MPI.COMM_SELF."
            )
        if rank > 0:
            return
        if before is None or itr < before:
            series.set_aside_from(itr)
        scores = self._scores(params, series.names(itr))
        if names := series.names(itr, scores):
            arrays = pack(params, conversion.state_of)
            options = series.options(itr, names, scores)
            snapshots.save(
                Ranks(),
                series.store,
                arrays,
                Record("params", itr, reason=f"itr {itr}", notes={"itr": itr, "metrics": scores}),
                options._replace(
                    in_background=self._background, is_weight=self._is_weight(params, arrays)
                ),
            )

    def load(
        self,
        load_dir: str | os.PathLike[str],
        itr: int | str = "last",
        *,
        into: Any = None,
        allow_pickle: bool = False,
    ) -> Any:
        """Return what was saved. A link, optimizer or trainer comes back as a dict of arrays.

        Args:
            load_dir: The folder to read.
            itr: A number, or ``"last"`` or ``"first"``, which pass over damaged files.
            into: Objects to restore in place, under their keys in ``params``, such as
                ``{"model": model}``. They take the place of their arrays in the result.
            allow_pickle: Load pickled objects and garage's ``.pkl`` files, which can run any code.

        Raises:
            FileNotFoundError: If there is no such snapshot.
            SnapshotError: If it is damaged, needs ``allow_pickle`` or does not fit ``into``, which
                is then unchanged.
        """
        return _loading.load(os.fspath(load_dir), _finding.parse(itr), into, allow_pickle)

    def restore(
        self,
        trainer: Trainer,
        itr: int | str = "last",
        *,
        allow_pickle: bool = False,
        accept_changes: bool = False,
    ) -> bool:
        """Resume a trainer exactly. Call it on every rank, after attaching the other extensions.

        ``allow_pickle`` and ``accept_changes`` are as for :meth:`Manager.resume`.

        Returns:
            Whether there was a snapshot. A number that is missing raises ``FileNotFoundError``.
        """
        from chainer_ext._chainer.adapter import TrainerAdapter

        find = functools.partial(self._find_trainer, _finding.parse(itr))
        request = Request(allow_pickle, False, accept_changes, itr != "last", method="restore")
        adapter = TrainerAdapter.of(trainer, self._comm)
        policy = TrainerPolicy(adapter, self._series, self._unit, self._background)
        policy.is_on = self.snapshot_mode != "none"
        return adapter.resume(find, request, policy) is not None

    def initialize(self, trainer: Trainer) -> None:
        """Prepare to save the trainer. The trainer calls this."""
        from chainer_ext._chainer import layout
        from chainer_ext._chainer.adapter import TrainerAdapter

        adapter = TrainerAdapter.of(trainer, self._comm)
        if self._policy is None or self._policy.adapter is not adapter:
            self._policy = TrainerPolicy(adapter, self._series, self._unit, self._background)
        # An invalid mode is refused here, and not after the first epoch.
        if adapter.ranks.run_on_all(lambda: self._series.names(0)) and adapter.in_loop:
            entries = layout.extension_entries(trainer).values()
            adapter.attach(self, self._series.store.directory)
            self._policy.attach(next((e.trigger for e in entries if e.extension is self), None))

    def __call__(self, trainer: Trainer) -> None:
        """Save the trainer once this iteration's extensions have run, or now if it is idle."""
        if self._policy is None or self._policy.adapter.trainer is not trainer:
            self.initialize(trainer)
        assert self._policy is not None
        self._policy.request_save()

    def finalize(self) -> None:
        """Wait for any background write, and unlock the folder. The trainer calls this."""
        if self._policy is not None:
            self._policy.adapter.detach(self)

    def _find_trainer(self, itr: int | str) -> str | list[catalog.SnapshotFile]:
        entries = _finding.candidates(self._series.store.directory, itr)
        usable = [e for e in entries if e.problem or (e.record and e.record.kind == "trainer")]
        if isinstance(itr, int) and not entries[0].path.endswith(".pkl"):
            return entries[0].path
        if entries and not usable:
            raise SnapshotError(
                f"{entries[0].path} holds params, not a trainer that this extension saved. "
                "Read it with load()."
            )
        return usable

    def _is_weight(self, params: Any, arrays: Mapping[str, Any]) -> Callable[[str], bool]:
        """The weights are those of the links or, with no link, the arrays that were once finite."""
        leaves = _leaves(params, "", 4)
        links = {f"{path}/".lstrip("/"): it for path, it in leaves if conversion.is_link(it)}
        if links:
            return set(conversion.weights_of(links)).__contains__
        unknown = (key for key in arrays.keys() - self._weights if arrays[key].size > 1)
        self._weights = self._weights.union(key for key in unknown if is_finite(arrays[key]))
        return self._weights.__contains__

    def _scores(self, params: Any, is_saved: object) -> dict[str, float]:
        best = self._series.best
        if best is None or self._warning is None:
            return {}
        seen = metrics.scalars(dict(_leaves(params, "", best.metric.count("/") + 3)))
        if is_saved and not self._series.has_scores:
            self._warning.see(seen)
            self._warning.conclude()
        score = float(seen.get(best.metric, math.nan))
        return {} if math.isnan(score) else {best.metric: score}


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        yield path, value
    elif depth:
        for key, item in value.items():
            yield from _leaves(item, tree.join(path, key), depth - 1)


def _whole(itr: Any) -> int:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if int(itr) == itr:
            return int(itr)
    raise TypeError(f"itr must be an integer, not {itr!r}. It comes first, then params.")
