"""Which of a training's first weights are the result of an earlier training in the same script.

If that one goes on later, as after a ``stop``, this one's snapshots stem from its old result.
"""

from __future__ import annotations

from typing import Any, Mapping

from chainer_ext._npz.arrays import digest, is_array
from chainer_ext._state import pytorch
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_SAMPLE = 1024  # Numbers of each array.
_results: set[str] = set()  # A hash of each array that a training of this process has ended with.


def note_result(weights: Mapping[str, Any]) -> None:
    _results.update(_hashes(weights).values())


class Origin(Stateful):
    """Make it before a restore or a step has changed the weights."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        hashes = _hashes(weights) if _results else {}
        self._inherited = {key: it for key, it in hashes.items() if it in _results}

    def capture(self, arrays: tree.Arrays) -> dict[str, str] | None:
        return dict(self._inherited) or None

    def check(self, saved: Mapping[str, str] | None, loading: Loading) -> None:
        loading.has_other_origin = not loading.live and any(
            key in self._inherited and was not in _results for key, was in (saved or {}).items()
        )

    def restore(self, saved: Mapping[str, str] | None, loading: Loading) -> None:
        if not loading.has_other_origin:  # Otherwise the script has accepted the new one.
            self._inherited = dict(saved or {})


def _hashes(weights: Mapping[str, Any]) -> dict[str, str]:
    return {key: _hash(it) for key, it in weights.items() if is_array(it) or pytorch.is_tensor(it)}


def _hash(array: Any) -> str:
    sample = array.reshape(-1)
    sample = sample[:: len(sample) // _SAMPLE + 1]
    return digest(pytorch.to_array(sample) if pytorch.is_tensor(sample) else sample).hex()[:16]
