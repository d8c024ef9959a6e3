"""Hashes of what the script has built, to tell a finished run from another with other options."""

from __future__ import annotations

import argparse
import types
import zlib
from typing import Any, Iterable, Iterator, Mapping

import chainer

from chainer_ext._chainer import layout
from chainer_ext._state import walk
from chainer_ext._state.baseline import Baseline
from chainer_ext._state.holders import Kind
from chainer_ext._state.options import is_operational
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_PROGRESS = ("_t", "_last_value", "_optimizer")  # Of a shift.
_UNKNOWN = "?"


class Recipe(Stateful):
    """The hooks, the schedules, the links' functions, and the options that the loop's code reads.

    Make it before a restore or a step has changed them. It restores nothing.
    """

    def __init__(self, baseline: Baseline, optimizers: Iterable[Any]) -> None:
        found: dict[str, list[str]] = {}
        hooks = [("the hooks", name) for it in optimizers for name in layout.hooks(it)]
        for name, text in [*hooks, *_ingredients(baseline)]:
            found.setdefault(name, []).append(text)
        self._hashes = {
            name: zlib.crc32(ascii(sorted(set(texts))).encode()) & 0xFFFF
            for name, texts in {"the hooks": [], "the schedules": [], **found}.items()
            if _UNKNOWN not in texts
        }

    def capture(self, arrays: tree.Arrays) -> dict[str, int]:
        return dict(self._hashes)

    def check(self, saved: Mapping[str, int] | None, loading: Loading) -> None:
        was = saved or {}
        loading.edited += [name for name, now in self._hashes.items() if was.get(name, now) != now]

    def restore(self, saved: Any, loading: Loading) -> None:
        pass


def _ingredients(baseline: Baseline) -> Iterator[tuple[str, str]]:
    holders = baseline.holders.items()
    options = {at: it.obj for at, it in holders if issubclass(type(it.obj), argparse.Namespace)}
    for path, holder in holders:
        obj = holder.obj
        if holder.kind is Kind.FUNCTION:
            # What an extension reads is most often about reports, and is no setting.
            if options and not path.startswith(("extension:", "trigger:")):
                yield from _options_read(obj, options)
        elif issubclass(type(obj), chainer.Link):
            layers = vars(obj).get("_layers", ()) if isinstance(obj, chainer.Sequential) else ()
            for value in (*holder.attributes.values(), *layers):
                if isinstance(value, types.FunctionType):
                    yield "the functions of the links", f"{path} {value.__name__}"
        elif issubclass(type(obj), chainer.training.Extension) and "_attr" in vars(obj):
            values = {k: v for k, v in vars(obj).items() if k not in _PROGRESS and _is_plain(v)}
            has_started = vars(obj).get("_last_value") is not None
            yield "the schedules", _UNKNOWN if has_started else f"{type(obj).__name__} {values}"


def _options_read(function: Any, options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    names = set(walk.names_in(function.__code__))
    variables = set(map(id, walk.children(function).values()))
    for path, held in options.items():
        if id(held) in variables or path.rpartition(".")[2] in names:  # As in `self.args`.
            for name in names.intersection(vars(held)):
                value = getattr(held, name)
                if _is_plain(value) and not is_operational(name):
                    yield f"the option {name}", repr(value)


def _is_plain(value: Any) -> bool:
    return type(value) in walk.ATOMS or (
        isinstance(value, (list, tuple)) and all(map(_is_plain, value))
    )
