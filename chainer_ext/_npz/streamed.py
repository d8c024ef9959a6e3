"""An array that is in another process, and whose bytes arrive while it is being written."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Iterator

import numpy


@dataclasses.dataclass(frozen=True)
class StreamedArray:
    """What the writer must know of an array before it sees the bytes.

    Attributes:
        crc: The CRC-32 of the bytes.
        is_finite: False if the array is a weight that holds NaN or an infinity.
        pieces: Yields the bytes in C order, from the start at each call. Each piece is valid until
            the next is asked for.
    """

    shape: tuple[int, ...]
    dtype: numpy.dtype[Any]
    nbytes: int
    crc: int
    is_finite: bool
    pieces: Callable[[], Iterator[memoryview]]

    def copy_to(self, out: memoryview) -> None:
        """Fills ``out``, which has ``nbytes`` bytes."""
        for piece in self.pieces():
            out[: len(piece)] = piece
            out = out[len(piece) :]
