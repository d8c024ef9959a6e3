"""``chainer-ext setup``: installs Chainer and its libraries, then says what works."""

from __future__ import annotations

import argparse
import sys

_LIBRARIES = ("chainercv", "chainerrl", "chainer-chemistry")


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Adds the subcommand."""
    parser = subparsers.add_parser(
        "setup",
        help="install Chainer, and say whether Chainer, MPI, CUDA and NCCL work",
        description="Install Chainer 7.8.1 into this Python environment, with pip or else uv, "
        "unless it works already. Nothing is downgraded. Then try Chainer, MPI, CUDA and NCCL. "
        "The exit status is 0 if Chainer and each LIBRARY work; the others are optional.",
    )
    parser.add_argument(
        "libraries",
        nargs="*",
        type=_library,
        metavar="LIBRARY",
        help=f"also install any of {', '.join(_LIBRARIES)}",
    )
    parser.add_argument("--check", action="store_true", help="only report; install nothing")
    parser.set_defaults(run=_run)


def _library(text: str) -> str:
    name = text.lower().replace("_", "-")
    if name not in _LIBRARIES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_LIBRARIES)}")
    return name


def _run(args: argparse.Namespace) -> int:
    from chainer_ext._compat import hook, installer, probes

    version = installer.installed_version()
    chainer = probes.probe_chainer()
    # With the hook off, a whole Chainer fails to import, and installing it again would not help.
    is_in_place = version == installer.VERSION and (chainer.works or hook.is_switched_off())
    if not (args.check or is_in_place or installer.is_newer(version)):
        print(f"Installing Chainer {installer.VERSION} for {sys.executable} ...", flush=True)
        installer.install_chainer()
        chainer = probes.probe_chainer()

    libraries = {}
    for name in args.libraries:
        libraries[name] = probes.probe_library(name)
        release = installer.LIBRARIES[name]
        is_newer = installer.is_newer(installer.installed_version(name), release)
        if chainer.works and not (args.check or libraries[name].works or is_newer):
            print(f"Installing {name} {release.version} ...", flush=True)
            installer.install_library(name)
            libraries[name] = probes.probe_library(name)

    findings = {
        "Chainer": chainer,
        **libraries,
        "MPI": probes.probe_mpi(),
        "CUDA": probes.probe_cuda(),
        "NCCL": probes.probe_nccl(),
    }
    width = max(map(len, findings)) + 1
    for name, finding in findings.items():
        print(f"{name:{width}} {'yes' if finding.works else 'no':4} {finding.detail}")
    if chainer.works and not probes.probe_plain_import().works:
        print(
            "A plain `import chainer` fails, as chainer_ext.pth is not in this environment. "
            "Install chainer-ext with pip or uv."
        )
    return 0 if chainer.works and all(found.works for found in libraries.values()) else 1
