"""``training_info``: a line of JSON for each row, appended to a file that is never rewritten."""

from __future__ import annotations

import json
import mmap
import os
import sys
from typing import Any, Iterable, Mapping

from chainer_ext._fs import atomic, lease
from chainer_ext._log import logger
from chainer_ext._store.plain import to_json

FILE_NAME = "training_info.jsonl"
# A sync in every short epoch would cost more than the epoch.
_ROWS_PER_SYNC = 500


def read(path: str) -> list[dict[str, Any]] | None:
    """Return the rows, or ``None`` if there is no file. A line still being written is left out."""
    try:
        with open(path, "rb") as file:
            rows = [_parse(line) for line in file if line.endswith(b"\n")]
    except FileNotFoundError:
        return None
    if None in rows:
        logger.warning("%s has %d damaged line(s), which are left out.", path, rows.count(None))
    return [row for row in rows if row is not None]


def length(path: str) -> int:
    """Return the iteration of the last row, or, where rows do not say it, their number."""
    with open(path, "rb") as file:
        return _end_of(file.fileno(), sys.maxsize)[1] or sum(1 for _ in file)


def replace(path: str, rows: Any) -> None:
    """Store a list of rows, or a ``DataFrame``, as the whole history."""
    rows = rows.to_dict("records") if hasattr(rows, "to_dict") else rows
    if not isinstance(rows, (list, tuple)) or not all(isinstance(row, Mapping) for row in rows):
        raise TypeError("training_info must be a list of dicts, or a DataFrame.")
    atomic.write_bytes(path, _encode(rows).encode())


class History:
    """Appends a run's rows to the file.

    The rows that are not yet synced to the disk go into each snapshot, through ``capture``. So a
    snapshot and the file together hold every row up to the snapshot's iteration.

    Args:
        iteration: Where the run starts. The file's later rows are from before a resume.
        saved: What ``capture`` gave there, if a snapshot has it.
    """

    def __init__(self, path: str, iteration: int, saved: Mapping[str, Any] | None) -> None:
        self._path = path
        self._is_restored = saved is not None
        self._synced_through: int = iteration if saved is None else saved["synced_through"]
        self._lines: list[str] = [] if saved is None else saved["unsynced"].splitlines(True)
        self._rows: list[Mapping[str, Any]] = []  # Numbers on a GPU are fetched only when needed.
        self._written = 0
        self._offset: int | None = None

    def capture(self) -> dict[str, Any]:
        self._encode_rows()
        return {"synced_through": self._synced_through, "unsynced": "".join(self._lines)}

    def rewind(self) -> None:
        """Make the file end where the run starts."""
        with open(self._path, "a+b") as file:
            self._offset, last = _end_of(file.fileno(), self._synced_through)
        if self._is_restored and last < self._synced_through:
            logger.warning(
                "%s lacks the rows from iteration %d to %d, which the snapshot cannot give back. "
                "Keep this folder together with the snapshots.",
                self._path,
                last + 1,
                self._synced_through,
            )
        self._written = 0
        self.write()
        atomic.truncate(self._path, self._offset)

    def add(self, row: Mapping[str, Any]) -> None:
        self._rows.append(row)
        if len(self._lines) + len(self._rows) >= _ROWS_PER_SYNC:
            self.write(sync=True)
            self._synced_through = _iteration_of(self._lines[-1].encode()) or 0
            self._lines, self._written = [], 0

    def write(self, sync: bool = False) -> None:
        """Append the new rows. After a failure, the next call writes over what it left."""
        if self._offset is None:
            return
        self._encode_rows()
        data = "".join(self._lines[self._written :]).encode()
        atomic.unshare(self._path)
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            lease.require(self._path)
            file.seek(min(self._offset, os.fstat(file.fileno()).st_size))
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
            self._offset, self._written = file.tell(), len(self._lines)

    def _encode_rows(self) -> None:
        self._lines += _encode(self._rows).splitlines(True)
        self._rows = []


def _encode(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(to_json(row, allow_nan=True)) + "\n" for row in rows)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def _iteration_of(line: bytes) -> int | None:
    number = (_parse(line) or {}).get("total_iters")
    return number if isinstance(number, int) else None


def _end_of(descriptor: int, iteration: int) -> tuple[int, int]:
    """Return where the last row up to ``iteration`` ends, and its own, reading from the back."""
    if iteration == 0 or os.fstat(descriptor).st_size == 0:
        return 0, 0
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n") + 1
        while end:
            start = text.rfind(b"\n", 0, end - 1) + 1
            number = _iteration_of(text[start:end])
            if number is not None and number <= iteration:
                return end, number
            end = start
    return 0, 0
