"""Aborts an MPI job of the tests whose ranks are in different collective calls of ``Ranks``.

Such a mistake would otherwise hang, or by luck pass with the value that another call sent.
``harness.mpiexec`` puts this folder on each rank's path, so Python runs this file as it starts.
"""

import functools
import importlib.machinery
import os
import sys
import time

MODULE = "chainer_ext._mpi.ranks"
# Every other public method is checked, so a new collective call needs no entry. A pipelined
# broadcast is left out, as the ranks start each piece at different points by design.
NOT_COLLECTIVE = {
    "fail",
    "finishing_with",
    "send",
    "receive",
    "send_bytes",
    "receive_bytes",
    "start_broadcast",
    "finish_broadcast",
}
# These first run a function, in which the ranks may talk. They end in calls that are checked.
COMPOSED = {"run_on_all", "on_root"}


def describe_call(name):
    """Name the outermost method of ``Ranks`` in this call, and the function that called it."""
    frame = sys._getframe(1)
    while frame.f_globals.get("__name__") in (MODULE, __name__):
        if frame.f_globals["__name__"] == MODULE:
            name = frame.f_code.co_name
        frame = frame.f_back
    return f"{name}() from {frame.f_globals.get('__name__')}.{frame.f_code.co_name}"


def require_same_call(ranks, call):
    calls = ranks.lockstep_comm.allgather(call)
    if len(set(calls)) > 1:
        lines = "".join(f"  rank {rank}: {theirs}\n" for rank, theirs in enumerate(calls))
        os.write(2, f"The ranks are in different collective calls:\n{lines}".encode())
        time.sleep(0.2)  # Launchers drop the output that they have not yet forwarded.
        sys.modules["mpi4py.MPI"].COMM_WORLD.Abort(70)


def checked(method):
    @functools.wraps(method)
    def check_and_call(ranks, *args, **kwargs):
        if ranks.size > 1:
            require_same_call(ranks, describe_call(method.__name__))
        return method(ranks, *args, **kwargs)

    return check_and_call


def add_checks(ranks_class):
    for name, method in list(vars(ranks_class).items()):
        if callable(method) and not name.startswith("_") and name not in NOT_COLLECTIVE | COMPOSED:
            setattr(ranks_class, name, checked(method))
    initialize = ranks_class.__init__

    def initialize_with_own_communicator(ranks, comm=None):
        initialize(ranks, comm)
        if ranks.size > 1:
            ranks.lockstep_comm = comm.Dup()

    ranks_class.__init__ = initialize_with_own_communicator


class Finder:
    """Adds the checks as soon as the module has been imported."""

    def find_spec(self, name, path=None, target=None):
        if name != MODULE:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_add_checks(module):
            execute(module)
            add_checks(module.Ranks)

        spec.loader.exec_module = execute_and_add_checks
        return spec


sys.meta_path.insert(0, Finder())
