"""``chainer-ext run``: starts a job so that any signal ends in a clean save."""

from __future__ import annotations

import argparse
import contextlib
import functools
import math
import os
import sys

from chainer_ext import _attach

_SHORTEST_HANG_TIMEOUT = 0.1
_NOTHING_PROTECTED = (
    "chainer-ext run: the command ran no Chainer Trainer, so nothing was protected. For a training "
    "loop of the script's own, use chainer_ext.Run."
)
_UNLESS_ELSEWHERE = " Ignore this if rank 0 ran on another machine."


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Adds the subcommand."""
    parser = subparsers.add_parser(
        "run",
        help="start a job, and turn TERM, INT and USR1 into a clean save",
        usage="%(prog)s [-h] [--grace SECONDS] [--restarts N] [--hang-timeout SECONDS] "
        "[--attach [OPTION ...]] -- COMMAND ...",
        description="Start a command, such as `mpiexec -n 4 python train.py`. SIGTERM, SIGINT, "
        "SIGUSR1, SIGUSR2 and SIGHUP make its training save and stop, under any MPI. No process is "
        "left behind. The exit status is 75 if the run was interrupted and saved, else the "
        "command's.",
    )
    parser.add_argument(
        "--grace",
        type=seconds,
        default=math.inf,
        metavar="SECONDS",
        help="kill the job this long after the signal (default: let the save take its time)",
    )
    parser.add_argument(
        "--restarts",
        type=_count,
        default=0,
        metavar="N",
        help="start a crashed job again, up to N times, while that saves something new",
    )
    parser.add_argument(
        "--hang-timeout",
        type=_timeout,
        default=math.inf,
        metavar="SECONDS",
        help="treat a training that finishes no iteration for this long as crashed: name the rank "
        "that lags, print stacks and kill the job. Set-up and a save that advances do not count",
    )
    _attach.add_arguments(parser)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="what to start")
    parser.set_defaults(run=functools.partial(_run, parser))


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    import shutil
    import tempfile

    from chainer_ext._launch import guardian, supervisor
    from chainer_ext._launch.job_command import JobCommand

    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        parser.error("give a command, as in `chainer-ext run -- mpiexec -n 4 python train.py`")
    if variables := _attach.from_arguments(parser, args, os.environ):
        os.environ.update(variables)
        words = _attach.forwarding(words, variables)
    folder = tempfile.mkdtemp(prefix="chainer-ext-run-")
    command = JobCommand(words, os.path.join(folder, "events"))
    with open(command.events_path, "wb") as file:
        file.write(b"\n")  # Takes a block now, so that events still fit once the disk is full.
    empty_size = os.path.getsize(command.events_path)
    limits = supervisor.Limits(args.grace, args.restarts, args.hang_timeout)

    def supervise(stop: guardian.StopRequest) -> int:
        status = supervisor.supervise(command, stop, limits)
        if not (stop.signal or stop.orphaned) and _attach.take_requested_seed(folder):
            status = supervisor.supervise(command, stop, limits)
        has_failed = status != 0 and not stop.signal  # It may not have got as far as its Trainer.
        if args.attach and not has_failed and os.path.getsize(command.events_path) == empty_size:
            elsewhere = _UNLESS_ELSEWHERE if command.may_have_rank_0_elsewhere() else ""
            with contextlib.suppress(OSError):
                print(_NOTHING_PROTECTED + elsewhere, file=sys.stderr, flush=True)
        return status

    return guardian.run(supervise, lambda: shutil.rmtree(folder, ignore_errors=True))


def seconds(text: str) -> float:
    """Reads an option that is a length of time."""
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, such as 25")


def _timeout(text: str) -> float:
    if seconds(text) < _SHORTEST_HANG_TIMEOUT:
        raise argparse.ArgumentTypeError(
            f"{text!r} is too short: give {_SHORTEST_HANG_TIMEOUT} seconds or more"
        )
    return seconds(text)


def _count(text: str) -> int:
    if text.isdecimal():
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 3")
