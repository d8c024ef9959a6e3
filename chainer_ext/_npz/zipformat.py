"""The ZIP records around the members of an npz file, built and parsed.

``zipfile`` cannot hand out a member's place in the file or take a CRC computed elsewhere, and it
accepts a directory that has lost entries. Here the directory must account for every byte of
itself, and each member's own header must agree with it.
"""

from __future__ import annotations

import struct
from typing import Callable, Tuple

STORED, DEFLATED = 0, 8
UTF8, HAS_DESCRIPTOR, ENCRYPTED = 0x800, 0x8, 0x1
LOCAL_MAGIC, END_MAGIC = b"PK\x03\x04", b"PK\x05\x06"

# Magic, flags, method, length of the name and of the extra field.
LOCAL_FIELDS = struct.Struct("<4s2xHH16xHH")
_LOCAL = struct.Struct("<4sHHHIIIIHH")
_CENTRAL = struct.Struct("<4sHHHHIIIIHH6xII")
_CENTRAL_FIELDS = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END = struct.Struct("<4s4xHHIIH")
_END64 = struct.Struct("<4sQHH8xQQQQ")
_LOCATOR = struct.Struct("<4s4xQI")

# Larger numbers go into ZIP64 fields. Some readers take the 32-bit ones as signed.
_LIMIT = (1 << 31) - 1
_MOST_MEMBERS = 0xFFFE
_SEE_ZIP64 = 0xFFFFFFFF
# 1 January 1980, the earliest date there is: the same arrays give the same bytes.
_DATE = 0x21 << 16
_MADE_ON_UNIX = 3 << 8 | 45
_MODE = 0o100644 << 16
# An extra field of zeros, under the id that Android's zipalign uses for the same purpose.
_PADDING = [struct.pack("<HHH", 0xD935, n + 2, 64) + bytes(n) for n in range(64)]

# Name, flags, method, CRC, size in the file, size when inflated, offset of the local header.
DirectoryEntry = Tuple[bytes, int, int, int, int, int, int]


class BadZipError(Exception):
    """The records contradict each other. The message says where."""


class NoDirectoryError(BadZipError):
    """The file does not end as a ZIP file does."""


def local_header(name: bytes, flags: int, method: int, crc: int, packed: int, size: int) -> bytes:
    """Makes the header of a small member whose CRC and sizes are known."""
    return (
        _LOCAL.pack(LOCAL_MAGIC, 20, flags, method, _DATE, crc, packed, size, len(name), 0) + name
    )


def aligned_header(name: bytes, crc: int, size: int, offset: int) -> bytes:
    """Makes a stored member's header, padded so that the data start at a multiple of 64 bytes."""
    extra, needs = b"", 20
    if size > _LIMIT:
        extra, needs, size = struct.pack("<HHQQ", 1, 16, size, size), 45, _SEE_ZIP64
    extra += _PADDING[-(offset + _LOCAL.size + len(name) + len(extra) + 6) % 64]
    fields = (needs, UTF8, STORED, _DATE, crc, size, size, len(name), len(extra))
    return _LOCAL.pack(LOCAL_MAGIC, *fields) + name + extra


def deflated_header(name: bytes, size: int) -> bytes:
    """Makes the header of a deflated member that a :func:`descriptor` follows."""
    extra, needs, unknown = b"", 20, 0
    if size > _LIMIT:
        extra, needs, unknown = struct.pack("<HHQQ", 1, 16, 0, 0), 45, _SEE_ZIP64
    fields = (UTF8 | HAS_DESCRIPTOR, DEFLATED, _DATE, 0, unknown, unknown, len(name), len(extra))
    return _LOCAL.pack(LOCAL_MAGIC, needs, *fields) + name + extra


def descriptor(crc: int, packed: int, size: int) -> bytes:
    """Makes the record that gives a deflated member's CRC and sizes after its data."""
    return struct.pack("<4sIQQ" if size > _LIMIT else "<4sIII", b"PK\x07\x08", crc, packed, size)


def directory_entry(
    name: bytes, flags: int, method: int, crc: int, packed: int, size: int, offset: int
) -> bytes:
    """Makes a member's record in the central directory."""
    extra = b""
    if offset > _LIMIT or size > _LIMIT or packed > _LIMIT:
        extra = struct.pack("<HHQQQ", 1, 24, size, packed, offset)
        size = packed = offset = _SEE_ZIP64
    needs = 45 if extra else 20
    fields = (needs, flags, method, _DATE, crc, packed, size, len(name), len(extra), _MODE, offset)
    return _CENTRAL.pack(b"PK\x01\x02", _MADE_ON_UNIX, *fields) + name + extra


def end_records(count: int, size: int, offset: int) -> bytes:
    """Makes what follows a directory of ``count`` entries and ``size`` bytes at ``offset``."""
    records = b""
    if count > _MOST_MEMBERS or size > _LIMIT or offset > _LIMIT:
        records = _END64.pack(b"PK\x06\x06", 44, _MADE_ON_UNIX, 45, count, count, size, offset)
        records += _LOCATOR.pack(b"PK\x06\x07", offset + size, 1)
        count, size, offset = min(count, 0xFFFF), min(size, _SEE_ZIP64), min(offset, _SEE_ZIP64)
    return records + _END.pack(END_MAGIC, count, count, size, offset, 0)


def first_name(head: bytes) -> bytes:
    """Gives the name of the first member, from the first bytes of a file."""
    if len(head) < LOCAL_FIELDS.size:
        return b""
    return head[LOCAL_FIELDS.size :][: LOCAL_FIELDS.unpack_from(head)[3]]


def read_directory(
    read: Callable[[int, int], bytes], file_size: int
) -> tuple[list[DirectoryEntry], int]:
    """Gives a file's entries, and the offset at which the members' bytes end.

    Args:
        read: Takes a length and an offset, and gives those bytes of the file.
        file_size: The length of the file.
    """
    end, count, size, offset = _read_end(read, file_size)
    start = end - size
    # Offsets count from the start of the archive, which need not be that of the file.
    shift = start - offset
    if shift < 0 or size < count * _CENTRAL.size or size > count * (_CENTRAL.size + 3 * 0xFFFF):
        raise BadZipError("bad end record")
    if count and read(4, start) != b"PK\x01\x02":
        raise BadZipError("bad directory")
    data = read(size, start)
    entries: list[DirectoryEntry] = []
    position = 0
    unpack, fixed = _CENTRAL_FIELDS.unpack_from, _CENTRAL.size
    try:
        for _ in range(count):
            magic, flags, method, crc, packed, full, named, extra, comment, at = unpack(
                data, position
            )
            if magic != b"PK\x01\x02":
                raise BadZipError("bad directory")
            position += fixed + named
            name = data[position - named : position]
            if extra:
                full, packed, at = _widen(data[position : position + extra], full, packed, at)
            position += extra + comment
            entries.append((name, flags, method, crc, packed, full, at + shift))
    except struct.error:
        raise BadZipError("bad directory") from None
    if position != size:
        raise BadZipError("bad directory")
    return entries, start


def _read_end(read: Callable[[int, int], bytes], file_size: int) -> tuple[int, int, int, int]:
    # The record is the last thing in the file, unless a comment follows it.
    for length in (_END.size, _END.size + 0xFFFF):
        length = min(length, file_size)
        tail = read(length, file_size - length)
        at = tail.rfind(END_MAGIC, 0, max(length - _END.size + 4, 0))
        if at >= 0:
            break
    else:
        raise NoDirectoryError
    _, _, count, size, offset, comment = _END.unpack_from(tail, at)
    if at + _END.size + comment > length:
        raise BadZipError("bad end record")
    end = file_size - length + at
    wide = _END64.size + _LOCATOR.size
    if end >= wide:
        records = read(wide, end - wide)
        if records.startswith(b"PK\x06\x06") and records.startswith(b"PK\x06\x07", _END64.size):
            count, size, offset = _END64.unpack_from(records)[-3:]
            end -= wide
    return end, count, size, offset


def _widen(extra: bytes, *numbers: int) -> tuple[int, ...]:
    """Replaces the numbers that did not fit into 32 bits by those in the ZIP64 field."""
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        if kind == 1:
            wide = iter(struct.unpack_from(f"<{numbers.count(_SEE_ZIP64)}Q", extra[4 : 4 + length]))
            return tuple(next(wide) if number == _SEE_ZIP64 else number for number in numbers)
        extra = extra[4 + length :]
    return numbers
