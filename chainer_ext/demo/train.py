"""Trains a small network on handwritten digits. Copy this file to start a training of your own.

    python train.py --out result
    mpiexec -n 2 python train.py --out result

Stop it with Ctrl-C or SIGUSR1, and start it again to go on. Steer it by adding lines such as
``set lr=0.01``, ``snapshot`` or ``stop at epoch 10`` to ``result/commands``.
"""

from __future__ import annotations

import argparse
import os
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import training
from chainer.training import extensions

import chainer_ext
from chainer_ext.demo import load_digits

HELD_OUT = 357  # That leaves 1,440 images, so every rank gets as many, up to six ranks.


def main() -> None:
    """Trains, from the newest snapshot in ``--out`` if there is one."""
    parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
    parser.add_argument("--out", default="result", help="the folder for the run's files")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--device", type=int, default=-1, help="a GPU's number, or -1 for the CPU")
    parser.add_argument("--no-mpi", action="store_true", help="leave mpi4py alone")
    args = parser.parse_args()

    comm = None if args.no_mpi else find_world()
    rank, ranks = (comm.rank, comm.size) if comm else (0, 1)
    trainer = build_trainer(args, comm, rank, ranks)

    # These four lines are all that stopping, steering and resuming need.
    trainer.extend(chainer_ext.CommandsExtension())
    with chainer_ext.Manager("digits", trainer, exit_code=75) as manager:
        manager.resume()
        trainer.run()

    if rank == 0:
        model = trainer.updater.get_optimizer("main").target
        chainer_ext.save_npz(os.path.join(args.out, "model.npz"), model)


def build_trainer(args: argparse.Namespace, comm: Any, rank: int, ranks: int) -> training.Trainer:
    """Builds an ordinary Chainer trainer on this rank's share of the images."""
    np.random.seed(0)  # Every rank gets the same split and the same first weights.
    images, labels = load_digits()
    order = np.random.permutation(len(images))
    held_out, rest = order[:HELD_OUT], order[HELD_OUT:]
    share = rest[rank::ranks][: len(rest) // ranks]  # Equal shares end their epochs together.
    network = chainer.Sequential(
        L.Linear(64, 128),
        L.BatchNormalization(128),
        F.relu,
        lambda h: F.dropout(h, 0.2),
        L.Linear(128, 10),
    )
    model = L.Classifier(network)

    device = chainer.get_device(args.device)
    device.use()
    model.to_device(device)
    np.random.seed(1 + rank)  # Each rank shuffles, and drops out, in its own way.
    device.xp.random.seed(1 + rank)

    optimizer = chainer.optimizers.MomentumSGD(lr=0.1).setup(model)
    if ranks > 1:
        optimizer.add_hook(lambda _: average_gradients(model, comm), name="average_gradients")

    def iterate(indices: np.ndarray, batch_size: int, **options: bool) -> Any:
        dataset = chainer.datasets.TupleDataset(images[indices], labels[indices])
        return chainer.iterators.SerialIterator(dataset, batch_size, **options)

    updater = training.StandardUpdater(iterate(share, 96 // ranks), optimizer, device=device)
    trainer = training.Trainer(updater, (args.epochs, "epoch"), out=args.out)
    if rank == 0:
        validation = iterate(held_out, HELD_OUT, repeat=False, shuffle=False)
        trainer.extend(extensions.Evaluator(validation, model, device=device))
        trainer.extend(extensions.observe_lr())
        trainer.extend(extensions.LogReport())
        columns = ["epoch", "lr", "main/loss", "validation/main/accuracy"]
        trainer.extend(extensions.PrintReport(columns))
    return trainer


def find_world() -> Any:
    """Returns MPI's world communicator, or ``None`` where there is no MPI."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):  # RuntimeError: mpi4py finds no MPI library.
        return None
    return MPI.COMM_WORLD


def average_gradients(model: chainer.Link, comm: Any) -> None:
    """Averages over the ranks, through host memory, so that a GPU needs no CUDA-aware MPI."""
    params = [param for _, param in sorted(model.namedparams())]
    own = chainer.cuda.to_cpu(model.xp.concatenate([param.grad.ravel() for param in params]))
    total = np.empty_like(own)
    comm.Allreduce(own, total)
    mean = model.device.send(total / comm.size)
    start = 0
    for param in params:
        param.grad = mean[start : start + param.size].reshape(param.shape)
        start += param.size


if __name__ == "__main__":
    main()
