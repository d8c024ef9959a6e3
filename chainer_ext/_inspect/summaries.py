"""Renames Chainer's numbered summaries by what they sum up, so that two files can be compared.

A ``DictSummary`` saves a list ``_names``, and then ``_summaries/0``, ``_summaries/1`` and so on.
Their order can depend on Python's hash seed.
"""

from __future__ import annotations

import re
from typing import Any

NAMES = "_names"
_NUMBERED = re.compile(r"((?:.*/)?)_summaries/(\d{1,9})(/\w+)")


class SummaryNames:
    """The lists of names in one rank's part of a file."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = {}  # By the prefix of the summary's keys.

    def collect(self, key: str, document: Any) -> None:
        """Note the lists of names in a document, which is stored under ``key``."""
        if isinstance(document, dict):
            for name, item in document.items():
                self.collect(f"{key}/{name}", item)
        elif _is_names(key, document):
            self._names[key[: -len(NAMES)]] = document

    def rename_key(self, key: str, parent: str = "") -> str:
        """Turn ``_summaries/0/_x`` into ``_summaries/main/loss/_x``."""
        match = _NUMBERED.fullmatch(key)
        if match is None:
            return key
        prefix, number, field = match[1], int(match[2]), match[3]
        names = self._names.get(f"{parent}/{prefix}") or self._names.get(prefix, [])
        return f"{prefix}_summaries/{names[number]}{field}" if number < len(names) else key

    def rename_document(self, key: str, document: Any) -> Any:
        """Return a document with its summaries renamed, and their lists of names sorted."""
        if isinstance(document, dict):
            return {
                self.rename_key(name, key): self.rename_document(f"{key}/{name}", item)
                for name, item in document.items()
            }
        return sorted(document) if _is_names(key, document) else document


def _is_names(key: str, value: Any) -> bool:
    is_list = key.rpartition("/")[2] == NAMES and isinstance(value, list)
    return is_list and all(isinstance(item, str) for item in value)
