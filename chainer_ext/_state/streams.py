"""The positions in the files that a dataset or an updater reads on in, from step to step."""

from __future__ import annotations

import io
import sys
from typing import Any, Mapping

from chainer_ext._state import walk, writes
from chainer_ext._state.baseline import Baseline
from chainer_ext._state.gaps import NEVER, Gaps
from chainer_ext._state.holders import Holder, Kind
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_ADVICE = "Keep the file open, read it with readline(), and go back with seek(0)."


class Streams(Stateful):
    """Code that seeks before each read needs no position, and its threads may be reading now."""

    def __init__(self, baseline: Baseline, gaps: Gaps) -> None:
        self._baseline, self._gaps = baseline, gaps

    def capture(self, arrays: tree.Arrays) -> dict[str, str] | None:
        positions = {}
        for holder in self._find():
            if (position := _position_of(holder)) is None:
                self._gaps.add(f"the position in the file {holder.path}", _ADVICE, NEVER)
            else:
                positions[holder.path] = str(position)  # That of a text file can be very long.
        return positions or None

    def restore(self, saved: Mapping[str, str] | None, loading: Loading) -> None:
        if not saved:
            return
        for holder in self._find():
            if holder.path in saved and not holder.obj.closed:
                holder.obj.seek(int(saved[holder.path]))

    def _find(self) -> list[Holder]:
        holders = self._baseline.holders.values()
        files = [it for it in holders if it.kind is Kind.CONSTANT and _is_read_by_the_script(it)]
        return [] if files and writes.seeks_to_examples(holders) else files


def _is_read_by_the_script(holder: Holder) -> bool:
    file: Any = holder.obj
    if not isinstance(file, io.IOBase) or file is sys.stdin:
        return False
    owner = holder.place[0].obj if holder.place else None
    is_own = owner is None or type(owner) is dict or callable(owner)
    is_own = is_own or walk.is_own(type(owner).__module__)
    if file.closed:  # It may have opened the file anew.
        file = holder.present()
    is_open = isinstance(file, io.IOBase) and not file.closed
    return is_own and is_open and file.seekable() and not file.writable()


def _position_of(holder: Holder) -> int | None:
    try:
        return holder.obj.tell() if holder.present() is holder.obj else None
    except OSError:  # A text file does not tell it while it is iterated over.
        return None
