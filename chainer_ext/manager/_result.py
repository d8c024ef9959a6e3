"""The ``result`` dict that a loop of trainings shares, kept right across resumes."""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
from typing import Any, Dict, Mapping

from chainer_ext._engine.checkpointer import Checkpointer
from chainer_ext._engine.member import Member
from chainer_ext._fs import atomic
from chainer_ext._log import logger
from chainer_ext._store.plain import without_arrays
from chainer_ext._store.record import INTERRUPTED

Result = Dict[str, Any]
INTERIM_RESULT = "interim_result.pickle"  # Where HDNNP keeps it, in trainer.out.


class InterimResult(Member):
    """Keeps that file while the run is interrupted. A resume takes the result from the snapshot."""

    def __init__(self, checkpointer: Checkpointer, result: Result) -> None:
        self._checkpointer, self._result = checkpointer, result

    def end(self, outcome: str) -> None:
        if self._checkpointer.engine.ranks.rank > 0 or not self._checkpointer.is_on:
            return
        path = self._checkpointer.store.path(INTERIM_RESULT)
        if outcome != INTERRUPTED:
            with contextlib.suppress(OSError):
                os.remove(path)
            return
        try:
            atomic.write_bytes(path, pickle.dumps(self._result))
        except Exception as error:
            logger.warning("%s was not written (%s).", path, error)


def completed(result: Result | None) -> Result:
    """Return the user's own dict, with the two entries that it must have."""
    if result is None:
        result = {}
    if not hasattr(result, "setdefault"):
        raise TypeError(f"result must be a dict or None, not {type(result).__name__}.")
    result.setdefault("training_time", 0.0)
    result.setdefault("observation", [])
    return result


def record(result: Result, tag: Any, seconds: float, observation: Mapping[str, Any]) -> None:
    """Add a finished training."""
    result["training_time"] += seconds
    numbers = {key: without_arrays(value) for key, value in observation.items()}
    result["observation"].append({"tag": tag, **numbers})


def merge(result: Result, saved: Mapping[str, Any]) -> None:
    """Add the earlier trainings that a snapshot knows of, but for those already here."""
    here = _tags(result)
    missing = []
    for row in saved["observation"]:
        here[_tag(row)] -= 1
        if here[_tag(row)] < 0:
            missing.append(row)
    if len(missing) == len(saved["observation"]):
        result["training_time"] += saved["training_time"]
    else:  # The saved time includes trainings that are counted here already.
        result["training_time"] = max(result["training_time"], saved["training_time"])
    result["observation"].extend(missing)
    for key, value in saved.items():
        result.setdefault(key, value)


def retract(result: Result, saved: Mapping[str, Any], tag: Any, seconds: float) -> None:
    """Take out the record of a training that is resumed, as its end will record it again."""
    if _tags(result)[str(tag)] > _tags(saved)[str(tag)]:
        rows = result["observation"]
        del rows[max(i for i, row in enumerate(rows) if _tag(row) == str(tag))]
        result["training_time"] = max(0.0, result["training_time"] - seconds)


def _tag(row: Any) -> str:
    return str(row.get("tag") if isinstance(row, Mapping) else row)


def _tags(result: Mapping[str, Any]) -> collections.Counter[str]:
    return collections.Counter(map(_tag, result["observation"]))
