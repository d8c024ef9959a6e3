"""Where a trainer keeps its parts. Chainer has no public way to list most of them."""

from __future__ import annotations

import time
from typing import Any, Iterator

import chainer


def extension_entries(trainer: Any) -> dict[str, Any]:
    """Return the live table of extensions; each entry has ``extension`` and ``trigger``."""
    return vars(trainer).get("_extensions", {})


OUR_HOOKS = "chainer_ext-"  # How the names of this package's optimizer hooks begin.


def is_real(trainer: object) -> bool:
    """Tell a ``Trainer`` from a test's stand-in, even a subclass that skips ``__init__``."""
    return isinstance(trainer, chainer.training.Trainer) and "_extensions" in vars(trainer)


def is_ours(extension: object) -> bool:
    return any(kind.__module__.startswith("chainer_ext.") for kind in type(extension).__mro__)


def is_running(trainer: Any) -> bool:
    """Say whether a real trainer's ``run`` has been called and has not returned."""
    return is_real(trainer) and trainer._start_at is not None and not trainer._done


def has_finished(trainer: Any) -> bool:
    return bool(trainer._done)


def elapsed_time(trainer: Any) -> float:
    """Return the seconds trained, also before ``run``, where Chainer's property raises."""
    started = trainer._start_at is not None
    return float(trainer.elapsed_time if started else trainer._snapshot_elapsed_time)


def set_clock(trainer: Any, seconds: float) -> None:
    """Have a running trainer count its time on from this."""
    trainer._snapshot_elapsed_time, trainer._start_at = seconds, time.perf_counter()


def optimizers(obj: Any) -> dict[str, Any]:
    """Return the optimizers inside an object, by the prefix of their keys in its file."""
    if isinstance(obj, chainer.training.Trainer):
        return {f"updater/{key}": found for key, found in optimizers(obj.updater).items()}
    if isinstance(obj, chainer.training.Updater):
        return {f"optimizer:{name}/": found for name, found in obj.get_all_optimizers().items()}
    return {"": obj} if isinstance(unwrap(obj), chainer.Optimizer) else {}


def unwrap(optimizer: Any) -> Any:
    """Return the real optimizer inside ChainerMN's wrapper, or the argument itself."""
    return getattr(optimizer, "__dict__", {}).get("actual_optimizer", optimizer)


def parameters(obj: Any) -> Iterator[Any]:
    if isinstance(obj, chainer.Link):
        yield from obj.params()
    for optimizer in optimizers(obj).values():
        if optimizer.target is not None:
            yield from optimizer.target.params()


def stored_parameters(obj: Any) -> Iterator[tuple[str, Any]]:
    """Yield each parameter that the object's file holds, with its key."""
    links = {"": obj} if isinstance(obj, chainer.Link) else {}
    for prefix, optimizer in optimizers(obj).items():
        if prefix:  # An optimizer by itself does not store its link.
            links[prefix.replace("optimizer:", "model:", 1)] = optimizer.target
    for prefix, link in links.items():
        yield from ((prefix + name[1:], param) for name, param in link.namedparams())


def update_rules(obj: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the key prefix, the parameter and the update rule of each optimized parameter."""
    for prefix, optimizer in optimizers(obj).items():
        for name, param in optimizer.target.namedparams():
            if param.update_rule is not None:
                yield f"{prefix}{name[1:]}/", param, param.update_rule


def iterators(obj: Any) -> dict[str, Any]:
    """Return the iterators of a trainer (its evaluators' too) or an updater, by name."""
    if isinstance(obj, chainer.dataset.Iterator):
        return {"main": obj}
    if not isinstance(obj, chainer.training.Trainer):
        held = getattr(obj, "__dict__", {}).get("_iterators")
        return dict(held) if isinstance(held, dict) else {}
    found = iterators(obj.updater)
    for name, entry in extension_entries(obj).items():
        found.update((f"{name}/{key}", it) for key, it in iterators(entry.extension).items())
    return found


def unwrap_iterator(iterator: Any) -> Any:
    """Return the real iterator inside ChainerMN's wrappers, or the argument itself."""
    return getattr(iterator, "__dict__", {}).get("actual_iterator", iterator)


def shifters(trainer: Any, optimizer: Any) -> dict[str, str]:
    """Return, by hyperparameter, the name of the last shift extension that keeps setting it."""
    return {key: name for name, key in shifted(trainer, optimizer).items()}


def shifted(trainer: Any, optimizer: Any) -> dict[str, str]:
    """Return the hyperparameter that each shift extension of this optimizer sets, by its name."""
    found = {}
    for name, entry in extension_entries(trainer).items():
        # Chainer's shifts share no class, only these two attributes.
        attributes = getattr(entry.extension, "__dict__", {})
        if "_attr" in attributes and "_optimizer" in attributes:
            target = attributes["_optimizer"] or trainer.updater.get_all_optimizers().get("main")
            if unwrap(target) is unwrap(optimizer):
                found[name] = attributes["_attr"]
    return found


def epoch_size(iterator: Any) -> int:
    """Return the number of examples in an epoch, which an order sampler may have changed."""
    return int(getattr(iterator, "_epoch_size", None) or len(iterator.dataset))


def communicator(trainer: Any) -> Any:
    """Return the communicator of the trainer's ChainerMN optimizer, or ``None``."""
    for optimizer in optimizers(trainer).values():
        if unwrap(optimizer) is not optimizer:
            return optimizer.communicator
    return None


def is_our_hook(name: object) -> bool:
    """Say whether an optimizer's hook is this package's, and so no part of the state."""
    return str(name).startswith(OUR_HOOKS)


def hooks(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer's hooks by name, and those of its update rules by their first path."""
    hookables = {"": unwrap(optimizer)._hookable}
    hookables.update((prefix, rule._hookable) for prefix, _, rule in update_rules(optimizer))
    found: dict[int, tuple[str, Any]] = {}
    for prefix, hookable in hookables.items():
        for name, hook in (
            *hookable._pre_update_hooks.items(),
            *hookable._post_update_hooks.items(),
        ):
            if not is_our_hook(name):
                found.setdefault(id(hook), (f"{prefix}{name}", hook))
    return dict(found.values())


def has_worker_processes(updater: Any) -> bool:
    """Say whether it is a ``MultiprocessParallelUpdater`` that trains in other processes too."""
    kind = chainer.training.updaters.MultiprocessParallelUpdater
    return isinstance(updater, kind) and len(updater._devices) > 1


def is_yet_to_fork(updater: Any) -> bool:
    """Say whether such an updater has still to start them, which CUDA must not precede."""
    return has_worker_processes(updater) and not updater._initialized
