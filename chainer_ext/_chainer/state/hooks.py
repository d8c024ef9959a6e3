"""The optimizer hooks that the run has removed or added."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import chainer

from chainer_ext._chainer import layout
from chainer_ext._chainer.state.from_start import FromStart
from chainer_ext._state.baseline import Baseline
from chainer_ext._state.holders import SCALARS
from chainer_ext._state.stateful import Notes


class HookState(FromStart):
    """Restore it before the hyperparameters, which include the hooks' numbers.

    An added hook comes back if the script has made it, or if it is one of Chainer's.
    """

    def __init__(self, updater: Any, baseline: Callable[[], Baseline]) -> None:
        self._updater, self._baseline = updater, baseline

    def note_script(self) -> None:
        self._scripted = {at: _scripts(table) for at, table in self._tables().items() if table}

    def changes(self) -> dict[str, Any]:
        changes = {}
        for at, table in self._tables().items():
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
            added = {n: self._describe(it) for n, it in table.items() if n not in kept}
            if removed or added:
                changes[at] = {"removed": removed, "added": added}
        return changes

    def apply(self, changes: Mapping[str, Any], notes: Notes) -> None:
        lost = []
        for at, table in self._tables().items():
            change, scripted = changes.get(at, {}), self._scripted.get(at, {})
            wanted = {n: it for n, it in scripted.items() if n not in change.get("removed", ())}
            for name, state in _scripts(change.get("added", {})).items():
                hook = self._find(state, table.get(name), scripted.get(name))
                if hook is None:
                    lost.append(name)
                else:
                    wanted[name] = hook
            wanted.update((n, it) for n, it in table.items() if layout.is_our_hook(n))
            table.clear()
            table.update(wanted)
        notes.warnings.extend(
            f"The run had made the hook {name}, which cannot be saved, so it goes on without it. "
            "Make the hook before the resume, and have the run only add it."
            for name in dict.fromkeys(lost)
        )

    def _describe(self, hook: Any) -> dict[str, Any]:
        state: dict[str, Any] = {"class": type(hook).__name__}
        if holder := self._baseline().by_id.get(id(hook)):
            state["path"] = holder.path
        is_stock = getattr(chainer.optimizer_hooks, state["class"], None) is type(hook)
        if is_stock and all(isinstance(it, SCALARS) for it in vars(hook).values()):
            state["values"] = dict(vars(hook))
        return state

    def _find(self, state: Mapping[str, Any], present: Any, scripted: Any) -> Any:
        hook = self._baseline().find(state["path"]) if "path" in state else None
        if type(hook).__name__ == state["class"]:
            return hook
        hook = present if type(present).__name__ == state["class"] else None
        if "values" in state:
            if hook is None or hook is scripted:
                hook = object.__new__(getattr(chainer.optimizer_hooks, state["class"]))
            vars(hook).update(state["values"])
        return None if hook is scripted else hook

    def _tables(self) -> dict[str, dict[str, Any]]:
        """Return the live tables of hooks, under names like ``main:pre`` and ``main/l1/W:post``."""
        tables = {}
        for name, optimizer in self._updater.get_all_optimizers().items():
            owners = {f"{name}/{at[:-1]}": rule for at, _, rule in layout.update_rules(optimizer)}
            for at, owner in {name: layout.unwrap(optimizer), **owners}.items():
                tables[f"{at}:pre"] = owner._hookable._pre_update_hooks
                tables[f"{at}:post"] = owner._hookable._post_update_hooks
        return tables


def _scripts(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: hook for name, hook in table.items() if not layout.is_our_hook(name)}
