"""Reading any part of a path or an open file, from several threads at once."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import tempfile
import threading
from typing import Any, BinaryIO

from isal import igzip_lib

from chainer_ext._fs.atomic import Path
from chainer_ext._npz.errors import DamagedError

_INFLATE_BYTES = 256 << 10


class Source:
    """The bytes of a file, by offset. A file that the caller opened is left open.

    Attributes:
        name: What to call the file in a message.
        start: The position that an open file had when it was handed over.
        size: The length of the file.
    """

    def __init__(self, file: Path | BinaryIO) -> None:
        with contextlib.ExitStack() as stack:
            opened: Any = file
            if isinstance(file, (str, bytes, os.PathLike)):
                opened = stack.enter_context(open(os.fspath(file), "rb", buffering=0))
            elif isinstance(file, io.TextIOBase):
                raise TypeError("the file is open in text mode; open it with 'rb'")
            elif not hasattr(file, "read"):
                raise TypeError(
                    f"expected a path or an open binary file, not {type(file).__name__}"
                )
            name = getattr(opened, "name", None)
            self.name = os.fsdecode(name) if name and isinstance(name, (str, bytes)) else "the file"
            try:
                self.start: int = opened.tell()
                opened.seek(0, os.SEEK_END)
            except (AttributeError, OSError):
                # The directory is at the end, so a pipe has to be kept somewhere first.
                pipe, opened = opened, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, opened)
                opened.flush()
                self.start = 0
            self.size: int = opened.tell()
            self._file = opened
            self._lock = threading.Lock()
            # The descriptor of a wrapper such as GzipFile holds other bytes than it gives.
            plain = type(getattr(opened, "raw", opened)) is io.FileIO and hasattr(os, "preadv")
            if plain:
                opened.flush()
            self._descriptor: int | None = opened.fileno() if plain else None
            self._owned = stack.pop_all()

    def close(self) -> None:
        """Closes what was opened here, or puts the caller's file back where it stood."""
        self._descriptor = None
        with contextlib.suppress(OSError, ValueError):
            self._file.seek(self.start)
        self._owned.close()

    def read(self, length: int, offset: int) -> bytes:
        """Gives exactly ``length`` bytes."""
        try:
            if self._descriptor is not None:
                data = os.pread(self._descriptor, length, offset)
            else:
                with self._lock:
                    self._file.seek(offset)
                    data = self._file.read(length)
        except OSError as error:
            raise self._named(error) from None
        if len(data) == length:
            return data
        if not data:
            raise self._cut_short()
        return data + self.read(length - len(data), offset + len(data))

    def read_into(self, out: memoryview, offset: int) -> None:
        """Fills ``out``."""
        while out:
            if self._descriptor is None:
                count = min(len(out), 1 << 20)
                out[:count] = self.read(count, offset)
            else:
                try:
                    count = os.preadv(self._descriptor, [out], offset)
                except OSError as error:
                    raise self._named(error) from None
                if not count:
                    raise self._cut_short()
            out, offset = out[count:], offset + count

    def _named(self, error: OSError) -> OSError:
        return type(error)(error.errno, error.strerror, self.name) if error.errno else error

    def _cut_short(self) -> DamagedError:
        return DamagedError(f"{self.name} is damaged (cut short while it was being read)")


class Stored:
    """Reads an uncompressed member from front to back."""

    def __init__(self, source: Source, offset: int) -> None:
        self._source, self._offset = source, offset

    def read(self, length: int) -> bytes:
        """Gives the next ``length`` bytes."""
        self._offset += length
        return self._source.read(length, self._offset - length)

    def read_into(self, out: memoryview) -> None:
        """Fills ``out`` with the next bytes."""
        self._source.read_into(out, self._offset)
        self._offset += len(out)


class Inflated:
    """Reads a deflated member from front to back, and never inflates more than is asked for."""

    def __init__(self, source: Source, offset: int, packed: int, key: str) -> None:
        self._source, self._offset, self._end, self._key = source, offset, offset + packed, key
        self._inflater = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_DEFLATE)

    def read(self, length: int) -> bytes:
        """Gives the next ``length`` bytes."""
        parts = []
        while length:
            parts.append(self._some(length))
            length -= len(parts[-1])
        return b"".join(parts)

    def read_into(self, out: memoryview) -> None:
        """Fills ``out`` with the next bytes."""
        while out:
            part = self._some(len(out))
            out[: len(part)] = part
            out = out[len(part) :]

    def _some(self, most: int) -> bytes:
        with contextlib.suppress(igzip_lib.IsalError, EOFError):
            packed = b""
            while True:
                part = self._inflater.decompress(packed, min(most, _INFLATE_BYTES))
                if part:
                    return part
                length = min(self._end - self._offset, _INFLATE_BYTES)
                if not length:
                    break
                packed = self._source.read(length, self._offset)
                self._offset += length
        raise DamagedError(f"{self._source.name} is damaged (bad compressed data in {self._key})")
