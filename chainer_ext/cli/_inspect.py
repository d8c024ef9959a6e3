"""``chainer-ext ls``, ``verify``, ``diff`` and ``export``: read snapshots, without Chainer."""

from __future__ import annotations

import argparse
import os
import time
from typing import TYPE_CHECKING

from chainer_ext.cli._output import complain, describe, say, table

if TYPE_CHECKING:
    from chainer_ext._inspect.listing import Row

_HEADINGS = ("FILE", "ITERATION", "EPOCH", "TIME", "SIZE", "RANKS", "WHY")
_NUMBERS = ("ITERATION", "EPOCH", "SIZE", "RANKS")


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Adds the subcommands."""
    parser = subparsers.add_parser(
        "ls",
        help="list a folder's snapshots",
        description="List the snapshots in a folder, newest first, and mark with * the one that a "
        "resume would pick. It only reads, so it is safe on a live run.",
    )
    parser.add_argument("directory", metavar="DIR", help="such as the trainer's `out` folder")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    parser.set_defaults(run=_ls)

    parser = subparsers.add_parser(
        "verify",
        help="check files or folders for damage",
        description="Check every byte of npz files and snapshots. The exit status is 1 if any is "
        "damaged or cannot be checked.",
    )
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, or a folder to search")
    parser.set_defaults(run=_verify)

    parser = subparsers.add_parser(
        "diff",
        help="say whether two snapshots hold the same state",
        description="Compare two snapshots bit for bit, times aside. A folder stands for the "
        "snapshot that a resume would pick. The exit status is 0 if they hold the same state, 1 "
        "if they do not, and 2 if one cannot be read.",
    )
    parser.add_argument("first", metavar="A", help="a snapshot, an npz file or a folder")
    parser.add_argument("second", metavar="B", help="another")
    parser.add_argument("--all", action="store_true", help="list every difference")
    parser.set_defaults(run=_diff)

    parser = subparsers.add_parser(
        "export",
        help="write a snapshot's model to a file of its own",
        description="Write the model alone, for chainer.serializers.load_npz(FILE, model). A "
        "folder stands for the snapshot that a resume would pick, or for Persist's final state.",
        epilog="Example: chainer-ext export result -o model.npz",
    )
    parser.add_argument("path", metavar="DIR_OR_FILE", help="a run's folder, or a snapshot")
    parser.add_argument(
        "-o", "--output", default="model.npz", metavar="FILE", help="default: model.npz"
    )
    parser.add_argument(
        "--model",
        metavar="NAME",
        help="one of several models, such as gen, or a link inside one, such as main/predictor",
    )
    parser.add_argument(
        "--rank", type=int, metavar="N", help="only this MPI rank's part; default: all ranks' parts"
    )
    parser.set_defaults(run=_export)


def _ls(args: argparse.Namespace) -> int:
    import dataclasses
    import json

    from chainer_ext._inspect import listing

    folder = args.directory
    if not os.path.isdir(folder):
        raise ValueError(f"{folder} is not a folder. Give the trainer's `out` folder.")
    rows = listing.rows(folder)
    if args.json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
        return 0
    if not rows:
        say(f"{folder} holds no snapshot.")
        return 0
    marks = ["", *("!" if row.problem else "*" if row.resume else "" for row in rows)]
    for mark, line in zip(marks, table(_HEADINGS, [_cells(row, folder) for row in rows], _NUMBERS)):
        say(f"{mark:1} {line}")
    problems = [row.problem for row in rows if row.problem]
    for problem in problems:
        say(f"! {problem}")
    if any(row.resume for row in rows):
        print("* A resume would pick this one.")
    elif problems:
        print("No snapshot here can be resumed as the folder stands.")
    return 0


def _cells(row: Row, folder: str) -> tuple[object, ...]:
    return (
        os.path.relpath(row.path, folder),
        row.iteration,
        row.epoch,
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row.time)),
        _size(row.size),
        row.ranks,
        f"{row.reason}, NOT FINITE" if row.finite is False else row.reason,
    )


def _size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"


def _verify(args: argparse.Namespace) -> int:
    from chainer_ext._inspect.checking import check

    good = bad = 0
    for path in args.paths:
        for file, problem in check(path):
            say(f"ok   {file}" if problem is None else f"BAD  {describe(problem)}")
            good, bad = good + (problem is None), bad + (problem is not None)
    print(f"{good} whole, {bad} not.")
    return 1 if bad else 0


def _diff(args: argparse.Namespace) -> int:
    from chainer_ext._inspect import diff_report
    from chainer_ext._inspect.comparing import differences, have_trainers_models
    from chainer_ext._inspect.listing import snapshot_at

    try:
        first, second = snapshot_at(args.first), snapshot_at(args.second)
        found = list(differences(first, second))
        has_models = have_trainers_models(first, second)
    except (OSError, ValueError) as error:
        complain(error)
        return 2
    if not found:
        say(f"{first} and {second} hold the same state.")
        return 0
    say(f"{first} (A) and {second} (B) differ:")
    for line in diff_report.lines(found, everything=args.all, has_models=has_models):
        say(f"  {line}")
    return 1


def _export(args: argparse.Namespace) -> int:
    from chainer_ext._inspect.exporting import export

    source, name, keys, is_finite = export(args.path, args.output, args.model, args.rank)
    say(f"Wrote {args.output}: the model {name} of {source}, with {len(keys)} arrays.")
    if not is_finite:
        say("Warning: it holds NaN or an infinity. `chainer-ext ls` shows the finite snapshots.")
    if all(key.startswith("predictor/") for key in keys):
        say(f"It is a Classifier. For the network inside it, add --model {name}/predictor.")
    return 0
