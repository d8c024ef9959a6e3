"""Finds the members of an npz file and checks their headers. ``reader.py`` checks the data.

Only the directory is read up front. A member's headers are read when it is first asked for, and
they must agree with the directory and with the size of the file before anything trusts them.
"""

from __future__ import annotations

from typing import Iterator, Mapping

from isal import isal_zlib

from chainer_ext._npz import npy, zipformat
from chainer_ext._npz.errors import DamagedError
from chainer_ext._npz.npy import Member
from chainer_ext._npz.source import Inflated, Source, Stored

# A member up to this size is read whole along with its headers, so its CRC is checked at once.
_SMALL_BYTES = 16 << 10
_HEAD_BYTES = 256
# Deflate spends at least two bits on 258 bytes.
_BEST_RATIO = 1032
_MEANINGFUL_FLAGS = zipformat.UTF8 | zipformat.ENCRYPTED
_FOREIGN = {
    b"\x89HDF": "an HDF5 file, which chainer.serializers.load_hdf5 reads",
    npy.MAGIC: "a single .npy array, which numpy.load reads",
    b"\x1f\x8b": "a gzip file",
    b"version https://git-lfs": "a Git LFS pointer; run 'git lfs pull'",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}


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


class Members(Mapping[str, Member]):
    """The members of a file by key, in the file's order."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._locations: dict[str, MemberLocation] = {}
        self._entries: dict[str, zipformat.Entry] = {}
        self._hidden: list[zipformat.Entry] = []
        try:
            entries, self._end = zipformat.read_directory(source.read, source.size)
        except zipformat.NoDirectoryError:
            raise self._not_a_zip() from None
        except zipformat.BadZipError as error:
            raise self.damaged(str(error)) from None
        # Otherwise a file that was cut short could pass for an npz file stored inside it.
        if min((entry[6] for entry in entries), default=self._end) not in (0, source.start):
            raise self.damaged("its directory does not match its contents")
        for entry in entries:
            name = entry[0].decode("utf8" if entry[1] & zipformat.UTF8 else "cp437", "replace")
            if name[-4:] == ".npy":
                key = name[:-4]
                if key in self._entries:
                    self._hidden.append(self._entries[key])
                self._entries[key] = entry
            elif not name.endswith("/") or entry[5]:
                self._read_head(name, entry, 0)
                raise DamagedError(f"{source.name} is not an npz file (it is a zip of {name})")

    def __getitem__(self, key: str) -> Member:
        return (self._locations.get(key) or self.locate(key)).member

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def damaged(self, cause: str) -> DamagedError:
        """Makes the error that names this file and ``cause``."""
        return DamagedError(f"{self._source.name} is damaged ({cause})")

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
        entry = self._entries[key]
        _, _, method, crc, packed, size, _ = entry
        if size > packed * _BEST_RATIO if method else size != packed:
            raise self.damaged(f"bad size of {key}")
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
            location.skip = skip = npy.header_length(head)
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

    def _read_head(self, key: str, entry: zipformat.Entry, length: int) -> tuple[int, bytes]:
        """Checks a local header, and gives the offset and first bytes of what follows it."""
        name, flags, method, _, packed, _, offset = entry
        named = zipformat.LOCAL_FIELDS.size + len(name)
        room = self._end - offset
        if named + packed > room:
            raise self.damaged(f"{key} lies outside the file")
        # The extra field's length is not known yet; this guess saves a second read.
        data = self._source.read(min(named + 96 + length, room), offset)
        magic, own_flags, own_method, name_length, extra = zipformat.LOCAL_FIELDS.unpack_from(data)
        first = named + extra
        if (
            magic != zipformat.LOCAL_MAGIC
            or name_length != len(name)
            or data[named - name_length : named] != name
            or own_method != method
            or (own_flags ^ flags) & _MEANINGFUL_FLAGS
            or first + packed > room
        ):
            raise self.damaged(f"the header of {key} does not match the directory")
        if flags & zipformat.ENCRYPTED or (method and method != zipformat.DEFLATED):
            raise DamagedError(
                f"{self._source.name} is not an npz file ({key} is encrypted, or compressed "
                "with something other than deflate)"
            )
        if first + length > len(data):
            return offset + first, self._source.read(length, offset + first)
        return offset + first, data[first : first + length]

    def _not_a_zip(self) -> DamagedError:
        source = self._source
        if not source.size:
            return self.damaged("it is empty")
        first = source.start if source.start < source.size else 0
        start = source.read(min(32, source.size - first), first)
        if any(
            magic.startswith(start[:4]) for magic in (zipformat.LOCAL_MAGIC, zipformat.END_MAGIC)
        ):
            return self.damaged(f"cut short: it ends after {source.size:,} bytes with no directory")
        if not any(start):
            return self.damaged("it starts with zeros and has no directory")
        for magic, kind in _FOREIGN.items():
            if start.startswith(magic):
                return DamagedError(f"{source.name} is not an npz file (it looks like {kind})")
        return DamagedError(f"{source.name} is not an npz file")
