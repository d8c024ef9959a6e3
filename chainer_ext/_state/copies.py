"""Finds the link that a run has copied, as for its best or its averaged model.

A resume copies that link again, and the part for held objects gives the copy its saved values.
"""

from __future__ import annotations

from typing import Any

from chainer_ext._state import generators, helpers, walk
from chainer_ext._state.baseline import Baseline
from chainer_ext._state.holders import Kind, Role, managed_attributes


def original_of(link: Any, baseline: Baseline) -> list[str] | None:
    """Find a link from which ``link`` differs only in what ``serialize`` saves.

    Returns:
        Its path, and the mode for ``Link.copy``.
    """
    if not walk.is_a(link, "chainer", "Link") or generators.held_by(link):
        return None
    form, arrays = _form(link), {id(param.raw_array) for param in link.params()}
    for path, other in baseline.of_kind(Kind.SERIALIZABLE, Role.TRACKED, Role.OWN).items():
        if type(other) is type(link) and _form(other) == form:
            is_shared = any(id(param.raw_array) in arrays for param in other.params())
            return [path, "share" if is_shared else "copy"]
    return None


def _form(model: Any) -> list[Any]:
    form = [(path, param.shape) for path, param in model.namedparams()]
    for path, link in model.namedlinks():
        kind: Any = type(link)
        saved = managed_attributes(kind) | link._persistent
        numbers = {k: v for k, v in vars(link).items() if helpers.is_number(v) and k not in saved}
        form.append((path, (kind, link.device.name, numbers)))
    return form
