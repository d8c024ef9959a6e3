"""Brings the state that is held in memory to the folder, when the training dies.

The keeper is a shell in a session of its own, which has the memory's files open and waits on a
pipe. If the pipe closes, the training has died. The shell then becomes this module, which writes
an ordinary snapshot under the dead job's lease, and exits.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import weakref

from chainer_ext._engine import launcher_events
from chainer_ext._fs import lock
from chainer_ext._log import logger
from chainer_ext._store import memory, snapshot_store
from chainer_ext._store.record import CRASH
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore

# A scheduler signals all of a job's processes before it kills them.
_SCRIPT = 'trap "" HUP INT QUIT TERM USR1 USR2; read -r _; exec "$@"'
# Noted now, as it may be relative to a working directory that changes.
_PACKAGE_FOLDER = os.path.abspath(os.path.join(__file__, os.pardir, os.pardir, os.pardir))

_keepers: weakref.WeakSet[Keeper] = weakref.WeakSet()


class Keeper:
    """The shared memory of one folder, and the process that stands by. Get it with `start`."""

    def __init__(self, folder: str, token: str) -> None:
        self.memory = memory.SharedMemory()
        self._pid = os.getpid()
        # With -S it runs none of the start-up hooks that were meant for the training.
        command = [sys.executable, "-S", "-m", lock.KEEPER_MODULE, folder, token]
        try:
            with lock.keepers_mark(token) as mark:
                self._process = subprocess.Popen(
                    ["/bin/sh", "-c", _SCRIPT, "sh", *command, *map(str, self.memory.descriptors)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    bufsize=0,
                    cwd="/",
                    env=_environment(),
                    pass_fds=(*self.memory.descriptors, mark.fileno()),
                    start_new_session=True,
                )
        except BaseException:
            self.memory.close()
            raise
        _keepers.add(self)

    @classmethod
    def start(cls, directory: str) -> Keeper | None:
        """Return a keeper for a folder that we hold, or ``None`` if none can be had."""
        token = lock.token_of(directory)
        with contextlib.suppress(OSError):
            return cls(os.path.realpath(directory), token) if token else None
        return None

    def is_ready(self) -> bool:
        return self.memory.is_usable and self._process.poll() is None

    def close(self) -> str | None:
        """Write the state if the folder lacks it, and end the keeper. Returns the file's path."""
        if os.getpid() != self._pid:
            return None
        _keepers.discard(self)
        with contextlib.closing(self.memory), self._process:
            try:
                snapshot_store.release_buffer()
                return commit(*self.memory.descriptors)
            except OSError as error:
                logger.warning("The state in memory could not be saved (%s).", error)
                return None
            finally:
                self._process.kill()


def commit(buffer_descriptor: int, index_descriptor: int) -> str | None:
    """Write the published state, unless its folder has one as new. Returns the file's path."""
    state = memory.read(buffer_descriptor, index_descriptor)
    if state is None:
        return None
    store, record = SnapshotStore(state.folder), state.record._replace(reason=CRASH)
    saved = [file.record for file in store.newest_first() if file.record]
    if any(other.kind == record.kind and other.order >= record.order for other in saved):
        return None
    options = SaveOptions(
        state.name, previous=state.previous, older=state.older, is_weight=state.weights.__contains__
    )
    store.write(state.arrays, record, options)
    path = store.path(state.name)
    launcher_events.emit(f"saved {record.iteration} {path}")
    logger.info("Saved %s, at iteration %d, from memory.", path, record.iteration)
    return path


def _environment() -> dict[str, str]:
    """Return variables with which the keeper finds its modules where this process found them."""
    folders = [os.path.abspath(folder) for folder in sys.path]
    if _PACKAGE_FOLDER not in folders:
        folders.insert(0, _PACKAGE_FOLDER)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(folders), "OPENBLAS_NUM_THREADS": "1"}


def _close_pipes() -> None:
    """In a forked child, whose copy of a pipe would hide the training's death."""
    for keeper in list(_keepers):
        assert keeper._process.stdin is not None
        keeper._process.stdin.close()
    _keepers.clear()


def _main(folder: str, token: str, *numbers: str) -> None:
    descriptors = [int(number) for number in numbers]
    try:
        with lock.inherit(folder, token):
            commit(*descriptors)
    finally:
        for descriptor in descriptors:  # The training's orphaned workers may have them open too.
            os.ftruncate(descriptor, 0)


os.register_at_fork(after_in_child=_close_pipes)

if __name__ == "__main__":
    _main(*sys.argv[1:])
