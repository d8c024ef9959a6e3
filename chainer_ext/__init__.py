"""Chainer Trainer extensions for runs that are stopped, killed, steered and resumed exactly."""

# Nothing is imported up front: the command line and the import hook start from this module.
__version__ = "0.1.0"

TYPE_CHECKING = False  # Importing typing would take longer than all the rest.
if TYPE_CHECKING:
    from typing import Any

_HOMES = {
    "Manager": "manager",
    "ChainedOrderSampler": "order_sampler",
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

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> "Any":
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> "list[str]":
    return sorted({*globals(), *__all__})
