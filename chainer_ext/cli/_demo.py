"""``chainer-ext demo``: shows on real data that an interrupted run ends where an unbroken does."""

from __future__ import annotations

import argparse
import signal
import sys
from pathlib import Path

from chainer_ext.cli._output import say


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Adds the subcommand."""
    parser = subparsers.add_parser(
        "demo",
        help="steer, interrupt and resume a small training, and check the result",
        description="Train on handwritten digits, on two ranks where there is MPI. Steer the run "
        "through its commands file, interrupt it with a signal, resume it, and compare it with an "
        "unbroken run. The exit status is 0 only if their weights are identical.",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("result", "demo"),
        metavar="DIR",
        help="a new or empty folder, or an earlier demo's (default: %(default)s)",
    )
    parser.add_argument(
        "--device", type=int, default=-1, metavar="N", help="train on this GPU (default: the CPU)"
    )
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from chainer_ext.demo._story import run_demo

    # As with Ctrl-C, the training that is under way is then ended too.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return 0 if run_demo(args.out, args.device) else 1
    except ChildProcessError as error:
        # It quotes the output of our own training, which reads best as it was printed.
        for line in f"chainer-ext: {error}".split("\n"):
            say(line, sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, before)
