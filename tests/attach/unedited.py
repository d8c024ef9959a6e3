"""A training script that knows nothing of chainer-ext, unless `--manager` is given.

`--signal-at` makes it send a signal to itself, so that a test need not race with it.
"""

import argparse
import os
import signal
import time

import chainer
import chainer.functions as F
import chainer.links as L
import numpy
from chainer.training import extensions

parser = argparse.ArgumentParser()
parser.add_argument("--signal-at", type=int, help="counted over all trainers")
parser.add_argument("--kill", action="store_true")
parser.add_argument("--trainers", type=int, default=1)
parser.add_argument("--resume")
for flag in ("timed", "shuffle", "mpi", "manager", "subclass"):
    parser.add_argument(f"--{flag}", action="store_true")
args = parser.parse_args()


class Subclass(chainer.training.Trainer):
    def run(self):
        print("the subclass's run")
        super().run()


x = numpy.sin(numpy.arange(160, dtype="f")).reshape(40, 4)
if args.shuffle:
    x = numpy.random.permutation(x)
data = chainer.datasets.TupleDataset(x, x.argmax(axis=1).astype("i"))
rank = 0
if args.mpi:
    import chainermn

    comm = chainermn.create_communicator("naive")
    data, rank = chainermn.scatter_dataset(data, comm, shuffle=True), comm.rank
out = f"result_{time.time_ns()}" if args.timed else "result"
final = {"first_draw": numpy.random.rand()}

for number in range(args.trainers):
    model = L.Classifier(chainer.Sequential(L.Linear(4, 8), F.dropout, L.Linear(8, 4)))
    optimizer = chainer.optimizers.Adam()
    if args.mpi:
        optimizer = chainermn.create_multi_node_optimizer(optimizer, comm)
    optimizer.setup(model)
    updater = chainer.training.StandardUpdater(chainer.iterators.SerialIterator(data, 8), optimizer)
    trainer = (Subclass if args.subclass else chainer.training.Trainer)(
        updater, (20, "iteration"), out
    )

    def send_signal(trainer, before=20 * number):
        if before + trainer.updater.iteration == args.signal_at and not os.path.exists("signalled"):
            open("signalled", "w").close()
            os.kill(os.getpid(), signal.SIGKILL if args.kill else signal.SIGTERM)

    if rank == 0:
        trainer.extend(extensions.LogReport(trigger=(5, "iteration")))
        trainer.extend(extensions.snapshot(), trigger=(5, "iteration"))
        trainer.extend(extensions.snapshot_object(model, "model.npz"), trigger=(20, "iteration"))
        trainer.extend(send_signal, priority=-1000)
    if args.resume:
        chainer.serializers.load_npz(args.resume, trainer)
    if args.manager:
        import chainer_ext

        trainer.extend(chainer_ext.CommandsExtension(), name="steering")
        with chainer_ext.Manager("own", trainer, exit_code=75) as manager:
            manager.resume()
            trainer.run()
    else:
        trainer.run()
    final.update({f"{number}{name}": param.array for name, param in model.namedparams()})

assert os.path.isdir(out)
numpy.savez(f"final.{rank}.npz", **final)
