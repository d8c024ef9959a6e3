"""Which of a training's first weights come from an earlier training in the same script.

If that one goes on later, as after a ``stop``, this one's snapshots stem from its old result.
Arrays are told apart by the CRC that an npz file lists for them, so no saved model need be read.
"""

from __future__ import annotations

import contextlib
import zipfile
from typing import Any, Iterable, Mapping

from isal import isal_zlib

from chainer_ext._npz import npy
from chainer_ext._npz.arrays import crc32, is_array
from chainer_ext._state import pytorch
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

# Of this process's trainings: the weights that they ended with, and the arrays that they saved.
_final: set[int] = set()
_saved: set[int] = set()


def note_result(weights: Mapping[str, Any], files: Iterable[str]) -> None:
    """Call this when a training has ended, with its result files."""
    _final.update(_checksums(weights).values())
    for path in files:
        with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as file:
            _saved.update(member.CRC for member in file.infolist())


class Origin(Stateful):
    """Make it before a restore or a step has changed the weights."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        first = _checksums(weights) if _final else {}
        self._inherited = {key: crc for key, crc in first.items() if crc in _final or crc in _saved}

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


def _checksums(weights: Mapping[str, Any]) -> dict[str, int]:
    arrays = (
        (k, pytorch.to_array(it) if pytorch.is_tensor(it) else it) for k, it in weights.items()
    )
    return {
        key: crc32(array, isal_zlib.crc32(npy.build_header(array.dtype, array.shape, False)))
        for key, array in arrays
        if is_array(array)
    }
