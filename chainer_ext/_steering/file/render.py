"""The commands file as we write it: the strict JSON list that ChainerUI reads."""

from __future__ import annotations

import json
from typing import Sequence

from chainer_ext._steering.journal import CommandRecord
from chainer_ext._steering.parse import document


class Renderer:
    """Turns records into the file's text. It caches answered entries, which never change."""

    def __init__(self) -> None:
        self._answered: dict[str, tuple[bytes, bytes]] = {}

    def render(self, records: Sequence[CommandRecord], revision: str) -> bytes:
        """The file's content.

        The oldest answers are left out once it is half the size that may be read, so that a
        long history never locks the user out. They stay in the journal.
        """
        stamp = json.dumps(revision).encode()
        texts = [stamp.join(self._halves(record)) for record in records]
        excess = sum(map(len, texts)) - document.MAX_BYTES // 2
        kept = []
        for record, text in zip(records, texts):
            if excess > 0 and record.command.response:
                excess -= len(text)
            else:
                kept.append(text)
        return b"[\n" + b",\n".join(kept) + b"\n]\n"

    def _halves(self, record: CommandRecord) -> tuple[bytes, bytes]:
        halves = self._answered.get(record.uid)
        if halves is None:
            name, request, response = map(json.dumps, record.command.entry().values())
            halves = (
                f'  {{"name": {name},\n   "request": {request[:-1]}, "revision": '.encode(),
                f'}},\n   "response": {response}}}'.encode(),
            )
            if record.command.response:
                self._answered[record.uid] = halves
        return halves
