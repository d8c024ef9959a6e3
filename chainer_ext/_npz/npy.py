"""The npy format of one member: its header, and the pickles of object arrays.

NumPy's own header functions take tens of microseconds a call, more than all else that a small
array needs. These remember their results, as the same few headers recur.
"""

from __future__ import annotations

import ast
import functools
import io
import math
import pickle
import pickletools
import re
import sys
from dataclasses import dataclass
from typing import Any

import numpy
from numpy.lib import format as numpy_format

from chainer_ext._npz.container import NPY_MAGIC

ALIGNMENT = 64
_LONGEST_CACHED = 1024

# `numpy.array(None)`. NumPy's own pickle names a module that moved between NumPy 1 and 2.
_NONE_PICKLE = b"\x80\x02cnumpy\narray\nN\x85R."
_NONE_ENDING = ["EMPTY_LIST", "NONE", "APPEND", "TUPLE", "BUILD", "STOP"]
_BOOKKEEPING = {"BINPUT", "LONG_BINPUT", "MEMOIZE", "FRAME"}
# Python 2 wrote an L after long integers.
_PLAIN_HEADER = re.compile(
    r"\{'descr': '([<>|]\w+)', 'fortran_order': (False|True), 'shape': \(([\dL, ]*)\), \} *\n"
)


@dataclass(frozen=True)
class Member:
    """What an npy header says about its array.

    Attributes:
        shape: The array's shape.
        dtype: The array's dtype.
        nbytes: The array's size in memory.
        fortran_order: Whether the bytes are those of the transposed array.
        is_none: Whether this is the pickled ``None`` by which Chainer marks a missing value.
    """

    shape: tuple[int, ...]
    dtype: numpy.dtype
    nbytes: int
    fortran_order: bool = False
    is_none: bool = False


NONE = Member((), numpy.dtype(object), numpy.dtype(object).itemsize, is_none=True)


@functools.lru_cache(maxsize=4096)
def build_header(dtype: numpy.dtype, shape: tuple[int, ...], fortran_order: bool) -> bytes:
    """Makes a header whose length is a multiple of ``ALIGNMENT``."""
    descr = numpy_format.dtype_to_descr(dtype)
    text = f"{{'descr': {descr!r}, 'fortran_order': {fortran_order}, 'shape': {shape}, }}".encode()
    version = 3 if not text.isascii() else 1 if len(text) < 0xFF00 else 2
    width = 2 if version == 1 else 4
    text += b" " * (-(len(NPY_MAGIC) + 2 + width + len(text) + 1) % ALIGNMENT) + b"\n"
    return NPY_MAGIC + bytes([version, 0]) + len(text).to_bytes(width, "little") + text


def parse_header(header: bytes) -> Member:
    """Reads a whole header.

    Raises:
        ValueError: It describes no array that NumPy could make.
    """
    # A header may take a megabyte, and the cache must stay small.
    return _parse(header) if len(header) <= _LONGEST_CACHED else _parse.__wrapped__(header)


@functools.lru_cache(maxsize=4096)
def _parse(header: bytes) -> Member:
    try:
        text = header[10 if header[6] == 1 else 12 :].decode("utf8" if header[6] == 3 else "latin1")
        plain = _PLAIN_HEADER.fullmatch(text)
        if plain:
            dtype, fortran_order = numpy.dtype(plain[1]), plain[2] == "True"
            shape = tuple(map(int, re.findall(r"\d+", plain[3])))
        else:
            fields = ast.literal_eval(text)
            dtype = numpy_format.descr_to_dtype(fields["descr"])
            shape, fortran_order = tuple(fields["shape"]), bool(fields["fortran_order"])
    except Exception as error:  # Python's parser and NumPy's raise half a dozen kinds.
        raise ValueError("unreadable npy header") from error
    if dtype.shape or len(shape) > 64 or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError("impossible shape")
    if math.prod(n or 1 for n in shape) * (dtype.itemsize or 1) > sys.maxsize:
        raise ValueError("impossible size")
    return Member(shape, dtype, math.prod(shape) * dtype.itemsize, fortran_order)


def dump_objects(array: numpy.ndarray) -> bytes:
    """Pickles an object array so that both NumPy 1 and NumPy 2 load it."""
    if array.shape == () and array[()] is None:
        return _NONE_PICKLE
    # Protocol 3 spells out each module name and has no frames, so names can be replaced.
    data = pickle.dumps(array, protocol=3)
    parts, done = [], 0
    for opcode, argument, position in pickletools.genops(data):
        if opcode.name == "GLOBAL" and str(argument).startswith("numpy._core.multiarray "):
            parts += [data[done:position], b"cnumpy.core"]
            done = (position or 0) + len(b"cnumpy._core")
    return b"".join([*parts, data[done:]])


def load_objects(data: bytes | bytearray) -> Any:
    """Unpickles an object array that either NumPy 1 or NumPy 2 wrote."""
    return _Unpickler(io.BytesIO(data), encoding="latin1").load()


@functools.lru_cache(maxsize=64)
def is_pickled_none(data: bytes) -> bool:
    """Recognises the pickle of ``numpy.asarray(None)`` by its opcodes, without running any."""
    if data == _NONE_PICKLE:
        return True
    try:
        names = [op.name for op, _, _ in pickletools.genops(data) if op.name not in _BOOKKEEPING]
    except ValueError:
        return False
    return (
        b"_reconstruct" in data
        and names.count("EMPTY_LIST") == 1
        and names[-len(_NONE_ENDING) :] == _NONE_ENDING
    )


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy._core") and numpy.__version__.startswith("1."):
            module = module.replace("_core", "core", 1)
        return super().find_class(module, name)
