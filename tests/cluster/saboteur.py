"""A plugin for ``job.py`` that makes things go wrong inside a rank.

The option ``sabotage`` lists ``[iteration, rank or None, function of this file, *arguments]``.
Iteration 0 is the set-up, before there is a Manager.
"""

import ctypes
import errno
import fcntl
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

import chainer

from chainer_ext._engine import clocks
from chainer_ext._npz import background, parallel
from chainer_ext._store import memory

# The calls of a commit that replaces a snapshot, in their order.
COMMIT_CALLS = ["flock", "fsync", "link", "replace", "unlink", "replace", "fsync"]


def attach(trainer, options):
    mpi = sys.modules.get("mpi4py.MPI")
    rank = mpi.COMM_WORLD.rank if mpi else 0
    if rank == 0:  # Chainer's own log would be the first to die of a bad disk.
        trainer.get_extension("LogReport")._log_name = None

    def strike(trainer):
        for iteration, who, name, *arguments in options.get("sabotage", ()):
            if iteration == trainer.updater.iteration and who in (None, rank):
                background.wait()  # So that it is known which save is hit.
                globals()[name](trainer, *arguments)

    def stir(trainer):  # Or a resume that did not load the ballast would pass.
        trainer.updater.get_optimizer("side").target.ballast[::1024] += trainer.updater.iteration

    if options["ballast"]:
        trainer.extend(stir)
    strike(trainer)
    trainer.extend(strike, priority=999)


def _signal_self(name):
    os.kill(os.getpid(), getattr(signal, name))


def _around(module, name, before=lambda: None, after=lambda: None):
    real = getattr(module, name)

    def wrapped(*args, **kwargs):
        before()
        result = real(*args, **kwargs)
        after()
        return result

    setattr(module, name, wrapped)


def _failing(number):
    def fail(*args):
        raise OSError(number, os.strerror(number))

    return fail


def die_in_commit(trainer, step):
    """Die before this one of ``COMMIT_CALLS``, or after the last."""
    steps = itertools.count()

    def before(name):
        if "heartbeat" in threading.current_thread().name:  # It commits a file of its own.
            return
        # The commit starts with its flock. Before it, an older snapshot gets its second name.
        before.begun |= name == "flock"
        if not before.begun:
            return
        reached = next(steps)
        assert COMMIT_CALLS[reached] == name, "A commit has other steps now."
        if reached == step:
            _signal_self("SIGKILL")
        before.last = reached == len(COMMIT_CALLS) - 1

    before.begun = before.last = False
    for name in set(COMMIT_CALLS):
        module = fcntl if name == "flock" else os
        _around(
            module,
            name,
            lambda name=name: before(name),
            lambda: before.last and _signal_self("SIGKILL"),
        )


def die_in_write(trainer, size):
    """Have the kernel end this process as a file grows past ``size``."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def refresh_always(trainer, seconds_between_saves=600):
    """Have the trigger "auto" refresh the state in memory at every safe point."""
    clocks.SHORTEST_SECONDS = seconds_between_saves
    clocks.RefreshTimer.is_due = lambda timer: background.wait() is None


def meet(trainer):
    if "mpi4py.MPI" in sys.modules:
        sys.modules["mpi4py.MPI"].COMM_WORLD.Barrier()


def die(trainer, how="kill"):
    """Die now, or within the next refresh: half-way through its copy, or at its checksum."""

    def copy_half(work, items, nbytes):
        for item in items[: len(items) // 2]:
            work(item)
        _signal_self("SIGKILL")

    if how == "copy":
        parallel.for_each = copy_half
    elif how == "checksum":
        _around(memory, "_checksum", after=lambda: _signal_self("SIGKILL"))
    elif how == "raise":
        raise ZeroDivisionError("the job's own bug")
    else:
        _signal_self("SIGKILL")


def full(trainer):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8k", "full", trainer.out], check=True)


def read_only(trainer):
    subprocess.run(["mount", "--bind", "-o", "ro", trainer.out, trainer.out], check=True)


def unmount(trainer):
    subprocess.run(["umount", "--lazy", trainer.out], check=True)


def failing_fsync(trainer):
    trainer.fsync, os.fsync = os.fsync, _failing(errno.EIO)


def repair_fsync(trainer):
    os.fsync = trainer.fsync


def slow_disk(trainer):
    """Make the next save take longer than Open MPI waits after a SIGTERM."""
    pauses = iter([1.2])
    _around(os, "fsync", before=lambda: time.sleep(next(pauses, 0)))


def remove_folder(trainer):
    shutil.rmtree(trainer.out)


def unplug(trainer):
    """Leave a link to nowhere in the folder's place, as a lost mount does."""
    os.rename(trainer.out, "unplugged")
    os.symlink("nowhere/result", trainer.out)


def plug_in(trainer):
    os.remove(trainer.out)
    os.rename("unplugged", trainer.out)


def no_locks(trainer):
    fcntl.lockf = fcntl.flock = _failing(errno.ENOLCK)


def no_truncate(trainer):
    os.truncate = os.ftruncate = _failing(errno.EIO)


def other_machine(trainer):
    system, _, *rest = os.uname()
    os.uname = lambda: os.uname_result([system, "elsewhere", *rest])


def stall(trainer):
    os.write(1, b"waiting\n")
    while not os.path.exists("go"):
        time.sleep(0.005)


def hang_once(trainer, how):
    """Hang for good in the first launch, and pass in the next."""
    if os.path.exists("hung"):
        return
    open("hung", "w").close()
    if how == "stop":
        _signal_self("SIGSTOP")
    while True:
        (ctypes.PyDLL(None) if how == "gil" else time).sleep(600)  # PyDLL keeps the GIL.


def await_signal(trainer):
    watch = signal.getsignal(signal.SIGTERM).__self__
    os.write(1, b"waiting\n")
    while not watch.received:
        time.sleep(0.005)


def signal_in_resume(trainer, name):
    link = trainer.updater.get_optimizer("side").target
    serialize = link.serialize

    def signalling(serializer):
        if isinstance(serializer, chainer.Deserializer):
            _signal_self(name)
        serialize(serializer)

    link.serialize = signalling


def signal_in_evaluation(trainer, name):
    trainer.get_extension("validation").eval_hook = lambda evaluator: _signal_self(name)


def stall_in_evaluation(trainer):
    trainer.get_extension("validation").eval_hook = stall


def signal_in_save(trainer, name):
    _around(os, "fsync", before=lambda: _signal_self(name))


def freeze(trainer, frozen):
    layer = trainer.updater.get_optimizer("main").target.predictor.l1
    (layer.disable_update if frozen else layer.enable_update)()


def stop_at(trainer, iteration):
    trainer.stop_trigger = chainer.training.IntervalTrigger(iteration, "iteration")
