"""Carries hyperparameters across a resume, which Chainer does not save.

A value that changed during the run is restored. One that did not is taken from the script, so
an edit between runs wins. The same goes for a parameter's own overrides and for freezing.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable, Container, Iterator, Mapping

from chainer.training import Trainer

from chainer_ext._chainer import layout
from chainer_ext._state.holders import SCALARS
from chainer_ext._state.stateful import Loading, Notes, Stateful
from chainer_ext._store import tree

_UNSET = object()
# By optimizer and setting: the value that a training left, and what the script had given before.
_LEFT_BEHIND: weakref.WeakKeyDictionary[Any, dict[str, tuple[Any, Any]]] = (
    weakref.WeakKeyDictionary()
)


class Hyperparams(Stateful):
    """The settings of some optimizers. It remembers the values that the script gave them.

    Make it before anything changes them. A setting is named ``main.lr``, or for one parameter
    ``main/l1/W.enabled``, or for a hook ``main:WeightDecay.rate``.

    Args:
        unknown: Settings that may have been changed already.
    """

    def __init__(self, optimizers: Mapping[str, Any], unknown: Container[str] = ()) -> None:
        self._optimizers = optimizers
        self._scripted = {name: v for name, v in self._read().items() if name not in unknown}
        self._scripted_hooks: list[str] | None = self._present_hooks()
        self._restored: dict[str, Any] = {}
        self._after_restore: dict[str, Any] = {}  # All settings, as the restore left them.
        self._overrides: dict[str, Any] = {}  # What the script has set after a resume.
        # What an earlier training left in a shared optimizer is no value of the script's.
        self._inherited = {
            f"{name}.{key}": origin
            for name, optimizer in optimizers.items()
            for key, (left, origin) in _LEFT_BEHIND.get(layout.unwrap(optimizer), {}).items()
            if _same(left, self._scripted.get(f"{name}.{key}", _UNSET)) and not _same(left, origin)
        }

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        changed, unchanged = {}, {}
        for name, value in self._read().items():
            if name in self._inherited or not _same(value, self._scripted.get(name, _UNSET)):
                changed[name] = value
            elif self._is_optimizers(name):
                unchanged[name] = value
        origins = {**self._scripted, **self._inherited}
        scripted = {name: origins[name] for name in changed if name in origins}
        return {
            "changed": changed,
            "scripted": scripted,
            "unchanged": unchanged,
            "hooks": self._hooks(),
            **({"overrides": dict(self._overrides)} if self._overrides else {}),
        }

    def note_end(self) -> None:
        """Remember the present values for a later training that uses the same optimizers."""
        origins = {**self._scripted, **self._inherited}
        for name, optimizer in self._optimizers.items():
            settings = vars(optimizer.hyperparam) if hasattr(optimizer, "hyperparam") else {}
            _LEFT_BEHIND[layout.unwrap(optimizer)] = {
                key: (value, origins[f"{name}.{key}"])
                for key, value in settings.items()
                if f"{name}.{key}" in origins
            }

    def edited(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return the saved values that an edit of the script overrules."""
        unchanged = state["unchanged"].items()
        return {
            n: saved
            for n, saved in unchanged
            if self._scripted.get(n, saved) != saved and saved == saved
        }

    def check(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is not None:
            # What an earlier training left in a shared optimizer is no edit of the script.
            now, was = {**self._scripted, **self._inherited}, saved["scripted"]
            starts = [n for n in was if was[n] not in (now.get(n, was[n]), self._scripted.get(n))]
            loading.hyperparams += [*self.edited(saved), *(n for n in starts if was[n] == was[n])]

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is not None:
            self._restore(saved, loading)

    def _restore(
        self, saved: Mapping[str, Any], loading: Loading, leave: Container[str] = ()
    ) -> None:
        if not loading.live:
            self._overrides = dict(saved.get("overrides", {}))
            loading.messages.extend(self.apply(saved, leave))
            return
        self._forget_changes(loading)
        self.apply(saved, leave)
        # A relaunch from this snapshot would run the same lines of the script.
        had = saved.get("overrides", {})
        late = {n: v for n, v in self._overrides.items() if not _same(v, had.get(n, _UNSET))}
        self._write(late)
        loading.warnings.extend(self._differences(saved, [*self.edited(saved), *late]))

    def _differences(self, saved: Mapping[str, Any], edited: list[str]) -> Iterator[str]:
        """Say why the iterations after a rollback's snapshot may not go as they first went."""
        then, now = {**saved["unchanged"], **saved["changed"]}, self._read()
        for name in dict.fromkeys(edited):
            if name in now and now[name] != then.get(name, self._scripted.get(name)):
                yield (
                    f"The script has changed {name} to {now[name]} since this snapshot. That now "
                    "applies from the snapshot on, so also to any iterations that were first "
                    "trained with the old value."
                )
        hooks = self._hooks()
        for name in sorted(set(hooks) ^ set(saved.get("hooks", hooks))):
            yield (
                f"The hook {name} has been {'added' if name in hooks else 'removed'} since this "
                "snapshot. A rollback cannot undo that, so it is not exact."
            )

    def _forget_changes(self, loading: Loading) -> None:
        """In a running loop, go back to the script's settings, as a new launch would have them."""
        before = self._read()
        loading.undo.push(lambda kind, *_: self._write(before) if kind else None)
        for scope, hyperparam, rule in self._scopes():
            if rule is None:
                continue
            for key in list(vars(hyperparam)):
                if f"{scope}.{key}" in before and f"{scope}.{key}" not in self._scripted:
                    delattr(hyperparam, key)
        self._write(self._scripted)

    def apply(self, state: Mapping[str, Any], leave: Container[str] = ()) -> list[str]:
        """Set the saved values but for those to ``leave``. Returns lines to tell the user."""
        lines = []
        wanted = {n: v for n, v in self._scripted.items() if self._is_optimizers(n)}
        for name, saved in self.edited(state).items():
            lines.append(f"{name} is now {wanted[name]}, as the script says; it was {saved}.")
        for name, saved in state["changed"].items():
            wanted[name] = saved
            now = self._inherited.get(name, self._scripted.get(name, _UNSET))
            if (
                state["scripted"].get(name, now) not in (now, self._scripted.get(name))
                and now is not _UNSET
            ):
                lines.append(
                    f"{name} stays {saved}, to which the run had changed it, although the script "
                    f"now says {now}."
                )
        hooks = self._hooks()
        had = state.get("hooks", hooks)
        lines += [
            f"The hook {name} is new since the snapshot." for name in hooks if name not in had
        ]
        lines += [
            f"The hook {name} has been removed since the snapshot. If the training itself had "
            "added it, add it again."
            for name in had
            if name not in hooks
        ]
        self._restored = {name: value for name, value in wanted.items() if name not in leave}
        self._write(self._restored)
        self._after_restore = self._read()
        return lines

    def _is_optimizers(self, name: str) -> bool:
        """Say whether it is a setting of an optimizer or a hook, and not of one parameter."""
        scope = name.rpartition(".")[0]
        return scope in self._optimizers or scope.rpartition(":")[0] in self._optimizers

    def _hooks(self) -> list[str]:
        """Return the script's hooks. What the run does to them is another part's."""
        return self._present_hooks() if self._scripted_hooks is None else self._scripted_hooks

    def _present_hooks(self) -> list[str]:
        """Return the names of the hooks. That of a single parameter's is given without its path."""
        return sorted(
            {
                f"{name}:{path.rpartition('/')[2]}"
                for name, optimizer in self._optimizers.items()
                for path in layout.hooks(optimizer)
            }
        )

    def _scopes(self) -> Iterator[tuple[str, Any, Any]]:
        for name, optimizer in self._optimizers.items():
            if hasattr(optimizer, "hyperparam"):
                yield name, optimizer.hyperparam, None
            for prefix, _, rule in layout.update_rules(optimizer):
                yield f"{name}/{prefix[:-1]}", rule.hyperparam, rule
            for path, hook in layout.hooks(optimizer).items():
                if hasattr(hook, "__dict__"):
                    yield f"{name}:{path}", hook, None

    def _read(self) -> dict[str, Any]:
        values = {}
        for scope, hyperparam, rule in self._scopes():
            if rule is not None:
                values[f"{scope}.enabled"] = rule.enabled
            for key, value in vars(hyperparam).items():
                if key != "_parent" and isinstance(value, SCALARS):
                    values[f"{scope}.{key}"] = value
        return values

    def _write(self, values: Mapping[str, Any]) -> None:
        scopes = {scope: rest for scope, *rest in self._scopes()} if values else {}
        for name, value in values.items():
            scope, _, key = name.rpartition(".")
            if scope in scopes:
                hyperparam, rule = scopes[scope]
                setattr(rule if rule is not None and key == "enabled" else hyperparam, key, value)


class TrainerHyperparams(Hyperparams):
    """A trainer's settings, which extensions such as ``ExponentialShift`` also set.

    Args:
        new_extensions: Returns the extensions that the snapshot knows nothing of. What such a
            shift sets is not restored.

    Attributes:
        restarted_shifts: After a restore, the shifts whose starting value the script has changed.
    """

    def __init__(self, trainer: Trainer, new_extensions: Callable[[], Container[str]]) -> None:
        self.restarted_shifts: set[str] = set()
        self._trainer = trainer
        self._new_extensions = new_extensions
        # Once the run has started, a shift's initializer may have hidden the script's value.
        unknown = self._shifts() if layout.is_running(trainer) else {}
        super().__init__(trainer.updater.get_all_optimizers(), unknown)
        self._scripted_hooks = None  # It may add more until `trainer.run()`.

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        return {**super().capture(arrays), "shifts": self._shifts()}

    def left_by(self, shift: str, saved: Mapping[str, Any]) -> str:
        """Return a sentence on the settings that a shift which is no longer attached had set."""
        now, shifts = self._read(), self._shifts()
        return "".join(
            f" {setting} stays {now[setting]}."
            for setting, name in saved.get("shifts", {}).items()
            if name == shift and setting in now and setting not in shifts
        )

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is None:
            return
        shifts, new, edited = self._shifts(), self._new_extensions(), self.edited(saved)
        leave = {setting for setting, shift in shifts.items() if shift in new}
        self._restore(saved, loading, leave)
        self.note_end()
        entries = layout.extension_entries(self._trainer)
        for setting in edited.keys() & shifts.keys():
            # A shift without a starting value of its own goes on from the script's new one.
            if getattr(entries[shifts[setting]].extension, "_init", _UNSET) is not None:
                loading.messages.append(f"{shifts[setting]} will overwrite {setting}.")
        self.restarted_shifts = {shift for setting, shift in shifts.items() if setting in edited}

    def before_initializers(self) -> list[str]:
        """Put the script's values back, as a shift's ``initialize`` reads its start from them.

        Returns:
            Lines to tell the user.
        """
        self._scripted_hooks = self._hooks()
        # A script may add a hook after the resume, which could not restore its numbers.
        before, self._after_restore = self._after_restore, {}
        self._write({name: self._restored[name] for name in self._restored.keys() - before})
        now = self._read()
        if before:
            known = {**before, **self._restored}
            self._overrides.update(
                (n, v) for n, v in now.items() if v == v and not _same(v, known.get(n, _UNSET))
            )
        lines = [
            f"{shift} will overwrite {setting}, which the script has just set to {now[setting]}."
            for setting, shift in self._shifts().items()
            if setting in now and now[setting] != self._restored.get(setting, now[setting])
        ]
        untouched = [n for n, v in self._restored.items() if now.get(n, _UNSET) is v]
        # What the user set after the resume is what the run goes on with.
        self._restored = {n: now[n] for n in self._restored if n in now}
        self._write({n: self._scripted[n] for n in untouched if n in self._scripted})
        return lines

    def restore_again(self, saved: Any, notes: Notes) -> None:
        self._write(self._restored)
        self._restored = {}
        self._scripted_hooks = self._hooks()

    def _shifts(self) -> dict[str, str]:
        """Return, by setting, the name of the extension that keeps changing it."""
        return {
            f"{name}.{key}": extension
            for name, optimizer in self._trainer.updater.get_all_optimizers().items()
            for key, extension in layout.shifters(self._trainer, optimizer).items()
        }


def _same(one: Any, other: Any) -> bool:
    # The type counts: NumPy 2 multiplies float32 by float and by float64 differently.
    return type(one) is type(other) and bool(one == other)
