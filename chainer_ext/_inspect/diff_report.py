"""Arranges the differences between two files for a reader: the weights first, the rest in short."""

from __future__ import annotations

import re
from typing import Iterable, Iterator

from chainer_ext._store.record import OTHER_RANK

_WEIGHTS = "weights"
# The first pattern that a key matches decides its group. They are printed in this order too.
_GROUPS = {
    _WEIGHTS: re.compile(r"^updater/model:"),
    "position": re.compile(r"^(kind|iteration|world_size|updater/iteration)$"),
    "optimizer state": re.compile(r"(^|/)(optimizers?|hyperparams)\b"),
    "data order": re.compile(r"(^|/)iterators?\b"),
    "extensions and log": re.compile(r"(^|/)extension(s|_triggers)/"),
    "random state": re.compile(r"^_chainer_ext/.*(random|generators|global|seed)"),
    "other state": re.compile(r"^(_chainer_ext|updater|stop_trigger)/"),
}
_WEIGHTS_SHOWN = 20
_OTHERS_SHOWN = 2


def lines(
    differences: Iterable[tuple[str, str]], *, everything: bool, has_models: bool
) -> Iterator[str]:
    """Give the lines to print. A key that is none of a trainer's counts as a weight.

    Args:
        has_models: Whether both files hold a trainer's models. In any other file, weights may be
            under any key or in a pickle, so they cannot be called the same.
    """
    groups: dict[str, list[str]] = {name: [] for name in _GROUPS}
    for key, how in differences:
        bare = OTHER_RANK.sub("", key, count=1)
        name = next((name for name, pattern in _GROUPS.items() if pattern.search(bare)), _WEIGHTS)
        groups[name].append(f"{key}: {how}")
    if has_models and not groups[_WEIGHTS]:
        yield "The weights of the updater's models are the same."
    for name, found in groups.items():
        if everything or len(found) <= (_WEIGHTS_SHOWN if name == _WEIGHTS else _OTHERS_SHOWN):
            yield from found
        elif name == _WEIGHTS:
            yield from found[:_WEIGHTS_SHOWN]
            yield f"{name}: {len(found) - _WEIGHTS_SHOWN} more arrays differ (--all lists them)"
        else:
            yield f"{name}: {len(found)} differences (--all lists them)"
