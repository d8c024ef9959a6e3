"""Communication between the ranks of one training. An error never leaves a rank waiting.

A run of one process uses the same calls and never imports mpi4py, which would start MPI.
"""

from __future__ import annotations

import array
import contextlib
import functools
import os
import pickle
import sys
import time
import traceback
from typing import Any, Callable, Iterator, Literal, Protocol, Sequence, TypeVar, Union

from chainer_ext._fs.lock import FolderInUseError
from chainer_ext._log import logger
from chainer_ext._store.snapshot_store import wait_for_writer

T = TypeVar("T")

_SPIN_SECONDS = 0.005
_WAIT_FOR_OTHER_FAILURES_SECONDS = 3.0
_WARN_OF_WAITING_SECONDS = 30.0
_COLLECTIVE = "_chainer_ext_on_every_rank"


class Communicator(Protocol):
    """An mpi4py communicator, or one of ChainerMN's, which wraps one."""

    @property
    def rank(self) -> int:
        """This process's number."""

    @property
    def size(self) -> int:
        """The number of processes."""


#: The ``comm`` argument. ``None`` looks for the ranks, and ``False`` means this process alone.
CommArgument = Union[Communicator, Literal[False], None]


def _nothing() -> None:
    pass


class Ranks:
    """The processes of one training. Every method but ``fail`` is called by all of them."""

    def __init__(self, comm: Any = None) -> None:
        self.rank: int = 0 if comm is None else comm.rank
        self.size: int = 1 if comm is None else comm.size
        self._finish: Callable[[], object] = _nothing  # A lambda could not be pickled.
        if self.size > 1:
            self._mpi = sys.modules["mpi4py.MPI"]
            # Our own communicators, so that our messages never meet the training's.
            self._comm = _duplicate(comm)
            self._failures = self._comm.Dup()
            self._broadcast = self._mpi.Request()

    def allreduce_max(self, requests: Sequence[int]) -> Sequence[int]:
        """Return, for each position, the largest request of any rank."""
        if self.size == 1:
            return requests
        agreed = array.array("i", requests)
        self._comm.Allreduce(self._mpi.IN_PLACE, (agreed, self._mpi.INT), self._mpi.MAX)
        return agreed

    def broadcast(self, value: T) -> T:
        """Return rank 0's value."""
        return value if self.size == 1 else self._comm.bcast(value)

    def allgather(self, value: T) -> list[T]:
        """Return every rank's value."""
        return [value] if self.size == 1 else self._comm.allgather(value)

    def gather(self, value: T) -> list[T] | None:
        """Return every rank's value on rank 0, and ``None`` on the others."""
        return [value] if self.size == 1 else self._comm.gather(value)

    def require_equal(self, value: T, error: Callable[[T, int, T], Exception]) -> None:
        """Raise ``error(rank 0's value, rank, its value)`` on all ranks if one's differs."""
        everyone = self.allgather(value)

        def compare() -> None:
            for rank, theirs in enumerate(everyone):
                if theirs != everyone[0]:
                    raise error(everyone[0], rank, theirs)

        self.run_on_all(compare)

    def require_same(self, names: list[str]) -> None:
        """Raise on every rank, where they would hang, if they attached different things."""
        self.require_equal(
            names,
            lambda first, rank, theirs: RuntimeError(
                f"Rank 0 has {first} but rank {rank} has {theirs}. Attach chainer_ext's extensions "
                "and hooks, and resume, on every rank; only rank 0 will touch the disk."
            ),
        )

    def run_on_all(self, function: Callable[[], T]) -> T:
        """Call ``function`` on each rank. If it raises on any, it raises on all."""
        if self.size == 1:
            return function()
        try:
            value = self._run_and_finish(function)
        except Exception as error:
            self.allgather(portable(error))
            mark_collective(error)
            raise
        failure: object
        for failure in self.allgather(None):
            if isinstance(failure, BaseException):
                raise mark_collective(failure)
            if failure is not None:
                raise RuntimeError(
                    "The ranks are out of step. Make each call to chainer_ext, resume() included, "
                    "on every rank; only rank 0 will touch the disk."
                )
        return value

    @contextlib.contextmanager
    def finishing_with(self, finish: Callable[[], object]) -> Iterator[None]:
        """In this block, have `run_on_all` call ``finish`` after its function, also on an error."""
        earlier, self._finish = self._finish, finish
        try:
            yield
        finally:
            self._finish = earlier

    def _run_and_finish(self, function: Callable[[], T]) -> T:
        try:
            value = function()
        except Exception:
            self._finish()
            raise
        self._finish()
        return value

    def wait_for_all(self) -> None:
        """Wait until every rank has called this, leaving the cores to those that still work."""
        if self.size > 1:
            _wait_until(self._comm.Ibarrier().Test)

    def on_root(self, function: Callable[[], T]) -> T:
        """Call ``function`` on rank 0 alone, and give its result or its exception to all."""
        value: Any = self.run_on_all(function if self.rank == 0 else lambda: None)
        return self.broadcast(value)

    def send(self, value: Any, rank: int) -> None:
        """Send a small value to a rank that calls ``receive``."""
        self._comm.send(value, rank)

    def receive(self, rank: int) -> Any:
        _wait_until(lambda: self._comm.Iprobe(rank))
        return self._comm.recv(source=rank)

    def send_bytes(self, data: memoryview, rank: int) -> None:
        """Send less than 2 GiB to a rank that calls ``receive_bytes``."""
        self._comm.Send([data, self._mpi.BYTE], rank)

    def receive_bytes(self, out: memoryview, rank: int) -> None:
        self._comm.Recv([out, self._mpi.BYTE], rank)

    def start_broadcast(self, data: memoryview) -> None:
        """Start to overwrite ``data`` with rank 0's, once the broadcast before it has finished."""
        self.finish_broadcast()
        self._broadcast = self._comm.Ibcast([data, self._mpi.BYTE])
        self._broadcast.Test()  # MPI sends nothing until it is called again.

    def finish_broadcast(self) -> None:
        """Wait until the data of the last `start_broadcast` may be used or changed."""
        self._broadcast.Wait()

    def fail(self, error: BaseException) -> None:
        """Return if every rank is failing. Otherwise print the traceback and abort the job."""
        if self.size == 1 or getattr(error, _COLLECTIVE, False):
            return
        if _completes(self._failures.Ibarrier(), _WAIT_FOR_OTHER_FAILURES_SECONDS):
            mark_collective(error)
            return
        traceback.print_exception(type(error), error, error.__traceback__)
        logger.error("Rank %d ended alone (%r), so the job is aborted.", self.rank, error)
        _abort()


def mark_collective(error: BaseException) -> BaseException:
    """Note that every rank raises this error, so that none aborts the job for failing alone."""
    vars(error)[_COLLECTIVE] = True
    return error


def find_ranks(communicator: CommArgument = None) -> Ranks:
    """Return the ranks of a communicator, else those that the launcher started.

    The first call for a communicator is made by all its ranks; later calls are local.
    """
    comm = _communicator(communicator)
    if comm is None or comm.size == 1:
        return _ALONE
    # Cached on the communicator, as MPI has room for only a few thousand duplicates.
    ranks: Ranks | None = comm.Get_attr(_cache_key())
    if ranks is None:
        ranks = Ranks(comm)
        comm.Set_attr(_cache_key(), ranks)
        sys.excepthook = functools.partial(_fail_uncaught, ranks, sys.excepthook)
    return ranks


@contextlib.contextmanager
def aborting_if_other_groups_wait(comm: Communicator) -> Iterator[None]:
    """Abort the job if the block finds its folder in use, and ``comm`` is only a part of the job.

    Groups of ranks with an optimizer each usually depend on each other, so an exception in one
    group would leave the others waiting.
    """
    try:
        yield
    except FolderInUseError as error:
        world = sys.modules["mpi4py.MPI"].COMM_WORLD
        if comm.size < world.size:
            logger.error(
                "%s\nThe optimizer's communicator has %d of the job's %d ranks, so each group of "
                "ranks was taken for a training of its own. If they train one model together, "
                "pass comm=MPI.COMM_WORLD. Otherwise give each group its own folder. The job is "
                "aborted.",
                *(error, comm.size, world.size),
            )
            _abort()
        raise


def _abort() -> None:
    wait_for_writer()
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.2)  # Launchers drop the output that they have not yet forwarded.
    sys.modules["mpi4py.MPI"].COMM_WORLD.Abort(1)


def own_rank(comm: CommArgument = None) -> int:
    """Return this process's rank, as ``find_ranks`` would, without waiting for another."""
    comm = _communicator(comm)
    return 0 if comm is None else int(comm.rank)


_ALONE = Ranks()


def _communicator(comm: CommArgument) -> Any:
    """Return the mpi4py communicator to use, or ``None`` outside MPI."""
    if comm is False:
        return None
    comm = _launched_world() if comm is None else getattr(comm, "mpi_comm", comm)
    if comm is not None and not hasattr(comm, "Idup"):
        raise TypeError(f"comm must be an mpi4py or ChainerMN communicator, not {comm!r}.")
    return comm


def _fail_uncaught(ranks: Ranks, earlier: Callable[..., object], *exc_info: Any) -> None:
    # Between two trainings, too, a rank that dies alone would leave the others waiting.
    if not sys.modules["mpi4py.MPI"].Is_finalized():
        ranks.fail(exc_info[1])
    earlier(*exc_info)


@functools.lru_cache(maxsize=None)
def _cache_key() -> int:
    return int(sys.modules["mpi4py.MPI"].Comm.Create_keyval())


def _launched_world() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_finalized():
        return None
    # The first that is set counts, as an mpiexec inside an srun step inherits the step's variables.
    names = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"]
    if "PMIX_RANK" in os.environ:
        names.append("SLURM_STEP_NUM_TASKS")
    name = next(filter(os.environ.get, names), "")
    launched = int(os.environ.get(name, 1))
    if launched == 1:
        return mpi.COMM_WORLD if mpi is not None and mpi.Is_initialized() else None
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(
            f"This process is one of {launched} MPI ranks, but mpi4py cannot be imported. "
            "Install it with `pip install mpi4py`, or pass comm=False for independent trainings."
        ) from error
    by_slurm = os.environ.get("PMIX_NAMESPACE", "").startswith("slurm")
    if MPI.COMM_WORLD.size == 1 and (by_slurm or name != "SLURM_STEP_NUM_TASKS"):
        raise RuntimeError(
            f"The launcher started {launched} ranks, but mpi4py sees one: they belong to "
            "different MPIs. Use the mpiexec of the MPI that mpi4py loads, or pass "
            "comm=False for independent trainings."
        )
    return MPI.COMM_WORLD


def _duplicate(comm: Any) -> Any:
    duplicate, request = comm.Idup()
    if not _completes(request, _WARN_OF_WAITING_SECONDS):
        logger.warning(
            "Rank %d is waiting for the other ranks. Use chainer_ext's classes on every rank, "
            "or pass comm=False for independent trainings.",
            comm.rank,
        )
        request.Wait()
    return duplicate


def _completes(request: Any, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not request.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.0005)
    return True


def _wait_until(condition: Callable[[], bool]) -> None:
    # MPI's own waits spin, which takes a core from the rank that is being waited for.
    start = time.monotonic()
    while not condition():
        if time.monotonic() - start < _SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(0.0005)


def portable(error: Exception) -> Any:
    """Return the error in a form that can be sent to another rank."""
    with contextlib.suppress(Exception):
        return pickle.loads(pickle.dumps(error))
    return RuntimeError(f"{type(error).__name__}: {error}")
