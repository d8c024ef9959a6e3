"""The script's command line, as hashes from which a resume can name the options that changed."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from typing import Any, Mapping

from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_OPTION = re.compile(r"(--[^=]+|-[A-Za-z])=?(.*)", re.DOTALL)


class Arguments(Stateful):
    """Neither a name nor a value is stored, as either may be a secret."""

    def __init__(self) -> None:
        self._salt = b""

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        self._salt = self._salt or os.urandom(8)
        return {"salt": self._salt.hex(), "options": dict(_hashes(self._salt).values())}

    def check(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is None or loading.live:
            return
        was, now = saved["options"], _hashes(bytes.fromhex(saved["salt"]))
        loading.arguments = [name for name, (key, value) in now.items() if was.get(key) != value]
        if was.keys() - {key for key, _ in now.values()}:
            loading.arguments.append("an option that is no longer given")
        if loading.arguments:
            loading.messages.append(
                f"The command line differs from the snapshot's in {', '.join(loading.arguments)}."
            )

    def restore(self, saved: Any, loading: Loading) -> None:
        pass


def _hashes(salt: bytes) -> dict[str, tuple[str, str]]:
    """Return, by option, a hash of its name and one of its values."""
    name = "the first arguments"
    options: dict[str, list[str]] = {}
    for word in sys.argv[1:]:
        if match := _OPTION.fullmatch(word):
            name, word = match.groups()
        options.setdefault(name, []).extend(filter(None, [word]))

    def hashed(*words: str) -> str:
        # So short that any guess at a long secret matches one time in 16 million.
        return hashlib.blake2b(ascii(words).encode(), digest_size=3, salt=salt).hexdigest()

    return {name: (hashed(name), hashed(name, *words)) for name, words in options.items()}
