"""Chainer Trainer extensions for runs that are stopped, killed, steered and resumed exactly."""

# Nothing is imported up front: the command line and the import hook start from this module.
__version__ = "0.1.0"

# The module that defines each public name.
_MODULES = {
    "Manager": "manager",
    "Run": "manager",
    "ChainedOrderSampler": "order_sampler",
    "SeededIterator": "iterators",
    "save_npz": "serializers",
    "load_npz": "serializers",
    "SnapshotError": "_npz.errors",
    "CommandsExtension": "commands",
    "CommandItem": "commands",
    "CommandsState": "commands",
    "JobStatus": "commands",
    "Snapshotter": "snapshotter",
    "SnapshotConfig": "snapshotter",
    "Persist": "persist",
    "Checker": "persist",
    "PyHookedModelIterator": "hooked",
    "ShutdownRequest": "hooked",
    "Hook": "hooked",
    "ExpandHook": "hooked",
    "IntervalHook": "hooked",
    "LambdaCheckpointHook": "hooked",
    "SnapshotHook": "hooked",
    "CommandsHook": "hooked",
    "walk": "hooked",
    "retrieve": "hooked",
}

__all__ = [
    "ChainedOrderSampler",
    "Checker",
    "CommandItem",
    "CommandsExtension",
    "CommandsHook",
    "CommandsState",
    "ExpandHook",
    "Hook",
    "IntervalHook",
    "JobStatus",
    "LambdaCheckpointHook",
    "Manager",
    "Persist",
    "PyHookedModelIterator",
    "Run",
    "SeededIterator",
    "ShutdownRequest",
    "SnapshotConfig",
    "SnapshotError",
    "SnapshotHook",
    "Snapshotter",
    "load_npz",
    "retrieve",
    "save_npz",
    "walk",
]

TYPE_CHECKING = False  # Importing typing would take longer than all the rest.
if TYPE_CHECKING:
    from chainer_ext._npz.errors import SnapshotError
    from chainer_ext.commands import CommandItem, CommandsExtension, CommandsState, JobStatus
    from chainer_ext.hooked import (
        CommandsHook,
        ExpandHook,
        Hook,
        IntervalHook,
        LambdaCheckpointHook,
        PyHookedModelIterator,
        ShutdownRequest,
        SnapshotHook,
        retrieve,
        walk,
    )
    from chainer_ext.iterators import SeededIterator
    from chainer_ext.manager import Manager, Run
    from chainer_ext.order_sampler import ChainedOrderSampler
    from chainer_ext.persist import Checker, Persist
    from chainer_ext.serializers import load_npz, save_npz
    from chainer_ext.snapshotter import SnapshotConfig, Snapshotter
else:
    # Hidden from type checkers, which would otherwise accept any misspelt name.
    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        value = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        globals()[name] = value
        return value


def __dir__() -> "list[str]":
    return sorted({*globals(), *__all__})
