"""Runs one of the loops of ``loops.py`` as a process, for ``test_processes.py``.

python loop_job.py '{"loop": "manager", "wait_at": [4]}'
"""

import json
import os
import sys
import time

import numpy

from chainer_ext._compat import require_chainer

require_chainer()

from loops import LOOPS, Training  # noqa: E402

OPTIONS = {"mpi": False, "wait_at": [], "delay": 0, "limit": {}, **json.loads(sys.argv[1])}


def after_step(step):
    if rank == 0:
        os.write(1, f"step {step}\n".encode())
    time.sleep(OPTIONS["delay"])
    while step in OPTIONS["wait_at"] and not os.path.exists(f"go.{step}"):
        time.sleep(0.002)


rank, comm = 0, None
if OPTIONS["mpi"]:
    import chainermn

    comm = chainermn.create_communicator("naive")
    rank = comm.rank
os.write(1, f"pid {rank} {os.getpid()}\n".encode())
training = Training(steps=20, comm=comm)
LOOPS[OPTIONS["loop"]].run(training, "result", after_step, **OPTIONS["limit"])
optimizer = training.optimizer
numpy.savez(f"final.{rank}.npz", w=training.model.w.array, lr=optimizer.lr, t=optimizer.t)
