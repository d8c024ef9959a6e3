"""Turns the options of ``--attach`` into the job's environment."""

from __future__ import annotations

import argparse
import os
import random
import re
import subprocess
from typing import Iterable, Mapping, Sequence

from chainer_ext._attach import seed_file
from chainer_ext._attach.settings import Settings, flag_for
from chainer_ext._attach.startup import startup_variables

_MPI_LAUNCHER = re.compile(r"(mpiexec|mpirun|orterun|prterun)([._]\w+)?")
# The flags that stand for arguments of Manager.resume.
_RESUME_FLAGS = {
    "accept_changes": "resume even if the dataset has other examples, the snapshot lacks a value, "
    "or a finished run's settings have changed",
    "reshard": "resume a snapshot of another number of ranks",
    "allow_pickle": "load pickled objects from the snapshot, which can run any code",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add ``--attach`` and its options."""
    group = parser.add_argument_group("a script that was not edited for chainer-ext")
    group.add_argument(
        "--attach",
        action="store_true",
        help="give each Trainer.run() in the script a Manager, commands and a resume",
    )
    group.add_argument(
        "--seed",
        type=_seed,
        metavar="N",
        help="seed NumPy, Python, CuPy and the random splits of Chainer and ChainerMN (default: "
        "draw a seed, and record it)",
    )
    group.add_argument("--out", metavar="DIR", help="use this folder in place of trainer.out")
    group.add_argument("--mirror", metavar="URL", help="copy the newest snapshots to this URL")
    for name, about in _RESUME_FLAGS.items():
        group.add_argument(flag_for(name), action="store_true", default=None, help=about)


def from_arguments(
    parser: argparse.ArgumentParser, args: argparse.Namespace, base: Mapping[str, str]
) -> dict[str, str]:
    """Return :func:`environment` for the parsed options, or ``{}`` without ``--attach``."""
    for option in ("seed", "out", "mirror", *_RESUME_FLAGS):
        if getattr(args, option) is not None and not args.attach:
            parser.error(
                f"{flag_for(option)} needs --attach. The script's own options go after its name"
            )
        if getattr(args, option) == "":
            parser.error(f"--{option} is empty")
    if args.out and os.path.exists(args.out) and not os.path.isdir(args.out):
        parser.error(f"--out needs a folder, but {args.out} is a file")
    allowed = [name for name in _RESUME_FLAGS if getattr(args, name)]
    return environment(args.seed, args.out, args.mirror, allowed, base) if args.attach else {}


def environment(
    seed: int | None,
    out: str | None,
    mirror: str | None,
    allowed: Sequence[str] = (),
    base: Mapping[str, str] = os.environ,
) -> dict[str, str]:
    """Return the variables to add to the job's environment, which is ``base``.

    Without ``seed``, the one recorded in ``out`` is used, or else a new one is drawn. So call this
    once for all launches that must be the same.
    """
    # The script may change its working directory.
    if out is not None:
        out = os.path.abspath(out)
    if mirror is not None and "://" not in mirror:
        mirror = os.path.abspath(mirror)
    if seed is None and out is not None:
        seed = seed_file.read(out)
    is_drawn = seed is None
    if seed is None:
        seed = random.SystemRandom().randrange(seed_file.LIMIT)
    return {
        **startup_variables("chainer_ext._attach.script:enter", base),
        **Settings(seed, out, mirror, allowed, is_drawn).to_variables(),
        # A vocabulary that is made from a set of words must have the same order in every launch.
        "PYTHONHASHSEED": base.get("PYTHONHASHSEED", "0"),
    }


def take_requested_seed(folder: str) -> bool:
    """If the job has left a seed in the launcher's folder, give it to the next launch."""
    seed = seed_file.read(folder)
    if seed is not None:
        settings = Settings.from_environment()._replace(seed=seed, is_drawn=False)
        os.environ.update(settings.to_variables())
    return seed is not None


def forwarding(words: Sequence[str], names: Iterable[str]) -> list[str]:
    """Return the command, changed so that ranks on other machines get these variables too.

    MPICH and Slurm pass on all variables. Open MPI passes only those named with ``-x``.
    """
    for index, word in enumerate(words):
        if _MPI_LAUNCHER.fullmatch(os.path.basename(word)) and _is_open_mpi(word):
            options = [part for name in names for part in ("-x", name)]
            return [*words[: index + 1], *options, *words[index + 1 :]]
    return list(words)


def _is_open_mpi(program: str) -> bool:
    try:
        version = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        )
    except (OSError, subprocess.SubprocessError):
        return False
    return bool(re.search(rb"Open MPI|OpenRTE|PRRTE", version.stdout + version.stderr))


def _seed(text: str) -> int:
    if text.isdecimal() and int(text) < seed_file.LIMIT:
        return int(text)
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a whole number from 0 to {seed_file.LIMIT - 1}"
    )
