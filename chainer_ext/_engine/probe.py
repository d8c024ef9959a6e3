"""The part of ``chainer-ext check`` that runs inside the training.

At each safe point it appends a hash of all state to a trace, one JSON object a line. At the planned
iteration it saves as an interruption would, and ends the process. No more of the script runs.
"""

from __future__ import annotations

import collections
import json
import multiprocessing
import os
import sys
from typing import TYPE_CHECKING, Any, Iterator, NoReturn

import numpy
import xxhash

from chainer_ext._engine import member
from chainer_ext._fs import scratch
from chainer_ext._npz.arrays import digest, is_array
from chainer_ext._state import change_writer, codec, walk
from chainer_ext._store import tree
from chainer_ext._store.snapshot_store import wait_for_writer

if TYPE_CHECKING:
    from chainer_ext._engine.engine import Engine

# The variables that name the folder for the traces, and the iteration to end at.
# With a plus sign, that is counted from the first safe point.
TRACES, LAST = "CHAINER_EXT_CHECK_TRACES", "CHAINER_EXT_CHECK_LAST"

# The script's variables only give a hint at the cause, so the look at them is a short one.
_MOST_VARIABLES, _LONGEST_CONTAINER, _LARGEST_ARRAY = 5000, 64, 1 << 20
_PLAIN = (bool, int, float, complex, str, bytes, type(None))

is_attached = False


def attach(engine: Engine) -> None:
    """Join a run that is being checked, when it begins."""
    global is_attached
    if not scratch.is_in_use() or is_attached or not engine.loop.is_checkable():
        return
    is_attached, saves = True, any(it.saves_last for it in engine.checkpointers)
    if not (saves or engine.request):
        leave("unmanaged")
    start = engine.restored.record.iteration if engine.restored else None
    _write(unit=engine.loop.unit, resume_asked=bool(engine.request), restored=start, saves=saves)
    engine.join(_Probe(engine))


class _Probe(member.Member):
    """Writes this rank's trace."""

    order = member.AFTER_SNAPSHOTS

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._state = engine.loop.state
        self._traced: int | None = None
        last = os.environ[LAST]
        self._last = int(last) + (engine.loop.progress().iteration if last[0] == "+" else 0)

    def end(self, outcome: str) -> None:
        leave(outcome)

    def poll(self) -> int:
        return 1

    def handle(self, request: int) -> None:
        record = self._engine.record("check")
        if self._engine.loop.is_evaluating():
            _write(evaluation=record.iteration)
        if record.iteration == self._traced:  # A hooked loop has several safe points in a step.
            return
        self._traced = record.iteration
        arrays: tree.Arrays = {}
        document = {path: part.capture(arrays) for path, part in self._state.parts().items()}
        del document["arguments"]
        document["tracked/values"] = None
        # Each tracked object under its own name. Equal objects need not give equal pickles.
        arrays.pop(codec.PICKLE, None)
        if change_writer.OUTLINE in arrays:
            for path, outline in tree.from_member(arrays.pop(change_writer.OUTLINE)).items():
                document[f"tracked/{path}"] = json.dumps(outline)
        _write(
            iteration=record.iteration,
            epoch=record.epoch,
            arrays={key: _hash(array) for key, array in arrays.items()},
            document=dict(_leaves("", document)),
            variables=dict(_variables()),
        )
        if record.iteration >= self._last or self._engine.interruption:
            for checkpointer in self._engine.checkpointers:
                checkpointer.save_last("SIGTERM")
            leave("reached")


def leave(outcome: str) -> NoReturn:
    """End the trace and the process. An exception would run the script's own handlers."""
    wait_for_writer()
    _write(outcome=outcome)
    sys.stdout.flush()
    sys.stderr.flush()
    for worker in multiprocessing.active_children():
        worker.kill()
    if mpi := _started_mpi():
        mpi.Finalize()  # It waits for the other ranks, which the launcher would otherwise kill.
    os._exit(0)


def _started_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi is not None and mpi.Is_initialized() else None


def _write(**line: object) -> None:
    mpi = _started_mpi()
    rank = mpi.COMM_WORLD.rank if mpi else 0
    with open(os.path.join(os.environ[TRACES], f"{rank}.jsonl"), "a", encoding="ascii") as file:
        file.write(json.dumps(line) + "\n")


def _leaves(path: str, value: Any) -> Iterator[tuple[str, str]]:
    is_generator = path.split("/")[-2:-1] in (["global"], ["generators"])
    if isinstance(value, dict) and not is_generator:
        for key, item in value.items():
            yield from _leaves(f"{path}/{key}" if path else str(key), item)
    else:
        yield path, value if isinstance(value, str) and len(value) < 50 else _hash(value)


def _hash(value: Any) -> str:
    if is_array(value) or isinstance(value, numpy.generic):
        if value.dtype.hasobject:
            return _hash(value.tolist())
        data = digest(value if is_array(value) else numpy.asarray(value))
    elif isinstance(value, (dict, list, tuple)):
        data = " ".join(map(_hash, value.items() if isinstance(value, dict) else value)).encode()
    else:  # The text of any other object may hold its address.
        data = ascii(value if isinstance(value, _PLAIN) else type(value).__name__).encode()
    return xxhash.xxh3_64_hexdigest(data)


def _variables() -> Iterator[tuple[str, str]]:
    """Yield the values that the script's running functions reach, nearest first."""
    queue: collections.deque[tuple[str, Any]] = collections.deque()
    frame: Any = sys._getframe()
    while frame is not None:
        if not walk.is_known(frame.f_globals.get("__name__")):
            queue.extend({**frame.f_globals, **frame.f_locals}.items())
        frame = frame.f_back
    seen: dict[int, object] = {}
    while queue and len(seen) < _MOST_VARIABLES:
        path, value = queue.popleft()
        if _is_number_or_array(value):
            if getattr(value, "nbytes", 0) <= _LARGEST_ARRAY:
                yield path, _hash(value)
        elif id(value) not in seen and not isinstance(value, (*_PLAIN, *walk.OPAQUE)):
            seen[id(value)] = value
            if isinstance(value, (dict, list, tuple)) and len(value) > _LONGEST_CONTAINER:
                yield path, _hash(len(value))
                continue
            yield path, "object"
            is_chainers = str(type(value).__module__).startswith("chainer")
            for key, child in walk.children(value).items():
                # Chainer saves its own numbers, or has no use for them.
                if not (is_chainers and _is_number_or_array(child)):
                    queue.append((f"{path}.{key}", child))


def _is_number_or_array(value: object) -> bool:
    return isinstance(value, (int, float, numpy.number)) or is_array(value)
