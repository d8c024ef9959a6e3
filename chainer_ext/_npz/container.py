"""The zip file around an npz file's arrays. It needs no NumPy, so ``status`` starts quickly."""

from __future__ import annotations

from isal import isal_zlib

from chainer_ext._log import printable
from chainer_ext._npz import zipformat
from chainer_ext._npz.errors import DamagedError
from chainer_ext._npz.source import Inflated, Source, Stored

NPY_MAGIC = b"\x93NUMPY"

_LONGEST_HEADER = 1 << 20
# Deflate spends at least two bits on 258 bytes.
_BEST_RATIO = 1032
_MEANINGFUL_FLAGS = zipformat.UTF8 | zipformat.ENCRYPTED
_FOREIGN = {
    b"\x89HDF": "an HDF5 file, which chainer.serializers.load_hdf5 reads",
    NPY_MAGIC: "a single .npy array, which numpy.load reads",
    b"\x1f\x8b": "a gzip file",
    b"version https://git-lfs": "a Git LFS pointer; run 'git lfs pull'",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}


class Container:
    """The zip directory of an npz file, checked against the size of the file.

    Attributes:
        name: What to call the file in a message.
    """

    def __init__(self, source: Source) -> None:
        self.name = source.name
        self._source = source
        self._entries: dict[str, zipformat.DirectoryEntry] = {}
        self._hidden: list[zipformat.DirectoryEntry] = []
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

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def damaged(self, cause: str) -> DamagedError:
        """Makes the error that names this file and ``cause``."""
        return DamagedError(f"{self._source.name} is damaged ({printable(cause)})")

    def sizes(self, key: str) -> tuple[int, int]:
        """Gives the number of bytes that a member takes in the file, and when inflated."""
        return self._entry(key)[4:6]

    def read_bytes(self, key: str) -> bytes:
        """Gives the checked bytes of a member, without its npy header."""
        entry = self._entry(key)
        _, _, method, crc, packed, size, _ = entry
        start, _ = self._read_head(key, entry, 0)
        source = self._source
        data = (Inflated(source, start, packed, key) if method else Stored(source, start)).read(
            size
        )
        if isal_zlib.crc32(data) != crc:
            raise self.damaged(f"bad CRC in {key}")
        try:
            return bytes(data[npy_header_length(data[:12]) :])
        except ValueError:
            raise self.damaged(f"bad array header in {key}") from None

    def _entry(self, key: str) -> zipformat.DirectoryEntry:
        """Gives a member's directory entry, if its two sizes are possible."""
        entry = self._entries[key]
        _, _, method, _, packed, size, _ = entry
        if size > packed * _BEST_RATIO if method else size != packed:
            raise self.damaged(f"bad size of {key}")
        return entry

    def _read_head(
        self, key: str, entry: zipformat.DirectoryEntry, length: int
    ) -> tuple[int, bytes]:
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
            or (own_flags ^ flags) & (zipformat.ENCRYPTED if name.isascii() else _MEANINGFUL_FLAGS)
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


def npy_header_length(start: bytes) -> int:
    """Reads the length of an npy header from its first 12 bytes.

    Raises:
        ValueError: They do not start an npy header.
    """
    magic = start[:8]
    if magic == b"\x93NUMPY\x01\x00":
        return 10 + int.from_bytes(start[8:10], "little")
    if magic in (b"\x93NUMPY\x02\x00", b"\x93NUMPY\x03\x00"):
        length = 12 + int.from_bytes(start[8:12], "little")
        if length <= _LONGEST_HEADER:
            return length
    raise ValueError("not an npy header")
