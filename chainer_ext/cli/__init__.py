"""The ``chainer-ext`` command.

Each module in ``_GROUPS`` adds its subcommands in ``register(subparsers)``, and sets ``run``, a
function from the parsed arguments to the exit status. Anything heavy, NumPy included, is imported
inside that function, so the command starts at once on a login node that has no Chainer.
"""

from __future__ import annotations

import argparse
import importlib
import os
import re
import signal
import sys
from typing import Sequence

from chainer_ext import __version__
from chainer_ext.cli._output import complain

__all__ = ["main"]

_GROUPS = (
    "_setup",
    "_demo",
    "_check",
    "_run",
    "_steer",
    "_status",
    "_plot",
    "_inspect",
    "_completion",
)
_TWO_WORD_POINT = re.compile(r"[^\W\d]+:? \d\S*|\d\S* (epoch|iter)\w*", re.IGNORECASE)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs ``chainer-ext`` with the given arguments, or the process's, and returns its status."""
    parser = build_parser()
    words = list(sys.argv[1:] if argv is None else argv)
    args, unknown = parser.parse_known_args(_join_points(words))
    if unknown:
        # Left to itself, argparse would not show the usage of the subcommand.
        getattr(args, "parser", parser).error(f"unrecognized arguments: {' '.join(unknown)}")
    if "run" not in args:
        parser.print_help(sys.stderr)
        return 2
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (OSError, ValueError, ImportError) as error:
        complain(error)
        return 1
    return status


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser, which the manual's reference and the completion are made from too."""
    parser = argparse.ArgumentParser(
        prog="chainer-ext",
        description="Set up, run, steer and inspect Chainer trainings that resume exactly.",
        epilog="Start with `chainer-ext setup`, then `chainer-ext demo`. "
        "`chainer-ext COMMAND --help` describes a command.",
    )
    parser.add_argument("--version", action="version", version=f"chainer-ext {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for group in _GROUPS:
        importlib.import_module(f"{__name__}.{group}").register(subparsers)
    for subparser in subparsers.choices.values():
        subparser.set_defaults(parser=subparser, main_parser=parser)
    return parser


def _join_points(words: list[str]) -> list[str]:
    """Makes one argument of the two words in ``--at epoch 5`` or ``--to 500 iterations``.

    With ``nargs="+"``, argparse would also take the words that follow ``--at epoch:5``.
    """
    if words[:1] in (["run"], ["check"]):  # The rest is another program's command line.
        return words
    joined: list[str] = []
    for word in words:
        follows_option = len(joined) > 1 and joined[-2] in ("--at", "--to")
        if follows_option and _TWO_WORD_POINT.fullmatch(f"{joined[-1]} {word}"):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined
