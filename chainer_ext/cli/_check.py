"""``chainer-ext check``: proves that the user's own script resumes exactly, or says why not."""

from __future__ import annotations

import argparse
import functools
import signal
import sys

from chainer_ext import _attach
from chainer_ext.cli._output import say


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Adds the subcommand."""
    parser = subparsers.add_parser(
        "check",
        help="find out whether a script resumes bit for bit",
        usage="%(prog)s [-h] [--iterations N] [--no-shortcuts] "
        "[--attach [OPTION ...]] -- COMMAND ...",
        description="Run a training, such as `mpiexec -n 2 python train.py`, for a few iterations: "
        "twice unbroken, then with interruptions, resumes and a rollback. What it writes through "
        "Python goes to a scratch folder, and no code after the training runs. The exit status is "
        "0 if it resumes exactly, 1 if it does not, and 2 if it could not be checked.",
    )
    parser.add_argument(
        "--iterations",
        type=int,
        default=20,
        metavar="N",
        help="how many iterations each run trains (default: %(default)s)",
    )
    parser.add_argument(
        "--no-shortcuts",
        action="store_true",
        help="do not skip to the epoch's end, call extensions early or shorten evaluations",
    )
    _attach.add_arguments(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="what to check")
    parser.set_defaults(run=functools.partial(_run, parser))


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    import os
    import tempfile
    import time

    from chainer_ext._check.plan import Plan
    from chainer_ext._check.procedure import COULD_NOT_RUN, Procedure

    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        parser.error("give a command, as in `chainer-ext check -- python train.py`")
    if args.iterations < 2:
        parser.error("--iterations must be at least 2, to have one on each side of an interruption")
    # Ours comes first, so that it finds the Manager that --attach has put around a trainer.
    variables = _attach.startup_variables("chainer_ext._check.script:enter")
    variables.update(_attach.from_arguments(parser, args, {**os.environ, **variables}))
    # As on Ctrl-C, end the launch and remove the scratch folder.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="chainer-ext-check-") as folder:
            plan = Plan(
                os.path.realpath(folder), time.time(), args.iterations, not args.no_shortcuts
            )
            verdict = Procedure(words, variables, plan, args.attach).run()
    except OSError as error:
        print(f"Could not check: {error}")
        return COULD_NOT_RUN
    for line in verdict.text.split("\n"):
        say(line)
    return verdict.status
