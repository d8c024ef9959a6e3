"""Finds the members of an npz file and checks their headers. ``reader.py`` checks the data.

Only the directory is read up front. A member's headers are read when it is first asked for, and
they must agree with the directory and with the size of the file before anything trusts them.
"""

from __future__ import annotations

from typing import Iterator, Mapping

from isal import isal_zlib

from chainer_ext._npz import npy
from chainer_ext._npz.container import Container, npy_header_length
from chainer_ext._npz.errors import DamagedError
from chainer_ext._npz.npy import Member
from chainer_ext._npz.source import Inflated, Source, Stored

# A member up to this size is read whole along with its headers, so its CRC is checked at once.
_SMALL_BYTES = 16 << 10
_HEAD_BYTES = 256


class MemberLocation:
    """Where a member lies in the file.

    Attributes:
        key: Its key.
        member: What its npy header says.
        start: The offset of its first byte, which is the npy header's.
        skip: The length of the npy header.
        packed: Its length in the file.
        size: Its length when inflated.
        deflated: Whether it is compressed.
        crc: The CRC that its ``size`` bytes must have.
        verified: Whether they were seen to have it.
    """

    __slots__ = ("crc", "deflated", "key", "member", "packed", "size", "skip", "start", "verified")
    key: str
    member: Member
    start: int
    skip: int
    packed: int
    size: int
    deflated: bool
    crc: int
    verified: bool


class Members(Container, Mapping[str, Member]):
    """The members of a file by key, in the file's order."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._locations: dict[str, MemberLocation] = {}

    def __getitem__(self, key: str) -> Member:
        return (self._locations.get(key) or self.locate(key)).member

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def check_names(self) -> None:
        """Makes sure that damage to the directory has not renamed or hidden any member."""
        if len(self._locations) < len(self._entries):
            for key in self._entries:
                self.locate(key)
        for entry in self._hidden:
            self._read_head(entry[0][:-4].decode(errors="replace"), entry, 0)

    def open(self, location: MemberLocation) -> Stored | Inflated:
        """Starts reading a member at its npy header."""
        if location.deflated:
            return Inflated(self._source, location.start, location.packed, location.key)
        return Stored(self._source, location.start)

    def locate(self, key: str) -> MemberLocation:
        """Locates a member and checks its headers."""
        location = self._locations.get(key)
        if location is not None:
            return location
        entry = self._entry(key)
        _, _, method, crc, packed, size, _ = entry
        small = size <= _SMALL_BYTES
        length = size if small else _HEAD_BYTES
        location = MemberLocation()
        location.start, head = self._read_head(key, entry, 0 if method else length)
        location.key, location.packed, location.size, location.crc = key, packed, size, crc
        location.deflated, location.verified = bool(method), small
        if method:
            head = self.open(location).read(length)
        if small and isal_zlib.crc32(head) != crc:
            raise self.damaged(f"bad CRC in {key}")
        try:
            location.skip = skip = npy_header_length(head)
            if length < skip <= size:
                head = self.open(location).read(skip)
            member = npy.parse_header(head[:skip])
        except DamagedError:
            raise
        except ValueError:
            raise self.damaged(f"bad array header in {key}") from None
        if member.dtype.hasobject and skip < size:
            if small and member.shape == () and npy.is_pickled_none(head[skip:]):
                member = npy.NONE
        elif skip + member.nbytes != size:
            raise self.damaged(
                f"{key} claims shape {member.shape}, which is {member.nbytes:,} bytes, "
                f"but holds {max(size - skip, 0):,}"
            )
        location.member = member
        self._locations[key] = location
        return location
