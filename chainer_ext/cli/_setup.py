"""``chainer-ext setup``: installs Chainer, then says what works."""

from __future__ import annotations

import argparse
import sys


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Adds the subcommand."""
    parser = subparsers.add_parser(
        "setup",
        help="install Chainer, and say whether Chainer, MPI, CUDA and NCCL work",
        description="Install Chainer 7.8.1 into this Python environment, with pip or else uv, "
        "unless it works already. Nothing is downgraded. Then try Chainer, MPI, CUDA and NCCL. "
        "The exit status is 0 if Chainer works; the others are optional.",
    )
    parser.add_argument("--check", action="store_true", help="only report; install nothing")
    parser.set_defaults(run=_run)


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

    findings = {
        "Chainer": chainer,
        "MPI": probes.probe_mpi(),
        "CUDA": probes.probe_cuda(),
        "NCCL": probes.probe_nccl(),
    }
    for name, finding in findings.items():
        print(f"{name:8} {'yes' if finding.works else 'no':4} {finding.detail}")
    if chainer.works and not probes.probe_plain_import().works:
        print(
            "A plain `import chainer` fails, as chainer_ext.pth is not in this environment. "
            "Install chainer-ext with pip or uv."
        )
    return 0 if chainer.works else 1
