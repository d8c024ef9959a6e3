"""A training loop for any framework, driven by hooks. None of it needs Chainer."""

from chainer_ext.hooked._checkpoint_hook import LambdaCheckpointHook
from chainer_ext.hooked._commands_hook import CommandsHook
from chainer_ext.hooked._hook import Hook, ShutdownRequest
from chainer_ext.hooked._interval_hooks import ExpandHook, IntervalHook
from chainer_ext.hooked._iterator import PyHookedModelIterator
from chainer_ext.hooked._nesting import retrieve, walk
from chainer_ext.hooked._snapshot_hook import SnapshotHook

__all__ = [
    "CommandsHook",
    "ExpandHook",
    "Hook",
    "IntervalHook",
    "LambdaCheckpointHook",
    "PyHookedModelIterator",
    "ShutdownRequest",
    "SnapshotHook",
    "retrieve",
    "walk",
]
