"""One launch of a random history: ``job.py``'s training, with the mishaps that a plan lists."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import numpy
from chainer import training

sys.path.insert(0, str(Path(__file__).parents[1]))

import chainer_ext
import job
import rig
from chainer_ext._mirror.ownership import OtherRunError

ON_NAN = ["rollback", "set beta2*=0.9"]
STEPS = 30


def launch(cwd, plan):
    """Run what ``plan`` says.

    It has ``loop``, ``style``, ``mirror``, ``nan_at``, ``start``, ``kill_in``, and ``events`` by
    update of this launch.
    """
    os.chdir(cwd)
    trainer = job.build("result", style=plan["style"], epochs=3)
    rank = 0 if plan["style"] == "alone" else sys.modules["mpi4py.MPI"].COMM_WORLD.rank
    updates, calls, main = rig.Seen(), rig.Seen(), rig.optimizer(trainer)

    def act(iteration):
        updates.append(iteration)
        if iteration == plan["nan_at"] and main.beta2 > 0.99:
            main.target.predictor.l2.b.array[0] = numpy.nan
        for update, action in plan["events"]:
            if update == len(updates) and rank == 0:
                if action.startswith("SIG"):
                    os.kill(os.getpid(), getattr(signal, action))
                else:
                    append("result/commands", action)

    def dying(real):
        def call(*args, **kwargs):
            calls.append(None)
            if len(calls) == plan["kill_in"]:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **kwargs)

        return call

    def resume(owner):
        if plan["start"] != "forget":
            owner.resume(plan["start"])

    if plan["kill_in"] and rank == 0:
        for name in ("fsync", "replace", "link", "remove"):
            setattr(os, name, dying(getattr(os, name)))
    steering = {
        "receivers": {"mark": lambda subject, body: append(f"marks.{rank}", body)},
        "on_nan": ON_NAN if plan["nan_at"] else None,
    }
    # A fresh start on an empty disk must not take the mirror of the run that was there.
    refusals = [OtherRunError] if plan["start"] == "forget" else []
    with contextlib.suppress(InterruptedError, SystemExit, *refusals):
        LOOPS[plan["loop"]](trainer, rank, act, resume, steering, plan["mirror"])
        numpy.savez(f"final.{rank}.npz", **job.fingerprint(trainer))


def managed(trainer, rank, act, resume, steering, mirror):
    trainer.extend(lambda trainer: act(trainer.updater.iteration), name="act", priority=1000)
    trainer.extend(chainer_ext.CommandsExtension(**steering))
    trainer.extend(chainer_ext.Persist("result/model"))
    if rank == 0:
        best = training.extensions.snapshot_object(rig.model_of(trainer), "best.npz")
        trainer.extend(
            best, trigger=training.triggers.MinValueTrigger("main/loss", (3, "iteration"))
        )
    numbered = chainer_ext.Snapshotter("result/numbered", "all", keep_last=2, unit="iteration")
    trainer.extend(numbered, trigger=(7, "iteration"))
    options = {"trigger": (4, "iteration"), "keep": 3, "mirror": mirror}
    with chainer_ext.Manager("job", trainer, **options) as manager:
        resume(manager)
        trainer.run()


def objects_of(updater):
    optimizers = updater.get_all_optimizers()
    return {**optimizers, **{f"{name}_model": it.target for name, it in optimizers.items()}}


def plain(trainer, rank, act, resume, steering, mirror):
    updater = trainer.updater
    with chainer_ext.Run(
        "result", trigger=(4, "iteration"), keep=3, mirror=mirror, on_nan=steering["on_nan"]
    ) as run:
        run.track(**objects_of(updater), batches=updater.get_iterator("main"))
        resume(run)
        while run.iteration < STEPS and not run.stopped:
            updater.update_core()
            act(run.iteration + 1)
            run.step()
    updater.iteration = run.iteration


def hooked(trainer, rank, act, resume, steering, mirror):
    updater = trainer.updater
    main, batches = updater.get_optimizer("main"), updater.get_iterator("main")

    class Iterator(chainer_ext.PyHookedModelIterator):
        def step_ops(self):
            return self.step

        def step(self, model, x, t):
            main.update(model, x, t)
            act(self.get_global_step() + 1)
            return 0

    splits = {"train": batches.dataset, "validation": batches.dataset}
    loop = Iterator({"num_steps": STEPS}, "result", main.target, splits)
    snapshots = chainer_ext.SnapshotHook(loop, "result", objects_of(updater), 4, mirror=mirror)
    loop.hooks += [chainer_ext.ExpandHook(["train"], 1), snapshots]
    loop.hooks.append(chainer_ext.CommandsHook(loop, "result", on_nan=steering["on_nan"]))
    loop.hooks[-1].add_receiver("mark", steering["receivers"]["mark"])
    resume(snapshots)
    loop.iterate({"train": batches})
    updater.iteration = loop.get_global_step()


LOOPS = {loop.__name__: loop for loop in (managed, plain, hooked)}


def append(path, line):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "a") as file:
        file.write(f"{line}\n")


if __name__ == "__main__":
    launch(".", json.loads(sys.argv[1]))
