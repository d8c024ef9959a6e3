"""Mapping over nested dicts and lists, and following a path into them."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import numpy

_CONTAINERS = dict, list
_MISSING = object()


class _NoSuchPathError(KeyError):
    # KeyError would print the sentence in quotes.
    __str__ = Exception.__str__


def walk(
    dict_or_list: Any,
    fn: Callable[..., Any],
    inplace: bool = False,
    pass_key: bool = False,
    prev_key: str = "",
    splitval: str = "/",
    walk_np_arrays: bool = False,
) -> Any:
    """Return ``fn`` of each leaf of nested dicts and lists, in the same nesting.

    Anything else is a leaf, a tuple too.

    Args:
        inplace: Write the results into the containers, rather than into new ones.
        pass_key: Call ``fn(path, leaf)``, with a path such as ``"layers/0/W"``.
        prev_key: The start of every path.
        splitval: What separates the parts of a path.
        walk_np_arrays: Treat NumPy arrays as lists.
    """
    node = dict_or_list
    items: Any
    mapped: Any
    if isinstance(node, dict):
        items, mapped = node.items(), node if inplace else {}
    elif isinstance(node, list) or (
        walk_np_arrays and isinstance(node, numpy.ndarray) and node.ndim
    ):
        items, mapped = enumerate(node), node if inplace else [None] * len(node)
    else:
        return fn(prev_key, node) if pass_key else fn(node)
    path = prev_key
    for key, child in items:
        if pass_key:
            path = f"{prev_key}{splitval}{key}" if prev_key else str(key)
        elif not (walk_np_arrays or isinstance(child, _CONTAINERS)):
            mapped[key] = fn(child)  # Every step of a loop comes here, so spare it a call.
            continue
        mapped[key] = walk(child, fn, inplace, pass_key, path, splitval, walk_np_arrays)
    return mapped


def retrieve(
    list_or_dict: Any,
    key: str,
    splitval: str = "/",
    default: Any = None,
    expand: bool = True,
    pass_success: bool = False,
) -> Any:
    """Return what is at a path such as ``"train/loss"`` in nested dicts and lists.

    A callable on the way, or at the end, is called and replaced by its result. That is how a hook
    makes a lazy step run, and why it runs only once.

    Args:
        splitval: What separates the parts of the path.
        default: Returned for a missing path, unless it is ``None``.
        expand: ``False`` calls nothing, so a path through a callable is missing.
        pass_success: Return ``(value, found)``.

    Raises:
        KeyError: The path is missing, and there is no default.
    """
    node = list_or_dict() if expand and callable(list_or_dict) else list_or_dict
    parts = key.split(splitval)
    for depth, index in enumerate(parts):
        if type(node) is dict:
            child = node.get(index, _MISSING)
        else:
            index, child = _at(node, index)
        if child is _MISSING:
            if default is None:
                where = repr(splitval.join(parts[:depth])) if depth else "the top level"
                raise _NoSuchPathError(f"There is nothing at {key!r}: {where} {_contents(node)}.")
            return (default, False) if pass_success else default
        if expand and callable(child):
            child = child()
            if not isinstance(node, tuple):
                node[index] = child
        node = child
    return (node, True) if pass_success else node


def _at(node: Any, part: str) -> tuple[Any, Any]:
    try:
        index = part if isinstance(node, Mapping) else int(part)
        return index, node[index]
    except (LookupError, TypeError, ValueError):
        return None, _MISSING


def _contents(node: Any) -> str:
    if isinstance(node, Mapping):
        return f"has the keys {list(node)}"
    if isinstance(node, (list, tuple)):
        return f"has {len(node)} item(s)"
    if callable(node):
        return "has yet to be called, which needs expand=True"
    return f"is of type {type(node).__name__}"
