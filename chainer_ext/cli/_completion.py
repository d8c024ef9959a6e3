"""``chainer-ext completion``: prints a script that completes commands, options and paths."""

from __future__ import annotations

import argparse
import functools
from typing import Iterable


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Adds the subcommand."""
    parser = subparsers.add_parser(
        "completion",
        help="print a completion script for bash or zsh",
        description="Print a script with which the Tab key completes commands, options and paths.",
        epilog='Example: eval "$(chainer-ext completion bash)"',
    )
    parser.add_argument("shell", choices=["bash", "zsh"], help="the shell that will read it")
    parser.set_defaults(run=functools.partial(_run, subparsers.choices.values()))


def _run(subparsers: Iterable[argparse.ArgumentParser], args: argparse.Namespace) -> int:
    import shtab

    for parser in subparsers:
        for action in parser._actions:
            if action.metavar == "DIR":
                vars(action)["complete"] = shtab.DIRECTORY
            elif action.metavar in ("FILE", "DIR_OR_FILE", "PATH", "A", "B", "COMMAND"):
                vars(action)["complete"] = shtab.FILE
    print(shtab.complete(args.main_parser, args.shell))
    return 0
