"""Brings every rank's arrays to rank 0 for a save, a piece at a time, as rank 0 writes them."""

from __future__ import annotations

import functools
import itertools
import pickle
from typing import Any, Callable, Iterator

import numpy

from chainer_ext._mpi import shards
from chainer_ext._mpi.ranks import Ranks, portable
from chainer_ext._npz import arrays as npz_arrays
from chainer_ext._npz.arrays import to_host
from chainer_ext._npz.slicing import as_bytes, blocks
from chainer_ext._npz.streamed import StreamedArray
from chainer_ext._store import tree

_PIECE_BYTES = 4 << 20


def write_on_root(
    ranks: Ranks,
    arrays: tree.Arrays,
    is_weight: Callable[[str], bool] | None,
    write: Callable[[tree.Arrays], object],
) -> None:
    """Call ``write`` on rank 0 with the members of the one file that holds every rank's arrays.

    Another rank's large arrays are ``StreamedArray`` objects, which are valid during that call.
    """
    if ranks.size == 1:
        write(arrays)
        return
    mine = ranks.run_on_all(lambda: {key: _digest(array) for key, array in arrays.items()})
    roots = ranks.broadcast(mine)
    own = {key: array for key, array in arrays.items() if mine[key] != roots.get(key)}
    own[shards.ABSENT] = tree.to_member([key for key in roots if key not in arrays])
    offer = ranks.run_on_all(lambda: {key: _offer(key, a, is_weight) for key, a in own.items()})
    if ranks.rank > 0:
        ranks.send(offer, 0)
        ranks.run_on_all(lambda: _serve(ranks, own))
        return
    offers = {rank: ranks.receive(rank) for rank in range(1, ranks.size)}

    def write_all() -> None:
        try:
            members, buffer = dict(arrays), numpy.empty(_PIECE_BYTES, numpy.uint8).data
            for rank, offered in offers.items():
                for key, item in offered.items():
                    if isinstance(item, dict):
                        pieces = functools.partial(_pull, ranks, rank, key, buffer)
                        item = StreamedArray(**item, pieces=pieces)
                    members[shards.prefix(rank) + key] = item
            write(members)
        finally:
            for rank in offers:
                ranks.send(None, rank)

    ranks.run_on_all(write_all)


def _digest(array: Any) -> bytes:
    return pickle.dumps(array) if array.dtype.hasobject else npz_arrays.digest(array)


def _offer(key: str, array: Any, is_weight: Callable[[str], bool] | None) -> Any:
    """Return a small array itself, and for a large one the fields of its ``StreamedArray``."""
    if shards.is_small(array) or array.itemsize > _PIECE_BYTES:
        return to_host(array)
    return {
        "shape": array.shape,
        "dtype": array.dtype,
        "nbytes": array.nbytes,
        "crc": npz_arrays.crc32(array),
        "is_finite": is_weight is None or not is_weight(key) or npz_arrays.is_finite(array),
    }


def _pull(ranks: Ranks, rank: int, key: str, buffer: memoryview) -> Iterator[memoryview]:
    # Each piece is asked for, so a write that fails half-way leaves no message on its way.
    for number in itertools.count():
        ranks.send((key, number), rank)
        reply = ranks.receive(rank)
        if isinstance(reply, Exception):
            raise reply
        length, is_last = reply
        ranks.receive_bytes(buffer[:length], rank)
        yield buffer[:length]
        if is_last:
            return


def _serve(ranks: Ranks, arrays: tree.Arrays) -> None:
    """Send the pieces that rank 0 asks for, until it has finished."""

    @functools.lru_cache(maxsize=1)
    def pieces(key: str) -> list[Any]:
        return list(blocks(arrays[key], _PIECE_BYTES // arrays[key].itemsize))

    while (request := ranks.receive(0)) is not None:
        key, number = request
        try:
            data = as_bytes(numpy.ascontiguousarray(to_host(pieces(key)[number])))
        except Exception as error:
            ranks.send(portable(error), 0)
            continue
        ranks.send((len(data), number == len(pieces(key)) - 1), 0)
        ranks.send_bytes(data, 0)
