"""The ``chainer-ext`` command.

Each module in ``_GROUPS`` adds its subcommands in ``register(subparsers)``, and sets ``run``, a
function from the parsed arguments to the exit status. Anything heavy, NumPy included, is imported
inside that function, so the command starts at once on a login node that has no Chainer.
"""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from typing import Sequence

from chainer_ext import __version__

__all__ = ["main"]

_GROUPS = ("_setup", "_demo", "_run", "_steer", "_status", "_plot", "_inspect")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs ``chainer-ext`` with the given arguments, or the process's, and returns its status."""
    parser = _build_parser()
    args, unknown = parser.parse_known_args(argv)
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
        print(f"chainer-ext: {_describe(error)}", file=sys.stderr)
        return 1
    return status


def _build_parser() -> argparse.ArgumentParser:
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
        subparser.set_defaults(parser=subparser)
    return parser


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__
