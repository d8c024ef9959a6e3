"""``chainer-ext check``: proves that the user's own script resumes exactly, or says why not."""

from __future__ import annotations

import argparse
import functools
import signal
import sys


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Adds the subcommand."""
    parser = subparsers.add_parser(
        "check",
        help="find out whether a script resumes bit for bit",
        usage="%(prog)s [-h] [--iterations N] -- COMMAND ...",
        description="Run a training, such as `mpiexec -n 2 python train.py`, for a few iterations: "
        "twice unbroken, then with interruptions and resumes. Its snapshots and logs go to a "
        "scratch folder, and no code after the training runs. The exit status is 0 if it resumes "
        "exactly, 1 if it does not, and 2 if it could not be checked.",
    )
    parser.add_argument(
        "--iterations",
        type=int,
        default=20,
        metavar="N",
        help="how many iterations each run trains (default: %(default)s)",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="what to check")
    parser.set_defaults(run=functools.partial(_run, parser))


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    import tempfile
    from pathlib import Path

    from chainer_ext._check.procedure import COULD_NOT_RUN, Procedure

    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        parser.error("give a command, as in `chainer-ext check -- python train.py`")
    if args.iterations < 2:
        parser.error("--iterations must be at least 2, to have one on each side of an interruption")
    # As on Ctrl-C, end the launch and remove the scratch folder.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="chainer-ext-check-") as folder:
            verdict = Procedure(words, args.iterations, Path(folder).resolve()).run()
    except OSError as error:
        print(f"Could not check: {error}")
        return COULD_NOT_RUN
    print(verdict.text)
    return verdict.status
