"""Splits an array of any layout into blocks of limited size, and views those as bytes."""

from __future__ import annotations

import itertools
from typing import Any, Iterator

import numpy

# A NumPy or a CuPy array. CuPy is optional, so its class cannot be named.
Array = Any


def blocks(array: Array, most_items: int) -> Iterator[Array]:
    """Yields views of at most ``most_items`` elements that cover ``array`` in C order.

    Arrays of one shape are cut at the same places, whatever their layout.
    """
    if array.size <= max(most_items, 1):
        if array.size:
            yield array
        return
    axis, row = array.ndim - 1, 1
    while row * array.shape[axis] <= most_items:
        row *= array.shape[axis]
        axis -= 1
    step = max(most_items // row, 1)
    for outer in itertools.product(*map(range, array.shape[:axis])):
        for start in range(0, array.shape[axis], step):
            yield array[(*outer, slice(start, start + step))]


def as_bytes(array: numpy.ndarray) -> memoryview:
    """Views the memory of a C-contiguous array, also of dtypes that ``memoryview`` refuses."""
    return numpy.frombuffer(array, numpy.uint8).data if array.nbytes else memoryview(bytearray())


def is_fortran(array: Array) -> bool:
    """Says whether only the transpose of ``array`` is C-contiguous."""
    flags = array.flags
    return bool(not flags.c_contiguous and flags.f_contiguous)
