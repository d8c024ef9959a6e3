"""Notices a change in an object that cannot be saved, such as a generator or a library's helper."""

from __future__ import annotations

import array
import collections
import dis
import inspect
import itertools
import operator
import queue
import time
import types
from typing import Any, Iterator

import numpy

from chainer_ext._npz.arrays import digest
from chainer_ext._state import generators, pytorch, walk

_HASHED_ITEMS = 1 << 12
_IMPORTED_AT = time.monotonic()


def is_lru_cache(obj: object) -> bool:
    return type(obj).__name__ == "_lru_cache_wrapper"


def is_estimator(obj: object) -> bool:
    """Say whether it has scikit-learn's interface."""
    return hasattr(type(obj), "fit") and hasattr(type(obj), "get_params")


def learns(obj: Any) -> bool:
    """Say whether it is a model that is being trained, or one of its methods."""
    obj = obj.__self__ if type(obj) is types.MethodType else obj
    if pytorch.is_a(obj, "nn.Module"):
        return obj.training and any(param.requires_grad for param in obj.parameters())
    params = obj.params() if walk.is_a(obj, "chainer", "Link") else ()
    return any(it.update_rule and it.update_rule.enabled for it in params)


def is_position(obj: Any) -> bool:
    """Say whether it is an iterator that cannot be moved, or a cache that would fill otherwise."""
    kind = type(obj)
    if is_lru_cache(obj):
        function = obj.__wrapped__
        return generators.may_draw(function) or any(map(learns, walk.children(function).values()))
    is_opaque = kind.__module__ in ("builtins", "itertools") or pytorch.is_loader(obj)
    return is_opaque and hasattr(kind, "__next__")


def has_position(iterator: Any) -> bool:
    """Say whether a new iterator like this one might go on otherwise."""
    if type(iterator) is not types.GeneratorType:
        return True
    return position_of(iterator) not in (inspect.GEN_CREATED, inspect.GEN_CLOSED)


def position_of(obj: Any) -> Any:
    """Return a value that differs once such an object has been used."""
    if type(obj) is types.GeneratorType:
        state = inspect.getgeneratorstate(obj)
        if state == inspect.GEN_SUSPENDED:
            return inspect.GEN_CREATED if _has_no_memory(obj) else object()
        return state
    if type(obj) is itertools.count:
        return repr(obj)
    if is_lru_cache(obj):
        return obj.cache_info().misses
    return operator.length_hint(obj) if hasattr(obj, "__length_hint__") else object()


def digests_of(obj: Any) -> list[Any]:
    """Hash an odd kind of array, or the size and the public numbers of a library's object.

    A queue is named and not saved, as a thread may be waiting on it.
    """
    if isinstance(obj, (queue.Queue, queue.SimpleQueue)):
        return [obj.qsize(), *map(_identity, list(getattr(obj, "queue", ())))]
    if walk.is_a(obj, "multiprocessing", "Synchronized"):
        return [repr(obj.value)]
    if walk.is_a(obj, "pandas", "NDFrame"):
        return [obj.shape, repr(obj.iloc[:: len(obj) // 16 + 1].to_numpy().tolist())]
    if is_estimator(obj):  # By that interface, a fit sets the attributes that end in "_".
        parts = [obj, *(it for _, it in walk.find(obj, "", is_estimator, {}))]
        fitted = (item for it in parts for item in walk.attributes(it).items())
        return [_identity(it) for name, it in fitted if name.endswith("_")]
    public = [it for name, it in walk.attributes(obj).items() if not str(name).startswith("_")]
    digests: list[Any] = [repr(it) for it in public if is_number(it) and not is_a_time(it)]
    for value in (obj, *public):
        if isinstance(value, (numpy.ndarray, array.array)):
            flat = numpy.asarray(value).flat
            sample = flat[:: len(flat) // _HASHED_ITEMS + 1]
            digests.append(
                list(map(_identity, sample)) if sample.dtype.hasobject else digest(sample)
            )
    return [*digests, len(obj)] if type(obj) in (set, collections.deque) else digests


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, numpy.integer, numpy.floating))


def is_a_time(value: Any) -> bool:
    """Say whether the script has just read this number from a clock, so that it is no setting."""
    age = time.monotonic() - _IMPORTED_AT + 60
    clocks = (time.time(), time.monotonic()) if isinstance(value, float) else (time.time(),)
    return type(value) in (int, float) and any(max(now - age, 1) < value <= now for now in clocks)


def _has_no_memory(generator: Any) -> bool:
    """Say whether it goes on alike from any point, as one does that draws each batch anew."""
    code, instructions = generator.gi_code, list(dis.get_instructions(generator.gi_code))
    operations = collections.Counter(it.opname for it in instructions)
    if (
        operations["YIELD_VALUE"] != 1
        or operations["FOR_ITER"]
        or operations["GET_YIELD_FROM_ITER"]
    ):
        return False
    jumps = (it for it in instructions if it.opcode in (*dis.hasjrel, *dis.hasjabs))
    loop = min((it.argval for it in jumps if it.argval < it.offset), default=None)
    before = [it for it in instructions if loop is None or it.offset < loop]
    if any("rand" in str(it.argval) for it in before):
        return False
    values, assigned = generator.gi_frame.f_locals, list(_assigned_by(instructions))
    every = [*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *assigned]
    return (
        len(every) == len(set(every))
        and all(type(values.get(name)) in walk.ATOMS for name in _assigned_by(before))
        and all(type(values.get(name)) in (*walk.ATOMS, numpy.ndarray, tuple) for name in assigned)
    )


def _assigned_by(instructions: list[dis.Instruction]) -> Iterator[str]:
    for it in instructions:
        if it.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            names = it.argval if isinstance(it.argval, tuple) else (it.argval,)
            yield from names[: it.opname.count("STORE")]  # Python 3.13 joins two instructions.


def _identity(value: Any) -> Any:
    return repr(value) if type(value) in walk.ATOMS else id(value)
