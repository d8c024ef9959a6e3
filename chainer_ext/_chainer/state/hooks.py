"""The optimizer hooks that the run has removed or added."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import chainer
import numpy

from chainer_ext._chainer import layout
from chainer_ext._chainer.state.from_start import SavedWithChanges
from chainer_ext._chainer.state.replaced_optimizers import optimizers_in
from chainer_ext._state import closures, codec
from chainer_ext._state.changes import Changes
from chainer_ext._state.holders import SCALARS, is_same
from chainer_ext._state.stateful import Notes

_ADVICE = "Make the hook before the resume, and have the run only add it."
_watching: weakref.WeakValueDictionary[int, HookState] = weakref.WeakValueDictionary()


class _Addition(NamedTuple):
    """The number of updates before a hook was added, and its attributes then."""

    updates: int
    attributes: dict[str, Any]


class HookState(SavedWithChanges):
    """A table of hooks is named like ``optimizer:pre``, or ``optimizer/l1/W:post``.

    A script may repeat an addition or a removal that has been restored, as it does with a line
    between a plain loop's resume and its first step. Chainer would raise ``KeyError``.

    Args:
        is_plain_loop: Whether the script may go on setting up after the first safe point.
    """

    def __init__(self, changes: Changes, is_plain_loop: bool) -> None:
        self._gaps, self._is_plain_loop = changes.gaps, is_plain_loop
        self._baseline, self._paths = changes.first_values.baseline, changes.first_values.paths
        self._scripted: dict[str, dict[str, Any]] = {}
        self._noted: set[str] = set()
        # By the id of Chainer's owner of two tables, and the hook's name.
        self._additions: dict[tuple[int, str], _Addition] = {}
        self._restored: set[tuple[int, str]] = set()
        self._unsaved: dict[tuple[int, str], Any] = {}  # A rollback may want them again.
        self._owners: dict[int, Any] = {}  # The optimizers.

    def note_script(self) -> None:
        _watch_chainer()
        _watching[id(self)] = self
        list(self._tables())

    def changes(self) -> dict[str, Any]:
        changes = {}
        for at, table, owner in self._tables(skips_unused=True):
            scripted, kept = self._scripted.get(at, {}), []
            if not (table or scripted):
                continue
            table = _scripts(table)
            # Hooks run in order, and an added one comes last.
            rest = iter(scripted)
            for name, hook in table.items():
                if scripted.get(name) is not hook or name not in rest:
                    break
                kept.append(name)
            removed = [name for name in scripted if name not in kept]
            added = {n: self._describe(owner, n, it) for n, it in table.items() if n not in kept}
            if removed or added:
                changes[at] = {"removed": removed, "added": added}
        return changes

    def apply(self, changes: Mapping[str, Any], notes: Notes) -> None:
        for at, table, owner in self._tables():
            change, scripted = changes.get(at, {}), self._scripted.get(at, {})
            wanted = {n: it for n, it in scripted.items() if n not in change.get("removed", ())}
            for name, (saved, *addition) in change.get("added", {}).items():
                first = _Addition(*addition)
                self._additions.setdefault((owner, name), first)
                if name in wanted:  # The script has added it again before the start.
                    _take_changes(wanted[name], saved, first)
                    self._gaps.note_present([_gap(name)])
                elif saved is not None:
                    wanted[name] = self._sharing_state(saved, table.get(name))
                elif (owner, name) in self._unsaved:
                    wanted[name] = self._unsaved[owner, name]
            for name, hook in table.items():
                if name not in wanted and (
                    layout.is_our_hook(name) or self._stays(owner, name, hook)
                ):
                    wanted[name] = hook
            changed = [
                *change.get("removed", ()),
                *change.get("added", ()),
                *wanted.keys() - scripted,
            ]
            self._restored.update((owner, name) for name in changed)
            table.clear()
            table.update(wanted)

    def _describe(self, owner: int, name: str, hook: Any) -> list[Any]:
        updates, first = self._additions.get((owner, name), (-1, {}))
        if codec.unknown_in(hook, self._paths):
            self._gaps.add(_gap(name), _ADVICE, self._gaps.by_first_use)
            self._gaps.in_process.add(_gap(name))
            self._unsaved[owner, name], hook = hook, None
        return [hook, updates, {key: it for key, it in first.items() if isinstance(it, SCALARS)}]

    def _sharing_state(self, hook: Any, present: Any) -> Any:
        """Return the restored hook. A variable of the script's may still hold the present one."""
        known = self._baseline.by_id
        if _are_alike(hook, present) and not (id(hook) in known or id(present) in known):
            state = dict(vars(hook))
            vars(present).clear()
            vars(present).update(state)
            hook.__dict__ = vars(present)
        return hook

    def _stays(self, owner: int, name: str, hook: Any) -> bool:
        """Say whether a hook that the snapshot lacks may be of the script's set-up, and reset it.

        It is if it was added with no update since the snapshot.
        """
        updates, first = self._additions.get((owner, name), (-1, {}))
        if not self._is_plain_loop or updates != self._owners[owner].t:
            return False
        if id(hook) not in self._baseline.by_id:
            closures.assign(hook, _copy_of(first))
        return True

    def _add(self, hookable: Any, hook: Any, name: str, add: Callable[[], None]) -> None:
        key, updates = (id(hookable), name), self._owners[id(hookable)].t
        addition = _Addition(updates, _copy_of(closures.variables_of(hook)))
        tables = hookable._pre_update_hooks, hookable._post_update_hooks
        table = next((it for it in tables if name in it), None)
        earlier = self._additions.get(key, addition) if key in self._restored else addition
        if table is None or key not in self._restored:
            add()
        else:
            _take_changes(hook, table[name], earlier)
            table[name] = hook
        self._restored.discard(key)
        self._additions[key] = addition._replace(updates=earlier.updates)

    def _has_hooks_on_rules(self, name: str, optimizer: Any) -> bool:
        """Few models have, and naming all their tables would lengthen each save."""
        owners = (it.update_rule._hookable for it in optimizer.target.params() if it.update_rule)
        return any(at.startswith(name + "/") for at in self._scripted) or any(
            it._pre_update_hooks or it._post_update_hooks for it in owners
        )

    def _tables(self, skips_unused: bool = False) -> Iterator[tuple[str, dict[str, Any], int]]:
        """Yield each live table with its name and owner. A new optimizer's are the script's."""
        for name, optimizer in optimizers_in(self._baseline).items():
            if optimizer.target is None:
                continue
            is_new = name not in self._noted
            self._noted.add(name)
            has_rules = is_new or not skips_unused or self._has_hooks_on_rules(name, optimizer)
            named = layout.update_rules(optimizer) if has_rules else ()
            rules = {f"{name}/{at[:-1]}": rule for at, _, rule in named}
            for at, rule in {name: optimizer, **rules}.items():
                owner = rule._hookable
                self._owners[id(owner)] = optimizer
                for timing, table in (
                    ("pre", owner._pre_update_hooks),
                    ("post", owner._post_update_hooks),
                ):
                    if is_new and table:
                        self._scripted[f"{at}:{timing}"] = _scripts(table)
                    yield f"{at}:{timing}", table, id(owner)


@functools.lru_cache(maxsize=None)
def _watch_chainer() -> None:
    kind = chainer.optimizer._Hookable
    chainers_add, chainers_remove = kind.add_hook, kind.remove_hook

    def state_of(hookable: Any) -> HookState | None:
        latest_first = reversed(list(_watching.values()))  # Trainings may share an optimizer.
        return next((it for it in latest_first if id(hookable) in it._owners), None)

    def add_hook(hookable: Any, hook: Any, name: str | None, timing: str) -> None:
        add = functools.partial(chainers_add, hookable, hook, name, timing)
        name = name or getattr(hook, "name", getattr(hook, "__name__", None))
        if name and (state := state_of(hookable)):
            state._add(hookable, hook, name, add)
        else:
            add()

    def remove_hook(hookable: Any, name: str) -> None:
        state, key = state_of(hookable), (id(hookable), name)
        is_restored = state is not None and key in state._restored
        with contextlib.suppress(KeyError) if is_restored else contextlib.nullcontext():
            chainers_remove(hookable, name)
        if state is not None:
            state._restored.discard(key)

    kind.add_hook, kind.remove_hook = add_hook, remove_hook


def _gap(name: str) -> str:
    return f"the hook {name}"


def _take_changes(hook: Any, restored: Any, first: _Addition) -> None:
    """Give a hook that the script adds again what the run had changed in the first one."""
    for name, value in (
        closures.variables_of(restored).items() if _are_alike(hook, restored) else ()
    ):
        if name not in first.attributes or not is_same(first.attributes[name], value):
            closures.assign(hook, {name: value})


def _are_alike(one: Any, other: Any) -> bool:
    one_kind, other_kind = (getattr(it, "__code__", type(it)) for it in (one, other))
    return one is not other and one_kind is other_kind and hasattr(one, "__dict__")


def _copy_of(attributes: Mapping[str, Any]) -> dict[str, Any]:
    copied = list, dict, set, numpy.ndarray
    return {key: copy.copy(it) if type(it) in copied else it for key, it in attributes.items()}


def _scripts(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: hook for name, hook in table.items() if not layout.is_our_hook(name)}
