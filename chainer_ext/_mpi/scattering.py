"""Lets every rank read a snapshot that only rank 0 has open, straight into its own arrays.

Headers and small arrays are sent at the start. Large arrays stay in the file until a rank reads
them. Then all ranks take part in a round: each says what it waits for, and rank 0 reads each of
those arrays once and sends it in pieces. An array that ranks share is broadcast.

So a rank may read only inside ``Ranks.run_on_all``. When its own function has ended, it goes on
taking part in rounds until no rank wants more.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Callable, Iterator, Mapping, NamedTuple

import numpy

from chainer_ext._mpi import shards
from chainer_ext._mpi.ranks import Ranks, portable
from chainer_ext._npz import reader
from chainer_ext._npz.errors import MissingKeyError
from chainer_ext._npz.npy import Member
from chainer_ext._npz.reader import Archive
from chainer_ext._npz.slicing import Array
from chainer_ext._store import tree
from chainer_ext._store.record import OTHER_RANK

_PIECE_BYTES = 4 << 20


class _Contents(NamedTuple):
    """The headers of some arrays, the small ones among them, and the keys that a rank lacks."""

    members: dict[str, Member]
    small: dict[str, numpy.ndarray]
    absent: list[str]


class _Round(NamedTuple):
    """What rank 0 is about to send.

    Attributes:
        shared: The keys that it broadcasts.
        last: It then sends each rank the arrays of its own that it wants, up to this position.
        is_for_all: Instead, every rank is to ask for all its arrays.
    """

    shared: list[str]
    last: int
    is_for_all: bool = False


@contextlib.contextmanager
def scattered(
    ranks: Ranks, archive: Archive | None, name: str, saved_ranks: int, *, allow_pickle: bool
) -> Iterator[StreamedShard]:
    """Give each rank its arrays from ``archive``, which only rank 0 has, open and verified.

    A rank beyond the ``saved_ranks`` that the file holds gets those of the last one.
    """
    shard = StreamedShard(ranks, archive, name, saved_ranks, allow_pickle)
    with ranks.finishing_with(shard.serve_others):
        yield shard


class StreamedShard(shards.Shard):
    """One rank's arrays, of which the large ones come from rank 0 when they are read."""

    def __init__(
        self, ranks: Ranks, archive: Archive | None, name: str, saved_ranks: int, allow_pickle: bool
    ) -> None:
        super().__init__(name if ranks.rank == 0 else f"{name} (rank {ranks.rank}'s share)", {})
        self._ranks = ranks
        self._archive = archive
        self._has_rounds = True
        self._error: Exception | None = None
        self._buffer = numpy.empty(_PIECE_BYTES, numpy.uint8).data
        # On rank 0: for each rank, where the file has the arrays that are that rank's own.
        self._stored_as: list[dict[str, str]] = []
        self._shared: set[str] = set()
        others: list[_Contents] = []
        common = ranks.on_root(lambda: self._read_contents(saved_ranks, allow_pickle, others))
        for rank, contents in enumerate(others, 1):
            ranks.send(contents, rank)
        own: _Contents = ranks.receive(0) if ranks.rank else _Contents({}, {}, [])
        self._common, self._own = common.members, own.members.keys()
        self._positions = {key: position for position, key in enumerate(common.members)}
        self.members = {**common.members, **own.members}
        self._arrays = {key: a for key, a in common.small.items() if key not in self._own}
        self._arrays.update(own.small)
        for key in own.absent:
            self.members.pop(key, None)

    def read(self, key: str, *, allow_pickle: bool = False) -> numpy.ndarray:
        if key in self._arrays:
            return super().read(key)
        out = reader.allocate(self._member(key))
        self.read_many({key: out})
        return out

    def read_many(self, targets: Mapping[str, Array]) -> None:
        for key, out in targets.items():
            reader.require_fit(self.name, key, self._member(key), out)
        wanted = {key: out for key, out in targets.items() if self._is_sent(key)}
        rest = {key: out for key, out in targets.items() if key not in wanted}
        while wanted and self._has_rounds:
            self._take_part(wanted)
            self._raise_error()
        rest.update(wanted)
        if self._archive is not None:
            self._archive.read_many({k: rest.pop(k) for k in list(rest) if k not in self._arrays})
        super().read_many(rest)

    def fetch_all(self) -> None:
        if self._has_rounds:
            self._take_part({}, asks_for_all=True)
        self._raise_error()

    def serve_others(self) -> None:
        """Take part in rounds until no rank wants anything."""
        while self._has_rounds and self._take_part({}):
            pass
        self._raise_error()

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _member(self, key: str) -> Member:
        if key not in self.members:
            raise MissingKeyError(f"{self.name} has no {key}")
        return self.members[key]

    def _is_sent(self, key: str) -> bool:
        """Say whether reading an array takes a round. Rank 0 reads by itself what it alone has."""
        return key not in self._arrays and (self._archive is None or key in self._shared)

    def _read_contents(
        self, saved_ranks: int, allow_pickle: bool, others: list[_Contents]
    ) -> _Contents:
        """On rank 0, return its own contents, and put each other rank's additions in ``others``."""
        archive = self._archive
        assert archive is not None
        if not allow_pickle:
            shards.refuse_pickles(archive)
        by_prefix: dict[str, dict[str, str]] = {}
        for stored in archive.members:
            match = OTHER_RANK.match(stored)
            prefix = match[0] if match else ""
            by_prefix.setdefault(prefix, {})[stored[len(prefix) :]] = stored

        def read(stored_as: dict[str, str]) -> _Contents:
            members = {key: archive.members[stored] for key, stored in stored_as.items()}
            small = {
                key: archive.read(stored_as[key], allow_pickle=True)
                for key, member in members.items()
                if shards.is_small(member) or key == shards.ABSENT
            }
            absent = tree.from_member(small[shards.ABSENT]) if shards.ABSENT in small else []
            return _Contents(members, small, [*absent, shards.ABSENT])

        common = read(by_prefix.get("", {}))
        self._stored_as.append({})
        for rank in range(1, self._ranks.size):
            self._stored_as.append(by_prefix.get(shards.prefix(min(rank, saved_ranks - 1)), {}))
            own = read(self._stored_as[rank])
            others.append(own)
            self._shared |= common.members.keys() - own.members.keys() - set(own.absent)
        return common

    def _take_part(self, wanted: dict[str, Array], asks_for_all: bool = False) -> bool:
        """Pass one round, and take what it filled out of ``wanted``. Says if any rank wanted one.

        An error does not end the round. It is kept in ``_error``, on all ranks if it is rank 0's.
        """
        ranks = self._ranks
        requests = ranks.gather(None if asks_for_all else list(wanted))
        plan = ranks.broadcast(self._plan(requests) if requests else None)
        if plan is None:
            return False
        if plan.is_for_all:
            self._receive_all()
            return False
        for key in plan.shared:
            out = None if key in self._own else wanted.pop(key, None)
            self._transfer(key, self._common[key], out, ranks.start_broadcast)
        for rank, keys in enumerate(requests or []):
            for key in keys or ():
                stored = self._stored_as[rank].get(key)
                if self._archive and stored and self._positions.get(key, -1) <= plan.last:
                    send = functools.partial(ranks.send_bytes, rank=rank)
                    self._transfer(stored, self._archive.members[stored], None, send)
        for key in list(wanted):
            if key in self._own and self._positions.get(key, -1) <= plan.last:
                receive = functools.partial(ranks.receive_bytes, rank=0)
                self._transfer(key, self.members[key], wanted.pop(key), receive)
        roots_error = ranks.broadcast(self._error and portable(self._error))
        self._error = self._error or roots_error
        return True

    def _plan(self, requests: list[list[str] | None]) -> _Round | None:
        if None in requests:
            return _Round([], 0, is_for_all=True)
        # Ranks read in much the same order. One that is ahead waits, so that each array is read
        # once, and the one that is furthest behind gets all that it wants.
        ends = [max(self._positions.get(key, -1) for key in keys) for keys in requests if keys]
        if not ends:
            return None
        last = min(ends)
        shared = {
            key
            for keys, own in zip(requests, self._stored_as)
            for key in keys or ()
            if key not in own and self._positions[key] <= last
        }
        return _Round(sorted(shared, key=self._positions.__getitem__), last)

    def _receive_all(self) -> None:
        """Copy all this rank's arrays into memory, and end the rounds. Rank 0 has the file."""
        if self._archive is None:
            with self._noting_error():
                large = self.members.keys() - self._arrays.keys()
                arrays = {key: reader.allocate(self.members[key]) for key in large}
                self.read_many(arrays)
                self._arrays.update(arrays)
        while self._take_part({}):
            pass
        self._has_rounds = False

    def _transfer(
        self, stored: str, member: Member, out: Array | None, move: Callable[[memoryview], None]
    ) -> None:
        """Pass every piece of an array to ``move``, whatever fails, and fill ``out`` on the way."""
        read: Callable[[memoryview], None] | None = None

        def next_piece(piece: memoryview) -> None:
            nonlocal read
            if self._archive is not None and self._error is None:
                with self._noting_error():
                    read = read or self._archive.stream(stored)[0].read_into
                    read(piece)
            move(piece)
            # A piece that is in its place may travel on while rank 0 reads the next one.
            if not (isinstance(out, numpy.ndarray) and numpy.may_share_memory(piece, out)):
                self._ranks.finish_broadcast()

        pieces = _Pieces(member.nbytes, next_piece, self._buffer)
        if out is not None and self._error is None:
            with self._noting_error():
                reader.fill(out.T if member.fortran_order else out, member.dtype, pieces.read_into)
        pieces.skip_rest()
        self._ranks.finish_broadcast()

    @contextlib.contextmanager
    def _noting_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = self._error or error


class _Pieces:
    """Reads bytes that come in pieces of one size. A whole piece goes to its place uncopied."""

    def __init__(
        self, nbytes: int, next_piece: Callable[[memoryview], None], buffer: memoryview
    ) -> None:
        self._to_come = nbytes
        self._next_piece = next_piece
        self._buffer = buffer
        self._unread = buffer[:0]

    def read_into(self, out: memoryview) -> None:
        while out:
            if not self._unread:
                if len(out) >= min(self._to_come, len(self._buffer)):
                    out = out[len(self._take(out)) :]
                    continue
                self._unread = self._take(self._buffer)
            count = min(len(out), len(self._unread))
            out[:count] = self._unread[:count]
            out, self._unread = out[count:], self._unread[count:]

    def skip_rest(self) -> None:
        while self._to_come:
            self._take(self._buffer)

    def _take(self, room: memoryview) -> memoryview:
        piece = room[: min(self._to_come, len(self._buffer))]
        self._to_come -= len(piece)
        self._next_piece(piece)
        return piece
