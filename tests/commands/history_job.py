"""One launch of a random history: ``job.py``'s training, with the mishaps that a plan lists."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import numpy

sys.path.append(str(Path(__file__).parents[1]))

import chainer_ext
import job


def launch(cwd, plan):
    """``plan`` has ``style``, ``start``, ``events`` by update of this launch, and ``kill_in``."""
    os.chdir(cwd)
    trainer = job.build("result", style=plan["style"], epochs=3)
    rank = 0 if plan["style"] == "alone" else sys.modules["mpi4py.MPI"].COMM_WORLD.rank
    counts = {"updates": 0, "calls": 0}

    def act(trainer):
        counts["updates"] += 1
        for update, action in plan["events"]:
            if update == counts["updates"] and rank == 0:
                if action.startswith("SIG"):
                    os.kill(os.getpid(), getattr(signal, action))
                else:
                    append("result/commands", action)

    def dying(real):
        def call(*args, **kwargs):
            counts["calls"] += 1
            if counts["calls"] == plan["kill_in"]:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **kwargs)

        return call

    if plan["kill_in"] and rank == 0:
        for name in ("fsync", "replace", "link", "remove"):
            setattr(os, name, dying(getattr(os, name)))
    receivers = {"mark": lambda trainer, body: append(f"marks.{rank}", body)}
    trainer.extend(act, priority=1000)
    trainer.extend(chainer_ext.CommandsExtension(receivers=receivers))
    trainer.extend(chainer_ext.Persist("result/model"))
    numbered = chainer_ext.Snapshotter("result/numbered", "all", keep_last=2, unit="iteration")
    trainer.extend(numbered, trigger=(7, "iteration"))
    manager = chainer_ext.Manager("job", trainer, trigger=(4, "iteration"), keep=3)
    with contextlib.suppress(InterruptedError), manager:
        if plan["start"] != "forget":
            manager.resume(plan["start"])
        trainer.run()
        numpy.savez(f"final.{rank}.npz", **job.fingerprint(trainer))


def append(path, line):
    with open(path, "a") as file:
        file.write(f"{line}\n")


if __name__ == "__main__":
    launch(".", json.loads(sys.argv[1]))
