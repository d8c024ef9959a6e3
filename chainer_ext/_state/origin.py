"""Which of a training's first weights come from an earlier training in the same script.

If that one goes on later, as after a ``stop``, this one's snapshots stem from its old result.
Arrays are told apart by the CRC that an npz file lists for them, so no saved model need be read.
One that the script has pruned, scaled or disturbed is known by its likeness to the last weights.
"""

from __future__ import annotations

import contextlib
import zipfile
from typing import Any, Iterable, Mapping

import numpy
from isal import isal_zlib

from chainer_ext._npz import npy
from chainer_ext._npz.arrays import crc32, is_array, to_host
from chainer_ext._state import pytorch
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

# Of this process's trainings: the weights that they ended with, and the arrays that they saved.
_final: set[int] = set()
_saved: set[int] = set()
_samples: dict[tuple[int, ...], list[numpy.ndarray]] = {}  # Of the former, by shape.
#: The folders of those that had ended in an earlier launch, and have gone on.
continued: set[str] = set()

_FEWEST, _SAMPLE = 8, 256
_BY_CHANCE = 1e-9  # How rarely two unrelated arrays may pass as alike.


def note_result(weights: Mapping[str, Any], files: Iterable[str]) -> None:
    """Call this when a training has ended, with its result files."""
    for array in _arrays(weights).values():
        _final.add(_checksum(array))
        _samples.setdefault(array.shape, []).append(_sample(array))
    for path in files:
        with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as file:
            _saved.update(member.CRC for member in file.infolist())


class Origin(Stateful):
    """Make it before a restore or a step has changed the weights."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._inherited = {
            key: crc
            for key, array in (_arrays(weights) if _final else {}).items()
            if (crc := _checksum(array)) in _final or crc in _saved or _is_like_a_result(array)
        }

    def capture(self, arrays: tree.Arrays) -> dict[str, int] | None:
        return dict(self._inherited) or None

    def check(self, saved: Mapping[str, int] | None, loading: Loading) -> None:
        # In a notebook, the model may have moved on while the earlier training has not.
        loading.has_other_origin = not loading.live and any(
            self._inherited.get(key, was) != was and was not in _final
            for key, was in (saved or {}).items()
        )

    def restore(self, saved: Mapping[str, int] | None, loading: Loading) -> None:
        if not loading.has_other_origin:  # Otherwise the script has accepted the new one.
            self._inherited = dict(saved or {})


def _arrays(weights: Mapping[str, Any]) -> dict[str, Any]:
    arrays = {k: pytorch.to_array(it) if pytorch.is_tensor(it) else it for k, it in weights.items()}
    return {key: array for key, array in arrays.items() if is_array(array)}


def _checksum(array: Any) -> int:
    return crc32(array, isal_zlib.crc32(npy.build_header(array.dtype, array.shape, False)))


def _sample(array: Any) -> numpy.ndarray:
    """Return some of the values, less their mean and scaled to a length of 1."""
    values = numpy.array(to_host(array.ravel()[:: array.size // _SAMPLE + 1]).real, float)
    with numpy.errstate(all="ignore"):
        values -= values.sum() / values.size
        return values / numpy.linalg.norm(values)


def _is_like_a_result(array: Any) -> bool:
    if array.size < _FEWEST or array.shape not in _samples:
        return False
    sample = _sample(array)
    likeness = numpy.nan_to_num(numpy.dot(_samples[array.shape], sample)).max()
    # This bounds the chance of such a correlation between two random samples.
    return bool(likeness > 0.5 and max(1 - likeness**2, 0) ** (sample.size / 2 - 1) < _BY_CHANCE)
