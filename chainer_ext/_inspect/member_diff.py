"""Compares one member of two npz files, a block at a time, so that their size does not matter."""

from __future__ import annotations

import itertools
import math
import reprlib
from typing import Iterator, NamedTuple

import numpy

from chainer_ext._npz.npy import Member
from chainer_ext._npz.reader import Archive

_BLOCK_BYTES = 2 << 20
# Putting an array into another order takes one pass over it for each block of this size.
_REORDERED_BYTES = 32 << 20


class OpenMember(NamedTuple):
    """A member of an open file."""

    archive: Archive
    key: str

    @property
    def member(self) -> Member:
        return self.archive.members[self.key]


def have_same_bytes(a: OpenMember, b: OpenMember) -> bool:
    """Say whether the bytes after the two headers are the same."""
    (one, length), (other, other_length) = a.archive.stream(a.key), b.archive.stream(b.key)
    sizes = (min(_BLOCK_BYTES, length - at) for at in range(0, length, _BLOCK_BYTES))
    return length == other_length and all(one.read(size) == other.read(size) for size in sizes)


def difference(a: OpenMember, b: OpenMember) -> str | None:
    """Say how two plain arrays differ, or return ``None`` if they are the same bit for bit."""
    x, y = a.member, b.member
    if x.shape != y.shape:
        return f"shape {x.shape} against {y.shape}"
    both_text = x.dtype.kind == y.dtype.kind and x.dtype.kind in "SU"
    if x.dtype != y.dtype and not both_text:
        return f"dtype {x.dtype} against {y.dtype}"
    dtype = max(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)
    if not (x.nbytes or y.nbytes):
        return None
    if dtype.itemsize > _BLOCK_BYTES:
        return None if have_same_bytes(a, b) else "the bytes differ"
    count, largest = 0, numpy.longdouble(0)
    bits = numpy.dtype(f"{'u' if dtype.itemsize in (1, 2, 4, 8) else 'V'}{dtype.itemsize}")
    for pair in _aligned_blocks(a, b, dtype.itemsize):
        one, other = (block.astype(dtype, copy=False) for block in pair)
        unequal = one.view(bits) != other.view(bits)
        if x.shape == () and unequal[0]:
            return f"{_scalar(one)} against {_scalar(other)}"
        count += int(unequal.sum())
        if dtype.kind in "iufc":
            wide = numpy.promote_types(dtype, "f8" if dtype.kind in "fc" else "g")
            with numpy.errstate(all="ignore"):
                gaps = abs(one[unequal].astype(wide) - other[unequal])
                largest = numpy.maximum(largest, gaps.max(initial=0))
    if not count:
        return None
    by = f", by at most {float(largest):.3g}" if dtype.kind in "iufc" else ""
    size = math.prod(x.shape)
    return f"{count} of {size} values differ{', some by NaN' if numpy.isnan(largest) else by}"


def _aligned_blocks(
    a: OpenMember, b: OpenMember, itemsize: int
) -> Iterator[tuple[numpy.ndarray, numpy.ndarray]]:
    """Yield flat blocks of the two arrays that cover the same elements."""
    items = _BLOCK_BYTES // max(itemsize, 8)
    if a.member.fortran_order == b.member.fortran_order:
        for (_, one), (_, other) in zip(_blocks(a, items), _blocks(b, items)):
            yield one.ravel(), other.ravel()
        return
    for box, block in _blocks(a, _REORDERED_BYTES // itemsize):
        one, other = block.ravel(), _transposed_part(b, box, items).ravel()
        for start in range(0, one.size, items):
            yield one[start : start + items], other[start : start + items]


def _blocks(stored: OpenMember, items: int) -> Iterator[tuple[list[range], numpy.ndarray]]:
    """Yield the array as it lies in the file: blocks of up to ``items``, with their indices."""
    member, (stream, _) = stored.member, stored.archive.stream(stored.key)
    shape = (member.shape[::-1] if member.fortran_order else member.shape) or (1,)
    steps = [max(items // math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))]
    for corner in itertools.product(*(range(0, n, step) for n, step in zip(shape, steps))):
        box = [range(at, min(at + step, n)) for at, step, n in zip(corner, steps, shape)]
        block_shape = [len(side) for side in box]
        data = stream.read(math.prod(block_shape) * member.dtype.itemsize)
        yield box, numpy.ndarray(block_shape, member.dtype, data)


def _transposed_part(stored: OpenMember, wanted: list[range], items: int) -> numpy.ndarray:
    """Gather a block of an array that lies in the file with its axes reversed."""
    part: numpy.ndarray = numpy.ndarray([len(side) for side in wanted], stored.member.dtype)
    for box, block in _blocks(stored, items):
        held = box[::-1]
        common = [range(max(p.start, q.start), min(p.stop, q.stop)) for p, q in zip(wanted, held)]
        if all(common):
            part[_within(common, wanted)] = block.T[_within(common, held)]
    return part


def _within(inner: list[range], outer: list[range]) -> tuple[slice, ...]:
    return tuple(slice(p.start - q.start, p.stop - q.start) for p, q in zip(inner, outer))


def _scalar(block: numpy.ndarray) -> str:
    return reprlib.repr(block.item()) if block.dtype.kind in "SU" else str(block[0])
