"""What a user's type checker makes of the package. mypy checks this file; nothing runs it.

Each ``type: ignore`` marks a mistake that mypy must find, as an unused one is an error.
"""

import chainer_ext
import chainer_ext.commands
import chainer_ext.hooked


def misspelt_names() -> None:
    _ = chainer_ext.Manger  # type: ignore[attr-defined]
    _ = chainer_ext.commands.CommandExtension  # type: ignore[attr-defined]
    _ = chainer_ext.hooked.SnapshotHok  # type: ignore[attr-defined]


def wrong_calls(trainer: object) -> None:
    chainer_ext.Manager("tag", trainer, exit_code="75")  # type: ignore[arg-type]
    chainer_ext.Snapshotter(keep_lats=2)  # type: ignore[call-arg]
    chainer_ext.CommandsExtension(file_name=1)  # type: ignore[arg-type]
    chainer_ext.SnapshotHook()  # type: ignore[call-arg]
    chainer_ext.save_npz("file")  # type: ignore[call-arg]
