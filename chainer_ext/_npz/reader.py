"""Reading npz files, ours and NumPy's, checked and straight into existing arrays.

No array is changed before its member's CRC has been checked. Nothing is unpickled unless the
caller allows it. A size in a header is checked against the file before memory is allocated.
"""

from __future__ import annotations

from typing import BinaryIO, Callable, Iterable, Mapping

import numpy
from isal import isal_zlib

from chainer_ext._fs.atomic import Path
from chainer_ext._npz import cuda, npy, parallel
from chainer_ext._npz.arrays import PIECE_BYTES
from chainer_ext._npz.container import Container
from chainer_ext._npz.errors import MissingKeyError, SnapshotError
from chainer_ext._npz.members import MemberLocation, Members
from chainer_ext._npz.npy import Member
from chainer_ext._npz.slicing import Array, as_bytes, blocks
from chainer_ext._npz.source import Inflated, Source, Stored

__all__ = ["Archive", "Member", "allocate", "fill", "require_fit"]

# What one thread takes at a time.
_SHARE_BYTES = 4 << 20
# The first pass meets the disk, whose read-ahead needs longer stretches than that.
_STRETCH_BYTES = 16 << 20
# A CRC pass reads through a buffer that stays in the processor's cache.
_WINDOW_BYTES = 512 << 10
# Below this, threads spend longer handing over the GIL than copying.
_ALONE_BYTES = 64 << 10


class Archive:
    """An npz file open for reading. Use it in a ``with`` block.

    Args:
        file: A path, or an open binary file, which is left open.

    Attributes:
        name: What to call the file in a message.
        members: What each member holds, by key. A member's headers are read on first use, so
            looking one up may raise ``DamagedError``. :meth:`verify` checks them all.
        container: The zip file itself, for a member's raw bytes.

    Raises:
        DamagedError: The file is empty, cut short, damaged or not an npz file.
    """

    def __init__(self, file: Path | BinaryIO) -> None:
        self._source = Source(file)
        try:
            self._members = Members(self._source)
        except BaseException:
            self._source.close()
            raise
        self.name = self._source.name
        self.members: Mapping[str, Member] = self._members
        self.container: Container = self._members

    def __enter__(self) -> Archive:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the file, if it was opened here."""
        self._source.close()

    def verify(self, keys: Iterable[str] | None = None) -> None:
        """Checks the headers of all members, and the contents of all or of ``keys``, once."""
        self._members.check_names()
        self._verify(map(self._locate, self._members if keys is None else keys))

    def read(self, key: str, *, allow_pickle: bool = False) -> numpy.ndarray:
        """Gives a member, checked, as a new array."""
        location = self._locate(key)
        member = location.member
        if member.is_none:
            return numpy.asarray(None)
        if not location.verified:
            self._verify([location])
        if member.dtype.hasobject:
            return self._unpickle(location, allow_pickle)
        out = allocate(member)
        self.read_many({key: out})
        return out

    def read_many(self, targets: Mapping[str, Array]) -> None:
        """Checks all these members, then copies each into its array, cast to that one's dtype."""
        locations = [self._locate(key) for key in targets]
        for location, out in zip(locations, targets.values()):
            require_fit(self.name, location.key, location.member, out)
        self._verify(locations)
        shares: list[tuple[memoryview, int]] = []
        for location, out in zip(locations, targets.values()):
            member = location.member
            if member.fortran_order:
                out = out.T
            if (
                location.deflated
                or not isinstance(out, numpy.ndarray)
                or not out.flags.c_contiguous
                or out.dtype != member.dtype
            ):
                fill(out, member.dtype, self.stream(location.key)[0].read_into)
                continue
            view, offset = as_bytes(out), location.start + location.skip
            if member.nbytes < _ALONE_BYTES:
                self._source.read_into(view, offset)
            else:
                starts = range(0, member.nbytes, _SHARE_BYTES)
                shares += [(view[at : at + _SHARE_BYTES], offset + at) for at in starts]
        if shares:
            total = sum(len(view) for view, _ in shares)
            parallel.for_each(lambda share: self._source.read_into(*share), shares, total)

    def stream(self, key: str) -> tuple[Stored | Inflated, int]:
        """Checks a member, and gives a reader of the bytes after its header, and their number."""
        location = self._locate(key)
        self._verify([location])
        stream = self._members.open(location)
        stream.read(location.skip)
        return stream, location.size - location.skip

    def _locate(self, key: str) -> MemberLocation:
        try:
            return self._members.locate(key)
        except KeyError:
            pass
        # Damage to the directory would look the same.
        self._members.check_names()
        raise MissingKeyError(f"{self.name} has no {key}")

    def _verify(self, locations: Iterable[MemberLocation]) -> None:
        unchecked = [location for location in locations if not location.verified]
        if not unchecked:
            return
        # A share is a member, and an offset and a length within it.
        shares = [
            (location, at, min(step, location.size - at))
            for location in dict.fromkeys(unchecked)
            for step in [location.size if location.deflated else _SHARE_BYTES]
            for at in range(0, location.size, step)
        ]
        crcs = {}

        def check(stretch: list[tuple[MemberLocation, int, int]]) -> None:
            window = numpy.empty(_WINDOW_BYTES, numpy.uint8).data
            for share in stretch:
                crcs[share] = self._crc(*share, window)

        stretches: dict[int, list[tuple[MemberLocation, int, int]]] = {}
        for share in shares:
            stretches.setdefault((share[0].start + share[1]) // _STRETCH_BYTES, []).append(share)
        parallel.for_each(
            check, list(stretches.values()), sum(location.size for location in unchecked)
        )
        crc = 0
        for share in shares:
            location, at, length = share
            crc = isal_zlib.crc32_combine(crc, crcs[share], length) if at else crcs[share]
            if at + length == location.size:
                if crc != location.crc:
                    raise self._members.damaged(f"bad CRC in {location.key}")
                location.verified = True

    def _crc(self, location: MemberLocation, at: int, length: int, window: memoryview) -> int:
        stream = self._members.open(location) if location.deflated else None
        crc = 0
        for done in range(0, length, len(window)):
            part = window[: length - done]
            if stream:
                stream.read_into(part)
            else:
                self._source.read_into(part, location.start + at + done)
            crc = isal_zlib.crc32(part, crc)
        return crc

    def _unpickle(self, location: MemberLocation, allow_pickle: bool) -> numpy.ndarray:
        if not allow_pickle:
            raise SnapshotError(
                f"{self.name} holds pickled objects under {location.key}, and unpickling can run "
                "any code. If you trust the file, pass allow_pickle=True."
            )
        stream, length = self.stream(location.key)
        data = stream.read(length)
        try:
            return numpy.asarray(npy.load_objects(data))
        except Exception as error:  # A pickle can raise anything.
            raise SnapshotError(
                f"{self.name}: cannot unpickle {location.key} ({error!r})"
            ) from error


def allocate(member: Member) -> numpy.ndarray:
    """Makes an array that can take a member's bytes as they are."""
    return numpy.ndarray(member.shape, member.dtype, order="F" if member.fortran_order else "C")


def require_fit(file: str, key: str, member: Member, out: Array) -> None:
    """Raises unless the member can be copied into ``out``."""
    if member.dtype.hasobject:
        raise SnapshotError(f"{file} holds no plain array under {key}")
    if out.shape != member.shape:
        raise SnapshotError(f"{file} holds {key} with shape {member.shape}, not {out.shape}")
    if isinstance(out, numpy.ndarray) and not out.flags.writeable:
        raise ValueError(f"cannot load {key} from {file} into a read-only array")


def fill(out: Array, dtype: numpy.dtype, read_into: Callable[[memoryview], None]) -> None:
    """Fills an array of any layout, dtype and device from bytes of ``dtype``, a block at a time."""

    def fill_block(block: numpy.ndarray) -> None:
        if block.dtype == dtype and block.flags.c_contiguous:
            read_into(as_bytes(block))
        else:
            stored: numpy.ndarray = numpy.ndarray(block.shape, dtype)
            read_into(as_bytes(stored))
            numpy.copyto(block, stored, "unsafe")

    itemsize = max(dtype.itemsize, out.itemsize, 1)
    if not isinstance(out, numpy.ndarray):
        cuda.upload(out, fill_block, cuda.chunk_items(itemsize))
    elif out.dtype == dtype and out.flags.c_contiguous:
        fill_block(out)
    else:
        for block in blocks(numpy.asarray(out), PIECE_BYTES // itemsize):
            fill_block(block)
