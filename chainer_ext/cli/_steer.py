"""The subcommands that send a run one command, and ``history``, which lists its decisions."""

from __future__ import annotations

import argparse
import os
import sys
from typing import TYPE_CHECKING

from chainer_ext.cli._folders import add_folder_arguments, folder_of
from chainer_ext.cli._output import say
from chainer_ext.cli._run import seconds

if TYPE_CHECKING:
    from chainer_ext._steering.command import Command

    Subparsers = argparse._SubParsersAction[argparse.ArgumentParser]

ADD_EXTENSION = "trainer.extend(chainer_ext.CommandsExtension())"
_DEFAULT_TIMEOUT = 60.0
_EPILOG = (
    "Example: chainer-ext {}. Without --wait the status is 0 once the command is queued. With no "
    "run going, it is added to the commands file for the next launch."
)


def register(subparsers: Subparsers) -> None:
    """Adds the subcommands."""
    _add(subparsers, "stop", "end a run normally", "stop result --at epoch:5")
    _add(subparsers, "snapshot", "have a run save a snapshot", "snapshot result --wait")
    parser = _add(subparsers, "set", "change hyperparameters", "set result lr=0.01 momentum=0.8")
    parser.add_argument(
        "values",
        nargs="+",
        metavar="KEY=VALUE",
        help="such as lr=0.01, lr*=0.5 to scale a value, or gen.alpha=1e-4 to pick one of "
        "several optimizers",
    )
    parser = _add(subparsers, "until", "lengthen or shorten a run", "until result epoch:50")
    parser.add_argument("length", nargs="+", metavar="UNIT:N", help="epoch:50 or iteration:9000")
    parser = _add(subparsers, "rollback", "take a run back", "rollback result --to iteration:500")
    parser.add_argument(
        "--to",
        metavar="UNIT:N",
        help="iteration:N or epoch:N (default: the newest earlier snapshot with finite weights)",
    )
    example = """send result evaluate '{"split": "test"}' --wait"""
    parser = _add(subparsers, "send", "send any command, such as one of your own", example)
    parser.add_argument("name", metavar="NAME", help="the receiver's name")
    parser.add_argument("body", nargs="?", metavar="JSON", help="the body, as relaxed JSON")
    parser = subparsers.add_parser(
        "history",
        help="print the decisions in force, as lines that repeat the run",
        description="Print each set, until and stop that is in force, with its iteration. As the "
        "commands file of a new folder, these lines repeat the run bit for bit.",
        epilog="Example: chainer-ext history result > again/commands",
    )
    add_folder_arguments(parser)
    parser.set_defaults(run=_history)


def _add(subparsers: Subparsers, name: str, summary: str, example: str) -> argparse.ArgumentParser:
    parser = subparsers.add_parser(
        name, help=summary, description=f"{summary.capitalize()}.", epilog=_EPILOG.format(example)
    )
    add_folder_arguments(parser)
    parser.add_argument(
        "--at",
        metavar="UNIT:N",
        help="run it once this is reached or passed, as in --at epoch 5 or --at iteration:900",
    )
    parser.add_argument(
        "--wait",
        action="store_true",
        help="print the response; the status is 1 on FAILURE, on a timeout, or if the run is "
        "stopped or dead",
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        metavar="SECONDS",
        help=f"how long to wait; implies --wait (default: {_DEFAULT_TIMEOUT:g}; with --at or for "
        "rollback, none)",
    )
    parser.set_defaults(run=_run, verb=name)
    return parser


def _command(args: argparse.Namespace) -> Command:
    from chainer_ext._steering.command import Command, to_json
    from chainer_ext._steering.parse import lines, relaxed_json, values

    body: object = None
    if args.verb == "set":
        body = lines.assignments(args.values)
    elif args.verb == "until":
        length = values.point(" ".join(args.length), "length")
        body = {length.key: length.value}
    elif args.verb == "rollback" and args.to is not None:
        target = values.point(args.to, "target")
        body = {target.key: target.value}
    elif args.verb == "send" and args.body is not None:
        body = relaxed_json.read_whole(args.body)
    schedule = None if args.at is None else values.point(args.at)
    if args.verb != "send":
        return Command(lines.canonical(args.verb, ()), to_json(body), schedule)
    if not args.name.strip():
        raise ValueError("NAME is empty.")
    return Command(to_json(args.name), to_json(body), schedule)


def _history(args: argparse.Namespace) -> int:
    from chainer_ext._steering.journal import Journal

    folder = folder_of(args)
    if not os.path.isfile(folder.journal):
        raise ValueError(f"{folder.journal} does not exist: no run has taken commands there.")
    journal = Journal(folder.journal)
    if journal.damaged_lines:
        count = journal.damaged_lines
        print(f"Skipped {count} damaged line(s) of {folder.journal}.", file=sys.stderr)
    for decision in journal.decisions:
        print(decision)
    if journal.stop is not None:
        print(journal.stop)
    return 0


def _run(args: argparse.Namespace) -> int:
    import json

    from chainer_ext._fs import lock
    from chainer_ext._steering import client, heartbeat
    from chainer_ext._steering.command import SUCCESS

    command, folder = _command(args), folder_of(args)
    state, wait = client.state(folder), args.wait or args.timeout is not None
    if wait and state in (heartbeat.STOPPED, heartbeat.DEAD):
        raise ValueError(
            f"The run in {args.directory} is {state}, so nothing was sent. Without --wait the "
            "command is queued for the next launch."
        )
    command = client.send(folder, command, live=state == heartbeat.RUNNING)
    if state != heartbeat.RUNNING:
        why = f"The run is {state}" if state else "No run has taken commands in this folder yet"
        say(f"{why}: `{command}` is queued in {folder.commands}.", sys.stderr)
        if state is None or lock.holder(folder.directory) is not None:
            say(f"A run obeys that file only if its script has {ADD_EXTENSION}.", sys.stderr)
    elif not wait:
        say(f"Sent `{command}`.")
    if not wait:
        return 0
    may_be_long = args.at is not None or args.verb == "rollback"
    timeout = _DEFAULT_TIMEOUT if args.timeout is None and not may_be_long else args.timeout
    response = client.wait(folder, command, timeout)
    print(json.dumps(response, indent=2))
    return 0 if response["status"] == SUCCESS else 1
