"""What each rank tells ``chainer-ext run --hang-timeout`` about its progress.

A stuck process cannot be trusted to notice that it is stuck, so the judging is done by the
launcher, in ``_launch/hang_detector.py``. Here a thread only writes a small `RankStatus` file a few
times per timeout. Without ``--hang-timeout`` there is no thread and no file.

The counters belong to the process, so a training inside another's extension is progress too.
"""

from __future__ import annotations

import contextlib
import faulthandler
import itertools
import json
import linecache
import os
import re
import signal
import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, Iterator, NamedTuple

from chainer_ext._engine import launcher_events
from chainer_ext._fs import atomic

if TYPE_CHECKING:
    from chainer_ext._mpi.ranks import Ranks

#: Holds the seconds between two reports, a space, and the folder that takes them.
VARIABLE = "CHAINER_EXT_PROGRESS"
STATUS_SUFFIX, STACK_SUFFIX = ".json", ".stack"
#: Makes a rank write its stacks, even while it holds the GIL. No launcher or scheduler sends it.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGPROF)

_MPI_MODULES = ("chainermn.communicators.", "mpi4py.", "chainer_ext._mpi.ranks")
_MPI_CALL = re.compile(r"\.(all_?(reduce|gather|toall)|barrier|bcast|gather|scatter|recv)", re.I)
_WRITING_MODULE = "chainer_ext._npz.writer"
# A save may wait for a thread that is in one of these.
_SAVING_MODULES = ("chainer_ext._npz.", "chainer_ext._mirror.")

steps = 0  #: The engine counts each arrival at a safe point here.
_saves = _excuses = 0
_reporting = False


class RankStatus(NamedTuple):
    """One report of one rank.

    Attributes:
        training: The process name of rank 0, which tells independent trainings apart.
        size: The number of ranks in the training.
        beat: Grows with each report. It stands still if the process is stopped or holds the GIL.
        steps: How often this process has arrived at a safe point.
        saved_bytes: Changes for as long as a save reads or writes.
        is_excused: Whether it is inside `excused`.
        waiting: Whether the training's thread is in a call that waits for other ranks.
        where: The file and line at which that thread is.
    """

    training: str
    rank: int
    size: int
    beat: int
    steps: int
    saved_bytes: int
    is_excused: bool
    waiting: bool
    where: str


@contextlib.contextmanager
def saving() -> Iterator[None]:
    """Mark a save, which is no hang for as long as it goes on reading or writing."""
    global _saves
    _saves += 1
    try:
        yield
    finally:
        _saves -= 1


@contextlib.contextmanager
def excused() -> Iterator[None]:
    """Mark what is no hang however long it takes: a restore, or a wait with its own deadlines."""
    global _excuses
    _excuses += 1
    try:
        yield
    finally:
        _excuses -= 1


@contextlib.contextmanager
def reporting(ranks: Ranks) -> Iterator[None]:
    """Report this rank's progress during the block, if the launcher asks. All ranks call it."""
    global _reporting
    name = launcher_events.process_name()
    # From rank 0, because Open MPI passes no variables on to other machines.
    training, setting = ranks.broadcast((name, os.environ.get(VARIABLE)))
    interval, _, folder = (setting or "").partition(" ")
    if _reporting or not os.path.isdir(folder):
        yield
        return
    path, done = os.path.join(folder, name), threading.Event()
    training_thread = threading.get_ident()

    def report() -> None:
        saved_bytes = 0
        for beat in itertools.count():
            frames = sys._current_frames()
            # A background write, or `save_npz`, is a save too.
            if _saves or any(_is_in(frame, _WRITING_MODULE) for frame in frames.values()):
                counted = _bytes_moved(frames, training_thread)
                saved_bytes = beat if counted is None else counted
            waiting, where = _locate(frames.get(training_thread))
            del frames  # They would keep the training's arrays alive.
            status = RankStatus(
                training,
                ranks.rank,
                ranks.size,
                beat,
                steps,
                saved_bytes,
                _excuses > 0,
                waiting,
                where,
            )
            with contextlib.suppress(OSError):
                data = json.dumps(status._asdict()).encode()
                atomic.write_bytes(path + STATUS_SUFFIX, data, durable=False)
            if done.wait(float(interval)):
                break
        with contextlib.suppress(OSError):
            os.remove(path + STATUS_SUFFIX)

    thread = threading.Thread(target=report, name="chainer_ext progress", daemon=True)
    with open(path + STACK_SUFFIX, "wb") as stacks:
        faulthandler.register(STACK_SIGNAL, stacks)
        _reporting = True
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            _reporting = False
            faulthandler.unregister(STACK_SIGNAL)


def _is_in(frame: FrameType | None, modules: str | tuple[str, ...]) -> bool:
    """Whether a thread is inside a module whose name starts like this."""
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(modules):
        frame = frame.f_back
    return frame is not None


def _bytes_moved(frames: dict[int, FrameType], training_thread: int) -> int | None:
    """Return what the saving threads have read and written, or ``None`` if Linux does not say.

    The process's own count would not do, as the heartbeat writes during a hang too.
    """
    total = 0
    for thread in threading.enumerate():
        frame = frames.get(thread.ident or 0)
        if thread.ident == training_thread or _is_in(frame, _SAVING_MODULES):
            try:
                with open(f"/proc/self/task/{thread.native_id}/io") as file:
                    total += sum(map(int, re.findall(r"[rw]char: (\d+)", file.read())))
            except OSError:
                return None
    return total


def _locate(frame: FrameType | None) -> tuple[bool, str]:
    """Return whether a thread seems to wait for other ranks, and its file and line."""
    if frame is None:
        return False, "an unknown line"
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    in_mpi = str(frame.f_globals.get("__name__")).startswith(_MPI_MODULES)
    # mpi4py is compiled and has no frames, so a direct call shows only in the caller's source.
    return in_mpi or bool(_MPI_CALL.search(linecache.getline(file, line))), f"{file}:{line}"
